"""What every kind of log yields, and how a reader goes on where it left off."""

from dataclasses import dataclass, field
from typing import IO, NamedTuple

import xxhash

# This much of a log is read at a time, so that a long one keeps nothing else waiting.
PIECE_BYTES = 256_000
_FINGERPRINT_BYTES = 1024


class LoggedValue(NamedTuple):
    """One number that a trainer has logged."""

    metric: str
    value: float
    step: int | None
    epoch: float | None


@dataclass(frozen=True)
class Bookmark:
    """How far a log has been read."""

    # This counts bytes in a log that grows, and entries in one that is written anew each time.
    position: int = 0
    # A digest of what came before the position. Where that has changed, the log is read again from its start.
    fingerprint: str = ""
    # The file's name, size and time when it was last read to its end. It is empty while there is more to read.
    version: str = ""
    problem: str | None = None


@dataclass
class Piece:
    """What one reading of a log has found."""

    # If this is 0, the values replace those that were read before.
    start: int
    end: int
    values: list[LoggedValue] = field(default_factory=list)
    fingerprint: str = ""
    has_more: bool = False
    # The step at which the trainer means to end, if the log says.
    planned_step: int | None = None
    problem: str | None = None


class NotALog(Exception):
    """A file that is named like a log is some other file."""


def fingerprint_before(file: IO[bytes], position: int) -> str:
    """Returns a digest of the file's first bytes and of those just before the position."""
    length = min(position, _FINGERPRINT_BYTES)
    file.seek(0)
    first = file.read(length)
    file.seek(position - length)
    return xxhash.xxh3_64_hexdigest(first + file.read(length))


def resume_position(file: IO[bytes], bookmark: Bookmark) -> int:
    """Returns the byte at which to go on reading, which is 0 if the file has been written anew."""
    is_same = fingerprint_before(file, bookmark.position) == bookmark.fingerprint
    return bookmark.position if is_same else 0
