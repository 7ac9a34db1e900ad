"""Reads a folder that has a folder of images for each class, as Keras's `image_dataset_from_directory` does."""

import os
import sys
from collections.abc import Iterable, Iterator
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
from orchestrator.evaluation.data.source import DataSource, DependsOnModel, ModelNeeds, Opener, Parts, batch_size
from orchestrator.protocol.records import IMAGE_PATH
from orchestrator.runtime.images import require_bearable_size

_SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".png")
# Keras passes these over, and torchvision reads them.
_MORE_SUFFIXES = (".webp", ".tif", ".tiff", ".ppm", ".pgm")
_UNREAD_IMAGES = (*_MORE_SUFFIXES, ".heic", ".avif", ".jfif")
_CHANNELS = (1, 3, 4)


def _files_below(folder: Path) -> list[Path]:
    """Returns the files at any depth of a folder, in sorted order and without hidden ones."""
    files = []
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        files += [Path(parent, name) for name in sorted(names) if not name.startswith(".")]
    return files


def _shape(job: DatasetJob, needs: ModelNeeds) -> ImageShape:
    """Returns the shape to which images are decoded. Its size is None if neither the job nor the model has one."""
    size = (job.image_size[0], job.image_size[1]) if job.image_size else None
    if needs.preparer and (usual := needs.preparer.images):
        return usual._replace(size=size, channels=usual.channels if usual.channels in _CHANNELS else 3)
    wanted = next((port.shape[1:] for port in needs.inputs if port.shape and len(port.shape) in (3, 4)), None)
    is_channels_first = (
        wanted is not None and len(wanted) == 3 and wanted[0] in _CHANNELS and wanted[2] not in _CHANNELS
    )
    channels: int | None
    if wanted is None:
        height = width = None
        channels = 3
    elif is_channels_first:
        channels, height, width = wanted
    else:
        # An input without an axis of channels takes grey images.
        height, width, channels = (*wanted, 1)[:3]
    if size is None and height and width:
        size = height, width
    is_integer = not job.transform and any("int" in port.dtype for port in needs.inputs)
    return ImageShape(size, channels if channels in _CHANNELS else 3, is_channels_first, is_integer)


def _decoder(shape: ImageShape) -> Any:
    """Returns TensorFlow's decoder if that is in use, since JPEG decoders differ in their last bit, or Pillow's."""
    is_in_use = "tensorflow" in sys.modules and not shape.is_antialiased
    return load_backend(TENSORFLOW).image_decoder() if is_in_use else pillow_images


def opener(folder: Path, job: DatasetJob) -> Opener:
    """Returns an opener that reads the types of image that the model's own framework would read."""

    @cache
    def opener_for(suffixes: tuple[str, ...]) -> Opener:
        return _opener(folder, job, suffixes)

    def open_for(needs: ModelNeeds) -> DataSource:
        is_for_keras = needs.is_known and needs.preparer is None
        return opener_for(_SUFFIXES if is_for_keras else _SUFFIXES + _MORE_SUFFIXES)(needs)

    return open_for


def _opener(folder: Path, job: DatasetJob, suffixes: tuple[str, ...]) -> Opener:
    """Lists the images that have these suffixes, and returns their opener. Raises JobError if there are none."""
    classes = sorted(entry.name for entry in folder.iterdir() if entry.is_dir() and not entry.name.startswith("."))
    all_files = [(path, name) for name in classes for path in _files_below(folder / name)]
    examples = [(path, name) for path, name in all_files if path.suffix.lower() in suffixes]
    if any(path.suffix == ".parquet" for path, _ in all_files) and not examples:
        raise JobError("it is Parquet in partitions, whose folders' names are not read; save it as one file")
    if examples and job.label is not None:
        raise JobError("an image's label is its folder's name; remove `label`")
    if not examples:
        raise JobError(
            f"it has no folder of images; put each class's images ({', '.join(suffixes)}) in a folder of that "
            "class's name inside it, or name a file"
        )
    left_out = [path for path, _ in all_files if path.suffix.lower() in set(_UNREAD_IMAGES) - set(suffixes)]
    left_out += [path for path in folder.iterdir() if path.suffix.lower() in suffixes and path.is_file()]
    names = short_list((path.relative_to(folder) for path in left_out), 3)
    warning = f"{counted(len(left_out), 'image')} of another type or outside the classes' folders left out: {names}"
    examples = [examples[row] for row in chosen_rows(len(examples), job)]
    for path, _ in examples:
        require_bearable_size(path, path)
    paths = [str(path) for path, _ in examples]
    labels = np.array([name for _, name in examples], object)

    has_more_types = any(path.suffix.lower() in _MORE_SUFFIXES for path, _ in examples)

    def read_columns() -> dict[str, np.ndarray]:
        names = [path.relative_to(folder) for path, _ in examples]
        ids = np.array(list(map(str, names)), object)
        return {
            f":{IMAGE_PATH}": ids,
            IMAGE_PATH: ids,
            "class": labels,
            "folder": np.array([str(name.parent) for name in names], object),
        }

    def open_for(needs: ModelNeeds) -> DataSource:
        shape = _shape(job, needs)
        if not needs.is_known and (shape.size is None or job.transform or has_more_types):
            raise DependsOnModel("the images' size and layout are the model's")
        images = _decoder(shape)
        wants_files = needs.preparer is not None and needs.preparer.images is None
        if wants_files:
            height = width = 1
        else:
            height, width = shape.size or images.size_of(paths[0])
        step = batch_size(job, height * width * shape.channels, needs.batch_size)

        def read() -> Iterator[Parts]:
            batches: Iterable[np.ndarray]
            if wants_files:
                batches = (np.array(paths[start : start + step], object) for start in range(0, len(paths), step))
            else:
                batches = images.batches(paths, shape, step)
            for index, x in enumerate(batches):
                yield x, labels[index * step : (index + 1) * step], None

        return DataSource(
            read, len(paths), shape, read_columns=read_columns, classes=classes, warnings=[warning] if left_out else []
        )

    return open_for
