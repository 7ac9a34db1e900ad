"""Works out which of a table's columns go to which of the model's inputs, and which are labels."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from orchestrator.backends.shared.inputs import Port
from orchestrator.config.jobs import DatasetJob
from orchestrator.core.errors import JobError, did_you_mean, short_list
from orchestrator.evaluation.data.columns import room_for_spare_columns
from orchestrator.evaluation.data.source import DataSource, DependsOnModel, ModelNeeds, Parts, batch_size, output_names
from orchestrator.runtime.arrays import joined, leaves, mapped, sliced


def plain_name(name: str) -> str:
    """Returns a column's name in a form that ignores case, separators and a leading `#`."""
    return re.sub(r"[\s_-]+", "_", name.lstrip("#").strip().casefold())


@dataclass(frozen=True)
class Column:
    """One column of a table, and how its cells are to be read."""

    index: int
    is_text: bool
    # A gap is NaN in a column of numbers, and empty in one of text.
    may_have_gaps: bool = False
    is_integer: bool = False


class Table(ABC):
    """A file with one example in each row."""

    names: list[str] | None
    width: int
    # The row numbers or the index that pandas and R write.
    index_columns: set[int]
    # Where the first gap that has been read is.
    first_gap: str | None = None

    @abstractmethod
    def is_text(self, index: int) -> bool:
        """Returns whether the column holds text, and not numbers."""

    def holds_lists(self, index: int) -> bool:
        return False

    @abstractmethod
    def count_rows(self, columns: frozenset[Column]) -> int:
        """Returns the number of rows, and checks what it can of these columns."""

    @abstractmethod
    def read(self, columns: frozenset[Column], rows: int) -> Iterator[dict[Column, Any]]:
        """Yields the columns' values, `rows` rows at a time."""

    @abstractmethod
    def read_as_they_are(self, indices: list[int]) -> list[np.ndarray]:
        """Returns whole columns without checking them, so that no gap or odd cell can fail."""

    @abstractmethod
    def may_describe_examples(self, index: int) -> bool:
        """Returns whether a column's first rows look like those of an id, a slice or a group."""

    def title(self, index: int) -> str:
        """Returns the column as a message names it."""
        return f"column {self.names[index]!r}" if self.names else f"column {index}"

    def find(self, name: str) -> int | None:
        """Returns the index of the column of this name, or None. An exact match is preferred to a `plain_name`."""
        names = self.names or []
        matches = [index for index, column in enumerate(names) if column == name]
        if not matches:
            matches = [index for index, column in enumerate(names) if plain_name(column) == plain_name(name)]
        if len(matches) > 1:
            raise JobError(f"its header has {name!r} twice; rename one")
        return matches[0] if matches else None

    def require(self, wanted: int | str, key: str) -> int:
        """Returns the index of a column that the job's `key` gives by name or number, or raises JobError."""
        if isinstance(wanted, str) and (found := self.find(wanted)) is not None:
            return found
        if isinstance(wanted, str) and not wanted.isdecimal():
            names = self.names or []
            have = f"its columns are {short_list(names, 12)}" if names else "it has no header; give a 0-based index"
            raise JobError(f"`{key}` names the column {wanted!r}, but {have}{did_you_mean(wanted, names)}")
        if not -self.width <= int(wanted) < self.width:
            raise JobError(f"`{key}` is column {wanted}, but the columns are 0 to {self.width - 1}")
        return int(wanted) % self.width


def in_batches(blocks: Iterable[dict[Column, np.ndarray]], rows: int) -> Iterator[dict[Column, np.ndarray]]:
    """Regroups blocks of any length into batches of `rows` rows. Only the last may be shorter."""
    rest = None
    for block in blocks:
        arrays = joined([rest, block]) if rest else block
        length = len(next(iter(arrays.values())))
        whole = length - length % rows
        for start in range(0, whole, rows):
            yield {column: array[start : start + rows] for column, array in arrays.items()}
        rest = sliced(arrays, slice(whole, None)) if whole < length else None
    if rest:
        yield rest


@dataclass(frozen=True)
class _Stack:
    """Columns that lie side by side in one array."""

    columns: tuple[Column, ...]


def _columns_in(structure: Any) -> list[Column]:
    """Returns all columns in a structure, with those inside its stacks."""
    columns: list[Column] = []
    for leaf in leaves(structure):
        columns += leaf.columns if isinstance(leaf, _Stack) else [leaf]
    return columns


def _array_for(arrays: dict[Column, Any], leaf: Column | _Stack) -> Any:
    if isinstance(leaf, _Stack):
        return np.stack([arrays[column] for column in leaf.columns], 1)
    return arrays[leaf]


