"""Just enough of TensorStore's OCDBT to tell whether all that a store refers to is there.

A manifest names the root of a tree, whose leaves hold small values and point to large ones. Each list of entries is
stored by column. Anything cut short or malformed raises ValueError.
"""

from collections.abc import Iterator
from typing import NamedTuple

import cramjam
import google_crc32c

from orchestrator.checkpoints.parsers.wire import varint
from orchestrator.checkpoints.sources.base import SourcePath
from orchestrator.core import limits

MANIFEST = "manifest.ocdbt"
_MANIFEST_MAGIC, _NODE_MAGIC = bytes.fromhex("0cdb3a2a"), bytes.fromhex("0cdb20de")
_HEADER, _CHECKSUM, _UUID = 12, 4, 16


class Span(NamedTuple):
    file: str
    offset: int
    length: int
    # What the paths in a node that lies here start from.
    base: str


class _Cursor:
    def __init__(self, content: bytes, magic: bytes) -> None:
        is_whole = content.startswith(magic) and int.from_bytes(content[4:_HEADER], "little") == len(content)
        if not is_whole or google_crc32c.value(content[:-_CHECKSUM]) != int.from_bytes(content[-_CHECKSUM:], "little"):
            raise ValueError("a checksum does not match")
        self._data, self._at = content[_HEADER:-_CHECKSUM], 0
        _version, is_compressed = self.numbers(2)
        if is_compressed:
            self._data, self._at = bytes(cramjam.zstd.decompress(self._data[self._at :])), 0

    def number(self) -> int:
        value, self._at = varint(self._data, self._at)
        return value

    def numbers(self, count: int) -> list[int]:
        return [self.number() for _ in range(count)]

    def take(self, count: int) -> bytes:
        self._at += count
        return self._data[self._at - count : self._at]

    def files(self, base: str) -> list[tuple[str, str]]:
        """Each path shares its start with the one before."""
        count, path, found = self.number(), b"", []
        shared, own, bases = [0, *self.numbers(count - 1)], self.numbers(count), self.numbers(count)
        for index in range(count):
            path = path[: shared[index]] + self.take(own[index])
            found.append((base + path.decode(), base + path[: bases[index]].decode()))
        return found

    def spans(self, files: list[tuple[str, str]], count: int, lengths: list[int] | None = None) -> list[Span]:
        columns = self.numbers(count), self.numbers(count), self.numbers(count) if lengths is None else lengths
        return [Span(files[at][0], offset, length, files[at][1]) for at, offset, length in zip(*columns, strict=True)]


def _root(manifest: bytes) -> Span | None:
    """None for an empty store, and for one that keeps its versions in other files."""
    cursor = _Cursor(manifest, _MANIFEST_MAGIC)
    cursor.take(_UUID)
    is_numbered, _inline_limit, _node_limit, _arity, is_compressed = cursor.numbers(5)
    cursor.take(4 if is_compressed else 0)
    if is_numbered:
        return None
    files, count = cursor.files(""), cursor.number()
    cursor.numbers(count)
    cursor.take(count)
    newest = cursor.spans(files, count)[-1] if count else None
    return newest if newest and newest.file else None


def _below(store: SourcePath, node: Span) -> Iterator[Span]:
    yield node
    with (store / node.file).open() as file:
        file.seek(node.offset)
        cursor = _Cursor(file.read(min(node.length, limits.HEADER_BYTES)), _NODE_MAGIC)
    height, files, count = cursor.number(), cursor.files(node.base), cursor.number()
    cursor.numbers(count - 1)
    key_bytes = sum(cursor.numbers(count))
    cursor.numbers(count if height else 0)
    cursor.take(key_bytes)
    if height:
        for child in cursor.spans(files, count):
            yield from _below(store, child)
        return
    lengths, is_elsewhere = cursor.numbers(count), cursor.numbers(count)
    lengths = [length for length, elsewhere in zip(lengths, is_elsewhere, strict=True) if elsewhere]
    yield from cursor.spans(files, len(lengths), lengths)


def spans_in_use(store: SourcePath) -> Iterator[Span]:
    """A node's own place comes before it is read."""
    if root := _root((store / MANIFEST).read_bytes(limits.HEADER_BYTES)):
        yield from _below(store, root)
