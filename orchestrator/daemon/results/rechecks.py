"""Checks after an upgrade that this release gives the same scores as the earlier one.

Where an earlier release gave a job's scores, its best and its newest surviving checkpoints are scored again before
anything else. If they agree, the history stands. If not, the job gets a new version, and so all survivors are scored
again. Each recheck has a row only while it waits or runs.
"""

import math
import os
from collections import defaultdict
from dataclasses import dataclass, field
from enum import Enum, auto

from orchestrator.checkpoints import sources
from orchestrator.checkpoints.copies.pins import ARRIVAL, Pins
from orchestrator.config.ranking import Ranking
from orchestrator.core.paths import StateDir
from orchestrator.daemon.scheduling.journal import Journal
from orchestrator.daemon.scheduling.planner import Planner
from orchestrator.daemon.scheduling.queues import Queues
from orchestrator.daemon.scheduling.state import Pending
from orchestrator.store.connection.writer import Database
from orchestrator.store.read import evaluations, leaderboard, unchecked
from orchestrator.store.read.evaluations import Scores
from orchestrator.store.write import checkpoints, queue, rechecks
from orchestrator.store.write.rechecks import Survivor

# Other kernels and other batches round differently, most of all in half precision.
_RELATIVE_ROUNDING = 1e-3
_ABSOLUTE_ROUNDING = 1e-6


class RecheckOutcome(Enum):
    """How a recheck's scores compare with the stored ones."""

    AGREES = auto()
    # It differs, but so would a score that is different each time, such as a duration.
    TRY_AGAIN = auto()
    DIFFERS = auto()


def _differing(first: Scores, second: Scores) -> set[tuple[str, str]]:
    """Returns the names of the scores that both have, and that differ by more than rounding."""

    def agree(one: float, other: float) -> bool:
        are_close = math.isclose(one, other, rel_tol=_RELATIVE_ROUNDING, abs_tol=_ABSOLUTE_ROUNDING)
        return are_close or (math.isnan(one) and math.isnan(other))

    return {name for name in first.keys() & second.keys() if not agree(first[name], second[name])}


@dataclass
class _Progress:
    """How far one job version's rechecks have come, by the ids of the evaluations that are checked."""

    agreed: set[int] = field(default_factory=set)
    failed: set[int] = field(default_factory=set)
    gone: set[int] = field(default_factory=set)
    first_tries: dict[int, Scores] = field(default_factory=dict)


@dataclass(kw_only=True)
class Rechecks:
    """Queues each job's rechecks one at a time, and judges their scores."""

    db: Database
    state: StateDir
    planner: Planner
    pins: Pins
    queues: Queues
    journal: Journal

    def __post_init__(self) -> None:
        self._progress: dict[tuple[str, str], _Progress] = defaultdict(_Progress)

    def _progress_of(self, job: str) -> _Progress:
        return self._progress[job, self.planner.jobs[job].version.id]

    def drop_waiting(self) -> None:
        """Deletes the waiting rechecks. Call it before the queues are rebuilt for another config, which plans anew."""
        rechecks.drop_rechecks(self.db, "queued", "cancelled")

    def plan(self) -> None:
        """Queues the next recheck of each job that needs one. Call it after the queues have been rebuilt.

        A recheck that the user has cancelled waits for the next start.
        """
        cancelled = rechecks.drop_rechecks(self.db, "cancelled")
        for job in self.planner.jobs:
            self._progress_of(job).failed.update(cancelled)
            self._advance(job)

    def _may_exist(self, survivor: Survivor) -> bool:
        """Returns whether the checkpoint has a kept copy, is in a bucket, or still has its files on the disk."""
        checkpoint = checkpoints.of_evaluation(self.db, survivor.evaluation_id).saved
        assert checkpoint is not None
        if survivor.kept_as or sources.traits_of(checkpoint.directory).is_remote:
            return True
        return all(os.path.exists(checkpoint.directory / file.name) for file in checkpoint.candidate.files)

    def _first_survivor(self, job: str, ranking: Ranking | None) -> Survivor | None:
        """Returns the best checkpoint that can still be scored, or without a ranking the newest."""
        gone = self._progress_of(job).gone
        survivors = (each for each in rechecks.survivors(self.db, job, ranking) if each.evaluation_id not in gone)
        return next(filter(self._may_exist, survivors), None)

    def _enqueue(self, survivor: Survivor) -> None:
        """Queues a recheck, and pins the checkpoint's kept copy if it has one."""
        checkpoint = checkpoints.of_evaluation(self.db, survivor.evaluation_id).saved
        assert checkpoint is not None
        folder = self.state.kept / str(survivor.kept_as)
        is_pinned = bool(survivor.kept_as) and self.pins.pin_from_kept_copy(checkpoint, folder)
        self.queues.enqueue([queue.add_recheck(self.db, survivor.evaluation_id)])
        if is_pinned:
            self.pins.let_go(checkpoint.key, ARRIVAL)

    def _advance(self, job: str) -> None:
        """Queues the job's next recheck, or else lets the job go on."""
        self.planner.set_being_rechecked(job, rechecks.has_open_recheck(self.db, job))
        if self.planner.jobs[job].is_being_rechecked or not unchecked.has_unchecked_scores(self.db, job):
            return
        progress = self._progress_of(job)
        for ranking in (leaderboard.ranking_of(self.db, job), None):
            survivor = self._first_survivor(job, ranking)
            if survivor and survivor.evaluation_id not in progress.agreed | progress.failed:
                self._enqueue(survivor)
                self.planner.set_being_rechecked(job, True)
                return
            if survivor is None or survivor.evaluation_id in progress.failed:
                return
        rechecks.mark_checked(self.db, job)
        self.journal.say(f"checked  {job}  this release gives the same scores as the earlier one did")

    def compare(self, pending: Pending, scores: Scores) -> RecheckOutcome:
        """Compares a recheck's scores with the stored ones. Scores that differ between two tries do not count."""
        assert pending.completes is not None
        differing = _differing(evaluations.scores(self.db, pending.completes), scores)
        first_tries = self._progress_of(self.planner.track_of(pending).job).first_tries
        if differing and pending.completes not in first_tries:
            first_tries[pending.completes] = scores
            return RecheckOutcome.TRY_AGAIN
        unsteady = _differing(first_tries.pop(pending.completes, scores), scores)
        return RecheckOutcome.DIFFERS if differing - unsteady else RecheckOutcome.AGREES

    def end(self, pending: Pending, *, problem: str | None = None, is_gone: bool = False) -> None:
        """Ends a recheck that has left the planner's queue, and queues the next. Without a problem, it has agreed."""
        assert pending.completes is not None
        track = self.planner.track_of(pending)
        progress = self._progress_of(track.job)
        queue.drop(self.db, [pending.id])
        if is_gone:
            progress.gone.add(pending.completes)
        elif problem:
            progress.failed.add(pending.completes)
            self.journal.say_of_checkpoint("unchecked", track, pending.checkpoint.name, pending.step, problem)
        else:
            progress.agreed.add(pending.completes)
        self._advance(track.job)