def _example_columns(table: Table, job: DatasetJob) -> dict[str, int]:
    """Returns the index of each column that `id`, `slices` or `group` names and the table has."""
    return {name: index for name in job.example_columns if (index := table.find(name)) is not None}


def _labels(table: Table, job: DatasetJob, needs: ModelNeeds) -> Any:
    """Returns the labels' columns: those in `label`, or else those named as the outputs are, or else `y`."""

    def column(index: int) -> Column:
        return Column(index, table.is_text(index))

    def named(label: Any) -> Column | _Stack:
        if isinstance(label, list):
            return _Stack(tuple(column(table.require(name, "label")) for name in label))
        return column(table.require(label, "label"))

    if job.label is not None:
        return mapped(named, job.label)
    inputs = {plain_name(str(name)) for name in (*(job.features or ()), *(port.name for port in needs.inputs))}
    found = {name: table.find(name) for name in output_names(job, needs) if plain_name(name) not in inputs}
    if by_output := {name: column(index) for name, index in found.items() if index is not None}:
        return by_output
    index = table.find("y") if job.metrics_needing_labels and "y" not in inputs else None
    return None if index is None else column(index)


class _Inputs:
    """Chooses the columns for the model's inputs, among those that are not `taken` as labels or weights."""

    def __init__(self, table: Table, job: DatasetJob, needs: ModelNeeds, taken: set[int]) -> None:
        self._table = table
        self._job = job
        self._needs = needs
        self._ports = {port.name.removesuffix(":0"): port for port in needs.inputs}
        if job.features:
            self._offered = [table.require(name, "features") for name in job.features]
        else:
            free = [index for index in range(table.width) if index not in taken | table.index_columns]
            self._offered = self._without_descriptions(free)

    def _without_descriptions(self, offered: list[int]) -> list[int]:
        """Leaves out what cannot be an input. A slice of numbers may well be one, and then only `features` tells."""
        table = self._table
        job = self._job
        named = _example_columns(table, job)
        takes_text = [port.dtype for port in self._ports.values()] == ["string"]
        described = {
            index for name, index in named.items() if name in (job.id, job.group) or takes_text or table.is_text(index)
        }
        described -= set(map(table.find, self._ports))
        return [index for index in offered if index not in described]

    def _column(self, index: int, port: Port | None) -> Column:
        """Returns a column that is read as its input's type, if that is known, and otherwise as it looks."""
        is_text = port.dtype == "string" if port and port.shape is not None else self._table.is_text(index)
        return Column(index, is_text, may_have_gaps=True, is_integer=port is not None and "int" in port.dtype)

    def _takes_one_column(self, port: Port, index: int) -> bool:
        """Returns whether an input can be fed by just the column that has its name."""
        if self._table.holds_lists(index) or len(self._ports) > 1:
            return True
        return port.shape is not None and None not in port.shape[1:] and math.prod(filter(None, port.shape[1:])) == 1

    def _stack(self, indices: list[int], port: Port | None) -> Column | _Stack:
        """Returns the columns as one input. Raises DependsOnModel if text would go into an input of numbers."""
        table = self._table
        if not indices:
            raise JobError("it has no column besides the label")
        if len(indices) == 1 and table.holds_lists(indices[0]):
            return self._column(indices[0], port)
        if not self._needs.is_known and any(map(table.holds_lists, indices)):
            raise DependsOnModel("it has several columns of lists, among which only a model can choose")
        takes_text = port.dtype == "string" if port and port.shape is not None else len(indices) == 1
        texts = [] if takes_text else [index for index in indices if table.is_text(index)]
        if texts:
            advice = "remove it from `features`" if self._job.features else "list the model's columns in `features`"
            if port is None or port.shape is None:
                advice += " (or in `inputs`, if the model takes them as a dict)"
            raise DependsOnModel(
                f"{table.title(texts[0])} holds text, which cannot go into an input of numbers; {advice}, "
                "or encode it as the trainer did, in a function that `data` names"
            )
        return _Stack(tuple(self._column(index, port) for index in indices))

    def _as_configured(self) -> dict[str, Column] | None:
        """Returns the columns that the job's `inputs` names, or None if it does not name columns."""
        job = self._job
        table = self._table
        if isinstance(job.inputs, dict) and job.inputs and ("x" not in job.inputs or len(job.inputs) > 1):
            ports = {key: self._ports.get(name.removesuffix(":0")) for key, name in job.inputs.items()}
            return {key: self._column(table.require(key, "inputs"), port) for key, port in ports.items()}
        if isinstance(job.inputs, list) and len(job.inputs) > 1 and None not in map(table.find, job.inputs):
            return {name: self._column(table.require(name, "inputs"), self._ports.get(name)) for name in job.inputs}
        return None

    def _for_preparer(self) -> dict[str, Column] | None:
        """Returns the columns that the model's preparer picks, or None if it has none or that picks none."""
        table = self._table
        preparer = self._needs.preparer
        offered = {table.names[index] if table.names else str(index): index for index in self._offered}
        texts = [name for name, index in offered.items() if table.is_text(index)]
        others = [name for name in offered if name not in texts]
        names = preparer.columns(texts, others, are_listed=bool(self._job.features)) if preparer else None
        return {name: self._column(offered[name], None) for name in names} if names else None

    def _matched_by_name(self) -> dict[str, Any]:
        """Returns the column for each input that can be fed by an offered column of its own name."""
        indices = {name: self._table.find(name) for name in self._ports}
        named = {}
        for name, index in indices.items():
            port = self._ports[name]
            if index is not None and index in self._offered and self._takes_one_column(port, index):
                named[name] = self._column(index, port)
        return named

    def choose(self) -> Any:
        """Returns the inputs' columns in the structure that the model takes. Raises JobError if none fits."""
        if configured := self._as_configured() or self._for_preparer():
            return configured
        named = self._matched_by_name()
        ports = [port for name, port in self._ports.items() if name not in named]
        matched = {column.index for column in named.values()}
        others = [index for index in self._offered if index not in matched]
        if named and not ports:
            return named
        if len(self._ports) <= 1:
            return self._stack(others, next(iter(ports), None))
        if len(ports) == 1 and others and (self._job.features or _width(ports[0]) == len(others) > 1):
            return named | {ports[0].name: self._stack(others, ports[0])}
        if self._job.features and not named and len(ports) == len(others):
            return tuple(map(self._column, others, ports))
        raise JobError(
            f"the model's inputs are {short_list(self._ports, 12)}, and the table offers no column for "
            f"{short_list(port.name for port in ports)}; set `inputs` to a table from each column to its input"
        )


