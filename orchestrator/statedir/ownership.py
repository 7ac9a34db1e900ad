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

from orchestrator.checkpoints.copies.pins import copy_pin, pins_in
from orchestrator.core.errors import OrchestratorError
from orchestrator.core.files import own_files, state_files
from orchestrator.core.paths import StateDir
from orchestrator.store.connection import snapshots
from orchestrator.store.connection.reader import Reader
from orchestrator.store.connection.writer import Database
from orchestrator.store.write import files, queue
from orchestrator.store.write import identity as home

# Rewritten in place at this size, which works even on a full disk.
_RECORD_BYTES = 128
_FIRST_RELEASE = "unnamed"


class StateReplaced(Exception):
    """What the daemon has open is no longer what lies there, so it must start over."""


def _read_record(state: StateDir) -> tuple[str, int] | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        record = json.loads(state.identity.read_bytes())
        return str(record["identity"]), int(record["changes"])
    return None


def _listed_folders(parent: Path) -> list[Path]:
    return [path for path in state_files.numbered_folders(parent) if own_files.read_list(path)]


def _unowned(db: Database, state: StateDir) -> Iterator[Path]:
    """Yields the folders that we filled, and that no row names."""
    kept = {each.evaluation_id for each in files.kept_folders(db)}
    for parent, owners in ((state.kept, kept), (state.artifacts, set(files.with_artifacts(db)))):
        unnamed = (path for path in state_files.numbered_folders(parent) if int(path.name) not in owners)
        yield from filter(own_files.read_list, unnamed)


def _set_aside(state: StateDir, folders: list[Path], lone_files: list[Path], identity: str) -> Path | None:
    """They keep their places relative to each other, so the links in `best/` still work."""
    if not folders and not lone_files:
        return None
    aside = state_files.folder_aside(state, identity)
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


def _save_only_copies(state: StateDir, identity: str) -> None:
    """The new database scores the pins and lets them go. The earlier one, if it comes back, still waits for them."""
    for pin, checkpoint in pins_in(state.pins):
        if not checkpoint.is_unchanged:
            with suppress(OSError):
                copy_pin(pin, checkpoint, state.set_aside / f"waiting-{identity}" / state.pins.name / pin.name)


def require_own_database(db: Reader, state: StateDir) -> None:
    """Before anything is deleted by its id."""
    if (theirs := _read_record(state)) and theirs[0] != home.read(db).identity:
        raise OrchestratorError(
            f"{state.root} holds the files of another database than {state.results}; "
            "run `orchestrator start --once`, which sets them aside, and try again"
        )


class Ownership:
    def __init__(
        self, db: Database, state: StateDir, say: Callable[[str], None], is_ours: Callable[[], bool] = lambda: True
    ) -> None:
        self._db, self._state = db, state
        ours, theirs = home.read(db), _read_record(state)
        identity = ours.identity or uuid.uuid4().hex[:12]
        is_same_database = theirs is not None and theirs[0] == ours.identity
        # Whether the kept copies are sure to be this database's.
        self.was_tied = theirs is not None and is_same_database and theirs[1] <= ours.changes
        if self.was_tied:
            for path in list(_unowned(db, state)):
                own_files.remove(path)  # A crash came between making it and recording it.
        else:
            is_related = is_same_database or (theirs is None and queue.last_id(db) > 0)
            if is_related:
                folders, lone_files = list(_unowned(db, state)), []
            else:
                folders = [*_listed_folders(state.kept), *_listed_folders(state.artifacts)]
                lone_files = state_files.of_all_runs(state)
            if not is_related and theirs:
                _save_only_copies(state, theirs[0])
            if folder := _set_aside(state, folders, lone_files, theirs[0] if theirs else _FIRST_RELEASE):
                say(f"set aside  files that {state.results} does not know of are now in {folder}")
            if is_same_database:
                # It is a backup. From here on it goes another way than the database that it was taken of.
                identity = uuid.uuid4().hex[:12]
        self.identity = identity
        home.write_durably(db, replace(ours, identity=identity))
        if state.snapshot:
            snapshots.try_to_publish(state, is_ours)
        self._record = identity, ours.changes
        self._write()
        db.watch_file(identity)

    def _write(self) -> None:
        text = json.dumps({"identity": self._record[0], "changes": self._record[1]})
        descriptor = os.open(self._state.identity, os.O_WRONLY | os.O_CREAT, 0o666)
        try:
            os.pwrite(descriptor, text.encode().ljust(_RECORD_BYTES), 0)
        finally:
            os.close(descriptor)

    def mishap(self) -> str | None:
        if _read_record(self._state) != self._record:
            return f"the state directory was {'replaced' if self._state.identity.exists() else 'cleared'}"
        if what := self._db.mishap():
            return f"the database was {what}"
        return None

    def check(self) -> None:
        """Raises StateReplaced. It also brings the state directory's count up to the database's."""
        if problem := self.mishap():
            raise StateReplaced(problem)
        now = home.read(self._db)
        if now.identity != self.identity or now.changes < self._record[1]:
            raise StateReplaced("the database was restored from a backup")
        if not self._state.snapshot:
            self.count_up_to(now.changes)

    def count_up_to(self, changes: int) -> None:
        """Only to what would survive this machine, or the last snapshot would pass for a backup."""
        if changes > self._record[1]:
            earlier, self._record = self._record, (self.identity, changes)
            try:
                self._write()
            except OSError:
                self._record = earlier
