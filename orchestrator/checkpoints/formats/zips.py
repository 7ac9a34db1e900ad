"""What the formats that are zip archives share."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

from orchestrator.checkpoints.formats.base import Incomplete
from orchestrator.checkpoints.sources.base import SourcePath
from orchestrator.core import limits
from orchestrator.core.formatting import size

MAGIC = b"PK\x03\x04"
LOCAL_HEADER = 30
ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError, ValueError)
_LONGEST_NAME = 300


def first_member(path: SourcePath) -> str | None:
    """Returns the name of a zip's first member, or None for a file that is no zip.

    The name shows even while the archive is being written.
    """
    head = path.read_bytes(LOCAL_HEADER + _LONGEST_NAME)
    if not head.startswith(MAGIC):
        return None
    name_length = int.from_bytes(head[LOCAL_HEADER - 4 : LOCAL_HEADER - 2], "little")
    return head[LOCAL_HEADER : LOCAL_HEADER + name_length].decode(errors="replace")


def excessive_expansion(archive: zipfile.ZipFile) -> str | None:
    """Returns a message if an archive would expand past the limits, and otherwise None."""
    expanded = sum(member.file_size for member in archive.infolist())
    packed = sum(member.compress_size for member in archive.infolist())
    if expanded > limits.ARCHIVE_BYTES and expanded > limits.ARCHIVE_RATIO * packed:
        return (
            f"it would expand from {size(packed)} to {size(expanded)}, and the limit is "
            f"{limits.ARCHIVE_RATIO} times; save it without compression"
        )
    return None


@contextmanager
def open_whole(path: SourcePath) -> Iterator[zipfile.ZipFile]:
    """Opens a zip archive. Raises Incomplete if it is cut short, is damaged or would expand too far."""
    try:
        with path.open() as file, zipfile.ZipFile(file) as archive:
            # Where a member is itself a zip, a file that is cut just after it seems to be that one.
            if all(member.header_offset for member in archive.infolist()):
                raise Incomplete("the zip archive is cut short")
            if problem := excessive_expansion(archive):
                raise Incomplete(problem)
            yield archive
    except ERRORS as error:
        raise Incomplete(f"the zip archive is cut short or damaged ({error})") from None


def verify(path: SourcePath) -> None:
    """Raises Incomplete if a member's checksum does not match.

    An archive whose checksums are all 0 passes, since PyTorch can be told to write it so.
    """
    try:
        with path.open() as file, zipfile.ZipFile(file) as archive:
            damaged = archive.testzip() if any(member.CRC for member in archive.infolist()) else None
    except ERRORS as error:
        damaged = f"the archive ({error})"
    if damaged:
        raise Incomplete(f"the checksum of {damaged} does not match")
