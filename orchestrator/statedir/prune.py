"""Measures what takes the space in a state directory, and frees what `prune` may. No score is ever deleted."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from orchestrator.checkpoints.copies.copying import has_files_of
from orchestrator.checkpoints.copies.pin_folders import pins_with_originals, remove_pin
from orchestrator.core.files import drafts, own_files, state_files
from orchestrator.core.paths import StateDir, size_of
from orchestrator.statedir.ownership import require_own_database
from orchestrator.statedir.reconcile import add_missing_lists
from orchestrator.store.connection.database_file import beside
from orchestrator.store.connection.reader import NoDatabase, open_database
from orchestrator.store.write import files
from orchestrator.store.write.files import KeptFolder


class _Files(NamedTuple):
    """One kind of files, and how to delete them."""

    paths: list[Path]
    # This is None for files that must stay.
    delete: Callable[[], None] | None = None


@dataclass(frozen=True)
class Share:
    """The bytes that one kind of files takes, and how to delete them if `prune` may."""

    what: str
    size: int
    delete: Callable[[], None] | None

    @property
    def can_be_deleted(self) -> bool:
        return self.delete is not None


def _our_files_in(folders: Iterable[Path], remove: Callable[[Path], None] = own_files.remove) -> _Files:
    """Returns the unchanged files that we wrote in these folders."""
    folders = list(folders)
    paths = (folder / name for folder in folders for name in own_files.unchanged(folder))

    def delete() -> None:
        for folder in folders:
            remove(folder)

    return _Files([path for path in paths if not path.is_dir()], delete)


def _is_ranked(copy: KeptFolder) -> bool:
    return copy.is_current and copy.rank is not None


def _spare_copies(state: StateDir, kept: list[KeptFolder]) -> list[Path]:
    """Returns the folders of the kept copies that may be deleted.

    A copy without a rank may get it back when an edit is undone, so it is spare only if it is not the only copy.
    """
    linked = {path.resolve() for path in filter(state_files.is_best_link, state.best.rglob("*"))}
    ranked = {
        copy.checkpoint.key
        for copy in kept
        if _is_ranked(copy) and has_files_of(state.kept / str(copy.evaluation_id), copy.checkpoint.candidate)
    }
    spare = []
    for copy in kept:
        folder = state.kept / str(copy.evaluation_id)
        is_in_use = _is_ranked(copy) or folder.resolve() in linked
        if not is_in_use and (copy.checkpoint.key in ranked or copy.checkpoint.is_unchanged):
            spare.append(folder)
    return spare


def measure_shares(state: StateDir, *, is_daemon_running: bool) -> list[Share]:
    """Divides the state directory into shares. Each file counts once, in the first share that has it."""
    kept = []
    with_artifacts = []
    with suppress(NoDatabase), open_database(state) as db:
        require_own_database(db, state)
        add_missing_lists(db, state)
        kept = files.kept_folders(db)
        with_artifacts = files.with_artifacts(db)
    spare_copies = _spare_copies(state, kept)
    needed_copies = {state.kept / str(each.evaluation_id) for each in kept} - set(spare_copies)
    # A running daemon deletes these by itself.
    spare_pins = [] if is_daemon_running else [pin / "files" for pin in pins_with_originals(state.pins)]
    half_made = [] if is_daemon_running else drafts.drafts_in(state.scratch)
    old_events = state_files.all_event_files(state.set_aside)
    shares = {
        "the database": _Files([state.results, *beside(state.results)]),
        "the best checkpoints, and only copies of earlier ones": _Files(list(needed_copies)),
        "kept copies that are no longer among the best": _our_files_in(spare_copies),
        "artifacts": _our_files_in(state.artifacts / str(evaluation_id) for evaluation_id in with_artifacts),
        "waiting copies whose originals are there": _our_files_in(spare_pins, lambda folder: remove_pin(folder.parent)),
        "what a killed daemon left half made": _Files(
            half_made, None if is_daemon_running else partial(drafts.discard_all, state.scratch)
        ),
        "other waiting copies, and work in progress": _Files([state.pins, *drafts.drafts_in(state.scratch)]),
        "TensorBoard's files": _Files(state_files.all_event_files(state.events)),
        "artifacts of earlier databases": _our_files_in(
            path for path in state.set_aside.glob(f"*/{state.artifacts.name}/*") if path.name.isdecimal()
        ),
        "event files of earlier databases": _Files(old_events, partial(state_files.remove, state, old_events)),
        f"other files in {state.set_aside.name}/": _Files([state.set_aside]),
        "the rest": _Files([state.root]),
    }
    seen: set[int] = set()
    return [Share(what, sum(size_of(path, seen) for path in each.paths), each.delete) for what, each in shares.items()]


def free(state: StateDir, *, is_daemon_running: bool) -> None:
    """Deletes every share that may be deleted.

    It surveys again, since the trainer may have deleted an original while the user was being asked.
    """
    for share in measure_shares(state, is_daemon_running=is_daemon_running):
        if share.delete:
            share.delete()
