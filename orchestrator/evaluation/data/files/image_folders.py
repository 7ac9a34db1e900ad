"""A folder with a folder of images for each class, read as Keras's `image_dataset_from_directory` reads it."""

import os
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from orchestrator.backends.registry import TENSORFLOW, load_backend
from orchestrator.backends.shared.inputs import ImageShape
from orchestrator.config.jobs import DatasetJob
from orchestrator.core.errors import JobError, short_list
from orchestrator.core.formatting import counted
from orchestrator.evaluation.data.files import pillow_images
from orchestrator.evaluation.data.sampling import chosen_rows
from orchestrator.evaluation.data.source import DataSource, DependsOnModel, Needs, Opener, Parts, batch_size
from orchestrator.protocol.records import IMAGE_PATH

_SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".png")
# Keras passes these over, and torchvision reads them.
_MORE_SUFFIXES = (".webp", ".tif", ".tiff", ".ppm", ".pgm")
_UNREAD_IMAGES = (*_MORE_SUFFIXES, ".heic", ".avif", ".jfif")
_CHANNELS = (1, 3, 4)


def _files_below(folder: Path) -> list[Path]:
    found = []
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        found += [Path(parent, name) for name in sorted(names) if not name.startswith(".")]
    return found


def _shape(job: DatasetJob, needs: Needs) -> ImageShape:
    """Its size is None where neither the job nor the model has one."""
    if needs.preparer and (usual := needs.preparer.images):
        given = (job.image_size[0], job.image_size[1]) if job.image_size else None
        return usual._replace(size=given, channels=usual.channels if usual.channels in _CHANNELS else 3)
    wanted = next((port.shape[1:] for port in needs.inputs if port.shape and len(port.shape) in (3, 4)), None)
    is_first = wanted is not None and len(wanted) == 3 and wanted[0] in _CHANNELS and wanted[2] not in _CHANNELS
    height, width, channels = (
        (None, None, 3) if wanted is None else (*wanted[1:], wanted[0]) if is_first else (*wanted, 1)[:3]
    )
    size = job.image_size or (height and width and (height, width))
    is_integer = not job.transform and any("int" in port.dtype for port in needs.inputs)
    return ImageShape(
        (size[0], size[1]) if size else None, channels if channels in _CHANNELS else 3, is_first, is_integer
    )


def _decoder(shape: ImageShape) -> Any:
    """TensorFlow's own where it is in use, since JPEG decoders differ in their last bit."""
    is_in_use = "tensorflow" in sys.modules and not shape.is_antialiased
    return load_backend(TENSORFLOW).image_decoder() if is_in_use else pillow_images


def opener(folder: Path, job: DatasetJob) -> Opener:
    @cache
    def opener_for(suffixes: tuple[str, ...]) -> Opener:
        return _opener(folder, job, suffixes)

    def open_for(needs: Needs) -> DataSource:
        is_for_keras = needs.is_known and needs.preparer is None
        return opener_for(_SUFFIXES if is_for_keras else _SUFFIXES + _MORE_SUFFIXES)(needs)

    return open_for


def _opener(folder: Path, job: DatasetJob, suffixes: tuple[str, ...]) -> Opener:
    classes = sorted(entry.name for entry in folder.iterdir() if entry.is_dir() and not entry.name.startswith("."))
    every = [(path, name) for name in classes for path in _files_below(folder / name)]
    found = [(path, name) for path, name in every if path.suffix.lower() in suffixes]
    if any(path.suffix == ".parquet" for path, _ in every) and not found:
        raise JobError("it is Parquet in partitions, whose folders' names are not read; save it as one file")
    if found and job.label is not None:
        raise JobError("an image's label is its folder's name; remove `label`")
    if not found:
        raise JobError(
            f"it has no folder of images; put each class's images ({', '.join(suffixes)}) in a folder of that "
            "class's name inside it, or name a file"
        )
    left_out = [path for path, _ in every if path.suffix.lower() in set(_UNREAD_IMAGES) - set(suffixes)]
    left_out += [path for path in folder.iterdir() if path.suffix.lower() in suffixes and path.is_file()]
    names = short_list((path.relative_to(folder) for path in left_out), 3)
    warning = f"{counted(len(left_out), 'image')} of another type or outside the classes' folders left out: {names}"
    found = [found[row] for row in chosen_rows(len(found), job)]
    paths, labels = [str(path) for path, _ in found], np.array([name for _, name in found], object)

    has_more_types = any(path.suffix.lower() in _MORE_SUFFIXES for path, _ in found)

    def read_columns() -> dict[str, np.ndarray]:
        names = [path.relative_to(folder) for path, _ in found]
        ids = np.array(list(map(str, names)), object)
        return {
            f":{IMAGE_PATH}": ids,
            IMAGE_PATH: ids,
            "class": labels,
            "folder": np.array([str(name.parent) for name in names], object),
        }

    def open_for(needs: Needs) -> DataSource:
        shape = _shape(job, needs)
        if not needs.is_known and (shape.size is None or job.transform or has_more_types):
            raise DependsOnModel("the images' size and layout are the model's")
        images = _decoder(shape)
        wants_files = needs.preparer is not None and needs.preparer.images is None
        height, width = (1, 1) if wants_files else shape.size or images.size_of(paths[0])
        step = batch_size(job, height * width * shape.channels, needs.batch_size)

        def read() -> Iterator[Parts]:
            files = (np.array(paths[start : start + step], object) for start in range(0, len(paths), step))
            for index, pixels in enumerate(files if wants_files else images.batches(paths, shape, step)):
                yield pixels, labels[index * step : (index + 1) * step], None

        return DataSource(
            read, len(paths), shape, read_columns=read_columns, classes=classes, warnings=[warning] if left_out else []
        )

    return open_for
