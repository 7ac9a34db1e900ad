"""Reads `.npz` and `.npy` a batch at a time. Mapping them instead would count against `memory_limit`."""

import math
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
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
    ModelNeeds,
    Opener,
    Parts,
    batch_size,
    output_names,
)
from orchestrator.runtime.arrays import leaves, mapped

_WEIGHT_NAMES = ("weight", "sample_weight", "sample_weights")


class _Reader:
    """Reads one stored array from its first row to its last."""

    def __init__(self, name: str, file: IO[bytes]) -> None:
        self._name = name
        self._file = file
        version = np.lib.format.read_magic(file)
        read_header = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
        self.shape, self._by_column, self._dtype = read_header(file)
        if self._dtype.hasobject:
            raise DependsOnModel(
                f"{name} holds Python objects, and pickles are never loaded; save numbers or fixed-width text"
            )
        self._position = 0
        self._whole = np.empty(0)

    def _read(self, shape: tuple[int, ...]) -> np.ndarray:
        wanted = math.prod(shape) * self._dtype.itemsize
        content = self._file.read(wanted)
        if len(content) < wanted:
            raise JobError(f"{self._name} is cut short; save the file again")
        return np.frombuffer(content, self._dtype).reshape(shape).astype(self._dtype.newbyteorder("="), copy=False)

    def take(self, count: int) -> np.ndarray:
        """Returns the next `count` rows, or as many as are left."""
        start = self._position
        self._position = min(start + count, self.shape[0])
        if not self._by_column:
            return self._read((self._position - start, *self.shape[1:]))
        # If the array is stored by column, no row is whole before the end, so all of it is read at first.
        if not start:
            self._whole = self._read(self.shape[::-1]).T
        return np.ascontiguousarray(self._whole[start : self._position])


@dataclass(frozen=True)
class _Stack:
    """Arrays that lie side by side in one."""

    keys: tuple[str, ...]


class _Keys:
    """Works out which of an archive's arrays are the inputs, the labels and the weights."""

    def __init__(self, available: list[str], job: DatasetJob, needs: ModelNeeds) -> None:
        self._available = available
        self._by_lower = {key.lower(): key for key in available}
        self._job = job
        self._needs = needs
        self._ports = [port.name.removesuffix(":0") for port in needs.inputs]

    def choose(self) -> tuple[Any, Any, str | None]:
        """Returns the keys of the inputs, the labels and the weights, in the structure that a batch has."""
        labels = self._labels()
        weight = self._weight(labels)
        return self._inputs(labels, weight), labels, weight

    def _find(self, key: Any) -> str | None:
        """Returns the array of this name, or else one whose name differs only in case."""
        return str(key) if str(key) in self._available else self._by_lower.get(str(key).lower())

    def _require(self, key: Any) -> Any:
        """Returns the array of this name, or a stack for a list of names. Raises JobError if one is missing."""
        if isinstance(key, list):
            return _Stack(tuple(map(self._require, key)))
        found = self._find(key)
        if found is None:
            raise JobError(f"it has no array {key!r}, only {short_list(self._available, 12)}")
        return found

    def _labels(self) -> Any:
        job = self._job
        names = [name for name in output_names(job, self._needs) if self._find(name) and name not in self._ports]
        if job.label is not None:
            return mapped(self._require, job.label)
        has_several = len(names) > 1 or isinstance(job.metrics, dict)
        if names and (has_several or not self._find("y")):
            return {name: self._find(name) for name in names}
        return self._find("y")

    def _weight(self, labels: Any) -> str | None:
        job = self._job
        if job.weight is not None:
            return self._require(job.weight)
        for name in _WEIGHT_NAMES:
            if found := self._find(name):
                return found
        used = (*self._ports, *job.inputs, *job.example_columns, *_arrays_in(labels))
        if "weights" in self._available and "weights" not in used:
            raise DependsOnModel(
                'its array weights may weigh the examples; if so set weight = "weights", or else rename it'
            )
        return None

    def _inputs(self, labels: Any, weight: str | None) -> Any:
        job = self._job
        ports = self._ports
        if isinstance(job.inputs, dict) and job.inputs:
            return {key: self._require(key) for key in job.inputs}
        if job.inputs and set(job.inputs) <= set(self._available):
            inputs = list(job.inputs)
        elif len(ports) > 1 and all(map(self._find, ports)):
            return {name: self._find(name) for name in ports}
        elif len(ports) == 1 and self._find(ports[0]) and not self._find("x"):
            return self._find(ports[0])
        elif "x" in self._by_lower:
            inputs = [self._by_lower["x"]]
        else:
            described = [self._find(name) for name in job.example_columns if name not in ports]
            taken = (*_arrays_in((labels, weight)), *described)
            inputs = [key for key in self._available if key not in taken]
        if not inputs or (len(inputs) > 1 and labels is None and job.metrics and not job.inputs):
            raise DependsOnModel(
                f"it has {short_list(self._available, 12) or 'no arrays'}; "
                "name them x and y, or set `inputs` and `label`"
            )
        return {key: key for key in inputs} if len(inputs) > 1 else inputs[0]


