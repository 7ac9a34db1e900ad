"""The path of a result: it is checked, stored in one operation, and told to the actions."""

from dataclasses import dataclass

from orchestrator.core.formatting import duration, metric_label, number, timestamp
from orchestrator.daemon.actions import Action, Scored
from orchestrator.daemon.results.best import BestCopies
from orchestrator.daemon.results.checks import Checks
from orchestrator.daemon.results.disk_budget import DiskBudget
from orchestrator.daemon.results.dispatch import Dispatcher
from orchestrator.daemon.results.failures import Failures
from orchestrator.daemon.results.rechecks import Rechecks
from orchestrator.daemon.scheduling.journal import Journal
from orchestrator.daemon.scheduling.lineage import Lineage
from orchestrator.daemon.scheduling.planner import Planner
from orchestrator.daemon.scheduling.state import JobState, Pending
from orchestrator.protocol.messages import Failure, Report, Result
from orchestrator.protocol.records import slicing_signature
from orchestrator.store.connection.writer import Database
from orchestrator.store.write import endings, lineage, results
from orchestrator.store.write.best import Contender
from orchestrator.store.write.endings import Finished

_SCORES_IN_A_LINE = 8


@dataclass(kw_only=True)
class Committer:
    """Takes the executor's reports, and leads each outcome through its checks into the database."""

    db: Database
    planner: Planner
    disk_budget: DiskBudget
    dispatcher: Dispatcher
    checks: Checks
    failures: Failures
    best_copies: BestCopies
    rechecks: Rechecks
    lineage: Lineage
    journal: Journal
    actions: list[Action]

    def take_report(self, report: Report, *, start_next: bool) -> None:
        """Takes what an executor says of a running evaluation: its progress, or at last its outcome."""
        pending = self.planner.running.get(report.evaluation_id)
        if pending is None:
            return
        if report.outcome is not None:
            self._finish(pending, report, start_next=start_next)
            return
        if report.phase not in ("start", "data"):
            self.disk_budget.release_room_for_data(pending)
        if not pending.abandoned:
            results.add_progress(self.db, report)

    def _finish(self, pending: Pending, report: Report, *, start_next: bool) -> None:
        """Checks an evaluation's outcome, stores it as a result or a failure, and releases its pin."""
        finished_at = timestamp()
        reported = None if pending.abandoned else report.outcome
        with self.dispatcher.draft_of(pending) as draft:
            outcome = self.checks.check(pending, reported, draft)
        result = outcome if isinstance(outcome, Result) else None
        if report.was_pushed_out:
            self.planner.give_long_turn(pending)
        # A job is not charged for an evaluation that had to load it first.
        charged_seconds = report.seconds if report.warm else 0.0
        self.planner.finish(pending, result, charged_seconds)
        if isinstance(outcome, Failure):
            self.failures.fail(pending, report, outcome)
        elif result is not None:
            # The next evaluation runs while this one is stored.
            started = self.dispatcher.start_what_fits() if start_next else []
            if pending.is_recheck:
                self.rechecks.end(pending)
            else:
                event = self._store(pending, report, result, finished_at)
                self.planner.note_stored(pending)
                for action in self.actions:
                    action.scored(event)
            self.dispatcher.mark_running(started)
        self.planner.let_go(pending)

    def _store(self, pending: Pending, report: Report, result: Result, finished_at: str) -> Scored:
        """Keeps a copy of the checkpoint if it is among the best, and stores the result with its rank."""
        track = self.planner.track_of(pending)
        job = self.planner.job_of(track)
        evaluation_id = pending.completes or pending.id
        same_as = None
        rank_change = None
        if not pending.repeat:
            same_as = lineage.first_with_same_weights(self.db, evaluation_id, result.scores, result.weights)
            contender = Contender(evaluation_id, 0, same_as or evaluation_id, pending.step, pending.checkpoint.name)
            rank_change = self.best_copies.offer(track, contender, result.scores, pending.checkpoint)
        finished = Finished(
            evaluation_id=evaluation_id,
            job=track.job,
            version=job.version.id,
            track_id=None if pending.repeat else track.id,
            report=report,
            result=result,
            finished_at=finished_at,
            same_as=same_as,
            rank_change=rank_change,
        )
        ranks = endings.commit_result(self.db, finished)

        scores = [f"{metric_label(*name)}={number(value)}" for name, value in result.scores.items()]
        detail = f"{' '.join(scores[:_SCORES_IN_A_LINE])}  ({duration(report.seconds)})"
        self.journal.say_of_checkpoint("done", track, pending.checkpoint.name, pending.step, detail)
        if rank_change and ranks:
            self.best_copies.publish(track, rank_change.goal, ranks)
        # The line of training knows equal files already, but not equal weights in other files.
        if same_as and not lineage.have_same_files(self.db, evaluation_id, same_as):
            self.lineage.outdate(track)
            self.lineage.update(track)
        is_new_best = ranks is not None and ranks.first == evaluation_id and not same_as and not pending.completes
        return Scored(track, evaluation_id, bool(pending.repeat), is_new_best, _has_outdated_slices(job, result))


def _has_outdated_slices(job: JobState, result: Result) -> bool:
    """Returns whether the result was sliced by other columns than the job's config names."""
    keys = job.config.description_keys
    wanted = slicing_signature(keys.get("slices", []), keys.get("group"))
    return any(record.sliced_by != wanted for record in result.records.values())
