"""Opens text as editors and spreadsheets save it."""

import codecs
import gzip
import io
import json
from pathlib import Path
from typing import Any, TextIO

from orchestrator.core import limits
from orchestrator.core.errors import JobError
from orchestrator.core.formatting import size

_SNIFF_BYTES = 1 << 20
# What is not Unicode is read as this. That is right for ASCII in any code page, and only a guess for the rest.
_GUESS = "cp1252"
ENCODING_ADVICE = 'save it as UTF-8, or set `encoding` to its code page, such as "cp1252" or "cp1251"'


def is_gzipped(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == b"\x1f\x8b"


def open_bytes(path: Path) -> Any:
    """Opens a file for reading, and unpacks it on the way if it is gzipped."""
    return gzip.open(path) if is_gzipped(path) else path.open("rb")


def unicode_encoding(path: Path) -> str | None:
    """Detects a file's Unicode encoding from its start. Returns None for a file that is not Unicode."""
    with open_bytes(path) as file:
        head = file.read(_SNIFF_BYTES)
    encoding = json.detect_encoding(head)
    try:
        codecs.getincrementaldecoder(encoding)().decode(head, final=len(head) < _SNIFF_BYTES)
    except UnicodeError:
        return None
    return encoding


def open_text(path: Path, code_page: str | None = None) -> TextIO:
    """Opens a text file, to be read without its BOM and with every line ending as `\\n`.

    `code_page` is used for a file that is not Unicode.
    """
    encoding = unicode_encoding(path) or code_page
    if encoding:
        return io.TextIOWrapper(open_bytes(path), encoding)
    return io.TextIOWrapper(open_bytes(path), _GUESS, "replace")


def read_lines(path: Path, key: str, code_page: str | None) -> list[str]:
    """Returns the lines of a file that the config's `key` names, without the empty ones at its end.

    Raises JobError if the file is too large, unreadable or empty.
    """
    try:
        if path.stat().st_size > limits.VOCABULARY_BYTES:
            raise JobError(f"{path} is over the limit of {size(limits.VOCABULARY_BYTES)} for `{key}`")
        with open_text(path, code_page) as file:
            lines = file.read().split("\n")
    except (OSError, UnicodeError) as error:
        raise JobError(f"cannot read {path}: {getattr(error, 'strerror', error)}; correct `{key}`") from None
    while lines and not lines[-1]:
        lines.pop()
    if not lines:
        raise JobError(f"{path} is empty; write one entry of `{key}` on each line")
    return lines
