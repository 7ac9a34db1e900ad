"""Records how an evaluation ended."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from orchestrator.checkpoints import formats
from orchestrator.core.errors import EXCLUDE_ADVICE
from orchestrator.core.files import own_files, state_files
from orchestrator.core.formatting import duration, metric_label, number
from orchestrator.core.paths import StateDir
from orchestrator.daemon.actions import Action, Scored
from orchestrator.daemon.results.best import BestCopies
from orchestrator.daemon.results.rechecks import RecheckOutcome, Rechecks
from orchestrator.daemon.scheduling.journal import Journal
from orchestrator.daemon.scheduling.lineage import Lineage
from orchestrator.daemon.scheduling.planner import Planner
from orchestrator.daemon.scheduling.retries import Fate, judge
from orchestrator.daemon.scheduling.state import Pending
from orchestrator.protocol.messages import Failure, Fault, Report, Result
from orchestrator.protocol.records import slicing_signature
from orchestrator.store.connection.writer import Database
from orchestrator.store.tables import Cause
from orchestrator.store.write import checkpoints, examples, identity, lineage, queue, results, versions
from orchestrator.store.write.best import Contender

_SCORES_IN_A_LINE = 8
_OTHER_VERSION = Failure(Fault.INTERRUPTED, "it belongs to the next version of its job")


@dataclass(kw_only=True)
class Committer:
    db: Database
    state: StateDir
    planner: Planner
    journal: Journal
    lines: Lineage
    best: BestCopies
    rechecks: Rechecks
    actions: list[Action]
    clock: Callable[[], float]
    # Called when a job's version has been given a successor.
    on_succeeded: Callable[[], None]

    def __post_init__(self) -> None:
        # By job version: the other examples that its workers have met in a row.
        self._other_examples: dict[tuple[str, str], list[dict[str, str]]] = {}
        self._succeeded: set[tuple[str, str]] = set()

    def _say(self, what: str, pending: Pending, detail: str) -> None:
        self.journal.about(what, self.planner.track_of(pending), pending.checkpoint.name, pending.step, detail)

    def _announce_failure(self, pending: Pending) -> None:
        self.planner.note_failures([pending.id])
        for action in self.actions:
            action.failed(self.planner.track_of(pending), pending.id)

    def close_queued(self, pendings: list[Pending], state: str, reason: str, cause: Cause | None) -> None:
        for recheck in [pending for pending in pendings if pending.is_recheck]:
            self.planner.remove(recheck)
            self.rechecks.end(recheck, problem=reason, is_gone=True)
        pendings = [pending for pending in pendings if not pending.is_recheck]
        # A checkpoint's own row already says that it lacks some scores.
        dropped = [pending.id for pending in pendings if pending.completes and state == "skipped"]

        def close() -> None:
            queue.close(self.db, [pending.id for pending in pendings], state, reason, cause)
            queue.drop(self.db, dropped)

        self.db.transaction(close)
        for pending in pendings:
            for action in self.actions if cause is Cause.POLICY else ():
                action.skipped(self.planner.track_of(pending), pending.id)
            self.planner.remove(pending)
            self._say(state, pending, reason)
            if state == "failed":
                self._announce_failure(pending)

    def checked(self, pending: Pending, outcome: Result | Failure, draft: Path) -> Result | Failure:
        """Whether the result can stand beside the job's others. If so, its artifacts are put in their place."""
        name = self.planner.track_of(pending).job
        job = self.planner.jobs[name]
        if (name, job.version.id) in self._succeeded:
            return _OTHER_VERSION
        if isinstance(outcome, Failure):
            return self._met_other_examples(name, outcome) if outcome.other_examples else outcome
        if pending.is_recheck:
            return self._rechecked(pending, outcome)
        if outcome.settled and job.inherited.contradicts(outcome.settled):
            return self._give_up_scores(name, "since the last edit, its outputs are taken to mean something else")
        if outcome.settled and job.settled.descriptions and job.settled != outcome.settled:
            return Failure(Fault.INTERRUPTED, "another worker settled first what the outputs mean")
        if not pending.repeat and outcome.examples | job.examples != job.examples | outcome.examples:
            return Failure(Fault.INTERRUPTED, "another worker's examples were scored first")
        if outcome.artifacts:
            target = self.state.artifacts / str(pending.completes or pending.id)
            try:
                own_files.record(draft)
                own_files.remove(target)
                own_files.move(draft, target, partial(state_files.put_aside, self.state))
            except OSError as error:
                return Failure(Fault.JOB, f"cannot store artifacts in {target}: {error.strerror}")
        self._other_examples.pop((name, job.version.id), None)
        return outcome

    def _follow_successor(self, name: str) -> Failure:
        self._succeeded.add((name, self.planner.jobs[name].version.id))
        self.on_succeeded()
        return _OTHER_VERSION

    def _rechecked(self, pending: Pending, result: Result) -> Result | Failure:
        finding = self.rechecks.compare(pending, result.scores)
        if finding is RecheckOutcome.DIFFERS:
            why = f"an earlier release gave {pending.checkpoint.name} other scores"
            return self._give_up_scores(self.planner.track_of(pending).job, why, failed_its_recheck=True)
        return result if finding is RecheckOutcome.AGREES else Failure(Fault.INTERRUPTED, "its scores differ")

    def _give_up_scores(self, name: str, why: str, *, failed_its_recheck: bool = False) -> Failure:
        version = self.planner.jobs[name].version.id
        versions.give_up_family(self.db, name, version, failed_its_recheck=failed_its_recheck)
        self.journal.say(f"corrected  {name}  {why}; its scores move to `all_results`")
        return self._follow_successor(name)

    def _met_other_examples(self, name: str, failure: Failure) -> Failure:
        """They count once a second worker has loaded the same. Data that is new each time can rank nothing."""
        version = self.planner.jobs[name].version.id
        met = self._other_examples.setdefault((name, version), [])
        met[:] = [*met[-1:], failure.other_examples or {}]
        if len(met) == 1:
            return Failure(Fault.INTERRUPTED, failure.reason)
        if met[0] != met[1]:
            advice = (
                "it gives other ones each time, so seed whatever draws, cuts or augments them, or save them to a file"
            )
            return Failure(Fault.JOB, f"{failure.reason}; {advice}", in_setup=True)
        versions.follow_examples(self.db, name, version, met[1])
        self.journal.say(f"changed  {name}  {failure.reason}; those move to `all_results`")
        return self._follow_successor(name)

    def commit(self, pending: Pending, report: Report, result: Result, finished_at: str) -> None:
        if pending.is_recheck:
            self.rechecks.end(pending)
            return
        track, evaluation_id = self.planner.track_of(pending), pending.completes or pending.id
        version, same_as, ranking = self.planner.job_of(track).version.id, None, None
        if not pending.repeat:
            same_as = lineage.first_with_same_weights(self.db, evaluation_id, result.scores, result.weights)
            contender = Contender(evaluation_id, 0, same_as or evaluation_id, pending.step, pending.checkpoint.name)
            ranking = self.best.offer(track, contender, result.scores, pending.checkpoint)

        def store() -> None:
            results._clear_partial_result(self.db, evaluation_id, pending.id)
            results.add_result(
                self.db,
                replace(report, evaluation_id=evaluation_id),
                result,
                ranked_in=None if pending.repeat else track.id,
                same_as=same_as,
                finished_at=finished_at,
            )
            for dataset, record in result.records.items():
                examples.add_record(self.db, evaluation_id, version, dataset, record)
            if result.settled:
                versions.settle(self.db, track.job, version, result.settled)
            if result.examples and not pending.repeat:
                versions.note_examples(self.db, track.job, version, result.examples)
            if ranking:
                ranking.record()
            identity.count_change(self.db)

        self.db.transaction(store, durable=True)
        scores = [f"{metric_label(*name)}={number(value)}" for name, value in result.scores.items()]
        self._say("done", pending, f"{' '.join(scores[:_SCORES_IN_A_LINE])}  ({duration(report.seconds)})")
        if ranking:
            ranking.publish()
        if same_as:
            self.lines.outdate(track)
            self.lines.update(track)
        is_new_best = bool(ranking and ranking.first == evaluation_id and not same_as and not pending.completes)
        keys = self.planner.job_of(track).config.description_keys
        wanted = slicing_signature(keys.get("slices", []), keys.get("group"))
        is_outdated = any(record.sliced_by != wanted for record in result.records.values())
        for action in self.actions:
            action.scored(Scored(track, evaluation_id, bool(pending.repeat), is_new_best, is_outdated))

    def _blamed(self, pending: Pending, failure: Failure) -> Failure:
        """A file of another framework, such as an export, may break the job's code. It must not hold the job."""
        name, backend = self.planner.track_of(pending).job, pending.checkpoint.metadata.format.backend
        if not self.planner.jobs[name].config.loads_models or failure.fault in (Fault.INTERRUPTED, Fault.STALE):
            return failure
        scored = {formats.by_name(each).backend for each in checkpoints.formats_scored(self.db, name)}
        if scored and backend not in scored:
            return Failure(Fault.CHECKPOINT, failure.reason.removesuffix(EXCLUDE_ADVICE) + EXCLUDE_ADVICE)
        waiting = {each.checkpoint.metadata.format.backend for each in self.planner.queued(name)}
        # Those are tried first, and show whose fault it is.
        return replace(failure, fault=Fault.JOB, in_setup=False) if not scored and waiting - {backend} else failure

    def fail(self, pending: Pending, report: Report, failure: Failure) -> None:
        track, failure = self.planner.track_of(pending), self._blamed(pending, failure)
        job = self.planner.job_of(track)
        verdict = judge(failure, pending, job)
        if pending.is_recheck and verdict.fate is Fate.FAIL:
            self.planner.apply_verdict(pending, failure, verdict, self.clock())
            self.rechecks.end(pending, problem=failure.reason)
            return
        is_news = verdict.was_tried or (verdict.fate is Fate.HOLD and job.held != failure.reason)

        def store() -> None:
            if verdict.was_tried:
                results.add_usage(self.db, report)
            elif is_news:
                results.add_progress(self.db, report)
            if is_news:
                results.add_log(self.db, pending.id, "error", failure.reason)
            if verdict.fate is Fate.FAIL:
                queue.close(self.db, [pending.id], "failed", failure.reason)
            else:
                reason = None if verdict.fate is Fate.REQUEUE else failure.reason
                queue.put_back(self.db, pending.id, reason, pending.attempts - (not verdict.was_tried))

        self.db.transaction(store)
        self.planner.apply_verdict(pending, failure, verdict, self.clock())
        if verdict.fate is Fate.FAIL:
            self._say("failed", pending, failure.reason)
            self._announce_failure(pending)
        elif verdict.fate is Fate.RETRY:
            self._say(f"retry in {duration(verdict.delay)}", pending, failure.reason)
        elif is_news:
            self.journal.say(f"held  {track.job}  {failure.reason}")
            for action in self.actions:
                action.held(track, pending.id)
