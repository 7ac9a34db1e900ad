"""Works out how a CSV file was saved: its delimiter, what stands above the data, and how numbers are written."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from orchestrator.core import limits
from orchestrator.core.errors import JobError, short_list
from orchestrator.core.files.textfiles import open_text
from orchestrator.evaluation.data.files.tables import plain_name

Row = tuple[int, list[str]]
_TEXT_COLUMNS = ("text", "sentence", "tokens")
_DELIMITERS = ("\t", ";", "|", ",", " ")
_SAMPLE_LINES = 200
_NUMERIC = re.compile(r"[-+−]?([\d.,'\s]*\d[\d.,]*(e[-+]?\d+)?|nan|inf(inity)?)", re.IGNORECASE)
_THOUSANDS = r"[-+−]?[1-9]\d{{0,2}}({0}\d{{3}})+"
_GAPS = {"", "na", "n/a", "#n/a", "<na>", "nan", "null", "none"}
_WORDS = {"true": 1.0, "false": 0.0}


class NotPlain(Exception):
    """The file has something that only a reading cell by cell can make sense of, or find the line of."""


def is_gap(cell: str) -> bool:
    return cell.lower() in _GAPS


def is_numeric(cell: str) -> bool:
    """Returns whether the cell looks like a number in any locale, or is true or false."""
    return cell.lower() in _WORDS or (len(cell) < 100 and bool(_NUMERIC.fullmatch(cell)))


def _lines(path: Path, code_page: str | None) -> Iterator[str]:
    """Yields the file's lines. Raises JobError if it is not text, or a line is too long."""
    with open_text(path, code_page) as file:
        while line := file.readline(limits.CSV_LINE_CHARACTERS):
            if "\0" in line:
                raise JobError(
                    "it is not text; data is .npz, .npy, CSV, Parquet, TFRecord, a folder of images, or a function"
                )
            if len(line) == limits.CSV_LINE_CHARACTERS:
                raise JobError(f"a line is over the limit of {limits.CSV_LINE_CHARACTERS} characters; save it as .npz")
            yield line


def _split(lines: Iterable[str], delimiter: str, *, keep_spaces: bool = False) -> Iterator[Row]:
    """Yields the cells of each row that is not blank, with its line number."""
    if delimiter == " ":
        lines = (line.strip() for line in lines)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=not keep_spaces)
    try:
        for cells in reader:
            stripped = [cell.strip() for cell in cells]
            if any(stripped):
                yield reader.line_num, cells if keep_spaces else stripped
    except csv.Error as error:
        raise JobError(f"line {reader.line_num}: {error}; check its quotes") from None


def read_rows(path: Path, code_page: str | None, delimiter: str, *, keep_spaces: bool) -> Iterator[Row]:
    """Yields each row of the file with its line number. Blank rows are left out."""
    return _split(_lines(path, code_page), delimiter, keep_spaces=keep_spaces)


def _used_width(cells: list[str]) -> int:
    """Returns the number of cells up to the last that is not empty."""
    return max(index for index, cell in enumerate(cells) if cell) + 1


