"""Writes the file that `-o` names, and overwrites nothing but an earlier output of ours.

Each output ends with a seal: a checksum of all that comes before, in a form that readers of its format skip.
"""

import hashlib
import os
from itertools import chain, count
from pathlib import Path

from orchestrator.core.errors import OrchestratorError
from orchestrator.core.files.drafts import write_atomically
from orchestrator.core.paths import StateDir

# Readers of PNG and of NumPy's files stop at the end of their data, so any form does for those.
_MARKUP_SEAL = b"\n<!-- orchestrator %b -->\n"
_SEALS = {"dot": b"\n// orchestrator %b\n", "gv": b"\n// orchestrator %b\n", "pdf": b"\n%% orchestrator %b\n"}
_LONGEST_SEAL = 64


def _seal(content: bytes, form: bytes) -> bytes:
    """Returns the seal for this content. `form` is a comment in the file's format, with a place for the checksum."""
    return form % hashlib.sha256(content).hexdigest()[:16].encode()


def _has_valid_seal(path: Path, form: bytes) -> bool:
    """Returns whether the file ends with a seal that matches the rest of it."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _LONGEST_SEAL))
        if b" orchestrator " not in file.read():
            return False  # It may be a checkpoint, and too large to read for nothing.
    content = path.read_bytes()
    length = len(_seal(b"", form))
    return content[-length:] == _seal(content[:-length], form)


def _is_needed_by(state: StateDir, path: Path) -> bool:
    """Returns whether the path is one of the state directory's bookkeeping or database files."""
    database_files = [f"{state.results}{ending}" for ending in ("", "-wal", "-shm", "-journal", "-lock")]
    needed = [*state.bookkeeping, *database_files]
    return any(os.path.realpath(str(file)) == str(path) for file in needed)


def require_outside_copies(state: StateDir, folder: Path) -> None:
    """Raises OrchestratorError if an output folder lies among the daemon's copies or artifacts.

    The folders there are ours too, and so would pass for an earlier output.
    """
    for parent in (state.kept, state.pins, state.artifacts, state.set_aside):
        if Path(os.path.realpath(folder)).is_relative_to(os.path.realpath(parent)):
            raise OrchestratorError(f"{folder} lies in {parent}, where the daemon keeps its own files; name another")


def _may_replace(path: Path, kind: str) -> bool:
    """Returns whether the path is free, an empty file, or an unchanged output of ours."""
    # Nothing is lost with an empty file, and scripts make one with `mktemp`.
    if not path.exists() or (path.is_file() and not path.stat().st_size):
        return True
    return path.is_file() and _has_valid_seal(path, _SEALS.get(kind, _MARKUP_SEAL))


def free_name(path: Path, kind: str) -> Path:
    """Returns this path if it may be written, or else the first numbered one beside it that may.

    This is for outputs whose name we choose.
    """
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in count(2))
    return next(candidate for candidate in chain([path], numbered) if _may_replace(candidate, kind))


def write_output(path: Path, content: bytes, kind: str, state: StateDir | None = None) -> None:
    """Writes an output with its seal, or without one to a device or a pipe. `kind` is the format's usual suffix.

    Raises OrchestratorError if the file there is somebody else's or the daemon's, or if its folder does not exist.
    """
    if path.is_char_device() or path.is_fifo():
        path.write_bytes(content)
        return
    real = Path(os.path.realpath(path))
    form = _SEALS.get(kind, _MARKUP_SEAL)
    if state and _is_needed_by(state, real):
        raise OrchestratorError(f"{path} is a file of the daemon's; name another")
    if not real.parent.is_dir():
        raise OrchestratorError(f"cannot write {path}: the folder {path.parent} does not exist; create it")
    if not _may_replace(real, kind):
        raise OrchestratorError(
            f"{path} exists, and is not a file that we wrote or has been changed since; delete it, or name another"
        )
    write_atomically(real, content + _seal(content, form))
