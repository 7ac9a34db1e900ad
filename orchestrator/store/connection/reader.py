"""Read-only access, for every command but `start`."""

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
from orchestrator.store.connection.lock import is_live_here
from orchestrator.store.connection.revisions import stored_revision, too_new

_HARMLESS_PRAGMAS = {"table_info", "table_xinfo", "table_list", "index_list", "index_info", "integrity_check"}
# A small snapshot is soon replaced, and NFS then takes it from whoever still reads it.
_READ_WHOLE_BYTES = 64_000_000
_NO_INDEX = ("SQLITE_READONLY", "SQLITE_CANTOPEN", "SQLITE_IOERR", "SQLITE_FULL")
_READING = {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE}


class NoDatabase(OrchestratorError):
    pass


class Reader:
    """Its methods are for the modules of the store; everyone else calls their named operations."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._driver = connection

    def rows(self, sql: str, *parameters: object) -> list[sqlite3.Row]:
        cursor = self._driver.cursor()
        cursor.row_factory = sqlite3.Row
        return cursor.execute(sql, parameters).fetchall()

    def column(self, sql: str, *parameters: object) -> list[Any]:
        return [row[0] for row in self.rows(sql, *parameters)]

    def pairs(self, sql: str, *parameters: object) -> dict[Any, Any]:
        """The second column by the first."""
        return {row[0]: row[1] for row in self.rows(sql, *parameters)}

    def value(self, sql: str, *parameters: object) -> Any:
        """None if there is no row."""
        return next(iter(self.column(sql, *parameters)), None)


def require_sqlite() -> None:
    """Python uses the system's SQLite, which no package that we could depend on replaces."""
    try:
        with closing(sqlite3.connect(":memory:")) as connection:
            connection.execute("SELECT iif(1, json('1'), NULL)")
    except sqlite3.OperationalError:
        raise OrchestratorError(
            f"this Python has SQLite {sqlite3.sqlite_version}, and 3.32 or later with its JSON functions is needed; "
            "make our environment from a Python that brings its own, as `uv venv --managed-python` and conda do"
        ) from None


def _connect(path: Path, *, is_snapshot: bool = False) -> sqlite3.Connection:
    """Without a log there is no writer, so the file can be read as it stands. That leaves nothing beside it."""

    def connect(options: str) -> sqlite3.Connection:
        return sqlite3.connect(f"{path.as_uri()}?{options}", uri=True, isolation_level=None, timeout=10)

    log = Path(f"{path}-wal")
    if Path(f"{path}-journal").exists():
        raise NoDatabase(f"{path} is being set up, or that was cut off; `orchestrator start` completes it")
    # What SQLite makes for another user's reader, the owner cannot write.
    if not is_snapshot and (log.exists() or os.geteuid() in (0, path.stat().st_uid)):
        connection = connect("mode=ro")
        try:
            connection.execute("SELECT count(*) FROM sqlite_master")
            return connection
        except sqlite3.DatabaseError as error:
            connection.close()
            # The log's index needs a directory that can be written, and room.
            if not error.sqlite_errorname.startswith(_NO_INDEX):
                raise
        if log.exists() and log.stat().st_size:
            connection = connect("mode=ro&vfs=unix-none")
            connection.execute("PRAGMA locking_mode = EXCLUSIVE")  # It keeps the index in memory, and takes no lock.
            return connection
    return connect("immutable=1")


def unreadable(path: Path, error: sqlite3.Error) -> OrchestratorError:
    if getattr(error, "sqlite_errorname", "").startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
        advice = "it is damaged; put a backup in its place, or move it away, and the next start sets its files aside"
    else:
        advice = "leave it where it is, and check that its disk has room and that you may read it"
    return OrchestratorError(f"cannot read {path}: {error}; {advice}")


def _in_memory(source: sqlite3.Connection) -> sqlite3.Connection:
    copy = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
    source.backup(copy)
    return copy


