"""Reads a run in a bucket. One listing of all its keys answers every question until the next `refresh`."""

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
_BULK = 256 << 10
_PIECE = 16 << 20
# What a provider answers for an object in an archive, or under a key that is disabled or not ours.
_OBJECT_FAULT_STATUSES = (400, 403, 409, 451)
_blocks: dict[tuple[Store, Item, int], bytes] = {}
_blocks_lock = threading.Lock()


class ObjectFile(io.BufferedIOBase):
    """An object as a seekable file. Every byte comes from the version that was listed."""

    def __init__(self, source: "BucketReader", item: Item) -> None:
        self._source = source
        self._item = item
        self._position = 0
        self._piece_start = 0
        self._piece = b""
        self._checked_bytes = 0
        self._checksum = google_crc32c.Checksum()

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = (0, self._position, self._item.size)[whence]
        position = origin + offset
        if position < 0:
            raise OSError("a place before the file's start")
        self._position = position
        return position

    def _from_blocks(self, start: int, stop: int) -> bytes:
        """Reads a small range through the shared cache of blocks, with at most one request for those it lacks."""
        indexes = range(start // _BLOCK, (stop - 1) // _BLOCK + 1)
        keys = [(self._source.store, self._item, index) for index in indexes]
        found = {key: block for key in keys if (block := _blocks.get(key))}
        if lacking := [key for key in keys if key not in found]:
            read_start = lacking[0][2] * _BLOCK
            read_stop = min((lacking[-1][2] + 1) * _BLOCK, self._item.size)
            content = self._source.read(self._item, read_start, read_stop)
            for key in lacking:
                offset = key[2] * _BLOCK - read_start
                found[key] = content[offset : offset + _BLOCK]
            with _blocks_lock:
                _blocks.update(found)
                while len(_blocks) > _BLOCKS_REMEMBERED:
                    del _blocks[next(iter(_blocks))]
        joined = b"".join(found[key] for key in keys)
        return joined[start % _BLOCK :][: stop - start]

    def _from_pieces(self, start: int, stop: int) -> bytes:
        """Reads a range from the current large piece, and downloads another if that does not hold it."""
        if not self._piece_start <= start <= stop <= self._piece_start + len(self._piece):
            read_stop = min(max(stop, start + _PIECE), self._item.size)
            self._piece = self._source.read(self._item, start, read_stop)
            self._piece_start = start
        return self._piece[start - self._piece_start : stop - self._piece_start]

    def _update_checksum(self, start: int, content: bytes) -> None:
        """Checks the object's CRC32C as it is read from end to end, in case the server sent another version."""
        if self._item.checksum is not None and start == self._checked_bytes:
            self._checksum.update(content)
            self._checked_bytes += len(content)
            if (
                self._checked_bytes == self._item.size
                and int.from_bytes(self._checksum.digest()) != self._item.checksum
            ):
                with _blocks_lock:
                    _blocks.clear()
                raise self._source.superseded(self._item)

    def read(self, size: int | None = -1) -> bytes:
        start = self._position
        stop = self._item.size
        if size is not None and size >= 0:
            stop = min(start + size, stop)
        if stop <= start:
            return b""
        if self._piece or stop - start >= _BULK:
            content = self._from_pieces(start, stop)
        else:
            content = self._from_blocks(start, stop)
        self._update_checksum(start, content)
        self._position = stop
        return content

    def peek(self, size: int = 0) -> bytes:
        """Returns the rest of the current block, which lets `readline` take more than a byte at a time."""
        stop = min((self._position // _BLOCK + 1) * _BLOCK, self._item.size)
        return self._from_blocks(self._position, stop) if stop > self._position else b""


class BucketReader:
    """Reads the objects of one bucket."""

    def __init__(self, scheme: str, bucket: str) -> None:
        self._scheme = scheme
        self._bucket = bucket

    @property
    def store(self) -> Store:
        return store_of(self._scheme, self._bucket)

    def read(self, item: Item, start: int, stop: int) -> bytes:
        return self.store.read(item, start, stop)

    def superseded(self, item: Item) -> OSError:
        """Returns the error to raise when the listed version of an object cannot be had."""
        return Superseded(2, "it has been overwritten or deleted", item.key)


class _Listing(NamedTuple):
    """A run's objects, arranged as files and folders."""

    items: dict[str, Item]
    # What is in each folder, by name.
    folders: dict[str, dict[str, Entry]]


def _as_tree(keyed: list[tuple[str, Item]]) -> _Listing:
    """Arranges objects as files and folders.

    Each object comes with its key relative to the run's folder. One that can have no plain name is listed as a problem.
    """
    items: dict[str, Item] = {}
    folders: dict[str, dict[str, Entry]] = defaultdict(dict)
    unnamed = []
    # Of several spellings of one name, the plain one gets it.
    for key, item in sorted(keyed, key=lambda pair: len(pair[1].key)):
        name = plain_key(key)
        if not name or name in items or key.endswith("/"):
            unnamed.append(item)
            continue
        items[name] = item
        parts = name.split("/")
        for depth, part in enumerate(parts):
            inside = folders["/".join(parts[:depth])]
            is_folder = depth < len(parts) - 1
            if is_folder or part not in inside:
                inside[part] = Entry(part, is_folder)
    unnamed += [items.pop(name) for name in items.keys() & folders.keys()]
    for item in unnamed:
        if not item.size:  # Consoles mark folders with empty objects.
            continue
        problem = "that key has no name of its own as a path; upload it under another"
        folders[""][item.key] = Entry(f"(the key {item.key})", False, problem=problem)
    return _Listing(items, dict(folders))


class BucketSource(BucketReader):
    """The `Source` of a run in a bucket."""

    def __init__(self, directory: Path) -> None:
        scheme, bucket, self._folder = bucket_parts(directory)
        super().__init__(scheme, bucket)
        self._listing: _Listing | None = None
        self._refusals: dict[str, OSError] = {}
        self.failure: OSError | None = None

    def _list(self) -> None:
        """Lists every object of the run, under each spelling of its prefix, and clears `failure`."""
        prefixes = self.store.prefixes_of(self._folder)
        pages = {prefix: self.store.list(prefix, is_flat=True) for prefix in prefixes}
        keyed = {item: item.key.removeprefix(prefix) for prefix, page in pages.items() for item in page.items}
        self._listing = _as_tree([(key, item) for item, key in keyed.items()])
        self.failure = None

    def refresh(self) -> None:
        self._list()
        self._refusals = {}

    def entries(self, folder: str) -> Iterator[Entry]:
        if self._listing is None:
            self.refresh()
        if (inside := self._last_listing().folders.get(folder)) is None:
            raise FileNotFoundError(2, "there is nothing under that prefix", folder)
        return iter(inside.values())

    def _last_listing(self) -> _Listing:
        """Returns the last listing. It never asks the server, since the daemon's own thread must not wait for one."""
        if self._listing is None:
            raise Unreachable("it has not been listed yet")
        return self._listing

    def _item(self, name: str) -> Item:
        items, folders = self._last_listing()
        if name in folders:
            raise IsADirectoryError(name)
        if name not in items:
            raise FileNotFoundError(2, "there is no such object", name)
        return items[name]

    def state(self, name: str) -> FileState:
        item = self._item(name)
        return FileState(name, item.size, item.modified_ns, item.modified_ns, item.token)

    def open(self, name: str) -> Any:
        return ObjectFile(self, self._item(name))

    def read(self, item: Item, start: int, stop: int) -> bytes:
        """Reads a range of an object, and records a fault as this object's refusal or as the source's failure."""
        try:
            return self.store.read(item, start, stop)
        except Superseded:
            raise self.superseded(item) from None
        except PermissionError as error:
            self._refusals[item.key] = error
            raise
        except Unreachable as error:
            if error.status not in _OBJECT_FAULT_STATUSES:
                self.failure = error
                raise
            # If the run can still be listed, the fault is this object's, as for one in an archive.
            if not self._refusals:
                self.failure = error
                self._list()
            refusal = self._refusals[item.key] = PermissionError(errno.EACCES, str(error), item.key)
            raise refusal from None

    def superseded(self, item: Item) -> OSError:
        """Lists the run again, and returns Superseded only if that confirms that the version is gone.

        A server that has just lost its bucket answers a read in the same way.
        """
        try:
            self._list()
        except Unreachable as error:
            self.failure = error
            return error
        if item in self._last_listing().items.values():
            self.failure = Unreachable(f"{item.key} is not as it is listed")
            return self.failure
        return super().superseded(item)

    def refusal_of(self, name: str) -> OSError | None:
        item = self._last_listing().items.get(name)
        return self._refusals.get(item.key) if item else None

    def permissions(self, name: str, copy: Path) -> Permissions:
        """Keeps a copy private, since only those who have the credentials may read the original."""
        return Permissions()

    def shares_disk_with(self, path: Path) -> bool:
        return False
