"""Reads just enough of protobuf and of LevelDB's tables to judge TensorFlow's files without TensorFlow.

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
_FOOTER_BYTES = 48
_SNAPPY = b"\x01"
_FIXED_WIDTH = {1: 8, 5: 4}
Buffer = bytes | memoryview


def varint(data: Buffer, position: int = 0) -> tuple[int, int]:
    """Reads a variable-length integer, and returns it with the position after it."""
    value = 0
    for index, byte in enumerate(data[position : position + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, position + index + 1
    raise ValueError("a number is cut short")


def fields(data: Buffer) -> Iterator[tuple[int, Any]]:
    """Yields the number and the value of each field of a message. A value is an integer or a view of bytes."""
    view = memoryview(data)
    position = 0
    while position < len(view):
        tag, position = varint(view, position)
        number = tag >> 3
        wire_type = tag & 7
        if number == 0 or wire_type not in (0, 1, 2, 5):
            raise ValueError("not a protocol buffer")
        if wire_type == 0:
            value, position = varint(view, position)
            yield number, value
            continue
        if wire_type == 2:
            length, position = varint(view, position)
        else:
            length = _FIXED_WIDTH[wire_type]
        if position + length > len(view):
            raise ValueError("a message is cut short")
        yield number, view[position : position + length]
        position += length


def repeated(data: Buffer, wanted: int) -> list[Any]:
    """Returns all the values of the field with that number."""
    return [value for number, value in fields(data) if number == wanted]


def text(data: Buffer) -> str:
    return bytes(data).decode("utf-8", "replace")


def masked(crc: int) -> int:
    """Returns a CRC32C in the masked form in which LevelDB and TensorFlow store it."""
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def checksum(file: IO[bytes], start: int, length: int) -> int:
    """Returns the masked CRC32C of a range of a file."""
    file.seek(start)
    crc = 0
    while length > 0 and (chunk := file.read(min(length, 1 << 20))):
        crc = google_crc32c.extend(crc, chunk)
        length -= len(chunk)
    return masked(crc)


def ends_like_table(file: IO[bytes]) -> bool:
    if file.seek(0, io.SEEK_END) < _FOOTER_BYTES:
        return False
    file.seek(-len(TABLE_MAGIC), io.SEEK_END)
    return file.read() == TABLE_MAGIC


def _varint_pair(data: Buffer, position: int = 0) -> tuple[int, int, int]:
    """Reads two varints, such as a block's start and length, and returns them with the position after them."""
    first, position = varint(data, position)
    second, position = varint(data, position)
    return first, second, position


def _decompress(block: bytes) -> bytes:
    try:
        if cramjam.snappy.decompress_raw_len(block) > limits.HEADER_BYTES:
            raise ValueError("a block is over the size limit for headers")
        return bytes(cramjam.snappy.decompress_raw(block))
    except cramjam.DecompressionError as error:
        raise ValueError(str(error)) from None


class SortedTable:
    """A LevelDB table, which holds sorted keys in blocks, then a block that indexes them, then a footer."""

    def __init__(self, file: IO[bytes]) -> None:
        if not ends_like_table(file):
            raise ValueError("the end marker is missing")
        self._file = file
        self._size = file.seek(-_FOOTER_BYTES, io.SEEK_END)
        footer = file.read()
        # The footer locates a block of metadata, and then the index.
        _, _, position = _varint_pair(footer)
        index_start, index_length, _ = _varint_pair(footer, position)
        index = self._read_block(index_start, index_length)
        # Each block's last key, with its start and length.
        self._blocks = [(last_key, _varint_pair(handle)[:2]) for last_key, handle in index]

    def _check_block(self, start: int, length: int) -> None:
        """Raises ValueError unless a block is intact.

        Each block is followed by its compression type and by the checksum of both.
        """
        if start + length > self._size:
            raise ValueError("a block lies past the end")
        if struct.pack("<I", checksum(self._file, start, length + 1)) != self._file.read(4):
            raise ValueError("a block's checksum does not match")

    def _read_block(self, start: int, length: int) -> Iterator[tuple[bytes, bytes]]:
        """Yields the keys and values of one block. Each key shares its start with the one before."""
        if length > limits.HEADER_BYTES:
            raise ValueError("a block is over the size limit for headers")
        self._check_block(start, length)
        self._file.seek(start)
        block = self._file.read(length)
        if self._file.read(1) == _SNAPPY:
            block = _decompress(block)
        end = len(block) - 4 * (int.from_bytes(block[-4:], "little") + 1)
        key = b""
        position = 0
        while position < end:
            shared, own, position = _varint_pair(block, position)
            size, position = varint(block, position)
            key = key[:shared] + block[position : position + own]
            position += own + size
            yield key, block[position - size : position]

    def items(self) -> Iterator[tuple[bytes, bytes]]:
        for _, handle in self._blocks:
            yield from self._read_block(*handle)

    def first_with_prefix(self, prefix: bytes) -> bytes | None:
        """Returns the value of the first key that starts with the prefix, or None if there is none."""
        for last_key, handle in self._blocks:
            if last_key < prefix:
                continue
            for key, value in self._read_block(*handle):
                if key >= prefix:
                    return value if key.startswith(prefix) else None
        return None

    def verify(self) -> None:
        """Raises ValueError if the checksum of any block does not match."""
        for _, handle in self._blocks:
            self._check_block(*handle)
