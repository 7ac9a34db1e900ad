"""Compares the rows that name files with the files that are there, and mends the differences."""

from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from pathlib import Path

from orchestrator.checkpoints import sources
from orchestrator.checkpoints.copies.copying import digest_of_copy, has_files_of, names_in_copy, restrict_to_originals
from orchestrator.checkpoints.saved import SavedCheckpoint
from orchestrator.core.files import drafts, own_files, state_files
from orchestrator.core.files.own_files import Proof
from orchestrator.core.formatting import epoch_seconds
from orchestrator.core.paths import StateDir
from orchestrator.store.connection.reader import Reader
from orchestrator.store.connection.writer import Database
from orchestrator.store.write import files
from orchestrator.store.write.files import KeptFolder

_TIME_ROUNDING_SECONDS = 1.0


def _has_content_of(folder: Path, checkpoint: SavedCheckpoint) -> bool:
    """Returns whether the folder holds the checkpoint's files, with the right digest."""
    is_there = has_files_of(folder, checkpoint.candidate)
    return is_there and digest_of_copy(sources.locate(folder), checkpoint.candidate) == checkpoint.digest


def _list_kept_copy(folder: Path, checkpoint: SavedCheckpoint) -> None:
    """Gives a kept copy the list of our files in it, if it has none. Its content must just have been verified."""
    if not own_files.read_list(folder):
        links = checkpoint.metadata.format.stable_names(checkpoint.candidate, "best")
        with suppress(OSError):
            own_files.record(folder, [*names_in_copy(checkpoint.candidate), *links])


def _was_there(path: Path, finished_at: str) -> bool:
    """Returns whether the file was there when its evaluation finished. A later one is not what that made."""
    return path.exists() and path.stat().st_mtime <= epoch_seconds(finished_at) + _TIME_ROUNDING_SECONDS


def _list_artifacts(db: Reader, state: StateDir, evaluation_ids: Collection[int] | None) -> None:
    """Gives the folders of these evaluations' artifacts their missing lists. None stands for all evaluations."""
    by_folder: dict[Path, dict[str, str]] = defaultdict(dict)
    for path, finished_at in files.artifacts_at_hand(db).items():
        _, number, name = path.split("/", 2)
        if evaluation_ids is None or int(number) in evaluation_ids:
            by_folder[state.artifacts / number][name] = finished_at
    for folder, finished in by_folder.items():
        if folder.is_dir() and not (folder / own_files.LIST).exists():
            with suppress(OSError):
                own_files.record(folder, (name for name, at in finished.items() if _was_there(folder / name, at)))


def add_missing_lists(db: Reader, state: StateDir, evaluation_ids: Collection[int] | None = None) -> None:
    """Gives each folder of formats 0001 to 0004 the list of our files in it, from its rows."""
    _list_artifacts(db, state, evaluation_ids)
    for kept in files.kept_folders(db):
        folder = state.kept / str(kept.evaluation_id)
        is_asked_for = evaluation_ids is None or kept.evaluation_id in evaluation_ids
        if is_asked_for and not own_files.read_list(folder) and _has_content_of(folder, kept.checkpoint):
            _list_kept_copy(folder, kept.checkpoint)


def _try_to_move(state: StateDir, source: Path, target: Path) -> bool:
    """Moves our files from one folder to another, and returns whether that worked."""
    with suppress(OSError):
        own_files.move(source, target, partial(state_files.put_aside, state))
        return True
    return False


