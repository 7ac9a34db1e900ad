"""Stores the evaluations that end without a result, and tells the actions of them."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from orchestrator.checkpoints import formats
from orchestrator.core.errors import EXCLUDE_ADVICE
from orchestrator.core.formatting import duration
from orchestrator.daemon.actions import Action
from orchestrator.daemon.results.rechecks import Rechecks
from orchestrator.daemon.scheduling.journal import Journal
from orchestrator.daemon.scheduling.planner import Planner
from orchestrator.daemon.scheduling.retries import Fate, judge_failure
from orchestrator.daemon.scheduling.state import Pending
from orchestrator.protocol.messages import Failure, Fault, Report
from orchestrator.store.connection.writer import Database
from orchestrator.store.tables import Cause
from orchestrator.store.write import checkpoints, endings, queue


@dataclass(kw_only=True)
class Failures:
    """Records failed, skipped and retried evaluations, in the database and in the planner."""

    db: Database
    planner: Planner
    journal: Journal
    rechecks: Rechecks
    actions: list[Action]
    clock: Callable[[], float]

    def _say(self, what: str, pending: Pending, detail: str) -> None:
        self.journal.say_of_checkpoint(
            what, self.planner.track_of(pending), pending.checkpoint.name, pending.step, detail
        )

    def _announce_failure(self, pending: Pending) -> None:
        self.planner.note_failures([pending.id])
        for action in self.actions:
            action.failed(self.planner.track_of(pending), pending.id)

    def close_queued(self, pendings: list[Pending], state: str, reason: str, cause: Cause | None) -> None:
        """Ends queued evaluations without running them, in the state "skipped" or "failed"."""
        for recheck in [pending for pending in pendings if pending.is_recheck]:
            self.planner.remove(recheck)
            self.rechecks.end(recheck, problem=reason, is_gone=True)
        pendings = [pending for pending in pendings if not pending.is_recheck]
        # A checkpoint's own row already says that it lacks some scores.
        dropped = [pending.id for pending in pendings if pending.completes and state == "skipped"]
        endings.close_waiting(self.db, [pending.id for pending in pendings], state, reason, cause, dropped)
        for pending in pendings:
            if cause is Cause.POLICY:
                for action in self.actions:
                    action.skipped(self.planner.track_of(pending), pending.id)
            self.planner.remove(pending)
            self._say(state, pending, reason)
            if state == "failed":
                self._announce_failure(pending)
        if state == "skipped":
            for track in dict.fromkeys(map(self.planner.track_of, pendings)):
                for action in self.actions:
                    action.went_without(track)

    def _assign_blame(self, pending: Pending, failure: Failure) -> Failure:
        """Returns the failure, with its fault corrected if the checkpoint's framework may be the cause.

        A file of another framework, such as an export, may break the job's code. It must not hold the job.
        """
        name = self.planner.track_of(pending).job
        backend = pending.checkpoint.metadata.format.backend
        if not self.planner.jobs[name].config.loads_models or failure.fault in (Fault.INTERRUPTED, Fault.STALE):
            return failure
        scored = {formats.by_name(each).backend for each in checkpoints.formats_scored(self.db, name)}
        if scored and backend not in scored:
            return Failure(Fault.CHECKPOINT, failure.reason.removesuffix(EXCLUDE_ADVICE) + EXCLUDE_ADVICE)
        waiting = {each.checkpoint.metadata.format.backend for each in self.planner.queued(name)}
        if not scored and waiting - {backend}:
            # The checkpoints of other frameworks are tried first, and show whose fault it is.
            return replace(failure, fault=Fault.JOB, in_setup=False)
        return failure

    def fail(self, pending: Pending, report: Report, failure: Failure) -> None:
        """Judges an attempt that gave no result, stores the verdict, and announces it."""
        track = self.planner.track_of(pending)
        failure = self._assign_blame(pending, failure)
        job = self.planner.job_of(track)
        verdict = judge_failure(failure, pending, job)
        if pending.is_recheck and verdict.fate is Fate.FAIL:
            self.planner.apply_verdict(pending, failure, verdict, self.clock())
            self.rechecks.end(pending, problem=failure.reason)
            return
        is_newly_held = verdict.fate is Fate.HOLD and job.held != failure.reason
        if verdict.fate is Fate.FAIL:
            endings.fail(self.db, report, failure.reason)
        elif verdict.fate is Fate.RETRY:
            endings.put_back_for_a_retry(self.db, report, failure.reason, pending.attempts)
        elif is_newly_held:
            endings.put_back_while_held(self.db, report, failure.reason, pending.attempts - 1)
        else:
            reason = failure.reason if verdict.fate is Fate.HOLD else None
            queue.put_back(self.db, pending.id, reason, pending.attempts - 1)
        self.planner.apply_verdict(pending, failure, verdict, self.clock())
        if verdict.fate is Fate.FAIL:
            self._say("failed", pending, failure.reason)
            self._announce_failure(pending)
        elif verdict.fate is Fate.RETRY:
            self._say(f"retry in {duration(verdict.delay)}", pending, failure.reason)
        elif is_newly_held:
            self.journal.say(f"held  {track.job}  {failure.reason}")
            for action in self.actions:
                action.held(track, pending.id)
