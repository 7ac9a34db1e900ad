"""Reads JSON Lines, and a JSON list of objects, as tables."""

import json
import re
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.json

from orchestrator.config.jobs import DatasetJob
from orchestrator.core import limits
from orchestrator.core.errors import JobError
from orchestrator.core.files.textfiles import ENCODING_ADVICE, open_text, unicode_encoding
from orchestrator.core.formatting import size
from orchestrator.evaluation.data.files.arrow_tables import LoadedTable
from orchestrator.evaluation.data.files.tables import TableOpener
from orchestrator.evaluation.data.source import Opener

_HOW_TO_SAVE = 'write one object for each example, as pandas does with to_json(orient="records", lines=True)'


class _JsonTable(LoadedTable):
    """The objects of a JSON file, each of which is known by its line or by its place in the list."""

    # An object that lacks a text is far more likely a mistake than an empty text.
    fills_missing_texts = False

    def __init__(self, table: Any, unit: str, numbers: list[int]) -> None:
        super().__init__(table)
        self._unit = unit
        self._numbers = numbers

    def place_of(self, row: int, file: str) -> str:
        return f"{self._unit} {self._numbers[row]}"


def _read_text(path: Path, code_page: str | None) -> str:
    if not (code_page or unicode_encoding(path)):
        raise JobError(f"it is not Unicode; {ENCODING_ADVICE}")
    try:
        with open_text(path, code_page) as file:
            text = file.read(limits.JSON_CHARACTERS + 1)
    except UnicodeError:
        raise JobError(f"it is not text in one encoding; {ENCODING_ADVICE}") from None
    if len(text) > limits.JSON_CHARACTERS:
        raise JobError(f"it is over the limit of {size(limits.JSON_CHARACTERS)} for JSON; save it as Parquet")
    return text


def _items_of_list(text: str) -> dict[int, str]:
    """Returns each item of a JSON list as a line of its own, by its number from 1."""
    try:
        return {number: json.dumps(item) for number, item in enumerate(json.loads(text), start=1)}
    except json.JSONDecodeError as error:
        raise JobError(f"line {error.lineno} is not valid JSON: {error.msg}; correct it, or {_HOW_TO_SAVE}") from None


def _bad_line_error(lines: dict[int, str], unit: str, error: Exception) -> JobError:
    """Returns an error that names the first line which is no object, or else the one that Arrow names."""
    for number, line in lines.items():
        try:
            constants: list[str] = []
            is_object = isinstance(json.loads(line, parse_constant=constants.append), dict)
        except json.JSONDecodeError as problem:
            return JobError(f"{unit} {number} is not valid JSON: {problem.msg}; correct it, or {_HOW_TO_SAVE}")
        if constants:
            return JobError(f"{unit} {number} has {constants[0]}, which is not JSON; write null for a missing value")
        if not is_object:
            return JobError(f"{unit} {number} is not an object; {_HOW_TO_SAVE}")
    cause, _, row = str(error).removeprefix("JSON parse error: ").rpartition(" in row ")
    if row.isdecimal() and int(row) < len(lines):
        return JobError(f"{unit} {list(lines)[int(row)]}: {cause}; give each field the same type in every example")
    return JobError(f"it cannot be read as a table: {error}; {_HOW_TO_SAVE}")


def _without_dates(kind: Any) -> Any:
    """Returns an Arrow type with text in place of each timestamp."""
    if pa.types.is_struct(kind):
        return pa.struct([each.with_type(_without_dates(each.type)) for each in kind])
    if pa.types.is_list(kind):
        return pa.list_(_without_dates(kind.value_type))
    return pa.string() if pa.types.is_timestamp(kind) else kind


def _parse(lines: dict[int, str], unit: str) -> Any:
    content = b"\n".join(map(str.encode, lines.values()))
    # In one block, the types are taken from all the rows, and an error counts the rows from the start.
    reading = pyarrow.json.ReadOptions(block_size=len(content) + 1, use_threads=False)
    try:
        table = pyarrow.json.read_json(pa.BufferReader(content), reading)
        schema = pa.schema([each.with_type(_without_dates(each.type)) for each in table.schema])
        if schema != table.schema:
            # Arrow takes a text that looks like a date for one, which would change how it reads.
            parsing = pyarrow.json.ParseOptions(explicit_schema=schema)
            table = pyarrow.json.read_json(pa.BufferReader(content), reading, parsing)
    except pa.ArrowException as error:
        raise _bad_line_error(lines, unit, error) from None
    if table.num_rows != len(lines):
        raise _bad_line_error(lines, unit, ValueError("it has not one object on each line"))
    return table


def opener(path: Path, job: DatasetJob) -> Opener:
    text = _read_text(path, job.encoding)
    if re.match(r"\s*\[", text):
        unit = "item"
        lines = _items_of_list(text)
    else:
        unit = "line"
        lines = {number: line for number, line in enumerate(text.split("\n"), start=1) if line.strip()}
    del text  # It may be large.
    if not lines:
        raise JobError("it holds no examples")
    table = _parse(lines, unit)
    is_one_document = unit == "line" and len(lines) == 1 and all(map(pa.types.is_nested, table.schema.types))
    if is_one_document and ".jsonl" not in path.suffixes:
        raise JobError(f"it is one object, and not a list of examples; {_HOW_TO_SAVE}")
    return TableOpener(_JsonTable(table, unit, list(lines)), job)
