"""Reads Parquet files as tables."""

from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from orchestrator.config.jobs import DatasetJob
from orchestrator.core.errors import JobError, describe
from orchestrator.evaluation.data.columns import TELLING_ROWS, as_column, may_be_wanted
from orchestrator.evaluation.data.files.tables import Column, Table, in_batches, table_source
from orchestrator.evaluation.data.source import Opener
from orchestrator.runtime.arrays import Ragged, starts_of

_CELLS_AT_ONCE = 1_000_000
_BUFFER_BYTES = 1_000_000
_ROWS_IN_A_LOOK = 50
_LONGEST_CELL_BYTES = 1_000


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


def _as_it_is(cells: Any) -> np.ndarray:
    """Converts an Arrow column to an array of numbers if all cells are numbers, and otherwise to one of objects."""
    if not cells.null_count and (pa.types.is_integer(cells.type) or pa.types.is_boolean(cells.type)):
        return cells.to_numpy()
    values = cells.to_pylist()
    if all(isinstance(value, int | float) for value in values):
        return np.array(values)
    return np.fromiter(values, object)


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
                # Converting costs much for each call, so columns of single numbers are taken several batches at once.
                are_numbers = not any(column.is_text or self.holds_lists(column.index) for column in columns)
                step = rows * max(1, _CELLS_AT_ONCE // (rows * len(columns))) if are_numbers else rows
                for chunk in file.iter_batches(step, columns=names, use_threads=False):
                    arrays = {
                        column: self._column(chunk[self.names[column.index]], column, path, first_row)
                        for column in columns
                    }
                    yield from in_batches([arrays], rows) if are_numbers else [arrays]
                    first_row += chunk.num_rows

    def may_describe_examples(self, index: int) -> bool:
        kind = self._schema.types[index]
        if pa.types.is_nested(kind):
            return False
        # It is read in small pieces, since each cell may hold a whole recording or image.
        with pq.ParquetFile(self._paths[0], buffer_size=_BUFFER_BYTES, pre_buffer=False) as file:
            pieces = file.iter_batches(_ROWS_IN_A_LOOK, columns=[self.names[index]], use_threads=False)
            first_rows = []
            for piece in islice(pieces, TELLING_ROWS // _ROWS_IN_A_LOOK):
                first_rows.append(piece[0])
                if piece.nbytes > _ROWS_IN_A_LOOK * _LONGEST_CELL_BYTES:
                    return False
        column = as_column(_as_it_is(pa.chunked_array(first_rows, kind)))
        return column is not None and may_be_wanted(column)

    def read_as_they_are(self, indices: list[int]) -> list[np.ndarray]:
        names = [self.names[index] for index in indices]
        columns: list[list[np.ndarray]] = [[] for _ in names]
        for path in self._paths:
            with pq.ParquetFile(path) as file:
                table = file.read(sorted(set(names) & set(file.schema_arrow.names)), use_threads=False)
            for name, parts in zip(names, columns, strict=True):
                parts.append(_as_it_is(table[name]) if name in table.column_names else np.full(table.num_rows, None))
        return [np.concatenate(parts) for parts in columns]


def opener(paths: list[Path], job: DatasetJob) -> Opener:
    try:
        return partial(table_source, ParquetTable(paths), job)
    except pa.ArrowException as error:
        raise JobError(f"it is no whole Parquet file; save it again: {describe(error)}") from None
