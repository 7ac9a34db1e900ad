"""Groups a directory's entries into candidates, from names and `stat` alone."""

import os
import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from orchestrator.checkpoints import keras_archive, saved_model
from orchestrator.checkpoints.candidate import Candidate, FileState, Layout
from orchestrator.checkpoints.formats import CHECKPOINT_NAME

# Names that writers use before they rename a file into place, and files that are never checkpoints.
PASSED_OVER = re.compile(
    r"^(\.|temp-\d+$|tmp[a-z0-9_]{8}$|checkpoint$|events\.out\.)|_temp(_[0-9a-f]{32})?$|\.(tmp\w*|tempstate\d*|part|partial)(\.|$)"
)
_BUNDLE_PART = re.compile(r"(.+)\.(?:index|data-\d{5}-of-\d{5})", re.DOTALL)
_SAVER_SHARD = re.compile(r"(.+)-\d{5}-of-\d{5}", re.DOTALL)
_KERAS_SHARD = re.compile(r"(.+)_\d{5}\.weights\.h5", re.DOTALL)
_FOLDER_MARKS = (*saved_model.GRAPH_FILES, "variables", keras_archive.WEIGHTS)
_DEEPER_ENTRIES = 500


def _files_below(directory: Path, folder: str) -> Iterator[FileState]:
    for parent, folders, names in os.walk(directory / folder):
        folders[:] = [name for name in folders if not PASSED_OVER.search(name)]
        for path in (Path(parent, name) for name in names if not PASSED_OVER.search(name)):
            with suppress(OSError):
                if path.is_file():
                    yield FileState.of(str(path.relative_to(directory)), path.stat())


def _is_checkpoint_folder(path: str) -> bool:
    if not any(os.path.exists(f"{path}/{mark}") for mark in _FOLDER_MARKS):
        return False
    # A lone `model.weights.h5` is an ordinary checkpoint, one level deeper.
    return not os.path.exists(f"{path}/{keras_archive.WEIGHTS}") or os.path.exists(f"{path}/metadata.json")


def _owner(name: str, names: dict[str, FileState]) -> tuple[str, Layout]:
    if "-of-" in name or name.endswith(".index"):
        if match := _BUNDLE_PART.fullmatch(name):
            return match[1], Layout.BUNDLE
        if match := _SAVER_SHARD.fullmatch(name):
            return match[1], Layout.SAVER_SHARDS
    if name.endswith(".weights.json"):
        return name, Layout.KERAS_SHARDS
    if (match := _KERAS_SHARD.fullmatch(name)) and f"{match[1]}.weights.json" in names:
        return f"{match[1]}.weights.json", Layout.KERAS_SHARDS
    return name, Layout.FILE


def list_candidates(directory: Path, wants_folder: Callable[[str], bool]) -> tuple[dict[str, Candidate], list[str]]:
    """The candidates by name, and the folders that are none. Raises OSError for the directory itself."""
    files: dict[str, FileState] = {}
    candidates: dict[str, Candidate] = {}
    other_folders = []
    with os.scandir(directory) as entries:
        for entry in entries:
            if PASSED_OVER.search(name := entry.name):
                continue
            try:
                if entry.is_file():
                    files[name] = FileState.of(name, entry.stat())
                elif entry.is_dir() and (wants_folder(name) or _is_checkpoint_folder(entry.path)):
                    candidates[name] = Candidate(name, Layout.FOLDER, tuple(sorted(_files_below(directory, name))))
                elif entry.is_dir():
                    other_folders.append(name)
            except FileNotFoundError:
                continue
    groups: dict[tuple[str, Layout], list[FileState]] = defaultdict(list)
    for name, state in files.items():
        if not name.endswith(".meta"):
            groups[_owner(name, files)].append(state)
    for (name, layout), members in groups.items():
        if graph := files.get(f"{name}.meta"):
            members.append(graph)
        # Some scripts leave an empty marker file under a prefix's own name.
        if layout is not Layout.FILE or name not in candidates:
            candidates[name] = Candidate(name, layout, tuple(sorted(members)))
    return candidates, other_folders


def deeper_checkpoint(directory: Path, folders: list[str], avoid: Path) -> str | None:
    """Something that looks like a checkpoint below the direct children, from a short search."""
    queue, left = deque(folders), _DEEPER_ENTRIES
    while queue and left > 0:
        folder = queue.popleft()
        if directory / folder == avoid:
            continue
        with suppress(OSError), os.scandir(directory / folder) as entries:
            for entry in islice(entries, min(left, 100)):
                left -= 1
                if entry.is_dir():
                    if _is_checkpoint_folder(entry.path):
                        return f"{folder}/{entry.name}"
                    if not PASSED_OVER.search(entry.name):
                        queue.append(f"{folder}/{entry.name}")
                elif CHECKPOINT_NAME.search(entry.name) or entry.name.endswith(".index"):
                    return f"{folder}/{entry.name.removesuffix('.index')}"
    return None


def was_renamed(directory: Path, candidate: Candidate) -> bool:
    """Whether a vanished candidate's files live on under another name, where they count as new."""
    wanted = {(file.inode, file.mtime_ns) for file in candidate.files}
    with suppress(OSError):
        others = list_candidates(directory, lambda _: False)[0]
        others.pop(candidate.name, None)
        return any((file.inode, file.mtime_ns) in wanted for other in others.values() for file in other.files)
    return False
