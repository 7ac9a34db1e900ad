"""Publishes whole copies of the database to a state directory on a shared disk, while the live one is local.

SQLite's write-ahead log needs memory that all its users share, which machines do not.
"""

import os
import shutil
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from orchestrator.core.errors import OrchestratorError
from orchestrator.core.files import drafts
from orchestrator.core.paths import StateDir
from orchestrator.store.connection.database_file import beside


def _remove(path: Path) -> None:
    """Deletes a database with the files that SQLite keeps beside it."""
    for each in (path, *beside(path), Path(f"{path}-journal")):
        each.unlink(missing_ok=True)


def _back_up(database: Path, copy: Path) -> int:
    """Copies the live database into one file that needs no log, and returns the copy's count of changes."""
    with (
        closing(sqlite3.connect(f"{database.as_uri()}?mode=ro", uri=True)) as live,
        closing(sqlite3.connect(copy)) as target,
    ):
        target.execute("PRAGMA synchronous = OFF")
        live.backup(target)
        target.execute("PRAGMA journal_mode = DELETE")
        (changes,) = target.execute("SELECT coalesce(max(changes), 0) FROM _home").fetchone()
    return changes


def publish(state: StateDir, is_ours: Callable[[], bool]) -> int:
    """Replaces the snapshot with a copy of the live database, and returns that copy's count of changes.

    If it raises OSError or sqlite3.Error, the last snapshot stays in place.
    """
    assert state.snapshot is not None
    copy = state.database.with_name("snapshot.db")
    draft = drafts.draft_in(state.root)
    try:
        _remove(copy)
        changes = _back_up(state.database, copy)
        with copy.open("rb") as source, draft.open("wb") as file:
            shutil.copyfileobj(source, file, 1 << 20)
            file.flush()
            os.fsync(file.fileno())
        if not is_ours():
            raise OSError(None, "another daemon has taken the state directory over")
        # A reader on another machine loses a file that no name leads to any more.
        with suppress(OSError):
            state.previous_snapshot.unlink(missing_ok=True)
            state.previous_snapshot.hardlink_to(state.snapshot)
        for log in beside(state.snapshot):
            log.unlink(missing_ok=True)
        draft.replace(state.snapshot)
        return changes
    finally:
        _remove(copy)
        draft.unlink(missing_ok=True)


def publish_or_raise(state: StateDir, is_ours: Callable[[], bool]) -> int:
    """Publishes a snapshot as `publish` does, but raises OrchestratorError if that fails."""
    try:
        return publish(state, is_ours)
    except (OSError, sqlite3.Error) as error:
        cause = getattr(error, "strerror", None) or error
        raise OrchestratorError(f"cannot write {state.snapshot}: {cause}") from None


@contextmanager
def checked_out(state: StateDir) -> Iterator[None]:
    """Copies the snapshot, if there is one, to the live database's place, and deletes that copy afterwards.

    The caller must hold the lock. What an earlier daemon left on this machine is never used, since another may have run
    since.
    """
    if state.snapshot is None:
        yield
        return
    try:
        _remove(state.database)
        drafts.discard_all(state.root)
        # A project that was moved here from a local disk may have a log.
        for ending in ("", "-wal"):
            with suppress(FileNotFoundError):
                shutil.copyfile(f"{state.snapshot}{ending}", f"{state.database}{ending}")
    except OSError as error:
        raise OrchestratorError(
            f"cannot copy {state.snapshot} to {state.database.parent}: {error.strerror}; "
            "set TMPDIR to a local disk with room"
        ) from None
    try:
        yield
    finally:
        with suppress(OSError):
            _remove(state.database)
