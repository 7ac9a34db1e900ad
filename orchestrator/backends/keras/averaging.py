"""Averages Keras's files by their stored arrays, so that no model is built and all else in a file stays."""

import shutil
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import h5py
import ml_dtypes
import numpy as np

from orchestrator.backends.shared import formats
from orchestrator.backends.shared.averaging import RunningMean, Tensor, cannot_average
from orchestrator.checkpoints.formats import keras_archive
from orchestrator.checkpoints.formats.keras_archive import WEIGHTS
from orchestrator.checkpoints.formats.keras_shards import read_manifest
from orchestrator.protocol.messages import CheckpointCopy


def _is_zipped(checkpoint: CheckpointCopy) -> bool:
    return checkpoint.format == formats.KERAS_ARCHIVE and checkpoint.path.is_file()


def _weight_files(checkpoint: CheckpointCopy) -> list[Path]:
    """Returns the HDF5 files of a checkpoint that is not zipped."""
    path = checkpoint.path
    if checkpoint.format == formats.KERAS_SHARDS:
        return [path.with_name(shard) for shard in read_manifest(path)[0]]
    return [path / WEIGHTS if path.is_dir() else path]


def _datasets(file: h5py.File) -> dict[str, h5py.Dataset]:
    """Returns a file's arrays by path. Raises EvaluationError for one whose values lie in another file."""
    found: dict[str, Any] = {}
    file.visititems(found.__setitem__)
    datasets = {name: each for name, each in found.items() if isinstance(each, h5py.Dataset) and each.shape is not None}
    for name, dataset in datasets.items():
        if dataset.external or dataset.is_virtual:
            raise cannot_average(f"{name} is stored in another file, which Keras never does")
    return datasets


def _is_bfloat16(dataset: h5py.Dataset) -> bool:
    """HDF5 lacks that type, so Keras stores it as pairs of bytes."""
    return dataset.dtype.kind == "V" and dataset.dtype.itemsize == 2


def _tensors(checkpoint: CheckpointCopy) -> Iterator[Tensor]:
    with ExitStack() as stack:
        sources: list[Any] = list(_weight_files(checkpoint))
        if _is_zipped(checkpoint):
            sources = [stack.enter_context(keras_archive.open_weights(checkpoint.path))]
        for source in sources:
            for name, dataset in _datasets(stack.enter_context(h5py.File(source, "r"))).items():
                value = np.asarray(dataset[()])
                if _is_bfloat16(dataset):
                    value = value.view(ml_dtypes.bfloat16).astype("float32")
                is_training_state = "optimizer" in name or "metrics" in name.split("/")
                yield Tensor(name, value, is_weight=not is_training_state)


def _assets(checkpoint: CheckpointCopy) -> dict[str, bytes]:
    """Returns the files that layers have saved beside their weights, such as vocabularies."""
    if not _is_zipped(checkpoint):
        files = filter(Path.is_file, checkpoint.path.glob("assets/**/*"))
        return {str(file.relative_to(checkpoint.path)): file.read_bytes() for file in files}
    with zipfile.ZipFile(checkpoint.path) as archive:
        return {name: archive.read(name) for name in archive.namelist() if name.startswith("assets/")}


@contextmanager
def _unzipped_weights(path: Path) -> Iterator[Path]:
    """Yields an archive's weights as a file beside it, and puts that back into the archive afterwards."""
    weights = path.with_name(f".{WEIGHTS}")
    earlier = path.rename(path.with_name(".earlier.zip"))
    with zipfile.ZipFile(earlier) as old, zipfile.ZipFile(path, "w") as new:
        with old.open(WEIGHTS) as member, weights.open("wb") as file:
            shutil.copyfileobj(member, file)
        yield weights
        for entry in old.infolist():
            if entry.filename == WEIGHTS:
                new.write(weights, WEIGHTS)
            else:
                new.writestr(entry, old.read(entry))
    shutil.copymode(earlier, path)
    earlier.unlink()
    weights.unlink()


def _overwrite(path: Path, means: dict[str, np.ndarray]) -> None:
    with h5py.File(path, "r+") as file:
        for name, dataset in _datasets(file).items():
            if name in means and _is_bfloat16(dataset):
                dataset[()] = means[name].astype(ml_dtypes.bfloat16).view(dataset.dtype)
            elif name in means:
                dataset[()] = means[name].astype(dataset.dtype, copy=False)


def average(target: CheckpointCopy, others: Iterable[CheckpointCopy]) -> None:
    """Overwrites the target's weights with the mean of its own and the others'."""
    if target.format not in (formats.KERAS_ARCHIVE, formats.KERAS_HDF5, formats.KERAS_SHARDS):
        raise cannot_average(f"their format is {target.format}; have the trainer save .keras or .weights.h5 files")
    mean = RunningMean(_tensors(target))
    for other in others:
        if _assets(other) != _assets(target):
            raise cannot_average("their vocabularies or other assets differ")
        mean.add(_tensors(other))
    means = mean.changed()
    if _is_zipped(target):
        with _unzipped_weights(target.path) as weights:
            _overwrite(weights, means)
    else:
        for path in _weight_files(target):
            _overwrite(path, means)