@lru_cache(maxsize=1)
def _upgraded_copy(path: Path, _state_of_its_files: object, is_snapshot: bool) -> sqlite3.Connection:
    """An earlier release's database is read through a copy in memory. Only a writer upgrades the file."""
    from orchestrator.store.connection.migrate import upgrade_in_place

    with closing(_connect(path, is_snapshot=is_snapshot)) as stored:
        copy = _in_memory(stored)
    upgrade_in_place(copy, path)
    return copy


def _follow_the_state_directory(connection: sqlite3.Connection, root: Path) -> None:
    """Paths in the views start where the last daemon found it, and it may have been moved since."""
    stored = connection.execute("SELECT path FROM _home").fetchone()
    if stored and stored[0] != storable(str(root)) and root.is_dir():
        connection.execute("PRAGMA temp_store = MEMORY")
        connection.execute("CREATE TEMPORARY TABLE _home AS SELECT * FROM main._home")
        connection.execute("UPDATE temp._home SET path = ?", [storable(str(root))])
        for (view,) in connection.execute(
            "SELECT sql FROM sqlite_master WHERE type = 'view' AND sql LIKE '%_home%'"
        ).fetchall():
            connection.execute(view.replace("CREATE VIEW", "CREATE TEMPORARY VIEW", 1))


def reads_snapshot(state: StateDir) -> bool:
    return state.snapshot is not None and not is_live_here(state)


def snapshot_age(state: StateDir) -> float | None:
    """In seconds. None where readers see the database as it is now."""
    with suppress(OSError):
        return max(0.0, time.time() - state.results.stat().st_mtime) if reads_snapshot(state) else None
    return None


def note_on_age(state: StateDir) -> str | None:
    return None if (age := snapshot_age(state)) is None else f"as of a snapshot that is {duration(round(age))} old"


@contextmanager
def open_database(state: StateDir) -> Iterator[Reader]:
    """One consistent snapshot. Keep it short: a long read makes the daemon's log file grow."""
    is_snapshot = reads_snapshot(state)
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
                raise too_new(path, revision)
            if revision < REVISION:
                files = tuple(each.stat().st_mtime_ns for each in (path, Path(f"{path}-wal")) if each.exists())
                connection = stack.enter_context(closing(_in_memory(_upgraded_copy(path, files, is_snapshot))))
            elif is_snapshot and path.stat().st_size < _READ_WHOLE_BYTES and not Path(f"{path}-wal").exists():
                connection = stack.enter_context(closing(_in_memory(connection)))
            _follow_the_state_directory(connection, state.root)
            connection.execute("BEGIN")
            yield Reader(connection)
    except sqlite3.DatabaseError as error:
        raise unreadable(path, error) from None


def _authorise(action: int, first: str | None, *_: Any) -> int:
    # SQLite asks to update its schema table when a query uses a table-valued function.
    is_bookkeeping = action == sqlite3.SQLITE_UPDATE and first == "sqlite_master"
    is_harmless = action == sqlite3.SQLITE_PRAGMA and (first or "").lower() in _HARMLESS_PRAGMAS
    return sqlite3.SQLITE_OK if action in _READING or is_harmless or is_bookkeeping else sqlite3.SQLITE_DENY


def run_query(db: Reader, sql: str) -> tuple[list[str], list[tuple]]:
    """A user's own query, with its columns' names."""
    views, connection = db.column("SELECT name FROM sqlite_master WHERE type = 'view'"), db._driver
    connection.set_authorizer(_authorise)
    try:
        cursor = connection.execute(sql)
        return [column[0] for column in cursor.description or ()], [tuple(row) for row in cursor]
    except (sqlite3.Error, UnicodeError) as error:
        text = str(error)
        if any(word in text for word in ("authoriz", "readonly", "cannot modify", "may not be", "transaction")):
            raise OrchestratorError("`query` only reads: it cannot write, attach or change settings") from None
        hint = f"; the views are {', '.join(sorted(views))}" if "no such table" in text else ""
        raise UsageError(f"the query failed: {text}{hint}") from None
