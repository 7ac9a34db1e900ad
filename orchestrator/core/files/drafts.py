"""Files and folders that we are still writing. Their names show that they are ours, even after a crash."""

import os
import re
import secrets
import shutil
import zlib
from contextlib import suppress
from pathlib import Path

# The name is short, since a worker's sockets lie in such a folder and their paths have a limit.
_DRAFT_NAME = re.compile(r"\.orch-[0-9a-f]{8}(\.\w+)?")


def draft_in(folder: Path, key: str | None = None) -> Path:
    """Returns a path for a draft, and makes nothing. The same `key` always gives the same path."""
    mark = secrets.token_hex(4) if key is None else f"{zlib.crc32(os.fsencode(key)):08x}"
    return folder / f".orch-{mark}"


def is_draft(name: str) -> bool:
    return bool(_DRAFT_NAME.fullmatch(name))


def drafts_in(folder: Path) -> list[Path]:
    with suppress(OSError):
        return [path for path in folder.iterdir() if is_draft(path.name)]
    return []


def discard(draft: Path) -> None:
    """Deletes a draft with all that is in it. No other function deletes a folder without checking its files."""
    assert is_draft(draft.name), draft
    if not os.path.lexists(draft):
        return
    shutil.rmtree(draft, ignore_errors=True)
    with suppress(OSError):
        draft.unlink()


def discard_all(folder: Path) -> None:
    """Deletes all the drafts in a folder. Nothing may still be writing to them."""
    for draft in drafts_in(folder):
        discard(draft)


def write_atomically(path: Path, content: bytes) -> None:
    """Writes a file through a draft, so that readers see the old content or the new. It keeps the file's mode."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = draft_in(path.parent)
    try:
        draft.write_bytes(content)
        with suppress(FileNotFoundError):
            shutil.copymode(path, draft)
        draft.replace(path)
    except BaseException:
        discard(draft)
        raise