def _array_for(arrays: dict[str, np.ndarray], key: str | _Stack) -> np.ndarray:
    if isinstance(key, _Stack):
        return np.column_stack([arrays[name] for name in key.keys])
    return arrays[key]


def _arrays_in(structure: Any) -> list[str]:
    """Returns the keys of all arrays in a structure, with those inside its stacks."""
    keys: list[str] = []
    for leaf in leaves(structure):
        keys += leaf.keys if isinstance(leaf, _Stack) else [leaf]
    return keys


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
    """Splits a lone array into its inputs and the columns that `label` gives by index."""
    columns = label if isinstance(label, list) else [label]
    if table.ndim != 2 or not all(isinstance(c, int) and -table.shape[1] <= c < table.shape[1] for c in columns):
        raise JobError(f"`label` must be the index of a column, and the array's rows have shape {table.shape[1:]}")
    return np.delete(table, label, axis=1), table[:, label]


def _read_columns(path: Path, job: DatasetJob, available: list[str], count: int) -> dict[str, np.ndarray]:
    """Reads the arrays that the job names as columns, and some others that have one value for each example."""
    by_lower = {key.lower(): key for key in available}
    named = {name: name if name in available else by_lower.get(name.lower()) for name in job.example_columns}
    columns: dict[str, np.ndarray] = {}
    for name, key in ({key: key for key in available} | named).items():
        if key is None:
            continue
        if name in named:
            with _open_archive(path, [key]) as readers:
                require_equal_lengths({"the inputs": count, key: next(iter(readers[key].shape), None)})
                columns[name] = readers[key].take(count)
        elif len(columns) < room_for_spare_columns(count):
            with suppress(JobError), _open_archive(path, [key]) as readers:
                shape = readers[key].shape
                if shape[:1] == (count,) and math.prod(shape) == count:
                    columns[name] = readers[key].take(count)
    return columns


def _label_advice(available: list[str] | None) -> str:
    if not available:
        return "set `label` to their column"
    if len(available) == 1:
        return "save them in an .npz as `y`"
    return f"set `label` to one of: {short_list(available, 12)}"


def _source(path: Path, job: DatasetJob, available: list[str] | None, needs: ModelNeeds) -> DataSource:
    """Opens the file for a model's needs. `available` lists an archive's arrays, and is None for a lone array."""
    opened = _open_array if available is None else _open_archive
    lone = {"x": "x"} if isinstance(job.inputs, dict) and job.inputs else "x"
    keys = (lone, None, None) if available is None else _Keys(available, job, needs).choose()
    with opened(path, _arrays_in(keys)) as readers:
        try:
            count = require_equal_lengths({key: next(iter(reader.shape), None) for key, reader in readers.items()})
        except JobError as error:
            # A model may pick only some of the arrays that we took for its inputs.
            if isinstance(keys[0], dict) and not job.inputs:
                raise DependsOnModel(str(error)) from None
            raise error from None
        values_per_example = sum(math.prod(readers[key].shape[1:]) for key in _arrays_in(keys[0]))
        step = batch_size(job, values_per_example, needs.batch_size)

    def take(readers: dict[str, _Reader]) -> Parts:
        arrays = {key: reader.take(step) for key, reader in readers.items()}
        if available is None and job.label is not None:
            return *_split_label(arrays["x"], job.label), None
        return mapped(partial(_array_for, arrays), keys)

    def read() -> Iterator[Parts]:
        with opened(path, _arrays_in(keys)) as readers:
            for _ in range(0, count, step):
                yield take(readers)

    return DataSource(
        read,
        count,
        repr(keys),
        read_columns=partial(_read_columns, path, job, available or [], count),
        label_advice=_label_advice(available),
        labels_are_inputs=keys[0] == keys[1],
    )


def opener(path: Path, job: DatasetJob) -> Opener:
    """Returns the opener for an array or an archive. Raises JobError if an archive would expand too far."""
    with path.open("rb") as file:
        if file.read(2) != b"PK":
            return partial(_source, path, job, None)
    with zipfile.ZipFile(path) as archive:
        if problem := excessive_expansion(archive):
            raise JobError(problem)
        names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
    return partial(_source, path, job, names)
