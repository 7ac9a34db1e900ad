"""CSV files: one example in each row."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from orchestrator.config.schema import Job
from orchestrator.errors import JobError
from orchestrator.evaluators.data.batch import Parts, Source, batch_size
from orchestrator.evaluators.data.csv_layout import Layout, Numbers, Row, find_layout, is_numeric, read_rows


def _is_row_number(layout: Layout) -> bool:
    """The unnamed first column that pandas and R write."""
    is_unnamed = layout.header is not None and layout.header[0] in ("", "Unnamed: 0")
    return is_unnamed and all(cells[0].isdecimal() for _, cells in layout.sample)


class _Table:
    def __init__(self, path: Path, job: Job) -> None:
        named = [
            name
            for name in (job.label, job.weight, *(job.features or ()))
            if isinstance(name, str) and not name.isdecimal()
        ]
        self._path, self._layout = path, find_layout(path, next(iter(named), None))
        layout = self._layout
        self._label = None if job.label is None else layout.column(job.label, "label")
        self._weight = None if job.weight is None else layout.column(job.weight, "weight")
        self._named = (
            {key: layout.column(key, "inputs") for key in job.inputs}
            if isinstance(job.inputs, dict) and "x" not in job.inputs
            else {}
        )
        others = [i for i in range(_is_row_number(layout), layout.width) if i not in (self._label, self._weight)]
        self.features = (
            list(self._named.values()) or [layout.column(name, "features") for name in job.features or ()] or others
        )
        if not self.features:
            raise JobError("it has no column besides the label")
        used = {*self.features, self._label, self._weight} - {None}
        # One odd cell among numbers is a mistake to report, not a column of text.
        self._text = {i for i in range(layout.width) if i in used and self._is_text(i)}
        self._numeric = [i for i in range(layout.width) if i in used and i not in self._text]
        if not self._named and len(self.features) > 1 and (texts := self._text & set(self.features)):
            line, cells = layout.sample[0]
            raise JobError(
                f"line {line}: {self._name(min(texts))} holds text ({cells[min(texts)]!r}); "
                "list the model's columns in `features`"
            )
        self._numbers, self.size = Numbers(), 0
        for line, cells in self._rows():
            self.size += 1
            for index in self._numeric:
                self._numbers.see(line, cells[index])
        self._numbers.decide()

    def _is_text(self, column: int) -> bool:
        cells = [cells[column] for _, cells in self._layout.sample if len(cells) > column and cells[column]]
        return sum(map(is_numeric, cells)) < len(cells) / 2

    def _name(self, column: int) -> str:
        return f"column {self._layout.header[column]!r}" if self._layout.header else f"column {column}"

    def _rows(self) -> Iterator[Row]:
        width = self._layout.width
        for line, cells in read_rows(self._path, self._layout.delimiter):
            if line < self._layout.first_line:
                continue
            if len(cells) < width or any(cells[width:]):
                hint = (
                    "; if its commas are decimal marks, separate the columns with semicolons"
                    if len(cells) > width and self._layout.delimiter == ","
                    else ""
                )
                raise JobError(f"line {line} has {len(cells)} cells, but the table has {width} columns{hint}")
            yield line, cells

    def _column(self, rows: list[Row], index: int | None) -> Any:
        if index is None or index in self._text:
            return None if index is None else np.array([cells[index] for _, cells in rows], object)
        values = []
        for line, cells in rows:
            try:
                values.append(self._numbers.read(cells[index]))
            except ValueError:
                found = f"{cells[index]!r:.40}, which is not a number" if cells[index] else "no value"
                raise JobError(f"line {line}: {self._name(index)} has {found}; correct or remove the row") from None
        return np.array(values)

    def batches(self, size: int) -> Iterator[Parts]:
        remaining = self._rows()
        while rows := list(islice(remaining, size)):
            if self._named:
                x: Any = {key: self._column(rows, index) for key, index in self._named.items()}
            else:
                x = np.stack([self._column(rows, index) for index in self.features], axis=1)
            yield x, self._column(rows, self._label), self._column(rows, self._weight)


def open_source(path: Path, job: Job) -> Source:
    try:
        table = _Table(path, job)
    except UnicodeError:
        raise JobError("it is not text in one encoding; save it as UTF-8") from None
    return Source(lambda: table.batches(batch_size(job, len(table.features))), table.size)
