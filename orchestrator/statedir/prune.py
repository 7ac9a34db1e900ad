"""What takes the space in a state directory, and what of it `prune` may free. No score is among that."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from orchestrator.checkpoints.copies.copying import has_files_of
from orchestrator.checkpoints.copies.pins import pins_with_originals, remove_pin
from orchestrator.core.files import drafts, own_files, state_files
from orchestrator.core.paths import StateDir, size_of
from orchestrator.statedir.ownership import require_own_database
from orchestrator.statedir.reconcile import add_missing_lists
from orchestrator.store.connection.database_file import beside
from orchestrator.store.connection.reader import NoDatabase, open_database
from orchestrator.store.write import files
from orchestrator.store.write.files import KeptFolder


class _Files(NamedTuple):
    paths: list[Path]
    # None for those that stay.
    delete: Callable[[], None] | None = None


@dataclass(frozen=True)
class Share:
    what: str
    size: int
    delete: Callable[[], None] | None

    @property
    def can_go(self) -> bool:
        return self.delete is not None


def _own(folders: Iterable[Path], remove: Callable[[Path], None] = own_files.remove) -> _Files:
    """What we wrote in these folders."""
    folders = list(folders)
    paths = (folder / name for folder in folders for name in own_files.unchanged(folder))

    def delete() -> None:
        for folder in folders:
            remove(folder)

    return _Files([path for path in paths if not path.is_dir()], delete)


def _spare_copies(state: StateDir, kept: list[KeptFolder]) -> list[Path]:
    """One that has no rank now may get it back when an edit is undone, so it goes only if it is not the only copy."""
    linked = {path.resolve() for path in filter(state_files.is_best_link, state.best.rglob("*"))}
    ranked = {
        each.checkpoint.key
        for each in kept
        if each.is_current and each.rank is not None
        if has_files_of(state.kept / str(each.evaluation_id), each.checkpoint.candidate)
    }
    spare = []
    for each in kept:
        folder = state.kept / str(each.evaluation_id)
        is_in_use = (each.is_current and each.rank is not None) or folder.resolve() in linked
        if not is_in_use and (each.checkpoint.key in ranked or each.checkpoint.is_unchanged):
            spare.append(folder)
    return spare


def survey(state: StateDir, *, is_daemon_running: bool) -> list[Share]:
    kept, with_artifacts = [], []
    with suppress(NoDatabase), open_database(state) as db:
        require_own_database(db, state)
        add_missing_lists(db, state)
        kept, with_artifacts = files.kept_folders(db), files.with_artifacts(db)
    spare_copies = _spare_copies(state, kept)
    needed_copies = {state.kept / str(each.evaluation_id) for each in kept} - set(spare_copies)
    # A running daemon gives these back by itself.
    spare_pins = [] if is_daemon_running else [pin / "files" for pin in pins_with_originals(state.pins)]
    half_made = [] if is_daemon_running else drafts.drafts_in(state.scratch)
    old_events = state_files.all_event_files(state.set_aside)
    shares = {
        "the database": _Files([state.results, *beside(state.results)]),
        "the best checkpoints, and only copies of earlier ones": _Files(list(needed_copies)),
        "kept copies that are no longer among the best": _own(spare_copies),
        "artifacts": _own(state.artifacts / str(evaluation_id) for evaluation_id in with_artifacts),
        "waiting copies whose originals are there": _own(spare_pins, lambda folder: remove_pin(folder.parent)),
        "what a killed daemon left half made": _Files(
            half_made, None if is_daemon_running else partial(drafts.discard_all, state.scratch)
        ),
        "other waiting copies, and work in progress": _Files([state.pins, *drafts.drafts_in(state.scratch)]),
        "TensorBoard's files": _Files(state_files.all_event_files(state.events)),
        "artifacts of earlier databases": _own(
            path for path in state.set_aside.glob(f"*/{state.artifacts.name}/*") if path.name.isdecimal()
        ),
        "event files of earlier databases": _Files(old_events, partial(state_files.remove, state, old_events)),
        f"other files in {state.set_aside.name}/": _Files([state.set_aside]),
        "the rest": _Files([state.root]),
    }
    seen: set[int] = set()
    return [Share(what, sum(size_of(path, seen) for path in each.paths), each.delete) for what, each in shares.items()]


def free(state: StateDir, *, is_daemon_running: bool) -> None:
    """It looks again, since the trainer may have deleted an original while the user was being asked."""
    for share in survey(state, is_daemon_running=is_daemon_running):
        if share.delete:
            share.delete()
