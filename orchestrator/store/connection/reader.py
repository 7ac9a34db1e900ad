"""Gives read-only access to the database, for every command but `start`."""

import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from orchestrator.core.errors import OrchestratorError, UsageError
from orchestrator.core.formatting import duration, storable
from orchestrator.core.paths import StateDir
from orchestrator.store import REVISION
from orchestrator.store.connection import aggregates
from orchestrator.store.connection.lock import is_live_here
from orchestrator.store.connection.revisions import stored_revision, too_new_error

_HARMLESS_PRAGMAS = {"table_info", "table_xinfo", "table_list", "index_list", "index_info", "integrity_check"}
# A small snapshot is soon replaced, and NFS then takes it from whoever still reads it.
_READ_WHOLE_BYTES = 64_000_000
_NO_INDEX_ERRORS = ("SQLITE_READONLY", "SQLITE_CANTOPEN", "SQLITE_IOERR", "SQLITE_FULL")
_READING_ACTIONS = {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE}


class NoDatabase(OrchestratorError):
    """There is no database to read yet."""


class Reader:
    """A connection that runs queries.

    Its methods are for the modules of the store. Everyone else calls their named operations.
    """

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._driver = connection

    def rows(self, sql: str, *parameters: object) -> list[sqlite3.Row]:
        cursor = self._driver.cursor()
        cursor.row_factory = sqlite3.Row
        return cursor.execute(sql, parameters).fetchall()

    def column(self, sql: str, *parameters: object) -> list[Any]:
        """Returns the first column of each row."""
        return [row[0] for row in self.rows(sql, *parameters)]

    def pairs(self, sql: str, *parameters: object) -> dict[Any, Any]:
        """Returns a dictionary from each row's first column to its second."""
        return {row[0]: row[1] for row in self.rows(sql, *parameters)}

    def value(self, sql: str, *parameters: object) -> Any:
        """Returns the first column of the first row, or None if there is no row."""
        return next(iter(self.column(sql, *parameters)), None)


def require_sqlite() -> None:
    """Raises OrchestratorError if this Python's SQLite is too old, or lacks the JSON functions.

    Python uses the system's SQLite, which no package that we could depend on replaces.
    """
    try:
        with closing(sqlite3.connect(":memory:")) as connection:
            connection.execute("SELECT iif(1, json('1'), NULL)")
    except sqlite3.OperationalError:
        raise OrchestratorError(
            f"this Python has SQLite {sqlite3.sqlite_version}, and 3.32 or later with its JSON functions is needed; "
            "make our environment from a Python that brings its own, as `uv venv --managed-python` and conda do"
        ) from None


def _connect(path: Path, *, is_snapshot: bool = False) -> sqlite3.Connection:
    """Opens the file for reading, in the way that its log and this user's rights allow."""

    def connect(options: str) -> sqlite3.Connection:
        return sqlite3.connect(f"{path.as_uri()}?{options}", uri=True, isolation_level=None, timeout=10)

    log = Path(f"{path}-wal")
    if Path(f"{path}-journal").exists():
        raise NoDatabase(f"{path} is being set up, or that was cut off; `orchestrator start` completes it")
    # The owner cannot write the files that SQLite makes for another user's reader, so such a reader must make none.
    if not is_snapshot and (log.exists() or os.geteuid() in (0, path.stat().st_uid)):
        connection = connect("mode=ro")
        try:
            connection.execute("SELECT count(*) FROM sqlite_master")
            return connection
        except sqlite3.DatabaseError as error:
            connection.close()
            # The log's index needs a directory that can be written, and room.
            if not error.sqlite_errorname.startswith(_NO_INDEX_ERRORS):
                raise
        if log.exists() and log.stat().st_size:
            connection = connect("mode=ro&vfs=unix-none")
            connection.execute("PRAGMA locking_mode = EXCLUSIVE")  # It keeps the index in memory, and takes no lock.
            return connection
    # Without a log there is no writer, so the file can be read as it stands. That leaves nothing beside it.
    return connect("immutable=1")


def unreadable_error(path: Path, error: sqlite3.Error) -> OrchestratorError:
    """Returns the error for a database that cannot be read, with advice that fits the cause."""
    if getattr(error, "sqlite_errorname", "").startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
        advice = "it is damaged; put a backup in its place, or move it away, and the next start sets its files aside"
    else:
        advice = "leave it where it is, and check that its disk has room and that you may read it"
    return OrchestratorError(f"cannot read {path}: {error}; {advice}")


def _copy_into_memory(source: sqlite3.Connection) -> sqlite3.Connection:
    copy = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
    source.backup(copy)
    return copy


@lru_cache(maxsize=1)
def _upgraded_copy(path: Path, _state_of_its_files: object, is_snapshot: bool) -> sqlite3.Connection:
    """Returns a copy in memory of an earlier release's database, upgraded to this release's revision.

    Only a writer upgrades the file itself. `_state_of_its_files` serves as the key of the cache.
    """
    from orchestrator.store.connection.migrate import upgrade_in_place

    with closing(_connect(path, is_snapshot=is_snapshot)) as stored:
        copy = _copy_into_memory(stored)
    upgrade_in_place(copy, path)
    return copy


