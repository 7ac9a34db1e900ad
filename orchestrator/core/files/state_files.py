"""Tells our lone files in the state directory from other people's, which may lie anywhere among them.

Folders that we fill have a list instead; see `own_files`.
"""

import errno
import json
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from orchestrator.core.errors import OrchestratorError
from orchestrator.core.files import drafts
from orchestrator.core.formatting import timestamp
from orchestrator.core.paths import StateDir

# This file says how many results the event files of one job on one run hold.
EXPORT_MARKER = ".exported"
# Trainers put their host's name after the time.
_EVENT_FILE = re.compile(r"events\.out\.tfevents\.\d{19}")
_LONGEST_RECORD = 1_000_000


def _is_record_with(path: Path, keys: set[str]) -> bool:
    """Returns whether the file is JSON with these keys, or is empty.

    A power cut can leave one of our records empty, and nothing is lost with an empty file.
    """
    with suppress(OSError, ValueError, TypeError):
        if path.is_file() and path.stat().st_size < _LONGEST_RECORD:
            content = path.read_bytes()
            return not content or keys <= set(json.loads(content))
    return False


def is_signal(path: Path) -> bool:
    """Returns whether the file is a stop signal of ours."""
    return _is_record_with(path, {"event", "evaluation_id", "saved_at"})


def is_best_link(path: Path) -> bool:
    """Returns whether the path is a link of ours to a kept copy."""
    return path.is_symlink() and bool(re.fullmatch(r"(\.\./)+kept/\d+", os.readlink(path)))


def event_files(folder: Path) -> list[Path]:
    """Lists the files that we wrote for TensorBoard in the folder of one job on one run."""
    events = [path for path in folder.glob("*/events.out.tfevents.*") if _EVENT_FILE.fullmatch(path.name)]
    return [*folder.glob(EXPORT_MARKER), *events]


def all_event_files(folder: Path) -> list[Path]:
    """Lists the files that we wrote for TensorBoard anywhere below a folder."""
    return [path for marker in folder.rglob(EXPORT_MARKER) for path in event_files(marker.parent)]


def link_and_signal(state: StateDir, run: str, job: str) -> list[Path]:
    """Lists the best link and the stop signal of a job on a run, as far as they exist and are ours."""
    link = state.best_link(run, job)
    signal = state.signal(run, job)
    paths = []
    if is_best_link(link):
        paths.append(link)
    if is_signal(signal):
        paths.append(signal)
    return paths


def all_run_files(state: StateDir) -> list[Path]:
    """Lists every best link, stop signal and event file."""
    links = filter(is_best_link, state.best.rglob("*"))
    signals = (path for path in state.signals.rglob("*.json") if is_signal(path) and path.stat().st_size)
    return [*links, *signals, *all_event_files(state.events)]


def numbered_folders(parent: Path) -> list[Path]:
    """Lists what may be the folders of evaluations, in `kept/` or in `artifacts/`."""
    return [path for path in parent.glob("*") if path.name.isdecimal()]


def _remove_empty_parents(path: Path, root: Path) -> None:
    """Deletes the empty folders above a path, but keeps `root` and the folders directly inside it."""
    with suppress(OSError):
        for parent in path.relative_to(root).parents[:-2]:
            (root / parent).rmdir()


def remove(state: StateDir, paths: Iterable[Path]) -> None:
    """Deletes files that this module has listed, with the folders that only they were in."""
    for path in paths:
        with suppress(OSError):
            path.unlink()
        _remove_empty_parents(path, state.root)


def move(state: StateDir, path: Path, target: Path) -> None:
    """Moves a file within the state directory, and deletes the folders that this leaves empty."""
    target.parent.mkdir(parents=True, exist_ok=True)
    path.rename(target)
    _remove_empty_parents(path, state.root)


def folder_aside(state: StateDir, label: str) -> Path:
    """Returns the path for a new folder in `set-aside/`, named by the time and the label."""
    return state.set_aside / f"{timestamp().replace(':', '')}-{label}"


def put_aside(state: StateDir, path: Path) -> None:
    """Moves somebody else's file into `set-aside/`, so that one of ours can take its name."""
    target = folder_aside(state, "changed") / path.relative_to(state.root)
    target.parent.mkdir(parents=True, exist_ok=True)
    path.rename(target)


def require_free_names(state: StateDir) -> None:
    """Raises OrchestratorError if a folder that we have never used has a file that we would overwrite."""
    if _is_record_with(state.lock, {"pid", "troubles"}) or _is_record_with(state.identity, {"identity", "changes"}):
        return
    if state.results.parent == state.root and state.results.exists():
        return  # Opening the database tells whose it is.
    for path in (*state.bookkeeping, state.lease):
        if os.path.lexists(path):
            raise OrchestratorError(
                f"{path} is not ours, and the state directory needs that name; "
                "move it away, or set `state_dir` to another folder"
            )


def link_best(state: StateDir, run: str, job: str, evaluation_id: int) -> None:
    """Points the run's link in `best/` at the kept copy of that evaluation."""
    link = state.best_link(run, job)
    link.parent.mkdir(parents=True, exist_ok=True)
    if os.path.lexists(link) and not is_best_link(link):
        raise FileExistsError(errno.EEXIST, "a file that is not ours has that name; move it away")
    draft = drafts.draft_in(link.parent, link.name)
    drafts.discard(draft)
    depth = len(link.parent.relative_to(state.root).parts)
    draft.symlink_to(Path(*[".."] * depth, state.kept.name, str(evaluation_id)))
    draft.replace(link)
