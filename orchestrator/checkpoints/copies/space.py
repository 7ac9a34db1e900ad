"""Keeps one account of the disk that the state directory lies on. Everything that we write asks here first."""

import math
import shutil
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from orchestrator.checkpoints import sources
from orchestrator.checkpoints.candidate import Candidate
from orchestrator.core.errors import OrchestratorError
from orchestrator.core.formatting import size

SAVES_TO_LEAVE_ROOM_FOR = 3
_LEAST_SHARE_OF_DISK = 0.05
_LEAST_BYTES = 2_000_000_000
# A run is live until it has been quiet for this long, and for three times its longest recent pause.
_LIVE_SECONDS = 600.0
# A slow trainer's pace is unknown after its first save, so there is always room for the largest of a day.
_RECENT_SECONDS = 86_400.0
_SAVES_REMEMBERED = 8


class NoRoom(OSError):
    """A write would take space that the trainers need."""


class Space:
    """Works out how much of the disk we may take, and how much must stay free. Any thread may call it."""

    def __init__(self, root: Path, configured: int | None = None, clock: Callable[[], float] = time.time) -> None:
        self._root = root
        # The config's `min_free`, or None for the default.
        self.configured = configured
        self._clock = clock
        self._lock = threading.Lock()
        # By run on this disk: the size of each recent save, by its time.
        self._saves: dict[str, dict[float, int]] = {}
        self._reserved: dict[object, int] = {}
        # What an evaluation takes. Copies that only wait leave that much, or none of them could be evaluated.
        self.working_room = 0

    def _usage(self) -> tuple[int, int]:
        """Returns the disk's size and its free bytes."""
        nearest_existing = next(path for path in (self._root, *self._root.parents) if path.exists())
        usage = shutil.disk_usage(nearest_existing)
        return usage.total, usage.free

    def note_saves(self, run: str, directory: Path, candidates: list[Candidate]) -> None:
        """Remembers the times and sizes of a run's latest saves, if the run lies on this disk."""
        with suppress(OSError):
            if candidates and sources.locate(directory).source.shares_disk_with(self._root):
                with self._lock:
                    saves = self._saves.get(run, {})
                    for each in candidates:
                        written = each.size + sum(file.size for file in each.left_out)
                        saves[each.modified] = max(written, saves.get(each.modified, 0))
                    self._saves[run] = dict(sorted(saves.items())[-_SAVES_REMEMBERED:])

    @property
    def one_save_each(self) -> int:
        """The bytes that the trainers on this disk take when each of them saves once."""
        live = 0
        largest = 0
        now = self._clock()
        with self._lock:
            for saves in self._saves.values():
                age = now - max(saves)
                longest_pause = max((later - earlier for earlier, later in pairwise(saves)), default=0)
                if age < max(_LIVE_SECONDS, 3 * longest_pause):
                    live += max(saves.values())
                if age < _RECENT_SECONDS:
                    largest = max(largest, *saves.values())
        return max(live, largest)

    @property
    def free(self) -> int:
        return self._usage()[1]

    @property
    def min_free(self) -> int:
        """The bytes that must stay free. By default, that leaves room for a few saves of every trainer."""
        if self.configured is not None:
            return self.configured
        least = math.ceil(min(self._usage()[0] * _LEAST_SHARE_OF_DISK, _LEAST_BYTES))
        return max(least, SAVES_TO_LEAVE_ROOM_FOR * self.one_save_each)

    @property
    def spare(self) -> int:
        """The bytes that may still be taken. Below 0, it is time to free some."""
        return self.free - self.min_free - sum(list(self._reserved.values()))

    def reserve(self, owner: object, count: int) -> None:
        """Sets `count` bytes aside for an owner, in place of any that it had."""
        self._reserved[owner] = count

    def release(self, owner: object) -> None:
        self._reserved.pop(owner, None)

    def shortage(self, needed: int = 0) -> str:
        """Describes the lack of room, for a message."""
        need = f"{size(needed)} is needed, " if needed else ""
        return (
            f"{need}{size(self.free)} is free and {size(self.min_free)} must stay free (min_free); "
            "`orchestrator prune` shows what can go"
        )


def room_for_one_copy(folder: Path) -> int:
    """Returns the bytes that a copy may take, for commands that know of no trainer.

    A copy must leave the least `min_free`, or else as much as it takes.
    """
    space = Space(folder)
    return max(space.spare, space.free // 2)


def require_room(folder: Path, count: int, advice: str) -> None:
    """Raises OrchestratorError if a copy of `count` bytes would leave too little room."""
    if count > room_for_one_copy(folder):
        free = Space(folder).free
        raise OrchestratorError(
            f"a copy of {size(count)} would leave a trainer too little of the {size(free)} that is free "
            f"in {folder.parent}; {advice}"
        )
