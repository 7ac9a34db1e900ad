"""`.npz` and `.npy`, read a batch at a time. Mapping them instead would count against `memory_limit`."""

import math
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from orchestrator.checkpoints.formats.zips import excessive_expansion
from orchestrator.config.jobs import DatasetJob
from orchestrator.core.errors import JobError, short_list
from orchestrator.evaluation.data.batch import require_equal_lengths
from orchestrator.evaluation.data.columns import room_for_spare_columns
from orchestrator.evaluation.data.source import (
    DataSource,
    DependsOnModel,
    Needs,
    Opener,
    Parts,
    batch_size,
    output_names,
)
from orchestrator.runtime.arrays import leaves, mapped

_WEIGHT_NAMES = ("weight", "sample_weight", "sample_weights")


class _Reader:
    def __init__(self, name: str, file: IO[bytes]) -> None:
        self._name, self._file = name, file
        version = np.lib.format.read_magic(file)
        read_header = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
        self.shape, self._by_column, self._dtype = read_header(file)
        if self._dtype.hasobject:
            raise DependsOnModel(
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


@dataclass(frozen=True)
class _Stack:
    """Arrays that lie side by side in one."""

    keys: tuple[str, ...]


def _keys(available: list[str], job: DatasetJob, needs: Needs) -> tuple[Any, Any, str | None]:
    """The arrays that are the inputs, the labels and the weights."""
    by_lower = {key.lower(): key for key in available}

    def find(key: Any) -> str | None:
        return str(key) if str(key) in available else by_lower.get(str(key).lower())

    def require(key: Any) -> Any:
        if isinstance(key, list):
            return _Stack(tuple(map(require, key)))
        if (found := find(key)) is None:
            raise JobError(f"it has no array {key!r}, only {short_list(available, 12)}")
        return found

    ports = [port.name.removesuffix(":0") for port in needs.inputs]
    by_output = {name: find(name) for name in output_names(job, needs) if find(name) and name not in ports}
    has_several = len(by_output) > 1 or isinstance(job.metrics, dict)
    default = by_output if by_output and (has_several or not find("y")) else find("y")
    labels = default if job.label is None else mapped(require, job.label)
    usual_weight = next(filter(None, map(find, _WEIGHT_NAMES)), None)
    weight = usual_weight if job.weight is None else require(job.weight)
    used = (*ports, *job.inputs, *job.example_columns, *_arrays_in(labels))
    if weight is None and "weights" in available and "weights" not in used:
        raise DependsOnModel(
            'its array weights may weigh the examples; if so set weight = "weights", or else rename it'
        )
    if isinstance(job.inputs, dict) and job.inputs:
        return {key: require(key) for key in job.inputs}, labels, weight
    if job.inputs and set(job.inputs) <= set(available):
        inputs = list(job.inputs)
    elif ports and all(map(find, ports)) and (len(ports) > 1 or not find("x")):
        return {name: find(name) for name in ports} if len(ports) > 1 else find(ports[0]), labels, weight
    else:
        described = [find(name) for name in job.example_columns if name not in ports]
        others = [key for key in available if key not in (*_arrays_in((labels, weight)), *described)]
        inputs = [by_lower["x"]] if "x" in by_lower else others
    if not inputs or (len(inputs) > 1 and labels is None and job.metrics and not job.inputs):
        raise DependsOnModel(
            f"it has {short_list(available, 12) or 'no arrays'}; name them x and y, or set `inputs` and `label`"
        )
    return {key: key for key in inputs} if len(inputs) > 1 else inputs[0], labels, weight


def _arrays_in(structure: Any) -> list[str]:
    return [key for leaf in leaves(structure) for key in (leaf.keys if isinstance(leaf, _Stack) else [leaf])]


@contextmanager
def _open_archive(path: Path, keys: list[str]) -> Iterator[dict[str, _Reader]]:
    with ExitStack() as stack:
        archive = stack.enter_context(zipfile.ZipFile(path))
        yield {key: _Reader(key, stack.enter_context(archive.open(f"{key}.npy"))) for key in dict.fromkeys(keys)}


@contextmanager
def _open_array(path: Path, keys: list[str]) -> Iterator[dict[str, _Reader]]:
    with path.open("rb") as file:
        yield {keys[0]: _Reader("the array", file)}


def _split_label(table: np.ndarray, label: Any) -> tuple[np.ndarray, np.ndarray]:
    columns = label if isinstance(label, list) else [label]
    if table.ndim != 2 or not all(isinstance(c, int) and -table.shape[1] <= c < table.shape[1] for c in columns):
        raise JobError(f"`label` must be the index of a column, and the array's rows have shape {table.shape[1:]}")
    return np.delete(table, label, axis=1), table[:, label]


def _source(path: Path, job: DatasetJob, available: list[str] | None, needs: Needs) -> DataSource:
    """`available` has an archive's arrays, and is None for a lone array."""
    opened = _open_array if available is None else _open_archive
    lone = {"x": "x"} if isinstance(job.inputs, dict) and job.inputs else "x"
    keys = (lone, None, None) if available is None else _keys(available, job, needs)
    with opened(path, _arrays_in(keys)) as readers:
        try:
            count = require_equal_lengths({key: next(iter(reader.shape), None) for key, reader in readers.items()})
        except JobError as error:
            raise DependsOnModel(str(error)) if isinstance(keys[0], dict) and not job.inputs else error from None
        step = batch_size(job, sum(math.prod(readers[key].shape[1:]) for key in _arrays_in(keys[0])), needs.batch_size)

    def take(readers: dict[str, _Reader]) -> Parts:
        arrays = {key: reader.take(step) for key, reader in readers.items()}
        if available is None and job.label is not None:
            return *_split_label(arrays["x"], job.label), None
        return mapped(
            lambda key: np.column_stack([arrays[k] for k in key.keys]) if isinstance(key, _Stack) else arrays[key], keys
        )

    def read() -> Iterator[Parts]:
        with opened(path, _arrays_in(keys)) as readers:
            for _ in range(0, count, step):
                yield take(readers)

    def read_columns() -> dict[str, np.ndarray]:
        by_lower = {key.lower(): key for key in available or ()}
        named = {
            name: name if name in (available or ()) else by_lower.get(name.lower()) for name in job.example_columns
        }
        found: dict[str, np.ndarray] = {}
        for name, key in ({key: key for key in available or ()} | named).items():
            is_spare = name not in named
            if key is None or (is_spare and len(found) >= room_for_spare_columns(count)):
                continue
            with suppress(JobError) if is_spare else nullcontext(), opened(path, [key]) as readers:
                shape = readers[key].shape
                if not is_spare:
                    require_equal_lengths({"the inputs": count, key: next(iter(shape), None)})
                if not is_spare or (shape[:1] == (count,) and math.prod(shape) == count):
                    found[name] = readers[key].take(count)
        return found

    advice = (
        f"set `label` to one of: {short_list(available, 12)}"
        if available and len(available) > 1
        else "save them in an .npz as `y`"
        if available
        else "set `label` to their column"
    )
    return DataSource(
        read,
        count,
        repr(keys),
        read_columns=read_columns,
        label_advice=advice,
        labels_are_inputs=keys[0] == keys[1],
    )


def opener(path: Path, job: DatasetJob) -> Opener:
    with path.open("rb") as file:
        if file.read(2) != b"PK":
            return partial(_source, path, job, None)
    with zipfile.ZipFile(path) as archive:
        if problem := excessive_expansion(archive):
            raise JobError(problem)
        names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
    return partial(_source, path, job, names)