def _width(port: Port) -> int | None:
    return port.shape[1] if port.shape and len(port.shape) > 1 else None


def table_source(table: Table, job: DatasetJob, needs: ModelNeeds) -> DataSource:
    """Opens a table for a model's needs."""
    y = _labels(table, job, needs)
    weights = None if job.weight is None else Column(table.require(job.weight, "weight"), False)
    taken = {column.index for column in _columns_in((y, weights))}
    x = _Inputs(table, job, needs, taken).choose()
    columns = frozenset(_columns_in((x, y, weights)))
    size = table.count_rows(columns)
    step = batch_size(job, len(_columns_in(x)), needs.batch_size)

    def read() -> Iterator[Parts]:
        for arrays in table.read(columns, step):
            yield mapped(partial(_array_for, arrays), (x, y, weights))

    def read_columns() -> dict[str, np.ndarray]:
        named = _example_columns(table, job)
        names = table.names or []
        inputs = {column.index for column in _columns_in(x)}
        # The inputs come last, so they are the first to be left out if there is too little room.
        in_turn = sorted(range(len(names)), key=lambda index: index in inputs)
        spare = islice(filter(table.may_describe_examples, in_turn), room_for_spare_columns(size))
        wanted = {names[index]: index for index in spare} | named
        if not wanted:
            return {}
        return dict(zip(wanted, table.read_as_they_are(list(wanted.values())), strict=True))

    stacked = [column.index for leaf in leaves(x) if isinstance(leaf, _Stack) for column in leaf.columns]
    in_order = [table.names[index] for index in stacked] if table.names else []
    used = f" ({short_list(in_order, 12)})" if in_order else ""
    advice = "correct `features`" if job.features else "list the model's columns in `features`"
    return DataSource(
        read,
        size,
        repr((x, y)),
        columns=in_order,
        read_columns=read_columns,
        label_advice=f"set `label` to its column, one of: {short_list(table.names or range(table.width), 12)}",
        first_gap=lambda: table.first_gap,
        shape_advice=f"the input is made of {len(stacked)} columns{used}, so {advice}" if stacked else None,
    )


@dataclass(frozen=True)
class TableOpener:
    """Opens one table for each model's needs."""

    table: Table
    job: DatasetJob

    def __call__(self, needs: ModelNeeds) -> DataSource:
        return table_source(self.table, self.job, needs)


def require_same_order(columns: list[str], earlier: list[str], whose: str) -> None:
    """Raises JobError if a column is in another place than it was earlier. A column may be renamed."""
    places = {plain_name(name): place for place, name in enumerate(earlier)}
    if any(places.get(plain_name(name), place) != place for place, name in enumerate(columns)):
        raise JobError(
            f"its columns are {short_list(columns, 12)}, but {whose} {short_list(earlier, 12)}, and the model's "
            "input does not name them; set `features` to the columns in the trainer's order"
        )
