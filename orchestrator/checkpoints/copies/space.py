"""One account of the disk that the state directory lies on. Everything that we write asks here first."""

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
    """It would take space that the trainers need."""


class Space:
    """Any thread may call it."""

    def __init__(self, root: Path, configured: int | None = None, clock: Callable[[], float] = time.time) -> None:
        self._root, self.configured, self._clock = root, configured, clock
        self._lock = threading.Lock()
        # By run on this disk: the size of each recent save, by its time.
        self._saves: dict[str, dict[float, int]] = {}
        self._reserved: dict[object, int] = {}
        # What an evaluation takes. Copies that only wait leave that much, or none of them could be evaluated.
        self.working_room = 0

    def _usage(self) -> tuple[int, int]:
        """The disk's size, and what is free."""
        usage = shutil.disk_usage(next(path for path in (self._root, *self._root.parents) if path.exists()))
        return usage.total, usage.free

    def note_saves(self, run: str, directory: Path, candidates: list[Candidate]) -> None:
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
        """What the trainers that share the disk take when each of them saves once."""
        live, largest, now = 0, 0, self._clock()
        with self._lock:
            for saves in self._saves.values():
                age, pause = now - max(saves), max((later - earlier for earlier, later in pairwise(saves)), default=0)
                live += max(saves.values()) if age < max(_LIVE_SECONDS, 3 * pause) else 0
                largest = max(largest, *saves.values()) if age < _RECENT_SECONDS else largest
        return max(live, largest)

    @property
    def free(self) -> int:
        return self._usage()[1]

    @property
    def min_free(self) -> int:
        if self.configured is not None:
            return self.configured
        least = math.ceil(min(self._usage()[0] * _LEAST_SHARE_OF_DISK, _LEAST_BYTES))
        return max(least, SAVES_TO_LEAVE_ROOM_FOR * self.one_save_each)

    @property
    def spare(self) -> int:
        """What may still be taken. Below 0, it is time to give some back."""
        return self.free - self.min_free - sum(list(self._reserved.values()))

    def reserve(self, owner: object, count: int) -> None:
        self._reserved[owner] = count

    def release(self, owner: object) -> None:
        self._reserved.pop(owner, None)

    def shortage(self, needed: int = 0) -> str:
        need = f"{size(needed)} is needed, " if needed else ""
        return (
            f"{need}{size(self.free)} is free and {size(self.min_free)} must stay free (min_free); "
            "`orchestrator prune` shows what can go"
        )


def room_for_one_copy(folder: Path) -> int:
    """For commands that know of no trainer: a copy leaves the least `min_free`, or else as much as it takes."""
    space = Space(folder)
    return max(space.spare, space.free // 2)


def require_room(folder: Path, count: int, advice: str) -> None:
    if count > room_for_one_copy(folder):
        free = Space(folder).free
        raise OrchestratorError(
            f"a copy of {size(count)} would leave a trainer too little of the {size(free)} that is free "
            f"in {folder.parent}; {advice}"
        )
