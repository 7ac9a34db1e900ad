"""Prints tables, CSV and JSON to standard output, and messages to standard error."""

import csv
import json
import math
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from orchestrator.core.formatting import interval, printable, shortened

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
# Strings are matched too, so that the word inside one is left alone.
_NOT_JSON = re.compile(r'"(?:[^"\\]|\\.)*"|(Infinity|NaN)')
_STRICT_SPELLINGS = {"Infinity": "1e999", "NaN": "null"}


def say(message: str) -> None:
    """Prints a message to standard error, as one line without control characters."""
    print(printable(message), file=sys.stderr)


def _format_cell(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, bool | list):
        return printable(json.dumps(value, ensure_ascii=False))
    if isinstance(value, float):
        return "NaN" if math.isnan(value) else f"{value:.6g}"
    if isinstance(value, bytes):
        return value.hex()
    return printable(str(value))


def print_table(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Prints rows in aligned columns. No cell is wrapped or cut, so that the table can be searched and pasted."""
    from rich.cells import cell_len

    rows = list(rows)
    texts = [list(map(_format_cell, row)) for row in (columns, *rows)]
    widths = [max(cell_len(row[index]) for row in texts) for index in range(len(columns))]
    is_number = [any(isinstance(row[index], int | float) for row in rows) for index in range(len(columns))]
    texts.insert(1, ["-" * width for width in widths])
    for row in texts:
        cells = []
        for text, width, aligns_right in zip(row, widths, is_number, strict=True):
            padding = " " * (width - cell_len(text))
            cells.append(padding + text if aligns_right else text + padding)
        print("  ".join(cells).rstrip())


def _print_answers(rows: list[dict[str, Any]]) -> None:
    """Prints each written answer under its input and its reference, since they are too long for a table."""
    for row in rows:
        in_b = "prediction in B" in row
        texts = {
            "input": "input",
            "label": "reference",
            "prediction": "A" if in_b else "answer",
            "prediction in B": "B",
        }
        facts = [f"{name} {_format_cell(value)}" for name, value in row.items() if name not in (*texts, "is_cut")]
        print(printable(", ".join([*facts, "cut at the limit"] if row["is_cut"] else facts)))
        for name, title in texts.items():
            if name in row:
                print(f"  {title:<9}  {printable(shortened(row[name]))}")


def print_rows(title: str, rows: list[dict[str, Any]]) -> None:
    """Prints a table under a title, or nothing if there are no rows.

    The keys `low` and `high` become one column for the interval, and `small` becomes a word in an untitled column.
    """
    shown = [dict(row) for row in rows]
    for row in shown:
        if "low" in row:
            row["95% interval"] = interval(row.pop("low"), row.pop("high"))
        if "small" in row:
            row[""] = "small" if row.pop("small") else ""
    if shown:
        print(f"\n{title}\n")
        if "input" in shown[0] and "is_cut" in shown[0]:
            _print_answers(shown)
        else:
            print_table(list(shown[0]), (list(row.values()) for row in shown))


def print_csv(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Prints rows as CSV that is safe to open in a spreadsheet."""
    is_terminal = sys.stdout.isatty()

    def escape(value: Any) -> Any:
        if isinstance(value, str):
            text = printable(value) if is_terminal else value
            # A leading apostrophe keeps a spreadsheet from running text as a formula.
            return f"'{text}" if text.startswith(_FORMULA_STARTS) else text
        return value.hex() if isinstance(value, bytes) else value

    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerows(map(escape, row) for row in (columns, *rows))


def print_json(value: Any) -> None:
    """Prints strict JSON: NaN is written as null, and infinity as 1e999, which parsers read as infinity."""
    text = json.dumps(value, indent=2, default=bytes.hex)
    print(_NOT_JSON.sub(lambda match: _STRICT_SPELLINGS.get(match[1], match[0]), text))
