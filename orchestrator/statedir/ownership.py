"""Ties the database and the state directory to each other.

Folders go by evaluation ids, which another database, or a backup of this one, would give out again. So both sides
carry the same random identity and a count of results. Where they disagree, the files that the database does not
own are set aside, and never deleted or overwritten.
"""

import json
import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from orchestrator.checkpoints.copies.pin_folders import copy_pin, pins_in
from orchestrator.core.errors import OrchestratorError
from orchestrator.core.files import own_files, state_files
from orchestrator.core.paths import StateDir
from orchestrator.store.connection import snapshots
from orchestrator.store.connection.reader import Reader
from orchestrator.store.connection.writer import Database
from orchestrator.store.write import files, identity, queue

# The record is rewritten in place at this size, which works even on a full disk.
_RECORD_BYTES = 128
_FIRST_RELEASE = "unnamed"


class StateReplaced(Exception):
    """The database or the state directory was replaced while the daemon ran, so it must start over."""


class _Record(NamedTuple):
    """What the state directory says of the database that owns it."""

    identity: str
    changes: int


def _new_identity() -> str:
    return uuid.uuid4().hex[:12]


def _read_record(state: StateDir) -> _Record | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        record = json.loads(state.identity.read_bytes())
        return _Record(str(record["identity"]), int(record["changes"]))
    return None


def _listed_folders(parent: Path) -> list[Path]:
    """Returns the numbered folders that hold a list of our files."""
    return [path for path in state_files.numbered_folders(parent) if own_files.read_list(path)]


def _unowned(db: Database, state: StateDir) -> Iterator[Path]:
    """Yields the folders that we filled, and that no row names."""
    kept = {each.evaluation_id for each in files.kept_folders(db)}
    for parent, owners in ((state.kept, kept), (state.artifacts, set(files.with_artifacts(db)))):
        unnamed = (path for path in state_files.numbered_folders(parent) if int(path.name) not in owners)
        yield from filter(own_files.read_list, unnamed)


def _set_aside(state: StateDir, folders: list[Path], lone_files: list[Path], owner: str) -> Path | None:
    """Moves folders and files aside, and returns where to, or None if there were none.

    They keep their places relative to each other, so the links in `best/` still work.
    """
    if not folders and not lone_files:
        return None
    aside = state_files.folder_aside(state, owner)
    try:
        for path in folders:
            own_files.move(path, aside / path.relative_to(state.root), partial(state_files.put_aside, state))
        for path in lone_files:
            state_files.move(state, path, aside / path.relative_to(state.root))
    except OSError as error:
        raise OrchestratorError(
            f"{state.root} has files of another database, and they cannot be set aside: {error.strerror}; "
            "make room there, or pass another --state-dir"
        ) from None
    return aside


def _save_only_copies(state: StateDir, owner: str) -> None:
    """Sets aside a copy of each pin whose original is gone or has changed.

    The new database scores the pins and releases them. The earlier one, if it comes back, still waits for them.
    """
    for pin, checkpoint in pins_in(state.pins):
        if not checkpoint.is_unchanged:
            with suppress(OSError):
                copy_pin(pin, checkpoint, state.set_aside / f"waiting-{owner}" / state.pins.name / pin.name)


def require_own_database(db: Reader, state: StateDir) -> None:
    """Raises OrchestratorError if the files are another database's. Call it before deleting anything by its id."""
    record = _read_record(state)
    if record and record.identity != identity.read(db).identity:
        raise OrchestratorError(
            f"{state.root} holds the files of another database than {state.results}; "
            "run `orchestrator start --once`, which sets them aside, and try again"
        )


class Ownership:
    """Claims the state directory for a database, and later notices if either of them is replaced."""

    def __init__(
        self, db: Database, state: StateDir, say: Callable[[str], None], is_ours: Callable[[], bool] = lambda: True
    ) -> None:
        self._db = db
        self._state = state
        stored = identity.read(db)
        record = _read_record(state)
        self.identity = stored.identity or _new_identity()
        is_same_database = record is not None and record.identity == stored.identity
        # This says whether the kept copies are sure to be this database's.
        self.was_tied = record is not None and is_same_database and record.changes <= stored.changes
        if self.was_tied:
            for path in list(_unowned(db, state)):
                own_files.remove(path)  # A crash came between making it and recording it.
        else:
            if folder := self._set_aside_unknown_files(record, is_same_database=is_same_database):
                say(f"set aside  files that {state.results} does not know of are now in {folder}")
            if is_same_database:
                # It is a backup. From here on it goes another way than the database that it was taken of.
                self.identity = _new_identity()
        identity.write_durably(db, replace(stored, identity=self.identity))
        if state.snapshot:
            snapshots.publish_or_raise(state, is_ours)
        self._record = _Record(self.identity, stored.changes)
        self._write_record()
        db.watch_file(self.identity)

    def _set_aside_unknown_files(self, record: _Record | None, *, is_same_database: bool) -> Path | None:
        """Sets aside the files that are not this database's, and returns where to, or None if there were none."""
        db = self._db
        state = self._state
        owner = record.identity if record else _FIRST_RELEASE
        is_related = is_same_database or (record is None and queue.last_id(db) > 0)
        if is_related:
            return _set_aside(state, list(_unowned(db, state)), [], owner)
        folders = [*_listed_folders(state.kept), *_listed_folders(state.artifacts)]
        lone_files = state_files.all_run_files(state)
        if record:
            _save_only_copies(state, owner)
        return _set_aside(state, folders, lone_files, owner)

    def _write_record(self) -> None:
        text = json.dumps({"identity": self._record.identity, "changes": self._record.changes})
        descriptor = os.open(self._state.identity, os.O_WRONLY | os.O_CREAT, 0o666)
        try:
            os.pwrite(descriptor, text.encode().ljust(_RECORD_BYTES), 0)
        finally:
            os.close(descriptor)

    def mishap(self) -> str | None:
        """Returns what has happened to the state directory or the database's file, or None if both are in place."""
        if _read_record(self._state) != self._record:
            fate = "replaced" if self._state.identity.exists() else "cleared"
            return f"the state directory was {fate}"
        if what := self._db.mishap():
            return f"the database was {what}"
        return None

    def check(self) -> None:
        """Raises StateReplaced if either side was replaced, and otherwise keeps the directory's count up to date."""
        if problem := self.mishap():
            raise StateReplaced(problem)
        stored = identity.read(self._db)
        if stored.identity != self.identity or stored.changes < self._record.changes:
            raise StateReplaced("the database was restored from a backup")
        if not self._state.snapshot:
            self.count_up_to(stored.changes)

    def count_up_to(self, changes: int) -> None:
        """Increases the count of changes in the state directory's record.

        Pass only a count that would survive the loss of this machine, or the last snapshot would pass for a backup.
        """
        if changes > self._record.changes:
            earlier = self._record
            self._record = _Record(self.identity, changes)
            try:
                self._write_record()
            except OSError:
                self._record = earlier