def _check_kept_copy(state: StateDir, kept: KeptFolder, proof: Proof, *, may_be_another: bool) -> bool:
    """Returns whether a kept copy is there and whole, after taking it back if it had been set aside.

    A copy that is damaged is set aside and not deleted, since it may have been edited.
    """
    folder = state.kept / str(kept.evaluation_id)
    checkpoint = kept.checkpoint
    if proof is not Proof.MODIFICATION_TIME:
        restrict_to_originals(folder, checkpoint)
    is_listed = bool(own_files.read_list(folder))
    # One that was lost and has turned up may be anybody's.
    if not is_listed or may_be_another or (kept.is_lost and has_files_of(folder, checkpoint.candidate)):
        is_sound = _has_content_of(folder, checkpoint)
    else:
        is_sound = not own_files.is_damaged(folder, names_in_copy(checkpoint.candidate), proof)
    if is_listed and not is_sound:
        aside = state_files.folder_aside(state, "changed") / state.kept.name / folder.name
        _try_to_move(state, folder, aside)
    if is_sound and has_files_of(folder, checkpoint.candidate):
        _list_kept_copy(folder, checkpoint)
        return True
    return _restore_from_aside(state, folder, checkpoint)


def _restore_from_aside(state: StateDir, folder: Path, checkpoint: SavedCheckpoint) -> bool:
    """Moves a sound copy that was set aside back into its folder. Returns whether there was one, and it moved."""
    for aside in state.set_aside.glob(f"*/{state.kept.name}/{folder.name}"):
        if not aside.parents[1].name.endswith("-changed") and _has_content_of(aside, checkpoint):
            _list_kept_copy(aside, checkpoint)
            return _try_to_move(state, aside, folder)
    return False


def check_kept_copies(
    db: Database,
    state: StateDir,
    proof: Proof = Proof.MODIFICATION_TIME,
    *,
    may_be_others: bool = False,
    checkpoint_id: int | None = None,
) -> set[int]:
    """Marks kept copies as lost or found, and returns the ids of the tracks for which that has changed.

    By default it checks the copies of every checkpoint.
    """
    tracks = set()
    for kept in files.kept_folders(db, checkpoint_id):
        is_there = _check_kept_copy(state, kept, proof, may_be_another=may_be_others)
        if is_there == kept.is_lost:
            files.set_copy_lost(db, kept.evaluation_id, not is_there)
            tracks.add(kept.track_id)
    return tracks


def renew_extras(state: StateDir, kept: KeptFolder, pin: Path) -> None:
    """Gives a kept copy the extras that its original has now, from a pin of it."""
    draft = drafts.draft_in(state.kept)
    with suppress(OSError):
        own_files.link(pin, draft, kept.checkpoint.candidate.extras or ())
        _try_to_move(state, draft, state.kept / str(kept.evaluation_id))
    drafts.discard(draft)


def take_back_own_files(db: Database, state: StateDir, identity: str) -> None:
    """Takes back the pins and artifacts that were set aside while another database had the state directory."""
    for pin in list(state.set_aside.glob(f"*-{identity}/{state.pins.name}/*")):
        with suppress(OSError):
            state_files.move(state, pin, state.pins / pin.name)
    owners = set(map(str, files.with_artifacts(db)))
    for folder in sorted(state.set_aside.glob(f"*-{identity}/{state.artifacts.name}/*"), reverse=True):
        if folder.name not in owners or own_files.read_list(state.artifacts / folder.name):
            continue
        with suppress(OSError):
            if own_files.read_list(folder):
                _try_to_move(state, folder, state.artifacts / folder.name)
            else:
                state_files.move(state, folder, state.artifacts / folder.name)


def check_artifacts(db: Database, state: StateDir, *, each_file: bool = False) -> None:
    """Marks artifacts as lost or found. Without `each_file`, one that was there is judged by its folder alone."""
    folders = {path.name for path in state.artifacts.iterdir()} if state.artifacts.is_dir() else set()
    changed = []
    for path, was_lost in files.artifact_paths(db).items():
        is_lost = path.split("/")[1] not in folders
        # A name that is not UTF-8 is stored with backslashes.
        if not is_lost and (each_file or was_lost) and "\\" not in path:
            is_lost = not (state.root / path).exists()
        if is_lost != was_lost:
            changed.append((path, is_lost))
    files.set_artifacts_lost(db, changed)
