"""A run in a bucket. One listing of all its keys answers every question until the next `refresh`."""

import io
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import google_crc32c

from orchestrator.checkpoints.sources.base import Entry, FileState, Permissions
from orchestrator.checkpoints.sources.stores import Item, Store, Superseded, Unreachable, store_of
from orchestrator.core.paths import bucket_parts

# Formats look at a few small places in a file, and several formats look at the same ones.
_BLOCK = 16 << 10
_BLOCKS_REMEMBERED = 512
# A read of this size is part of a download, which is quicker in large pieces.
_BULK, _PIECE = 256 << 10, 16 << 20
_blocks: dict[tuple[Store, Item, int], bytes] = {}
_blocks_lock = threading.Lock()


class _Object(io.BufferedIOBase):
    """Every byte comes from the version that was listed."""

    def __init__(self, source: "BucketSource", item: Item) -> None:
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


class BucketSource:
    def __init__(self, directory: Path) -> None:
        self._scheme, self._bucket, folder = bucket_parts(directory)
        self._prefix = f"{folder}/" if folder else ""
        # The objects by name, and what is in each folder.
        self._listing: tuple[dict[str, Item], dict[str, dict[str, bool]]] | None = None
        self.failure: OSError | None = None

    @property
    def store(self) -> Store:
        return store_of(self._scheme, self._bucket)

    def refresh(self) -> None:
        items, folders = {}, defaultdict[str, dict[str, bool]](dict)
        for item in self.store.list(self._prefix, is_flat=True).items:
            parts = item.key.removeprefix(self._prefix).split("/")
            # Consoles mark folders with empty objects, and a key may hold what would lead a copy out of its folder.
            if not {"", ".", ".."} & set(parts):
                items["/".join(parts)] = item
                for depth, part in enumerate(parts):
                    inside = folders["/".join(parts[:depth])]
                    inside[part] = inside.get(part) or depth < len(parts) - 1
        self._listing, self.failure = (items, dict(folders)), None

    def entries(self, folder: str) -> Iterator[Entry]:
        if self._listing is None:
            self.refresh()
        if (inside := self._listed()[1].get(folder)) is None:
            raise FileNotFoundError(2, "there is nothing under that prefix", folder)
        return (Entry(name, is_folder) for name, is_folder in inside.items())

    def _listed(self) -> tuple[dict[str, Item], dict[str, dict[str, bool]]]:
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
        return self.open_listed(self._item(name))

    def open_listed(self, item: Item) -> Any:
        return _Object(self, item)

    def read(self, item: Item, start: int, stop: int) -> bytes:
        try:
            return self.store.read(item, start, stop)
        except Superseded:
            raise self.superseded(item) from None
        except Unreachable as error:
            self.failure = error
            if error.status == 403:
                # If the run can still be listed, the fault is this object's, as for one in an archive.
                self.refresh()
                raise PermissionError(13, str(error), item.key) from None
            raise

    def superseded(self, item: Item) -> OSError:
        """Only a listing can bear it out. A server that has just lost its bucket answers the same."""
        try:
            self.refresh()
        except Unreachable as error:
            self.failure = error
            return error
        with suppress(OSError):
            if self._item(item.key.removeprefix(self._prefix)) == item:
                self.failure = Unreachable(f"{item.key} is not as it is listed")
                return self.failure
        return Superseded(2, "it has been overwritten or deleted", item.key)

    def permissions(self, name: str, copy: Path) -> Permissions:
        """Only those who have the credentials may read the original."""
        return Permissions()

    def shares_disk_with(self, path: Path) -> bool:
        return False
