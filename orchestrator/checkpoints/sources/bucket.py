"""A run in a bucket. One listing of all its keys answers every question until the next `refresh`."""

import errno
import io
import threading
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import google_crc32c

from orchestrator.checkpoints.sources.base import Entry, FileState, Permissions
from orchestrator.checkpoints.sources.stores import Item, Store, Superseded, Unreachable, plain_key, store_of
from orchestrator.core.paths import bucket_parts

# Formats look at a few small places in a file, and several formats look at the same ones.
_BLOCK = 16 << 10
_BLOCKS_REMEMBERED = 512
# A read of this size is part of a download, which is quicker in large pieces.
_BULK, _PIECE = 256 << 10, 16 << 20
# What a provider answers for an object in an archive, or under a key that is disabled or not ours.
_OF_ONE_OBJECT = (400, 403, 409, 451)
_blocks: dict[tuple[Store, Item, int], bytes] = {}
_blocks_lock = threading.Lock()


class Object(io.BufferedIOBase):
    """Every byte comes from the version that was listed."""

    def __init__(self, source: "BucketReader", item: Item) -> None:
        self._source, self._item, self._at = source, item, 0
        self._piece_at, self._piece = 0, b""
        self._checked, self._checksum = 0, google_crc32c.Checksum()

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (place := offset + (0, self._at, self._item.size)[whence]) < 0:
            raise OSError("a place before the file's start")
        self._at = place
        return place

    def _from_blocks(self, start: int, stop: int) -> bytes:
        keys = [(self._source.store, self._item, index) for index in range(start // _BLOCK, (stop - 1) // _BLOCK + 1)]
        found = {key: block for key in keys if (block := _blocks.get(key))}
        if lacking := [key for key in keys if key not in found]:
            first, last = lacking[0][2] * _BLOCK, min((lacking[-1][2] + 1) * _BLOCK, self._item.size)
            content = self._source.read(self._item, first, last)
            found |= {key: content[key[2] * _BLOCK - first :][:_BLOCK] for key in lacking}
            with _blocks_lock:
                _blocks.update(found)
                while len(_blocks) > _BLOCKS_REMEMBERED:
                    del _blocks[next(iter(_blocks))]
        return b"".join(map(found.__getitem__, keys))[start % _BLOCK :][: stop - start]

    def _from_pieces(self, start: int, stop: int) -> bytes:
        if not self._piece_at <= start <= stop <= self._piece_at + len(self._piece):
            last = min(max(stop, start + _PIECE), self._item.size)
            self._piece_at, self._piece = start, self._source.read(self._item, start, last)
        return self._piece[start - self._piece_at : stop - self._piece_at]

    def _check(self, start: int, content: bytes) -> None:
        """Of a read from end to end, in case the server did not hold to the version."""
        if self._item.checksum is not None and start == self._checked:
            self._checksum.update(content)
            self._checked += len(content)
            if self._checked == self._item.size and int.from_bytes(self._checksum.digest()) != self._item.checksum:
                with _blocks_lock:
                    _blocks.clear()
                raise self._source.superseded(self._item)

    def read(self, size: int | None = -1) -> bytes:
        start, stop = self._at, self._item.size if size is None or size < 0 else min(self._at + size, self._item.size)
        if stop <= start:
            return b""
        content = (
            self._from_pieces(start, stop) if self._piece or stop - start >= _BULK else self._from_blocks(start, stop)
        )
        self._check(start, content)
        self._at = stop
        return content

    def peek(self, size: int = 0) -> bytes:
        """Lets `readline` take more than a byte at a time."""
        stop = min((self._at // _BLOCK + 1) * _BLOCK, self._item.size)
        return self._from_blocks(self._at, stop) if stop > self._at else b""


class BucketReader:
    """Reads the objects of one bucket."""

    def __init__(self, scheme: str, bucket: str) -> None:
        self._scheme, self._bucket = scheme, bucket

    @property
    def store(self) -> Store:
        return store_of(self._scheme, self._bucket)

    def read(self, item: Item, start: int, stop: int) -> bytes:
        return self.store.read(item, start, stop)

    def superseded(self, item: Item) -> OSError:
        return Superseded(2, "it has been overwritten or deleted", item.key)


class _Listing(NamedTuple):
    items: dict[str, Item]
    # What is in each folder, by name.
    folders: dict[str, dict[str, Entry]]


def _as_tree(keyed: list[tuple[str, Item]]) -> _Listing:
    """Each comes with its key from the run's folder. One that can have no plain name is listed as a problem."""
    items, folders = dict[str, Item](), defaultdict[str, dict[str, Entry]](dict)
    odd = []
    # Of several spellings of one name, the plain one gets it.
    for key, item in sorted(keyed, key=lambda pair: len(pair[1].key)):
        name = plain_key(key)
        if not name or name in items or key.endswith("/"):
            odd.append(item)
            continue
        items[name] = item
        parts = name.split("/")
        for depth, part in enumerate(parts):
            inside, is_folder = folders["/".join(parts[:depth])], depth < len(parts) - 1
            if is_folder or part not in inside:
                inside[part] = Entry(part, is_folder)
    odd += [items.pop(name) for name in items.keys() & folders.keys()]
    # Consoles mark folders with empty objects.
    for item in (item for item in odd if item.size):
        problem = "that key has no name of its own as a path; upload it under another"
        folders[""][item.key] = Entry(f"(the key {item.key})", False, problem=problem)
    return _Listing(items, dict(folders))


class BucketSource(BucketReader):
    def __init__(self, directory: Path) -> None:
        scheme, bucket, self._folder = bucket_parts(directory)
        super().__init__(scheme, bucket)
        self._listing: _Listing | None = None
        self._refusals: dict[str, OSError] = {}
        self.failure: OSError | None = None

    def _list(self) -> None:
        prefixes = self.store.prefixes_of(self._folder)
        pages = {prefix: self.store.list(prefix, is_flat=True) for prefix in prefixes}
        keyed = {item: item.key.removeprefix(prefix) for prefix, page in pages.items() for item in page.items}
        self._listing, self.failure = _as_tree([(key, item) for item, key in keyed.items()]), None

    def refresh(self) -> None:
        self._list()
        self._refusals = {}

    def entries(self, folder: str) -> Iterator[Entry]:
        if self._listing is None:
            self.refresh()
        if (inside := self._listed().folders.get(folder)) is None:
            raise FileNotFoundError(2, "there is nothing under that prefix", folder)
        return iter(inside.values())

    def _listed(self) -> _Listing:
        """Never asks the server, since the daemon's own thread must not wait for one."""
        if self._listing is None:
            raise Unreachable("it has not been listed yet")
        return self._listing

    def _item(self, name: str) -> Item:
        items, folders = self._listed()
        if name in folders or name not in items:
            raise IsADirectoryError(name) if name in folders else FileNotFoundError(2, "there is no such object", name)
        return items[name]

    def state(self, name: str) -> FileState:
        item = self._item(name)
        return FileState(name, item.size, item.modified_ns, item.modified_ns, item.token)

    def open(self, name: str) -> Any:
        return Object(self, self._item(name))

    def read(self, item: Item, start: int, stop: int) -> bytes:
        try:
            return self.store.read(item, start, stop)
        except Superseded:
            raise self.superseded(item) from None
        except PermissionError as error:
            self._refusals[item.key] = error
            raise
        except Unreachable as error:
            if error.status not in _OF_ONE_OBJECT:
                self.failure = error
                raise
            # If the run can still be listed, the fault is this object's, as for one in an archive.
            if not self._refusals:
                self.failure = error
                self._list()
            refusal = self._refusals[item.key] = PermissionError(errno.EACCES, str(error), item.key)
            raise refusal from None

    def superseded(self, item: Item) -> OSError:
        """Only a listing can bear it out. A server that has just lost its bucket answers the same."""
        try:
            self._list()
        except Unreachable as error:
            self.failure = error
            return error
        if item in self._listed().items.values():
            self.failure = Unreachable(f"{item.key} is not as it is listed")
            return self.failure
        return super().superseded(item)

    def refusal_of(self, name: str) -> OSError | None:
        item = self._listed().items.get(name)
        return self._refusals.get(item.key) if item else None

    def permissions(self, name: str, copy: Path) -> Permissions:
        """Only those who have the credentials may read the original."""
        return Permissions()

    def shares_disk_with(self, path: Path) -> bool:
        return False
