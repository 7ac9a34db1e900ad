"""Decides when a writer is done with a checkpoint, or never will be. It reads no file, and has its clock passed in.

    unseen ──incomplete──> unfinished ──unchanged for the timeout──> failed
       │                       │
       └───────complete────────┴──> copied ──stood for long enough──> released
                                       └──its writer went on──> abandoned

Any change to an unfinished or a failed checkpoint's files makes it unseen again.
"""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from orchestrator.checkpoints.candidate import Candidate
from orchestrator.checkpoints.formats import identifying_files
from orchestrator.checkpoints.saved import SavedCheckpoint

# How long files must stand unchanged where their structure cannot show that the writer is done.
# A format may ask for longer, through `seconds_to_settle`.
SETTLE_SECONDS = 2.0
_SOONEST_RECHECK_SECONDS = 0.05
# What may not be read is tried less and less often, since each try in a bucket costs money.
_SHARE_OF_THE_REFUSAL = 0.1
_LONGEST_RECHECK_SECONDS = 600.0
T = TypeVar("T")


@dataclass
class Unfinished:
    """A candidate that was incomplete or unreadable when it was last examined."""

    candidate: Candidate
    since: float
    reason: str = ""
    recheck_at: float = -math.inf
    has_failed: bool = False
    # It may not be read. That can change while its files stay the same, so it is tried again although it has failed.
    is_refused: bool = False


@dataclass(frozen=True, eq=False)
class Copied(Generic[T]):
    """A checkpoint that has been copied, and waits until its original has stood unchanged for long enough."""

    checkpoint: SavedCheckpoint
    until: float
    # What its owner wants back on its release.
    ticket: T


