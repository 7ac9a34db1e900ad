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


class _FileStatus(NamedTuple):
    inode: int
    size: int
    modified: int


def _status(path: Path) -> _FileStatus | None:
    with suppress(FileNotFoundError, NotADirectoryError):
        status = path.stat()
        return _FileStatus(status.st_ino, status.st_size, status.st_mtime_ns)
    return None


def _inode(path: Path) -> int | None:
    status = _status(path)
    return status.inode if status else None


def _query_file(path: Path, options: str, query: str) -> tuple | None:
    """Returns the query's first row, from a connection of its own, or None if the file cannot be read.

    Only SQLite may open the file: closing it in any other way would drop this process's locks on it.
    """
    with suppress(sqlite3.Error), closing(sqlite3.connect(f"{path.as_uri()}?{options}", uri=True)) as connection:
        # With this, SQLite reads on where the file is shorter than its header says.
        connection.execute("PRAGMA writable_schema = ON")
        return connection.execute(query).fetchone()
    return None


def beside(path: Path) -> list[Path]:
    """Returns the paths of a database's write-ahead log and of that log's index."""
    return [Path(f"{path}-wal"), Path(f"{path}-shm")]


def remove_other_users_leftovers(path: Path) -> None:
    """Deletes a log and an index that another user's SQLite client has left, and that the owner cannot write.

    It does so only if the log is empty, since they then hold nothing.
    """
    log, index = beside(path)
    is_foreign = any(file.exists() and not os.access(file, os.W_OK) for file in (log, index))
    if is_foreign and not (log.exists() and log.stat().st_size):
        for file in (log, index):
            with suppress(OSError):
                file.unlink()


class DatabaseFile:
    """Watches the file of the writer's connection, by comparing it with how it last looked."""

    def __init__(self, path: Path, connection: sqlite3.Connection, identity: str) -> None:
        self._path = path
        self._connection = connection
        self._identity = identity
        self._last_status = _status(path)
        self._log_inodes = {file: _inode(file) for file in beside(path)}
        self._last_stamp = self._read_stamp()
        self._was_written_over = False

    def _read_stamp(self) -> tuple | None:
        """Returns the identity and the count of changes that the file itself holds, without its log."""
        return _query_file(self._path, "immutable=1", "SELECT identity, changes FROM _home")

    def _was_replaced(self) -> bool:
        """Returns whether the name of the database, its log or its index has stopped leading to the same file."""
        has_own_log = all(_inode(file) == inode for file, inode in self._log_inodes.items())
        return not has_own_log or self._last_status is None or _inode(self._path) != self._last_status.inode

    def _follows_last_stamp(self, stamp: tuple) -> bool:
        """Returns whether SQLite itself can have led to this stamp.

        It only ever moves the file forward, by writing the log into it.
        """
        last = self._last_stamp
        if stamp == last:
            return True
        identity, changes = stamp
        least_changes = last[1] if last and last[0] == self._identity else 0
        return identity == self._identity and changes >= least_changes

    def mishap(self) -> str | None:
        """Returns "deleted", "replaced" or "written over" if that has been done to the file, and otherwise None."""
        status = _status(self._path)
        if status is None:
            return "deleted"
        if self._was_replaced():
            return "replaced"
        if status == self._last_status:
            return None
        stamp = self._read_stamp()
        if stamp is None or not self._follows_last_stamp(stamp):
            self._was_written_over = True
            return "written over"
        self._last_status = status
        self._last_stamp = stamp
        return None

    def detach(self) -> None:
        """Makes sure that our log is never applied to the file that has taken the database's name.

        It must be called before the connection closes.
        """
        if self._was_written_over:
            self._wait_until_unchanged()
            with suppress(FileNotFoundError):
                copy = shutil.copy(self._path, draft_in(self._path.parent, self._path.name))
                Path(copy).replace(self._path)
        elif self._was_replaced():
            with suppress(sqlite3.Error):
                self._connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        else:
            return
        for file, inode in self._log_inodes.items():
            if _inode(file) == inode:
                file.unlink(missing_ok=True)

    def _wait_until_unchanged(self) -> None:
        last_status = None
        while (status := _status(self._path)) != last_status:
            last_status = status
            time.sleep(_QUIET_SECONDS)
