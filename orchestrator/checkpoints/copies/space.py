"""Keeps one account of the disk that the state directory lies on. Everything that we write asks here first."""

import math
import shutil
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

from orchestrator.checkpoints import sources
from orchestrator.checkpoints.candidate import Candidate
from orchestrator.core.errors import OrchestratorError
from orchestrator.core.formatting import size

SAVES_TO_LEAVE_ROOM_FOR = 3
# A save may be this much larger than those before it.
_MARGIN = 1.25
_LEAST_SHARE_OF_DISK = 0.05
_LEAST_BYTES = 2_000_000_000
# A run is live until it has been quiet for this long, and for three times its longest recent pause.
_LIVE_SECONDS = 600.0
# A slow trainer's pace is unknown after its first save, so there is always room for the largest of a day.
_RECENT_SECONDS = 86_400.0
_SAVES_REMEMBERED = 8


class NoRoom(OSError):
    """A write would take space that the trainers need."""


def _bytes_of(candidate: Candidate) -> int:
    return candidate.size + sum(file.size for file in candidate.left_out)


@dataclass
class _Trainer:
    """What the scans of one run have shown of its use of the disk."""

    # The size of each recent save, by its time.
    saves: dict[float, int] = field(default_factory=dict)
    # The bytes of all its checkpoints, as they were last seen while the save of that time was the newest.
    totals: dict[float, int] = field(default_factory=dict)
    one_save: int = 0
    reserve: int = 0
    last_save_at: float = 0.0
    live_seconds: float = 0.0

    def note(self, new: list[Candidate], unfinished: Sequence[Candidate], total: int) -> None:
        """Takes in a scan. A save that is being written has a new time at each scan, so it is not remembered."""
        for each in new:
            self.saves[each.modified] = max(_bytes_of(each), self.saves.get(each.modified, 0))
        self.saves = dict(sorted(self.saves.items())[-_SAVES_REMEMBERED:])
        if self.saves:
            self.totals[max(self.saves)] = total
        self.totals = {at: count for at, count in self.totals.items() if at in self.saves}
        self.last_save_at = max([self.last_save_at, *self.saves, *(each.modified for each in unfinished)])
        longest_pause = max((later - earlier for earlier, later in pairwise(self.saves)), default=0)
        self.live_seconds = max(_LIVE_SECONDS, 3 * longest_pause)
        self.one_save = max([*self.saves.values(), *map(_bytes_of, unfinished)], default=self.one_save)
        # A trainer that deletes old saves does so only after it has written the new one.
        self.reserve = int(_MARGIN * self.one_save) + (SAVES_TO_LEAVE_ROOM_FOR - 1) * self._growth_per_save()

    def _growth_per_save(self) -> int:
        """Returns the most that the run has lately grown from one scan's saves to the next's, up to one save."""
        totals = [count for _, count in sorted(self.totals.items())]
        growth = max((later - earlier for earlier, later in pairwise(totals)), default=self.one_save)
        return min(max(growth, 0), self.one_save)


class Space:
    """Works out how much of the disk we may take, and how much must stay free. Any thread may call it."""

    def __init__(self, root: Path, configured: int | None = None, clock: Callable[[], float] = time.time) -> None:
        self._root = root
        # The config's `min_free`, or None for the default.
        self.configured = configured
        self._clock = clock
        self._lock = threading.Lock()
        # These are by run, for the runs on this disk.
        self._trainers: dict[str, _Trainer] = {}
        self._reserved: dict[object, int] = {}
        # What an evaluation takes. Copies that only wait leave that much, or none of them could be evaluated.
        self.working_room = 0
        # What the evaluation takes whose checkpoint is copied for its turn. A loan must cover that too.
        self.room_to_evaluate = 0

    def _usage(self) -> tuple[int, int]:
        """Returns the disk's size and its free bytes."""
        try:
            usage = shutil.disk_usage(self._root)
        except OSError:
            usage = shutil.disk_usage(next(path for path in self._root.parents if path.exists()))
        return usage.total, usage.free

    def note_saves(
        self,
        run: str,
        directory: Path,
        new: list[Candidate],
        present: Iterable[Candidate],
        unfinished: Sequence[Candidate] = (),
    ) -> None:
        """Remembers a run's latest saves, and how much all its checkpoints take, if the run lies on this disk."""
        with suppress(OSError):
            if run in self._trainers or (
                (new or unfinished) and sources.locate(directory).source.shares_disk_with(self._root)
            ):
                total = sum(map(_bytes_of, present)) - sum(map(_bytes_of, unfinished))
                with self._lock:
                    self._trainers.setdefault(run, _Trainer()).note(new, unfinished, total)

    def _need(self, of_one: Callable[[_Trainer], int]) -> tuple[int, int]:
        """Returns the sum of the live trainers' needs, and the largest need of a trainer that has saved lately."""
        now = self._clock()
        with self._lock:
            ages = [(trainer, now - trainer.last_save_at) for trainer in self._trainers.values()]
            live = sum(of_one(trainer) for trainer, age in ages if age < trainer.live_seconds)
            largest = max((of_one(trainer) for trainer, age in ages if age < _RECENT_SECONDS), default=0)
        return live, largest

    @property
    def one_save_each(self) -> int:
        """The bytes that the trainers on this disk take when each of them saves once."""
        return max(self._need(lambda trainer: trainer.one_save))

    @property
    def free(self) -> int:
        return self._usage()[1]

    @property
    def _least_free(self) -> int:
        """The bytes that stay free by default whatever the trainers do, for those that we have yet to see."""
        return math.ceil(min(self._usage()[0] * _LEAST_SHARE_OF_DISK, _LEAST_BYTES))

    @property
    def min_free(self) -> int:
        """The bytes that must stay free. By default, that leaves room for the next few saves of every trainer."""
        if self.configured is not None:
            return self.configured
        live, largest = self._need(lambda trainer: trainer.one_save)
        reserves = max(self._need(lambda trainer: trainer.reserve))
        return max(self._least_free, min(reserves + largest, SAVES_TO_LEAVE_ROOM_FOR * max(live, largest)))

    @property
    def floor(self) -> int:
        """The bytes that stay free even while an evaluation borrows. A `min_free` that is set lends nothing."""
        if self.configured is not None:
            return self.configured
        return max(self._least_free, int(_MARGIN * self.one_save_each))

    @property
    def loan(self) -> int:
        """The bytes of `min_free` that one evaluation at a time may borrow."""
        return self.min_free - self.floor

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