def _follow_the_state_directory(connection: sqlite3.Connection, root: Path) -> None:
    """Makes the paths in this connection's views start at `root`.

    The stored paths start where the last daemon found the state directory, and it may have been moved since.
    """
    stored = connection.execute("SELECT path FROM _home").fetchone()
    if stored and stored[0] != storable(str(root)) and root.is_dir():
        connection.execute("PRAGMA temp_store = MEMORY")
        connection.execute("CREATE TEMPORARY TABLE _home AS SELECT * FROM main._home")
        connection.execute("UPDATE temp._home SET path = ?", [storable(str(root))])
        query = "SELECT sql FROM sqlite_master WHERE type = 'view' AND sql LIKE '%_home%'"
        for (view,) in connection.execute(query).fetchall():
            connection.execute(view.replace("CREATE VIEW", "CREATE TEMPORARY VIEW", 1))


def _reads_snapshot(state: StateDir) -> bool:
    return state.snapshot is not None and not is_live_here(state)


def snapshot_age(state: StateDir) -> float | None:
    """Returns the snapshot's age in seconds, or None where readers see the live database."""
    with suppress(OSError):
        if _reads_snapshot(state):
            return max(0.0, time.time() - state.results.stat().st_mtime)
    return None


def note_on_age(state: StateDir) -> str | None:
    """Returns a note that tells the user how old the snapshot is, or None where readers see the live database."""
    age = snapshot_age(state)
    if age is None:
        return None
    return f"as of a snapshot that is {duration(round(age))} old"


@contextmanager
def open_database(state: StateDir) -> Iterator[Reader]:
    """Yields a reader that sees one consistent state of the database. Raises NoDatabase if there is none yet.

    Keep the block short: a long read makes the daemon's log file grow.
    """
    is_snapshot = _reads_snapshot(state)
    path = state.results if is_snapshot else state.database
    absent = NoDatabase(f"there are no results yet ({path} does not exist); run `orchestrator start` first")
    if not path.exists():
        raise absent
    require_sqlite()
    try:
        with ExitStack() as stack:
            connection = stack.enter_context(closing(_connect(path, is_snapshot=is_snapshot)))
            if (revision := stored_revision(connection, path)) is None:
                raise absent
            if revision > REVISION:
                raise too_new_error(path, revision)
            if revision < REVISION:
                modified = tuple(file.stat().st_mtime_ns for file in (path, Path(f"{path}-wal")) if file.exists())
                upgraded = _upgraded_copy(path, modified, is_snapshot)
                connection = stack.enter_context(closing(_copy_into_memory(upgraded)))
            elif is_snapshot and path.stat().st_size < _READ_WHOLE_BYTES and not Path(f"{path}-wal").exists():
                connection = stack.enter_context(closing(_copy_into_memory(connection)))
            _follow_the_state_directory(connection, state.root)
            connection.execute("BEGIN")
            yield Reader(connection)
    except sqlite3.DatabaseError as error:
        raise unreadable_error(path, error) from None


def _authorise(action: int, first: str | None, *_: Any) -> int:
    """Tells SQLite to allow an action of a user's query only if it reads."""
    # SQLite asks to update its schema table when a query uses a table-valued function.
    is_bookkeeping = action == sqlite3.SQLITE_UPDATE and first == "sqlite_master"
    is_harmless = action == sqlite3.SQLITE_PRAGMA and (first or "").lower() in _HARMLESS_PRAGMAS
    return sqlite3.SQLITE_OK if action in _READING_ACTIONS or is_harmless or is_bookkeeping else sqlite3.SQLITE_DENY


def run_query(db: Reader, sql: str) -> tuple[list[str], list[tuple]]:
    """Runs a user's own query, and returns the names of its columns and its rows.

    Raises OrchestratorError if the query would change anything, and UsageError if it fails for another reason.
    """
    views = db.column("SELECT name FROM sqlite_master WHERE type = 'view'")
    connection = db._driver
    aggregates.add_to(connection)
    connection.set_authorizer(_authorise)
    try:
        cursor = connection.execute(sql)
        names = [column[0] for column in cursor.description or ()]
        return names, [tuple(row) for row in cursor]
    except (sqlite3.Error, UnicodeError) as error:
        text = str(error)
        is_about_windows = "window function" in text
        if not is_about_windows and any(
            word in text for word in ("authoriz", "readonly", "cannot modify", "may not be", "transaction")
        ):
            raise OrchestratorError("`query` only reads: it cannot write, attach or change settings") from None
        if "user-defined aggregate" in text:
            raise UsageError(f"the query failed: {aggregates.NAMES} take numbers, with P from 0 to 100") from None
        hint = f"; the views are {', '.join(sorted(views))}" if "no such table" in text else ""
        raise UsageError(f"the query failed: {text}{hint}") from None