def _find_delimiter(sample: list[str], known_name: str | None) -> str:
    """Returns the likeliest delimiter.

    Text may be full of other delimiters, so one that finds the header, or else splits all rows alike, is preferred.
    """
    merits = {}
    for delimiter in _DELIMITERS:
        all_rows = [cells for _, cells in _split(sample, delimiter)]
        rows = all_rows[len(all_rows) // 2 :]
        is_split = sum(len(cells) > 1 for cells in rows) > len(rows) / 2
        if is_split and (delimiter != " " or all(map(is_numeric, rows[-1]))):
            has_name = any(len(cells) > 1 and _has_name(cells, known_name) for cells in all_rows)
            # The sample may end inside a quoted cell.
            is_even = len({len(cells) for cells in rows[:-1]}) <= 1
            merits[delimiter] = has_name, is_even
    return max(merits, key=merits.__getitem__, default=",")


def _has_name(cells: list[str], name: str | None) -> bool:
    return name is not None and plain_name(name) in map(plain_name, cells)


def _is_padded(lines: list[str], delimiter: str, first_line: int) -> bool:
    """Returns whether the cells are padded with spaces.

    A writer that pads does so for numbers and names too. Pandas keeps the spaces of a text, and pads nothing.
    """
    for line, cells in _split(lines, delimiter, keep_spaces=True):
        spaced = [cell.strip() for cell in cells if cell != cell.strip()]
        if any(line < first_line or is_numeric(cell) or cell.startswith('"') for cell in spaced):
            return True
    return delimiter == " "


@dataclass(frozen=True)
class Layout:
    """How a CSV file is laid out, with a sample of its first rows of data."""

    delimiter: str
    width: int
    header: list[str] | None
    first_line: int
    # How many lines the header and any title take.
    lines_above: int
    sample: list[Row]
    # Whether spaces stand around its cells for the eye's sake, and so are no part of a text.
    is_padded: bool


def _usual_width(rows: list[Row]) -> int:
    """Returns the commonest width in the later half of the rows, which lies below any title."""
    later = Counter(_used_width(cells) for _, cells in rows[len(rows) // 2 :])
    overall = Counter(_used_width(cells) for _, cells in rows)
    return max(later, key=lambda width: (later[width], overall[width], width))


def _usual_column_name(rows: list[Row]) -> str | None:
    """Returns a name in the first row that is usual for a column, and so marks that row as the header."""
    # A table of texts may have no numbers by which to tell its data from its header.
    has_numbers = any(is_numeric(cell) for _, cells in rows for cell in cells)
    usual = _TEXT_COLUMNS if has_numbers else (*_TEXT_COLUMNS, "label", "labels")
    return next((name for name in usual if _has_name(rows[0][1], name)), None)


def _find_header_and_data(rows: list[Row], width: int, known_name: str | None) -> tuple[int | None, int]:
    """Returns the index of the header, or None if there is none, and that of the first row of data."""
    for index, (_, cells) in enumerate(rows):
        # A narrower row that holds the name is a title which mentions it.
        if _used_width(cells) >= width and _has_name(cells, known_name):
            return index, index + 1
    start = _first_data_row(rows, width, known_name)
    if start and _used_width(rows[start - 1][1]) >= width:
        return start - 1, start
    return None, start


def find_layout(path: Path, code_page: str | None, known_name: str | None) -> Layout:
    """Works out a file's layout from its first lines. Raises JobError if it has no data, or its header is unclear.

    `known_name` is a column that the header must have, which finds it even above a table of text.
    """
    lines = list(islice(_lines(path, code_page), _SAMPLE_LINES))
    delimiter = _find_delimiter(lines, known_name)
    rows = list(_split(lines, delimiter))
    if not rows:
        raise JobError("it holds no examples")
    width = _usual_width(rows)
    above, start = _find_header_and_data(rows, width, known_name or _usual_column_name(rows))
    if start == len(rows):
        raise JobError("it holds no examples")
    header = None
    if above is not None:
        _, cells = rows[above]
        header = cells[: _used_width(cells)]
    if header and header[0] == "#" and delimiter == " ":
        del header[0]
    first_line = rows[start][0]
    lines_above = rows[start - 1][0] if start else 0
    is_padded = _is_padded(lines, delimiter, first_line)
    return Layout(delimiter, len(header) if header else width, header, first_line, lines_above, rows[start:], is_padded)


def _first_data_row(rows: list[Row], width: int, known_name: str | None) -> int:
    """Returns the index of the first row that has numbers. Raises JobError if the data's start is unclear."""

    def is_data(cells: list[str]) -> bool:
        is_short_text = _used_width(cells) < width and not all(map(is_numeric, filter(None, cells)))
        return any(map(is_numeric, cells)) and not is_short_text

    start = next((index for index, (_, cells) in enumerate(rows) if is_data(cells)), None)
    if start is None and known_name:
        names = rows[0][1]
        raise JobError(
            f"the job names the column {known_name!r}, but line {rows[0][0]} has {short_list(names, 12)}; "
            "correct the name"
        )
    if start is None and len(rows) > 1:
        raise JobError(
            f"it has no numbers, so line {rows[0][0]} could be a header or data; give `label` as a column's name"
        )
    if start is None:
        return len(rows)
    line, cells = rows[start]
    counts_columns = width > 3 and cells[: width - 1] == [str(index) for index in range(width - 1)]
    if counts_columns and any("." in cell for _, later in rows[start + 1 : start + 2] for cell in later):
        raise JobError(f"line {line} could be a header of column numbers or data; remove it, or give the columns names")
    return start


class Numbers:
    """Learns from every cell whether a comma is a decimal mark, and then reads the cells."""

    def __init__(self) -> None:
        # For each mark, the first line and cell that show it to be the decimal mark.
        self._sure: dict[str, tuple[int, str]] = {}
        # The first line and cell whose comma could mark either decimals or thousands.
        self._doubtful: tuple[int, str] | None = None
        self._decimal = "."

    def see(self, line: int, cell: str) -> None:
        """Notes what one cell shows about the decimal mark."""
        if "," not in cell and ("." in self._sure or "." not in cell):
            return
        mark = max(",.", key=cell.rfind)
        if not re.fullmatch(_THOUSANDS.format(re.escape(mark)), cell):
            self._sure.setdefault(mark, (line, cell))
        elif cell.count(mark) > 1:
            self._sure.setdefault("," if mark == "." else ".", (line, cell))
        elif mark == ",":
            self._doubtful = self._doubtful or (line, cell)

    def decide(self) -> None:
        """Settles the decimal mark. Raises JobError if the cells disagree, or leave it open."""
        if len(self._sure) > 1:
            (first, one), (second, other) = self._sure.values()
            raise JobError(f"line {first} has {one!r} but line {second} has {other!r}; use one decimal mark throughout")
        if self._doubtful and not self._sure:
            line, cell = self._doubtful
            raise JobError(
                f"line {line}: the comma in {cell!r} could mark decimals or thousands; "
                "save with decimal points and no grouping"
            )
        self._decimal = next(iter(self._sure), ".")

    def read(self, cell: str) -> float:
        """Returns the cell's number. Raises ValueError if it is none."""
        if self._decimal == "." and "_" not in cell:
            try:
                return float(cell)
            except ValueError:
                pass
        if cell.lower() in _WORDS:
            return _WORDS[cell.lower()]
        whole, mark, fraction = cell.replace("−", "-").partition(self._decimal)
        if re.fullmatch(_THOUSANDS.format(r"[.,'\s]"), whole):
            whole = re.sub(r"[.,'\s]", "", whole)
        if "." in whole or "_" in cell:
            raise ValueError(cell)
        return float(f"{whole}.{fraction}" if mark else whole)
