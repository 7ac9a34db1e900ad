"""Writes the folder of an export. It holds a whole export or none, and only an untouched export is ever replaced."""

import fcntl
import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NoReturn

from orchestrator.core.errors import OrchestratorError
from orchestrator.core.files import drafts, own_files

CARD = "card.json"
_SEAL = "card_sha256"
# Cards of format 0004 have no seal, and these keys.
_UNSEALED_KEYS = {"run", "job", "job_version", "evaluation_id", "checkpoint", "step", "format", "exported_at"}
_UNSEALED_KEYS |= {"hyperparameters", "scores", "leaderboard", "data", "files", "test"}
_LOCK = "export.lock"
# This file marks a folder while an export fills it in place.
_UNFINISHED = ".orchestrator-unfinished"


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _as_bytes(card: dict[str, Any]) -> bytes:
    return (json.dumps(card, indent=2, ensure_ascii=False) + "\n").encode()


def _sealed(card: dict[str, Any]) -> dict[str, Any]:
    """Returns the card with a checksum of its own content, by which a later export can tell that it is unedited."""
    rest = {key: value for key, value in card.items() if key != _SEAL}
    return rest | {_SEAL: hashlib.sha256(_as_bytes(rest)).hexdigest()}


def write_card(folder: Path, card: dict[str, Any]) -> None:
    (folder / CARD).write_bytes(_as_bytes(_sealed(card)))


def _checksums_on_card(target: Path) -> dict[str, str]:
    """Returns the checksum of each exported file and of the card, by name. A missing or edited card has none."""
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        content = (target / CARD).read_bytes()
        card = json.loads(content)
        as_written = card if card.keys() == _UNSEALED_KEYS else _sealed(card)
        if content == _as_bytes(as_written):
            checksums = {name: entry["sha256"] for name, entry in card["files"].items()}
            return checksums | {CARD: sha256(target / CARD)}
    return {}


def _refuse(path: Path) -> NoReturn:
    raise OrchestratorError(
        f"{path} is not part of an earlier export, or has been changed since; name a new or an empty folder"
    )


def _check_earlier_export(target: Path) -> list[str]:
    """Returns the names in the export that the target holds. Raises OrchestratorError if it holds anything else."""
    if os.path.lexists(target) and not target.is_dir():
        _refuse(target)
    checksums = _checksums_on_card(target)
    half_placed = set()
    if (target / _UNFINISHED).exists():
        # An export that was killed while it filled the folder in place has left a list of its files.
        half_placed = {_UNFINISHED, *own_files.unchanged(target)}
    folders = {str(parent) for name in checksums for parent in Path(name).parents}
    names = [name for name in own_files.names_in(target) if not drafts.is_draft(name.partition("/")[0])]
    # The card is checked first, so that the error names it if it was edited.
    for name in sorted(set(names) - half_placed, key=lambda name: name != CARD):
        path = target / name
        if path.is_symlink():
            _refuse(path)
        if path.is_dir():
            if name not in folders:
                _refuse(path)
        elif name not in checksums or sha256(path) != checksums[name]:
            _refuse(path)
    return [name for name in names if name != _UNFINISHED]


def _can_be_renamed(target: Path) -> bool:
    """Returns whether the target can be replaced by renaming a folder, instead of being filled in place."""
    if not target.exists():
        return True
    is_in_use = Path.cwd().is_relative_to(target) or os.path.ismount(target)
    return not is_in_use and os.access(target.parent, os.W_OK)


def _discard_abandoned(parent: Path) -> None:
    """Deletes the drafts of exports that were killed, which are those whose lock nobody holds."""
    for draft in drafts.drafts_in(parent):
        with suppress(OSError), (draft / _LOCK).open("r+b") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            drafts.discard(draft)


def _lock(draft: Path) -> IO[bytes]:
    """Makes the draft folder and returns its locked file, after waiting for any other export to the same place.

    The other export deletes the draft as it ends, so the draft is then made again.
    """
    while True:
        draft.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack, suppress(FileNotFoundError):
            lock = stack.enter_context((draft / _LOCK).open("ab"))
            try:
                fcntl.flock(lock, fcntl.LOCK_EX)
            except OSError:  # Some network disks have no locks.
                stack.pop_all()
                return lock
            if os.path.samestat(os.fstat(lock.fileno()), (draft / _LOCK).stat()):
                stack.pop_all()
                return lock


def _swap_in(new: Path, target: Path) -> None:
    """Renames the new folder to the target. An earlier export is first moved into the draft, to be deleted with it."""
    if target.exists():
        shutil.copymode(target, new)
        target.rename(drafts.draft_in(new.parent))
    new.rename(target)


def _fill_in_place(new: Path, target: Path, earlier: list[str]) -> None:
    """Replaces the target's files with the new ones.

    The old card is deleted first and the new one arrives last, so that a folder with a card is always whole.
    """
    for half_written_list in filter(Path.is_file, drafts.drafts_in(target)):
        drafts.discard(half_written_list)
    (target / _UNFINISHED).touch()
    own_files.record(target, earlier)
    (target / CARD).unlink(missing_ok=True)
    own_files.delete_contents(target)
    own_files.record(new, set(own_files.names_in(new)) - {CARD})
    own_files.move(new, target, _refuse)
    (new / CARD).rename(target / CARD)
    (target / own_files.LIST).unlink()
    (target / _UNFINISHED).unlink()


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yields an empty folder, which takes the target's place if the block raises no error."""
    target = Path(os.path.realpath(target))
    can_be_renamed = _can_be_renamed(target)
    parent = target.parent if can_be_renamed else target
    _discard_abandoned(parent)
    draft = drafts.draft_in(parent, target.name)
    with _lock(draft):
        try:
            _check_earlier_export(target)
            new = drafts.draft_in(draft)
            new.mkdir()
            yield new
            # A test may have taken long enough for the user to put something there.
            earlier = _check_earlier_export(target)
            if can_be_renamed:
                _swap_in(new, target)
            else:
                _fill_in_place(new, target, earlier)
        finally:
            # The lock is deleted last, since that lets the next export start.
            drafts.discard_all(draft)
            with suppress(OSError):
                (draft / _LOCK).unlink()
                draft.rmdir()
