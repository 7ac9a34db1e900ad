"""Reads CSV files as tables."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from orchestrator.config.jobs import DatasetJob
from orchestrator.config.metric_names import TEXT
from orchestrator.core.errors import JobError
from orchestrator.core.files.textfiles import ENCODING_ADVICE, is_gzipped, unicode_encoding
from orchestrator.core.usercode import is_reference
from orchestrator.evaluation.data.columns import from_cells, may_be_wanted
from orchestrator.evaluation.data.files.csv_layout import (
    Layout,
    NotPlain,
    Numbers,
    Row,
    find_layout,
    is_gap,
    is_numeric,
    read_rows,
)
from orchestrator.evaluation.data.files.tables import Column, Table, TableOpener, in_batches
from orchestrator.evaluation.data.source import DependsOnModel, Opener
from orchestrator.runtime.arrays import leaves

_FEW_ROWS = 80
_MOSTLY_DISTINCT = 0.9


def _is_row_number(layout: Layout) -> bool:
    """Returns whether the first column is the unnamed one of row numbers that pandas and R write."""
    is_unnamed = layout.header is not None and layout.header[0] in ("", "Unnamed: 0")
    return is_unnamed and all(cells[0].isdecimal() for _, cells in layout.sample)


def _known_name(job: DatasetJob) -> str | None:
    """Returns the name of a column that the job expects, by which the header can be found."""
    labels = []
    for label in leaves(job.label):
        labels += label if isinstance(label, list) else [label]
    names = (*labels, job.weight, *(job.features or ()))
    return next((name for name in names if isinstance(name, str) and not name.isdecimal()), None)


class CsvTable(Table):
    """A CSV file, whose layout is worked out from its first lines."""

    def __init__(self, path: Path, job: DatasetJob) -> None:
        self._path = path
        self._job = job
        self._layout = find_layout(path, job.encoding, _known_name(job))
        self._encoding = unicode_encoding(path) or job.encoding
        # The name of a class only has to match, and fails by itself if it is misread.
        self._scores_labels_as_text = any(e.name in TEXT or is_reference(e.name) for e in job.metric_entries)
        self.names = self._layout.header
        self.width = self._layout.width
        self.index_columns = {0} if _is_row_number(self._layout) else set()
        # By the columns of numbers that were looked at: how they are written, and how many rows there are.
        self._surveys: dict[frozenset[int], tuple[Numbers, int]] = {}
        # By the columns that were looked at: the count of rows, or None if PyArrow cannot read them.
        self._plain_rows: dict[frozenset[Column], int | None] = {}
        # What the counting has read of a file that fits the cache, so that its first reading need not parse it again.
        self._counted: dict[frozenset[Column], list[dict[Column, np.ndarray]]] = {}

    def is_text(self, index: int) -> bool:
        """Returns whether most of the column's sampled cells are words, or any is the name of a class.

        One odd cell among numbers is a mistake to report, and does not make a column of text.
        """
        cells = [cells[index] for _, cells in self._layout.sample if len(cells) > index and not is_gap(cells[index])]
        words = {cell for cell in cells if not is_numeric(cell)}
        classes = self._job.classes if isinstance(self._job.classes, list) else []
        return sum(cell in words for cell in cells) > len(cells) / 2 or not words.isdisjoint(classes)

    def _rows(self) -> Iterator[Row]:
        """Yields the rows of data. Raises JobError for one that has too few or too many cells."""
        layout = self._layout
        try:
            for line, cells in read_rows(
                self._path, self._job.encoding, layout.delimiter, keep_spaces=not layout.is_padded
            ):
                if line < layout.first_line:
                    continue
                if len(cells) < layout.width or any(cell.strip() for cell in cells[layout.width :]):
                    hint = ""
                    if len(cells) > layout.width and layout.delimiter == ",":
                        hint = "; if its commas are decimal marks, separate the columns with semicolons"
                    raise JobError(
                        f"line {line} has {len(cells)} cells, but the table has {layout.width} columns{hint}"
                    )
                yield line, cells
        except UnicodeError:
            raise _encoding_error() from None

    def _survey(self, columns: frozenset[Column]) -> tuple[Numbers, int]:
        """Reads the file once for these columns, and returns how their numbers are written and the count of rows."""
        numeric = frozenset(column.index for column in columns if not column.is_text)
        if numeric not in self._surveys:
            numbers = Numbers()
            count = 0
            in_order = sorted(numeric)
            for line, cells in self._rows():
                count += 1
                for index in in_order:
                    numbers.see(line, cells[index].strip())
            numbers.decide()
            self._surveys[numeric] = numbers, count
        return self._surveys[numeric]

    def _blocks(self, types: dict[int, str]) -> Iterator[dict[int, np.ndarray]]:
        """Yields these columns as PyArrow reads them. Raises NotPlain for a file that needs more care."""
        # Arrow takes time and memory to load, which other jobs are spared.
        from orchestrator.evaluation.data.files import csv_arrow

        if not self._encoding or self._layout.is_padded:
            raise NotPlain
        return csv_arrow.blocks(self._path, self._layout, self._encoding, types)

    def _plain_blocks(self, columns: frozenset[Column]) -> Iterator[dict[Column, np.ndarray]]:
        """Yields the columns' values in large blocks. Raises NotPlain at a gap, or at anything else that is odd."""
        types = {column.index: _arrow_type(column) for column in columns}
        if any(types[column.index] != _arrow_type(column) for column in columns):
            raise NotPlain
        for block in self._blocks(types):
            yield {column: _plain_values(block[column.index], column) for column in columns}

    def _count_plain_rows(self, columns: frozenset[Column]) -> int | None:
        """Returns the number of rows if PyArrow can read all of these columns, and otherwise None."""
        if columns not in self._plain_rows:
            may_be_kept = self._path.stat().st_size <= self._job.cache and not is_gzipped(self._path)
            blocks = []
            count = 0
            try:
                for block in self._plain_blocks(columns):
                    count += len(next(iter(block.values())))
                    if may_be_kept:
                        blocks.append(block)
            except NotPlain:
                self._plain_rows[columns] = None
            else:
                self._plain_rows[columns] = count
                self._counted = {columns: blocks}
        return self._plain_rows[columns]

    def count_rows(self, columns: frozenset[Column]) -> int:
        return self._count_plain_rows(columns) or self._survey(columns)[1]

    def _value(self, line: int, cell: str, column: Column, numbers: Numbers) -> Any:
        """Returns one cell as text or a number, or NaN for an allowed gap. Raises JobError for any other."""
        is_spelling_scored = column.is_text and (column.may_have_gaps or self._scores_labels_as_text)
        if not self._encoding and is_spelling_scored and not cell.isascii():
            raise DependsOnModel(f"it is not Unicode, and line {line} has letters beyond ASCII; {ENCODING_ADVICE}")
        if column.is_text and column.may_have_gaps:
            return cell
        cell = cell.strip()
        if not cell or (not column.is_text and is_gap(cell)):
            gap = f"line {line}: {self.title(column.index)} has {repr(cell) if cell else 'no value'}"
            if not column.may_have_gaps:
                raise JobError(f"{gap}; correct or remove the row")
            self.first_gap = self.first_gap or gap
            return np.nan
        if column.is_text:
            return cell
        try:
            if column.is_integer and cell.isdecimal() and len(cell) < 19:
                return int(cell)
            return numbers.read(cell)
        except ValueError:
            error_type = DependsOnModel if column.may_have_gaps else JobError
            raise error_type(
                f"line {line}: {self.title(column.index)} has {cell!r:.40}, which is not a number; "
                "correct or remove the row"
            ) from None

    def read(self, columns: frozenset[Column], rows: int) -> Iterator[dict[Column, Any]]:
        if self._count_plain_rows(columns):
            return in_batches(self._counted.pop(columns, []) or self._plain_blocks(columns), rows)
        return self._read_cell_by_cell(columns, rows)

    def _read_cell_by_cell(self, columns: frozenset[Column], rows: int) -> Iterator[dict[Column, Any]]:
        """Reads a file with decimal commas, padding or the like, or finds the line that is to blame."""
        numbers, _ = self._survey(columns)
        remaining = self._rows()
        while chunk := list(islice(remaining, rows)):
            yield {
                column: np.array(
                    [self._value(line, cells[column.index], column, numbers) for line, cells in chunk],
                    object if column.is_text else None,
                )
                for column in sorted(columns, key=lambda column: column.index)
            }

    def may_describe_examples(self, index: int) -> bool:
        cells = [cells[index].strip() for _, cells in self._layout.sample if len(cells) > index]
        are_fractions = not self.is_text(index) and any(mark in cell for cell in cells for mark in ".,")
        # The sample is too short to count the values, so it must have hardly any twice.
        if are_fractions and len(cells) > _FEW_ROWS and len(set(cells)) > _MOSTLY_DISTINCT * len(cells):
            return False
        return may_be_wanted(np.array(cells, str))

    def read_as_they_are(self, indices: list[int]) -> list[np.ndarray]:
        try:
            blocks = list(self._blocks(dict.fromkeys(indices, "string")))
            columns = [[cell.strip() for block in blocks for cell in block[index]] for index in indices]
        except NotPlain:
            columns = []
        # A row of nothing but delimiters is no row, and only a reading cell by cell tells.
        if not columns or not all(map(any, zip(*columns, strict=True))):
            rows = [[cells[index].strip() for index in indices] for _, cells in self._rows()]
            columns = [[row[place] for row in rows] for place in range(len(indices))]
        return [from_cells(cells) for cells in columns]


def _arrow_type(column: Column) -> str:
    if column.is_text:
        return "string"
    return "int64" if column.is_integer else "float64"


def _plain_values(values: np.ndarray, column: Column) -> np.ndarray:
    """Returns a block of a column as `read` gives it. Raises NotPlain if it has a gap or a cell that needs care."""
    if not column.is_text:
        if np.isnan(values).any():
            raise NotPlain
        return values
    stripped = [cell.strip() for cell in values]
    if not all(stripped) or any("\r" in cell or "\0" in cell for cell in values):
        raise NotPlain
    return values if column.may_have_gaps else np.array(stripped, object)


def _encoding_error() -> JobError:
    return JobError(f"it is not text in one encoding; {ENCODING_ADVICE}")


def opener(path: Path, job: DatasetJob) -> Opener:
    try:
        return TableOpener(CsvTable(path, job), job)
    except UnicodeError:
        raise _encoding_error() from None
