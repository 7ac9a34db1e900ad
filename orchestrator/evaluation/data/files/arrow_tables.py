"""Reads tables through PyArrow, whatever files they lie in."""

import json
from abc import abstractmethod
from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from orchestrator.core.errors import JobError, describe
from orchestrator.evaluation.data.columns import TELLING_ROWS, as_column, may_be_wanted
from orchestrator.evaluation.data.files.tables import Column, Table, in_batches
from orchestrator.runtime.arrays import Ragged, Structured, starts_of

_CELLS_AT_ONCE = 1_000_000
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


def _holds_objects(kind: Any) -> bool:
    """Returns whether an Arrow type holds objects with named fields, as a conversation's messages are."""
    return _holds_objects(kind.value_type) if _is_list(kind) else pa.types.is_struct(kind)


def _without_nulls(value: Any) -> Any:
    """Drops the fields that Arrow has given an object only because other objects have them."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _as_array(cells: Any, as_text: bool) -> Any:
    """Converts an Arrow column to a dense array, or to a ragged one if its lists differ in length."""
    if pa.types.is_dictionary(cells.type):
        cells = cells.dictionary_decode()
    if pa.types.is_struct(cells.type) and cells.type.get_field_index("bytes") >= 0:
        cells = cells.field("bytes")  # An image, as Hugging Face's `datasets` stores it.
    if _holds_objects(cells.type):
        texts = (json.dumps(_without_nulls(cell), ensure_ascii=False, default=str) for cell in cells.to_pylist())
        return np.fromiter(map(Structured, texts), object)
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
        return cells.to_numpy(zero_copy_only=False)
    values = cells.to_pylist()
    if all(isinstance(value, int | float) for value in values):
        return np.array(values)
    return np.fromiter(values, object)


def _is_object_of_texts(kind: Any) -> bool:
    return pa.types.is_struct(kind) and all(pa.types.is_string(each.type) for each in kind) and kind.num_fields > 0


class Chunk(NamedTuple):
    """Some rows of a table, with the number of the first in its file."""

    rows: Any
    first_row: int
    # This names the file, where a table has several.
    file: str = ""


class ArrowTable(Table):
    """A table with an Arrow schema. An object of texts, such as a translation, is a column for each of its fields."""

    names: list[str]
    # Whether a missing text counts as an empty one.
    fills_missing_texts = True

    def __init__(self, schema: Any) -> None:
        # These have, for each column, its name in the schema with the field in that, and its type.
        self._places: list[tuple[str, str | None]] = []
        self._types = []
        for each in schema:
            fields = list(each.type) if _is_object_of_texts(each.type) else []
            self._places += [(each.name, field.name) for field in fields] or [(each.name, None)]
            self._types += [field.type for field in fields] or [each.type]
        self.names = [f"{name}.{field}" if field else name for name, field in self._places]
        self.width = len(self.names)
        indices = (schema.pandas_metadata or {}).get("index_columns", [])
        self.index_columns = {self.names.index(name) for name in indices if name in self.names}

    @abstractmethod
    def chunks(self, names: list[str], rows: int, *, may_lack: bool = False) -> Generator[Chunk, None, None]:
        """Yields these columns of the schema, up to so many rows at a time.

        Raises JobError if a file lacks one, unless `may_lack` is set.
        """

    def place_of(self, row: int, file: str) -> str:
        """Returns a row as a message names it."""
        return f"row {row} (from 0)" + (f" of {file}" if file else "")

    def is_text(self, index: int) -> bool:
        return _is_text(self._types[index])

    def holds_lists(self, index: int) -> bool:
        return _is_list(self._types[index])

    def _stored_names(self, indices: list[int]) -> list[str]:
        return sorted({self._places[index][0] for index in indices})

    def _cells(self, chunk: Chunk, index: int) -> Any:
        name, field = self._places[index]
        if name not in chunk.rows.schema.names:
            return pa.nulls(chunk.rows.num_rows)
        return chunk.rows[name].field(field) if field else chunk.rows[name]

    def _column(self, chunk: Chunk, column: Column) -> Any:
        """Converts one chunk of a column, and notes its first gap. Raises JobError if it may have none."""
        cells = self._cells(chunk, column.index)
        is_gap = cells.is_null(nan_is_null=True).to_numpy(zero_copy_only=False)
        is_filled = column.is_text and self.fills_missing_texts and not self.holds_lists(column.index)
        if is_gap.any() and not (is_filled and column.may_have_gaps):
            place = self.place_of(chunk.first_row + is_gap.argmax(), chunk.file)
            gap = f"{place}: {self.title(column.index)} has no value"
            if column.is_text or not column.may_have_gaps:
                raise JobError(f"{gap}; correct or remove the row")
            self.first_gap = self.first_gap or gap
        try:
            return _as_array(cells, column.is_text)
        except pa.ArrowException as error:
            wanted = "text" if column.is_text else "numbers"
            raise JobError(f"{self.title(column.index)} does not hold {wanted}: {describe(error)}") from None

    def read(self, columns: frozenset[Column], rows: int) -> Iterator[dict[Column, Any]]:
        # Converting costs much for each call, so columns of single numbers are taken several batches at once.
        are_numbers = not any(column.is_text or self.holds_lists(column.index) for column in columns)
        step = rows * max(1, _CELLS_AT_ONCE // (rows * len(columns))) if are_numbers else rows
        for chunk in self.chunks(self._stored_names([column.index for column in columns]), step):
            arrays = {column: self._column(chunk, column) for column in columns}
            yield from in_batches([arrays], rows) if are_numbers else [arrays]

    def may_describe_examples(self, index: int) -> bool:
        if pa.types.is_nested(self._types[index]):
            return False
        first_rows = []
        # It is read in small pieces, since each cell may hold a whole recording or image.
        with closing(self.chunks(self._stored_names([index]), _ROWS_IN_A_LOOK, may_lack=True)) as chunks:
            for chunk in islice(chunks, TELLING_ROWS // _ROWS_IN_A_LOOK):
                cells = self._cells(chunk, index)
                if cells.nbytes > _ROWS_IN_A_LOOK * _LONGEST_CELL_BYTES:
                    return False
                first_rows.append(_as_it_is(cells))
        column = as_column(np.concatenate(first_rows)) if first_rows else None
        return column is not None and may_be_wanted(column)

    def read_as_they_are(self, indices: list[int]) -> list[np.ndarray]:
        columns: list[list[np.ndarray]] = [[] for _ in indices]
        for chunk in self.chunks(self._stored_names(indices), _CELLS_AT_ONCE, may_lack=True):
            for index, parts in zip(indices, columns, strict=True):
                parts.append(_as_it_is(self._cells(chunk, index)))
        return [np.concatenate(parts) if parts else np.zeros(0) for parts in columns]


class LoadedTable(ArrowTable):
    """An Arrow table that is in memory, or mapped into it."""

    def __init__(self, table: Any) -> None:
        super().__init__(table.schema)
        self._table = table

    def count_rows(self, columns: frozenset[Column]) -> int:
        return self._table.num_rows

    def chunks(self, names: list[str], rows: int, *, may_lack: bool = False) -> Generator[Chunk, None, None]:
        chosen = self._table.select(names)
        for first_row in range(0, chosen.num_rows, rows):
            (piece,) = chosen.slice(first_row, rows).combine_chunks().to_batches()
            yield Chunk(piece, first_row)
