"""Notices when the file behind an open database is deleted, replaced or written over."""

import os
import shutil
import sqlite3
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from orchestrator.core.files.drafts import draft_in

_QUIET_SECONDS = 0.5


class _Look(NamedTuple):
    inode: int
    size: int
    modified: int


def _look(path: Path) -> _Look | None:
    with suppress(FileNotFoundError, NotADirectoryError):
        status = path.stat()
        return _Look(status.st_ino, status.st_size, status.st_mtime_ns)
    return None


def _inode(path: Path) -> int | None:
    return look.inode if (look := _look(path)) else None


def _ask(path: Path, options: str, query: str) -> tuple | None:
    """Only SQLite may open the file: closing it by any other way would drop this process's locks on it."""
    with suppress(sqlite3.Error), closing(sqlite3.connect(f"{path.as_uri()}?{options}", uri=True)) as connection:
        connection.execute("PRAGMA writable_schema = ON")  # Reads on where the file is shorter than its header says.
        return connection.execute(query).fetchone()
    return None


def beside(path: Path) -> list[Path]:
    """The write-ahead log and its index."""
    return [Path(f"{path}-wal"), Path(f"{path}-shm")]


def remove_other_users_leftovers(path: Path) -> None:
    """Another user's SQLite client leaves files that the owner cannot write. With an empty log they hold nothing."""
    log, index = beside(path)
    is_foreign = any(each.exists() and not os.access(each, os.W_OK) for each in (log, index))
    if is_foreign and not (log.exists() and log.stat().st_size):
        for each in (log, index):
            with suppress(OSError):
                each.unlink()


class DatabaseFile:
    def __init__(self, path: Path, connection: sqlite3.Connection, identity: str) -> None:
        self._path, self._connection, self._identity = path, connection, identity
        self._seen, self._inodes = _look(path), {each: _inode(each) for each in beside(path)}
        self._without_log = self._read_without_log()
        self._was_written_over = False

    def _read_without_log(self) -> tuple | None:
        return _ask(self._path, "immutable=1", "SELECT identity, changes FROM _home")

    def _has_moved(self) -> bool:
        has_own_log = all(_inode(each) == inode for each, inode in self._inodes.items())
        return not has_own_log or self._seen is None or _inode(self._path) != self._seen.inode

    def mishap(self) -> str | None:
        if (look := _look(self._path)) is None:
            return "deleted"
        if self._has_moved():
            return "replaced"
        if look == self._seen:
            return None
        # SQLite itself only ever moves the file forward, by writing the log into it.
        earlier, now = self._without_log, self._read_without_log()
        least = earlier[1] if earlier and earlier[0] == self._identity else 0
        if now is None or (now != earlier and (now[0] != self._identity or now[1] < least)):
            self._was_written_over = True
            return "written over"
        self._seen, self._without_log = look, now
        return None

    def let_go(self) -> None:
        """Before the connection closes, so that our log is never applied to the file that now has the name."""
        if self._was_written_over:
            look = None
            while look != (look := _look(self._path)):
                time.sleep(_QUIET_SECONDS)
            with suppress(FileNotFoundError):
                Path(shutil.copy(self._path, draft_in(self._path.parent, self._path.name))).replace(self._path)
        elif self._has_moved():
            with suppress(sqlite3.Error):
                self._connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        else:
            return
        for each, inode in self._inodes.items():
            if _inode(each) == inode:
                each.unlink(missing_ok=True)
