"""A file that only takes up room, and is deleted on a full disk so that `forget` and `prune` can write."""

import shutil
from contextlib import suppress

from orchestrator.core.paths import StateDir

RESERVE_BYTES = 1_000_000


def create_reserve(state: StateDir) -> None:
    with suppress(OSError):
        state.reserve.write_bytes(bytes(RESERVE_BYTES))


def delete_reserve(state: StateDir) -> None:
    with suppress(OSError):
        state.reserve.unlink()


def make_room_to_write(state: StateDir) -> None:
    """Deletes the reserve if the disk is all but full."""
    with suppress(OSError):
        if shutil.disk_usage(state.root).free < RESERVE_BYTES:
            delete_reserve(state)
