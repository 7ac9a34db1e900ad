"""Reads just enough of TensorStore's OCDBT to tell whether all that a store refers to is there.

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
_MANIFEST_MAGIC = bytes.fromhex("0cdb3a2a")
_NODE_MAGIC = bytes.fromhex("0cdb20de")
_HEADER_BYTES = 12
_CHECKSUM_BYTES = 4
_UUID_BYTES = 16


class Span(NamedTuple):
    """A range of bytes in one of a store's files."""

    file: str
    offset: int
    length: int
    # What the paths in a node that lies here start from.
    base: str


class _Cursor:
    """Reads a manifest or a node from start to end, after checking its length and its checksum."""

    def __init__(self, content: bytes, magic: bytes) -> None:
        is_whole = content.startswith(magic) and int.from_bytes(content[4:_HEADER_BYTES], "little") == len(content)
        checksum = int.from_bytes(content[-_CHECKSUM_BYTES:], "little")
        if not is_whole or google_crc32c.value(content[:-_CHECKSUM_BYTES]) != checksum:
            raise ValueError("a checksum does not match")
        self._data = content[_HEADER_BYTES:-_CHECKSUM_BYTES]
        self._position = 0
        _version, is_compressed = self.numbers(2)
        if is_compressed:
            self._data = bytes(cramjam.zstd.decompress(self._data[self._position :]))
            self._position = 0

    def number(self) -> int:
        value, self._position = varint(self._data, self._position)
        return value

    def numbers(self, count: int) -> list[int]:
        return [self.number() for _ in range(count)]

    def take(self, count: int) -> bytes:
        self._position += count
        return self._data[self._position - count : self._position]

    def files(self, base: str) -> list[tuple[str, str]]:
        """Reads a table of files, and returns each one's path and base. A path shares its start with the one before."""
        count = self.number()
        shared_lengths = [0, *self.numbers(count - 1)]
        own_lengths = self.numbers(count)
        base_lengths = self.numbers(count)
        files = []
        path = b""
        for index in range(count):
            path = path[: shared_lengths[index]] + self.take(own_lengths[index])
            files.append((base + path.decode(), base + path[: base_lengths[index]].decode()))
        return files

    def spans(self, files: list[tuple[str, str]], count: int, lengths: list[int] | None = None) -> list[Span]:
        """Reads the columns of `count` spans. The column of lengths is read only if they are not given."""
        file_indexes = self.numbers(count)
        offsets = self.numbers(count)
        if lengths is None:
            lengths = self.numbers(count)
        spans = []
        for index, offset, length in zip(file_indexes, offsets, lengths, strict=True):
            file, base = files[index]
            spans.append(Span(file, offset, length, base))
        return spans


def _read_root(manifest: bytes) -> Span | None:
    """Returns the span of the newest root node, or None if the store is empty or keeps its versions in other files."""
    cursor = _Cursor(manifest, _MANIFEST_MAGIC)
    cursor.take(_UUID_BYTES)
    is_numbered, _inline_limit, _node_limit, _arity, is_compressed = cursor.numbers(5)
    if is_compressed:
        cursor.take(4)
    if is_numbered:
        return None
    files = cursor.files("")
    count = cursor.number()
    cursor.numbers(count)
    cursor.take(count)
    newest = cursor.spans(files, count)[-1] if count else None
    return newest if newest and newest.file else None


def _spans_from(store: SourcePath, node: Span) -> Iterator[Span]:
    """Yields a node's own span, and then those of all the nodes and values below it."""
    yield node
    with (store / node.file).open() as file:
        file.seek(node.offset)
        cursor = _Cursor(file.read(min(node.length, limits.HEADER_BYTES)), _NODE_MAGIC)
    height = cursor.number()
    files = cursor.files(node.base)
    count = cursor.number()
    # The keys do not matter here, so their columns are skipped.
    cursor.numbers(count - 1)
    key_bytes = sum(cursor.numbers(count))
    if height:
        cursor.numbers(count)
    cursor.take(key_bytes)
    if height:
        for child in cursor.spans(files, count):
            yield from _spans_from(store, child)
        return
    lengths = cursor.numbers(count)
    is_elsewhere = cursor.numbers(count)
    lengths = [length for length, elsewhere in zip(lengths, is_elsewhere, strict=True) if elsewhere]
    yield from cursor.spans(files, len(lengths), lengths)


def spans_in_use(store: SourcePath) -> Iterator[Span]:
    """Yields every span that the store's newest version refers to. A node's span is yielded before the node is read."""
    if root := _read_root((store / MANIFEST).read_bytes(limits.HEADER_BYTES)):
        yield from _spans_from(store, root)
