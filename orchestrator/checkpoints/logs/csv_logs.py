"""Reads logs that are tables: Keras's `CSVLogger`, Lightning's `metrics.csv` and Stable-Baselines3's `progress.csv`."""

import codecs
import csv
import math
import re
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import IO

from orchestrator.checkpoints.formats.base import as_step
from orchestrator.checkpoints.logs.base import (
    PIECE_BYTES,
    Bookmark,
    LoggedValue,
    NotALog,
    Piece,
    fingerprint_before,
    resume_position,
)
from orchestrator.core.formatting import size as format_size

_USUAL_NAMES = ("metrics.csv", "progress.csv")
_STEP_COLUMNS = ("step", "global_step", "time/total_timesteps")
_COUNTERS = ("epoch", "step", "global_step")
_NAMED_LIKE_A_LOG = re.compile(r"log(?!it)|history|metrics", re.IGNORECASE)
_SEPARATORS = ",;\t"
_LONGEST_HEADING = 64_000


def _cells_in(line: bytes, separator: str) -> list[str]:
    try:
        return next(csv.reader([line.decode("utf-8", "replace")], delimiter=separator))
    except csv.Error:
        return []


def _numbers_in(columns: list[str], cells: list[str]) -> dict[str, float]:
    """Returns a row's numbers by column. An empty cell, or a text such as `NA`, is no logged value."""
    numbers = {}
    for column, cell in zip(columns, cells, strict=True):
        if cell:
            try:
                numbers[column] = float(cell)
            except ValueError:
                continue
    return numbers


def _values_in(numbers: dict[str, float], step_column: str) -> Iterator[LoggedValue]:
    step = numbers.pop(step_column, math.nan)
    epoch = numbers.pop("epoch", math.nan)
    for metric, value in numbers.items():
        yield LoggedValue(metric, value, as_step(step), epoch if math.isfinite(epoch) else None)


def read_table(file: IO[bytes], name: str, size: int, bookmark: Bookmark) -> Piece:
    """Reads the next whole rows. Raises NotALog unless the file's name or its first column shows it to be a log."""
    first_bytes = file.read(_LONGEST_HEADING)
    header = first_bytes[: first_bytes.find(b"\n") + 1]
    heading = header.removeprefix(codecs.BOM_UTF8)
    separator = max(_SEPARATORS, key=lambda mark: heading.count(mark.encode()))
    columns = [column.strip() for column in _cells_in(heading, separator)]
    columns = [column.lower() if column.lower() in _COUNTERS else column for column in columns]
    file_name = PurePosixPath(name).name
    # A table of predictions may have an epoch too, but seldom first.
    counters = columns if _NAMED_LIKE_A_LOG.search(file_name) else columns[:1]
    if not columns or (file_name not in _USUAL_NAMES and set(counters).isdisjoint(_COUNTERS)):
        raise NotALog
    step_column = next((column for column in _STEP_COLUMNS if column in columns), "step")

    start = resume_position(file, bookmark)
    first_row = max(start, len(header))
    file.seek(first_row)
    content = file.read(PIECE_BYTES)
    whole_rows = content[: content.rfind(b"\n") + 1]
    is_full = len(content) == PIECE_BYTES
    piece = Piece(start, first_row + len(whole_rows), has_more=is_full and bool(whole_rows))
    piece.problem = bookmark.problem if start else None
    if is_full and not whole_rows:
        piece.problem = f"it has a line of over {format_size(PIECE_BYTES)}"
    # Each line is parsed alone, so that a stray quote spoils no other.
    for line in whole_rows.splitlines():
        cells = _cells_in(line, separator)
        if len(cells) == len(columns):
            piece.values += _values_in(_numbers_in(columns, cells), step_column)
        elif line.strip():
            piece.problem = "some of its rows do not fit its heading, and are left out"
    piece.fingerprint = fingerprint_before(file, piece.end)
    return piece