class Settling(Generic[T]):
    """Tracks one run's unfinished and copied checkpoints through the states in the diagram above."""

    def __init__(self, clock: Callable[[], float], incomplete_timeout: float) -> None:
        self._clock = clock
        self.incomplete_timeout = incomplete_timeout
        self._unfinished: dict[str, Unfinished] = {}
        # In step order: one that waits keeps those behind it waiting.
        self._copied: deque[Copied[T]] = deque()

    @property
    def waiting(self) -> list[Unfinished]:
        """The unfinished candidates that have not failed."""
        return [each for each in self._unfinished.values() if not each.has_failed]

    @property
    def undecided_names(self) -> frozenset[str]:
        """The names of the candidates that are unfinished or still settling."""
        unfinished = [each.candidate.name for each in self.waiting]
        return frozenset(unfinished + [each.checkpoint.name for each in self._copied])

    @property
    def next_to_release(self) -> Copied[T] | None:
        return self._copied[0] if self._copied else None

    @property
    def due_at(self) -> float | None:
        """The time at which there will be something to decide, even if nothing changes."""
        times = [each.recheck_at for each in self.waiting]
        if self._copied:
            times.append(self._copied[0].until)
        return min(times, default=None)

    def is_unseen(self, name: str) -> bool:
        return name not in self._unfinished

    def is_worth_a_look(self, name: str, now: float) -> bool:
        """Returns whether the candidate of that name is unseen, or due to be examined again."""
        unfinished = self._unfinished.get(name)
        if unfinished is None:
            return True
        return (unfinished.is_refused or not unfinished.has_failed) and now >= unfinished.recheck_at

    def look_again(self) -> None:
        """Makes every unfinished candidate due at once, including those that have failed."""
        for unfinished in self._unfinished.values():
            unfinished.has_failed = False
            unfinished.recheck_at = -math.inf

    def drop_changed(self, listing: dict[str, Candidate]) -> list[Unfinished]:
        """Forgets and returns the unfinished candidates whose files have changed or been deleted."""
        stale = [each for name, each in self._unfinished.items() if listing.get(name) != each.candidate]
        for each in stale:
            del self._unfinished[each.candidate.name]
        return stale

    def forget(self, name: str) -> None:
        self._unfinished.pop(name, None)

    def found_incomplete(self, candidate: Candidate, reason: str, age: float = 0.0) -> bool:
        """Records that a candidate is incomplete, and returns whether it has failed by waiting out the timeout.

        `age` is how long it is known to have stood before it was first examined.
        """
        now = self._clock()
        unfinished = self._unfinished.get(candidate.name)
        if unfinished is None or unfinished.is_refused:
            unfinished = self._unfinished[candidate.name] = Unfinished(candidate, now - age)
        unfinished.reason = reason
        waited = now - unfinished.since
        soon = math.inf
        # File times are coarse, so the write that closes a file can leave no trace in its version.
        if waited < SETTLE_SECONDS and not candidate.has_exact_versions:
            soon = now + max(_SOONEST_RECHECK_SECONDS, waited)
        unfinished.recheck_at = min(soon, unfinished.since + self.incomplete_timeout)
        unfinished.has_failed = waited >= self.incomplete_timeout
        return unfinished.has_failed

    def found_refused(self, candidate: Candidate) -> bool:
        """Records that a candidate may not be read, and returns whether that is news."""
        now = self._clock()
        earlier = self._unfinished.get(candidate.name)
        since = earlier.since if earlier and earlier.is_refused else now
        pause = min((now - since) * _SHARE_OF_THE_REFUSAL, _LONGEST_RECHECK_SECONDS)
        self._unfinished[candidate.name] = Unfinished(
            candidate, since, recheck_at=now + pause, has_failed=True, is_refused=True
        )
        return earlier is None or not earlier.is_refused

    def changed_while_copied(self, candidate: Candidate) -> None:
        """Makes the candidate due at once, so that the next scan tells what became of it."""
        self._unfinished[candidate.name] = Unfinished(candidate, self._clock(), "it is changing")

    def copied(self, checkpoint: SavedCheckpoint, ticket: T, *, stood_since: float, earlier: Candidate | None) -> None:
        """Queues a copied checkpoint for release once it has settled.

        `earlier` is the last whole checkpoint of that name, if this one was written over it.
        """
        self.forget(checkpoint.name)
        seconds = checkpoint.metadata.format.seconds_to_settle(checkpoint.candidate, earlier)
        if not seconds:
            seconds = SETTLE_SECONDS if checkpoint.metadata.must_settle else 0.0
        self._copied.append(Copied(checkpoint, stood_since + seconds, ticket))

    def _was_half_way(self, checkpoint: SavedCheckpoint, whole: dict[str, Candidate]) -> bool:
        """Returns whether the writer went on after the copy was made, so that the copy is of a half-way state."""
        name = checkpoint.name
        copied = checkpoint.candidate
        if not checkpoint.metadata.must_settle or whole.get(name) == copied:
            return False
        current = whole.get(name)
        if current is None and name in self._unfinished:
            current = self._unfinished[name].candidate
        if current is None or set(current.files) <= set(copied.files):
            return False  # It has been deleted, or is being deleted.
        # Checksums vouch for variables without their graph, so only the graph that follows them supersedes them.
        return not checkpoint.metadata.lacks_companion or identifying_files(current) == identifying_files(copied)

    def abandon_half_way(self, whole: dict[str, Candidate]) -> list[T]:
        """Drops the copies whose writers have gone on, and returns their tickets.

        `whole` has the complete checkpoints that are there at present.
        """
        abandoned = [each for each in self._copied if self._was_half_way(each.checkpoint, whole)]
        for each in abandoned:
            self._copied.remove(each)
        return [each.ticket for each in abandoned]

    def abandon_all(self) -> list[T]:
        """Drops all the copies, and returns their tickets."""
        abandoned = self._copied
        self._copied = deque()
        return [each.ticket for each in abandoned]

    def release(self, listed_at: float) -> list[T]:
        """Removes the copies that have settled, in order, and returns their tickets.

        Only a listing made after the wait shows that a checkpoint stood through it.
        """
        released = []
        while self._copied and self._copied[0].until <= listed_at:
            released.append(self._copied.popleft().ticket)
        return released
