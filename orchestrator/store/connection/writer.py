"""Opens and upgrades the writer's connection, which waits while the database is locked or its disk is full."""

import shutil
import sqlite3
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial, wraps
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

from sqlalchemy import CursorResult, Executable
from sqlalchemy.exc import OperationalError

from orchestrator.core.errors import OrchestratorError, describe
from orchestrator.core.files.disks import network_file_system
from orchestrator.core.paths import shipped_path
from orchestrator.store import REVISION
from orchestrator.store.connection.database_file import DatabaseFile, remove_other_users_leftovers
from orchestrator.store.connection.migrate import make_engine, migrate
from orchestrator.store.connection.reader import Reader, require_sqlite, unreadable_error
from orchestrator.store.connection.revisions import stored_revision

T = TypeVar("T")
P = ParamSpec("P")
_TRANSIENT_ERRORS = ("BUSY", "LOCKED", "FULL", "IOERR", "READONLY", "CANTOPEN", "PROTOCOL")
_WAL_BYTES = 64_000_000
# VACUUM writes the database twice, and must leave the trainer room.
_ROOM_TO_REBUILD = 4


def _refuse_network_file_system(path: Path) -> None:
    if kind := network_file_system(path):
        raise OrchestratorError(
            f"{path} is on a network file system ({kind}), where SQLite's WAL mode is unsafe; "
            "set `database` to a file on a local disk, or remove that key"
        )


def connect(path: Path) -> sqlite3.Connection:
    # Without `isolation_level=None` the driver would commit in the middle of a migration.
    return sqlite3.connect(path, isolation_level=None, timeout=1, check_same_thread=False)


class Database(Reader):
    """The one connection that writes.

    `on_trouble` is called with the reason why a write must wait, and with None once the write has succeeded. It may
    raise to give the write up.
    """

    def __init__(self, path: Path, on_trouble: Callable[[str | None], None]) -> None:
        self._path = path
        self._on_trouble = on_trouble
        self._file: DatabaseFile | None = None
        require_sqlite()
        _refuse_network_file_system(path)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            remove_other_users_leftovers(path)
            super().__init__(connect(path))
        except (OSError, sqlite3.Error) as error:
            raise OrchestratorError(f"cannot open {path}: {describe(error)}; check its directory") from None
        try:
            # A writer's first read rolls back whatever a killed one left half committed.
            revision = self._retry(lambda: stored_revision(self._driver, path))
            self._engine = make_engine(self._driver)
            self._connection = self._engine.connect()
            if revision != REVISION:
                self._driver.execute("PRAGMA secure_delete = ON")
                migrate(self._connection, path, revision, shipped_path("migrations"))
            self._retry(self._configure)
            self._clear_free_pages()
        except BaseException as error:
            self._driver.close()
            if isinstance(error, sqlite3.DatabaseError):
                raise unreadable_error(path, error) from None
            raise

    def _configure(self) -> None:
        if self._driver.execute("PRAGMA journal_mode = WAL").fetchone()[0] != "wal":
            raise OrchestratorError(f"{self._path} cannot use WAL mode; set `database` to a file on a local disk")
        # This must follow the migrations: with foreign keys on, rebuilding a table would delete its children.
        self._driver.execute("PRAGMA foreign_keys = ON")
        self._driver.execute(f"PRAGMA journal_size_limit = {_WAL_BYTES}")

    def _clear_free_pages(self) -> None:
        """Rebuilds the file without its free pages, if a migration has asked for that through `user_version`.

        Without room or the lock, this is put off until the next start.
        """
        if not self.value("PRAGMA user_version"):
            return
        with suppress(sqlite3.OperationalError):
            if shutil.disk_usage(self._path.parent).free > _ROOM_TO_REBUILD * self._path.stat().st_size:
                self._driver.execute("VACUUM")
                self._driver.execute("PRAGMA user_version = 0")
        self.shrink()

    def _retry(self, action: Callable[[], T]) -> T:
        """Calls `action` until it succeeds, and rolls back after each error that may clear by itself."""
        troubled = False
        while True:
            try:
                result = action()
            except (OperationalError, sqlite3.OperationalError) as error:
                cause = getattr(error, "orig", error)
                if not any(word in getattr(cause, "sqlite_errorname", "") for word in _TRANSIENT_ERRORS):
                    raise
                self._driver.rollback()
                troubled = True
                self._on_trouble(f"cannot write {self._path}: {cause}; evaluations wait until that clears")
                time.sleep(0.25)
            else:
                if troubled:
                    self._on_trouble(None)
                return result

    def transaction(self, change: Callable[[], T], *, durable: bool = False) -> T:
        """Runs `change` as one transaction, or as part of the one that is open, and returns its result.

        `change` may be called several times. With `durable`, a new transaction also survives a power cut.
        """
        if self._connection.in_transaction():
            return change()

        def attempt() -> T:
            self._driver.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
            with self._connection.begin():
                return change()

        return self._retry(attempt)

    def execute(self, statement: Executable, parameters: Any = None) -> CursorResult:
        return self.transaction(lambda: self._connection.execute(statement, parameters))

    def change(self, sql: str, values: Mapping[str, Any]) -> list[tuple]:
        """Runs plain SQL with named values in a transaction, and returns its rows.

        It is for statements that SQLAlchemy's expressions would only obscure.
        """
        return self.transaction(lambda: self._driver.execute(sql, values).fetchall())

    def insert(self, sql: str, values: Mapping[str, Any]) -> int:
        """Runs an INSERT in plain SQL, and returns the new row's id."""
        return self.transaction(lambda: self._driver.execute(sql, values).lastrowid or 0)

    def insert_many(self, sql: str, rows: list[tuple]) -> None:
        """Runs an INSERT in plain SQL for each of the rows."""
        self.transaction(lambda: self._driver.executemany(sql, rows))

    @property
    def writes(self) -> int:
        """The number of rows that this connection has changed."""
        return self._driver.total_changes

    def shrink(self) -> None:
        """Frees the space of the write-ahead log, unless a reader still needs it."""
        with suppress(sqlite3.OperationalError):
            self._driver.execute("PRAGMA busy_timeout = 0")
            self._driver.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        self._driver.execute("PRAGMA busy_timeout = 1000")

    def watch_file(self, identity: str) -> None:
        """Notes how the file looks, so that `mishap` can tell later what has been done to it."""
        self.shrink()
        self._file = DatabaseFile(self._path, self._driver, identity)

    def mishap(self) -> str | None:
        """Returns what someone has done to the file since `watch_file`, such as "deleted", or None."""
        return self._file.mishap() if self._file else None

    def rows(self, sql: str, *parameters: object) -> list[sqlite3.Row]:
        """Returns the query's rows.

        It takes no lock, so it can poll. Inside a transaction it sees that one's changes.
        """
        fetch = partial(super().rows, sql, *parameters)
        return fetch() if self._driver.in_transaction else self._retry(fetch)

    def close(self) -> None:
        if self._file and self.mishap():
            self._file.detach()
        self._connection.close()
        self._engine.dispose()


def atomic(operation: Callable[Concatenate[Database, P], T]) -> Callable[Concatenate[Database, P], T]:
    """Makes an operation of several statements run as one transaction."""

    @wraps(operation)
    def in_one_transaction(db: Database, /, *arguments: P.args, **options: P.kwargs) -> T:
        return db.transaction(lambda: operation(db, *arguments, **options))

    return in_one_transaction
