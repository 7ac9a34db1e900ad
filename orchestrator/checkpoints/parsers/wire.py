"""Just enough of protobuf and of LevelDB's tables to judge TensorFlow's files without TensorFlow.

Anything cut short or malformed raises ValueError.
"""

import io
import struct
from collections.abc import Iterator
from typing import IO, Any

import cramjam
import google_crc32c

from orchestrator.core import limits

TABLE_MAGIC = bytes.fromhex("57fb808b247547db")
_FOOTER = 48
_SNAPPY = b"\x01"
_FIXED_WIDTH = {1: 8, 5: 4}
Buffer = bytes | memoryview


def varint(data: Buffer, position: int = 0) -> tuple[int, int]:
    """The value, and the position after it."""
    value = 0
    for index, byte in enumerate(data[position : position + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, position + index + 1
    raise ValueError("a number is cut short")


def fields(data: Buffer) -> Iterator[tuple[int, Any]]:
    view, position = memoryview(data), 0
    while position < len(view):
        tag, position = varint(view, position)
        number, wire_type = tag >> 3, tag & 7
        if number == 0 or wire_type not in (0, 1, 2, 5):
            raise ValueError("not a protocol buffer")
        if wire_type == 0:
            value, position = varint(view, position)
            yield number, value
            continue
        length, position = varint(view, position) if wire_type == 2 else (_FIXED_WIDTH[wire_type], position)
        if position + length > len(view):
            raise ValueError("a message is cut short")
        yield number, view[position : position + length]
        position += length


def repeated(data: Buffer, wanted: int) -> list[Any]:
    return [value for number, value in fields(data) if number == wanted]


def text(data: Buffer) -> str:
    return bytes(data).decode("utf-8", "replace")


def masked(crc: int) -> int:
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def checksum(file: IO[bytes], start: int, length: int) -> int:
    file.seek(start)
    crc = 0
    while length > 0 and (chunk := file.read(min(length, 1 << 20))):
        crc, length = google_crc32c.extend(crc, chunk), length - len(chunk)
    return masked(crc)


def ends_like_table(file: IO[bytes]) -> bool:
    if file.seek(0, io.SEEK_END) < _FOOTER:
        return False
    file.seek(-len(TABLE_MAGIC), io.SEEK_END)
    return file.read() == TABLE_MAGIC


def _handle(data: Buffer, position: int = 0) -> tuple[int, int, int]:
    start, position = varint(data, position)
    return start, *varint(data, position)


def _decompressed(block: bytes) -> bytes:
    try:
        if cramjam.snappy.decompress_raw_len(block) > limits.HEADER_BYTES:
            raise ValueError("a block is over the size limit for headers")
        return bytes(cramjam.snappy.decompress_raw(block))
    except cramjam.DecompressionError as error:
        raise ValueError(str(error)) from None


class SortedTable:
    """Sorted keys in blocks, then a block that indexes them, then a footer."""

    def __init__(self, file: IO[bytes]) -> None:
        if not ends_like_table(file):
            raise ValueError("the end marker is missing")
        self._file = file
        self._size = file.seek(-_FOOTER, io.SEEK_END)
        footer = file.read()
        index = _handle(footer, _handle(footer)[2])[:2]
        self._blocks = [(last_key, _handle(handle)[:2]) for last_key, handle in self._block(*index)]

    def _check(self, start: int, length: int) -> None:
        """Each block is followed by its compression type and by the checksum of both."""
        if start + length > self._size:
            raise ValueError("a block lies past the end")
        if struct.pack("<I", checksum(self._file, start, length + 1)) != self._file.read(4):
            raise ValueError("a block's checksum does not match")

    def _block(self, start: int, length: int) -> Iterator[tuple[bytes, bytes]]:
        if length > limits.HEADER_BYTES:
            raise ValueError("a block is over the size limit for headers")
        self._check(start, length)
        self._file.seek(start)
        block = self._file.read(length)
        if self._file.read(1) == _SNAPPY:
            block = _decompressed(block)
        end = len(block) - 4 * (int.from_bytes(block[-4:], "little") + 1)
        key, position = b"", 0
        while position < end:
            shared, own, position = _handle(block, position)
            size, position = varint(block, position)
            key = key[:shared] + block[position : position + own]
            position += own + size
            yield key, block[position - size : position]

    def items(self) -> Iterator[tuple[bytes, bytes]]:
        for _, handle in self._blocks:
            yield from self._block(*handle)

    def first_with_prefix(self, prefix: bytes) -> bytes | None:
        for last_key, handle in self._blocks:
            for key, value in self._block(*handle) if last_key >= prefix else ():
                if key >= prefix:
                    return value if key.startswith(prefix) else None
        return None

    def verify(self) -> None:
        for _, handle in self._blocks:
            self._check(*handle)
