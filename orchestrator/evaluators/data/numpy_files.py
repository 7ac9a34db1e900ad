"""`.npz` and `.npy`, read a batch at a time. Mapping them instead would count against `memory_limit`."""

import math
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from orchestrator.checkpoints.keras_archive import excessive_expansion
from orchestrator.config.schema import Job
from orchestrator.errors import JobError, short_list
from orchestrator.evaluators.data.batch import Parts, Source, batch_size, require_equal_lengths


class _Reader:
    def __init__(self, name: str, file: IO[bytes]) -> None:
        self._name, self._file = name, file
        version = np.lib.format.read_magic(file)
        read_header = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
        self.shape, self._by_column, self._dtype = read_header(file)
        if self._dtype.hasobject:
            raise JobError(
                f"{name} holds Python objects, and pickles are never loaded; save numbers or fixed-width text"
            )
        self._position, self._whole = 0, np.empty(0)

    def _read(self, shape: tuple[int, ...]) -> np.ndarray:
        content = self._file.read(wanted := math.prod(shape) * self._dtype.itemsize)
        if len(content) < wanted:
            raise JobError(f"{self._name} is cut short; save the file again")
        return np.frombuffer(content, self._dtype).reshape(shape).astype(self._dtype.newbyteorder("="), copy=False)

    def take(self, count: int) -> np.ndarray:
        start, self._position = self._position, min(self._position + count, self.shape[0])
        if not self._by_column:
            return self._read((self._position - start, *self.shape[1:]))
        # Stored by column, no row is whole before the end.
        self._whole = self._whole if start else self._read(self.shape[::-1]).T
        return np.ascontiguousarray(self._whole[start : self._position])


def _keys(available: list[str], job: Job) -> tuple[list[str], str | None, str | None]:
    by_lower = {key.lower(): key for key in available}

    def find(key: Any, default: str) -> str | None:
        found = str(key) if str(key) in available else by_lower.get(str(default if key is None else key).lower())
        if key is not None and found is None:
            raise JobError(f"it has no array {key!r}, only {short_list(available, 12)}")
        return found

    label, weight = find(job.label, "y"), find(job.weight, "weight")
    if isinstance(job.inputs, dict) and job.inputs:
        inputs = [find(key, "") or "" for key in job.inputs]
    elif job.inputs and set(job.inputs) <= set(available):
        inputs = list(job.inputs)
    else:
        inputs = [by_lower["x"]] if "x" in by_lower else [key for key in available if key not in (label, weight)]
    if not inputs or (len(inputs) > 1 and label is None and job.metrics and not job.inputs):
        raise JobError(
            f"it has {short_list(available, 12) or 'no arrays'}; name them x and y, or set `inputs` and `label`"
        )
    return inputs, label, weight


@contextmanager
def _open_archive(path: Path, job: Job) -> Iterator[tuple[dict[str, _Reader], list[str], str | None, str | None]]:
    with ExitStack() as stack:
        archive = stack.enter_context(zipfile.ZipFile(path))
        if problem := excessive_expansion(archive):
            raise JobError(problem)
        inputs, label, weight = _keys([n.removesuffix(".npy") for n in archive.namelist() if n.endswith(".npy")], job)
        keys = [*inputs, *filter(None, (label, weight))]
        yield (
            {key: _Reader(key, stack.enter_context(archive.open(f"{key}.npy"))) for key in keys},
            inputs,
            label,
            weight,
        )


@contextmanager
def _open_array(path: Path, job: Job) -> Iterator[tuple[dict[str, _Reader], list[str], str | None, str | None]]:
    with path.open("rb") as file:
        yield {"x": _Reader("the array", file)}, ["x"], None, None


def _split_label(table: np.ndarray, label: int | str) -> tuple[np.ndarray, np.ndarray]:
    if not isinstance(label, int) or table.ndim != 2 or not -table.shape[1] <= label < table.shape[1]:
        raise JobError(f"`label` must be the index of a column, and the array's rows have shape {table.shape[1:]}")
    return np.delete(table, label, axis=1), table[:, label]


def open_source(path: Path, job: Job) -> Source:
    with path.open("rb") as file:
        is_archive = file.read(2) == b"PK"
    opened = _open_archive if is_archive else _open_array
    with opened(path, job) as (readers, inputs, _, _):
        count = require_equal_lengths(
            {key: reader.shape[0] if reader.shape else None for key, reader in readers.items()}
        )
        step = batch_size(job, sum(math.prod(readers[key].shape[1:]) for key in inputs))
    is_named = len(inputs) > 1 or (isinstance(job.inputs, dict) and bool(job.inputs))

    def read() -> Iterator[Parts]:
        with opened(path, job) as (readers, inputs, label, weight):
            for _ in range(0, count, step):
                arrays: dict[Any, np.ndarray] = {key: reader.take(step) for key, reader in readers.items()}
                if not is_archive and job.label is not None:
                    yield *_split_label(arrays["x"], job.label), None
                else:
                    yield (
                        {key: arrays[key] for key in inputs} if is_named else arrays[inputs[0]],
                        arrays.get(label),
                        arrays.get(weight),
                    )

    return Source(read, count)
