"""Finds a run's logs: in its own folders, and where a job's `trainer_logs` points."""

import glob
import os
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

from orchestrator.checkpoints import sources
from orchestrator.checkpoints.logs.base import Bookmark, Piece
from orchestrator.checkpoints.logs.csv_logs import read_table
from orchestrator.checkpoints.logs.event_files import read_events
from orchestrator.checkpoints.logs.histories import read_evaluations, read_trainer_state
from orchestrator.checkpoints.sources.base import SourcePath
from orchestrator.core.formatting import storable

TRAINER_STATE = "trainer_state.json"
# A run may hold its data too, so the search is bounded.
_DEEPEST = 4
_MOST_FOLDERS = 100
_MOST_ENTRIES_OF_A_SUBFOLDER = 500

# It takes a file, its name and its size.
LogReader = Callable[[IO[bytes], str, int, Bookmark], Piece]


class LogFile(NamedTuple):
    """A file that is named like a log."""

    # What its bookmark is stored under. That is its source, except that all of the Trainer's states are one log.
    key: str
    # Its path from the run's directory.
    source: str
    path: SourcePath
    read: LogReader


@dataclass(frozen=True)
class LogPlaces:
    """Where to look for one run's logs."""

    directory: Path
    # The run's checkpoints that are folders, the newest last. They are not searched.
    checkpoint_folders: tuple[str, ...] = ()
    # Nor are these, which are other runs and our own state.
    foreign_folders: frozenset[Path] = frozenset()
    # The globs of `trainer_logs`, which start at the run or else at `base`.
    patterns: tuple[str, ...] = ()
    base: Path = Path()
    # Another run with the same globs. What they match for both runs is neither's own.
    sibling: Path | None = None


def _reader_for(name: str) -> LogReader | None:
    if ".tfevents." in name:
        return read_events
    if name == TRAINER_STATE:
        return read_trainer_state
    if name == "evaluations.npz":
        return read_evaluations
    is_table = name.lower().endswith((".csv", ".tsv", ".log"))
    return read_table if is_table and not name.endswith("monitor.csv") else None


def _search(directory: Path, prefix: str, places: LogPlaces) -> Iterator[LogFile]:
    """Yields the logs in a folder and below it, the nearest first. `prefix` is the folder's path from the run."""
    skipped = set(places.checkpoint_folders)
    folders = deque([sources.locate(directory)])
    for _ in range(_MOST_FOLDERS):
        if not folders:
            return
        folder = folders.popleft()
        with suppress(OSError):
            for entry in islice(folder.entries(), _MOST_ENTRIES_OF_A_SUBFOLDER if folder.relative else None):
                if entry.name.startswith("."):
                    continue
                if entry.is_folder:
                    name = (folder / entry.name).relative
                    is_ours = name not in skipped and directory / name not in places.foreign_folders
                    if is_ours and name.count("/") < _DEEPEST:
                        folders.append(folder / entry.name)
                elif reader := _reader_for(entry.name):
                    source = storable(prefix + (folder / entry.name).relative)
                    yield LogFile(source, source, folder / entry.name, reader)


def _matches(pattern: str, run: Path, base: Path) -> set[Path]:
    """Returns what a glob matches from the run's directory, or failing that from the config's."""
    for start in (run, base):
        if names := glob.glob(os.path.expanduser(pattern), root_dir=start, recursive=True):
            return {Path(os.path.normpath(start / name)) for name in names}
    return set()


def _own_matches(pattern: str, places: LogPlaces) -> list[Path]:
    """Returns the matches whose paths are most like the run's, or without any, those that no other run would claim."""
    run = places.directory
    matches = _matches(pattern, run, places.base)
    own_words = set(Path(os.path.relpath(run, places.base)).parts)
    likeness = {}
    for path in matches:
        words = {*Path(os.path.relpath(path, places.base)).parts, path.stem}
        if run.name in words:
            likeness[path] = len(words & own_words)
    named = [path for path, shared in likeness.items() if shared == max(likeness.values())]
    if not named and places.sibling:
        matches -= _matches(pattern, places.sibling, places.base)
    return sorted(named or matches)


def _elsewhere(places: LogPlaces) -> Iterator[LogFile]:
    """Yields the logs that the job's globs name. A folder is searched, and a file of any name may be a table."""
    for pattern in places.patterns:
        for path in _own_matches(pattern, places):
            source = storable(os.path.relpath(path, places.directory))
            if path.is_dir():
                yield from _search(path, f"{source}/".removeprefix("./"), places)
            else:
                yield LogFile(
                    source, source, sources.locate(path.parent) / path.name, _reader_for(path.name) or read_table
                )


def _modified(log: LogFile) -> int:
    try:
        return log.path.state().mtime_ns
    except OSError:
        return -1


def find_logs(places: LogPlaces) -> list[LogFile]:
    """Returns the files that may be the run's logs. Of the Trainer's states only the newest counts: it has it all."""
    found = {log.source: log for log in (*_search(places.directory, "", places), *_elsewhere(places))}
    logs = [log for log in found.values() if PurePosixPath(log.source).name != TRAINER_STATE]
    states = [log for log in found.values() if PurePosixPath(log.source).name == TRAINER_STATE]
    # The newest folder may not have its state yet.
    for folder in places.checkpoint_folders[-2:]:
        path = sources.locate(places.directory) / folder / TRAINER_STATE
        if path.exists():
            states.append(LogFile("", storable(path.relative), path, read_trainer_state))
    if states:
        logs.insert(0, max(states, key=_modified)._replace(key=TRAINER_STATE))
    return logs
