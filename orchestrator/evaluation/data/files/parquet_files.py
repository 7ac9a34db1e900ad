"""Reads Parquet files as tables."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from orchestrator.config.jobs import DatasetJob
from orchestrator.core.errors import JobError, describe
from orchestrator.evaluation.data.files.tables import Column, Table, table_source
from orchestrator.evaluation.data.source import Opener
from orchestrator.runtime.arrays import Ragged, starts_of


def _is_list(kind: Any) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def _is_text(kind: Any) -> bool:
    """Returns whether an Arrow type holds anything but numbers, looking inside lists and dictionaries."""
    if _is_list(kind) or pa.types.is_dictionary(kind):
        return _is_text(kind.value_type)
    checks = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal, pa.types.is_null)
    return not any(check(kind) for check in checks)


def _as_array(cells: Any, as_text: bool) -> Any:
    """Converts an Arrow column to a dense array, or to a ragged one if its lists differ in length."""
    if pa.types.is_dictionary(cells.type):
        cells = cells.dictionary_decode()
    if pa.types.is_struct(cells.type) and cells.type.get_field_index("bytes") >= 0:
        cells = cells.field("bytes")  # An image, as Hugging Face's `datasets` stores it.
    if _is_list(cells.type):
        lengths = cells.value_lengths().fill_null(0).to_numpy()
        ragged = Ragged(_as_array(cells.flatten(), as_text), starts_of(lengths))
        return ragged.dense() if len(set(lengths)) == 1 and not isinstance(ragged.values, Ragged) else ragged
    if as_text:
        is_bytes = pa.types.is_binary(cells.type) or pa.types.is_large_binary(cells.type)
        if not is_bytes:
            cells = cells.cast(pa.string())
        return cells.fill_null("").to_numpy(zero_copy_only=False)
    if cells.null_count or pa.types.is_decimal(cells.type) or _is_text(cells.type):
        cells = cells.cast(pa.float64(), safe=False)
    return cells.to_numpy(zero_copy_only=False)


def _from_values(cells: list[Any]) -> np.ndarray:
    """Returns an array of numbers if all cells are numbers, and otherwise one of objects."""
    if all(isinstance(cell, int | float) for cell in cells):
        return np.array(cells)
    return np.fromiter(cells, object)


class ParquetTable(Table):
    """One or more Parquet files, all read by the first one's column names."""

    names: list[str]

    def __init__(self, paths: list[Path]) -> None:
        self._paths = paths
        self._schema = pq.read_schema(paths[0])
        self.names = self._schema.names
        self.width = len(self.names)
        indices = (self._schema.pandas_metadata or {}).get("index_columns", [])
        self.index_columns = {self.names.index(name) for name in indices if name in self.names}

    def is_text(self, index: int) -> bool:
        return _is_text(self._schema.types[index])

    def holds_lists(self, index: int) -> bool:
        return _is_list(self._schema.types[index])

    def count_rows(self, columns: frozenset[Column]) -> int:
        return sum(pq.read_metadata(path).num_rows for path in self._paths)

    def _column(self, cells: Any, column: Column, path: Path, first_row: int) -> Any:
        """Converts one chunk of a column, and notes its first gap. Raises JobError if it may have none."""
        is_gap = cells.is_null(nan_is_null=True).to_numpy(zero_copy_only=False)
        if is_gap.any() and not (column.is_text and column.may_have_gaps):
            place = f"row {first_row + is_gap.argmax()} (from 0)"
            if len(self._paths) > 1:
                place += f" of {path.name}"
            gap = f"{place}: {self.title(column.index)} has no value"
            if not column.may_have_gaps:
                raise JobError(f"{gap}; correct or remove the row")
            self.first_gap = self.first_gap or gap
        try:
            return _as_array(cells, column.is_text)
        except pa.ArrowException as error:
            wanted = "text" if column.is_text else "numbers"
            raise JobError(f"{self.title(column.index)} does not hold {wanted}: {describe(error)}") from None

    def read(self, columns: frozenset[Column], rows: int) -> Iterator[dict[Column, Any]]:
        names = sorted({self.names[column.index] for column in columns})
        for path in self._paths:
            with pq.ParquetFile(path) as file:
                if missing := set(names) - set(file.schema_arrow.names):
                    raise JobError(f"{path.name} has no column {min(missing)!r}, which {self._paths[0].name} has")
                first_row = 0
                for chunk in file.iter_batches(rows, columns=names, use_threads=False):
                    yield {
                        column: self._column(chunk[self.names[column.index]], column, path, first_row)
                        for column in columns
                    }
                    first_row += chunk.num_rows

    def read_as_they_are(self, indices: list[int]) -> list[np.ndarray]:
        names = [self.names[index] for index in indices]
        columns: list[list[Any]] = [[] for _ in names]
        for path in self._paths:
            with pq.ParquetFile(path) as file:
                table = file.read(sorted(set(names) & set(file.schema_arrow.names)), use_threads=False)
            for name, cells in zip(names, columns, strict=True):
                cells.extend(table[name].to_pylist() if name in table.column_names else [None] * table.num_rows)
        return [_from_values(cells) for cells in columns]


def opener(paths: list[Path], job: DatasetJob) -> Opener:
    try:
        return partial(table_source, ParquetTable(paths), job)
    except pa.ArrowException as error:
        raise JobError(f"it is no whole Parquet file; save it again: {describe(error)}") from None
