"""Reads the scalars in TensorBoard's event files."""

import struct
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import IO, Any

import google_crc32c

from orchestrator.checkpoints.logs.base import (
    PIECE_BYTES,
    Bookmark,
    LoggedValue,
    Piece,
    fingerprint_before,
    resume_position,
)
from orchestrator.checkpoints.parsers.wire import masked

# A record is its length, that length's checksum, its content, and the content's checksum.
_HEADER = struct.Struct("<QI")
_CHECKSUM_BYTES = 4
# A longer record holds a graph or pictures, and is passed over without being read.
_LONGEST_RECORD = 1_000_000
# Keras logs into these folders, and there the step of a tag that starts with `epoch_` counts epochs.
_KERAS_FOLDERS = ("train", "validation")


def _checksum(content: bytes) -> int:
    return masked(google_crc32c.value(content))


def _scalars(summary: Any) -> Iterator[tuple[str, float]]:
    """Yields the tag and the value of each scalar in a summary."""
    for entry in summary.value:
        form = entry.WhichOneof("value")
        if form == "simple_value":
            yield entry.tag, entry.simple_value
        elif form == "tensor" and entry.metadata.plugin_data.plugin_name in ("", "scalars"):
            from tensorboard.util.tensor_util import make_ndarray

            array = make_ndarray(entry.tensor) if not entry.tensor.tensor_shape.dim else None
            if array is not None and array.dtype.kind in "fiu":
                yield entry.tag, float(array)


def _values_in(record: bytes, *, may_count_epochs: bool) -> Iterator[LoggedValue]:
    from tensorboard.compat.proto.event_pb2 import Event

    event = Event.FromString(record)
    for tag, value in _scalars(event.summary):
        counts_epochs = may_count_epochs and tag.startswith("epoch_")
        yield LoggedValue(tag, value, event.step, event.step if counts_epochs else None)


def read_events(file: IO[bytes], name: str, size: int, bookmark: Bookmark) -> Piece:
    """Reads the next whole records. One that is half written is left for the next reading."""
    start = resume_position(file, bookmark)
    piece = Piece(start, start)
    may_count_epochs = PurePosixPath(name).parent.name in _KERAS_FOLDERS
    while piece.end + _HEADER.size <= size and not piece.has_more:
        file.seek(piece.end)
        header = file.read(_HEADER.size)
        length, length_checksum = _HEADER.unpack(header)
        if _checksum(header[:8]) != length_checksum:
            piece.problem = f"it is damaged from byte {piece.end} on"
            break
        record_end = piece.end + _HEADER.size + length + _CHECKSUM_BYTES
        if record_end > size:
            break
        if length <= _LONGEST_RECORD:
            record = file.read(length)
            if _checksum(record) != int.from_bytes(file.read(_CHECKSUM_BYTES), "little"):
                piece.problem = f"it is damaged from byte {piece.end} on"
                break
            piece.values += _values_in(record, may_count_epochs=may_count_epochs)
        piece.end = record_end
        piece.has_more = piece.end - start >= PIECE_BYTES
    piece.fingerprint = fingerprint_before(file, piece.end)
    return piece
