"""Decides whether what a worker has given can stand beside its job's other results."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from orchestrator.checkpoints.copies.pins import Pins
from orchestrator.core.files import own_files, state_files
from orchestrator.core.paths import StateDir
from orchestrator.daemon.results.disk_budget import DiskBudget
from orchestrator.daemon.results.rechecks import RecheckOutcome, Rechecks
from orchestrator.daemon.scheduling.journal import Journal
from orchestrator.daemon.scheduling.planner import Planner
from orchestrator.daemon.scheduling.state import Pending
from orchestrator.protocol.messages import Failure, Fault, Result
from orchestrator.store.connection.writer import Database
from orchestrator.store.write import versions

_OTHER_VERSION = Failure(Fault.INTERRUPTED, "it belongs to the next version of its job")


class VersionReplaced:
    """Says that a job's version has a successor, which is to take its place."""


@dataclass(kw_only=True)
class Checks:
    """Checks each outcome before it is stored, and gives a job a new version where its scores cannot stand."""

    db: Database
    state: StateDir
    planner: Planner
    pins: Pins
    disk_budget: DiskBudget
    journal: Journal
    rechecks: Rechecks
    post: Callable[[VersionReplaced], None]

    def __post_init__(self) -> None:
        # By job and version: the other examples that its workers have met in a row.
        self._other_examples: dict[tuple[str, str], list[dict[str, str]]] = {}
        # The jobs and versions that have been given a successor.
        self._replaced: set[tuple[str, str]] = set()

    def check(self, pending: Pending, outcome: Result | Failure | None, draft: Path) -> Result | Failure | None:
        """Returns the outcome, or a Failure that says why it cannot stand. A result's artifacts are put in place.

        The outcome is None for an evaluation that was cancelled while it ran.
        """
        was_cut_short = self.disk_budget.end_reservation(pending, outcome)
        if was_cut_short:
            return Failure(Fault.INTERRUPTED, "the disk had no room for what it writes")
        if outcome is None:
            return None
        if isinstance(outcome, Failure) and not self.pins.take(pending.key):
            return Failure(Fault.INTERRUPTED, "someone deleted our copy of it")
        name = self.planner.track_of(pending).job
        job = self.planner.jobs[name]
        if (name, job.version.id) in self._replaced:
            return _OTHER_VERSION
        if isinstance(outcome, Failure):
            return self._check_failure(name, pending, outcome)
        if pending.is_recheck:
            return self._check_recheck(pending, outcome)
        return self._check_result(name, pending, outcome, draft)

    def _check_failure(self, name: str, pending: Pending, failure: Failure) -> Failure:
        """Returns the failure, or another if it casts doubt on the job's stored scores."""
        if failure.is_refusal and pending.is_recheck:
            why = f"an earlier release scored {pending.checkpoint.name}, and this one refuses to"
            return self._give_up_scores(name, why, failed_its_recheck=True)
        if failure.other_examples:
            return self._check_other_examples(name, failure)
        return failure

    def _check_result(self, name: str, pending: Pending, result: Result, draft: Path) -> Result | Failure:
        """Returns the result with its artifacts in place, or a Failure if it disagrees with the job's others."""
        job = self.planner.jobs[name]
        if result.settled:
            if job.inherited.contradicts(result.settled):
                return self._give_up_scores(name, "since the last edit, its outputs are taken to mean something else")
            if job.settled.descriptions and job.settled != result.settled:
                return Failure(Fault.INTERRUPTED, "another worker settled first what the outputs mean")
            if result.settled.route == "fast" and job.settled.route == "plain":
                return Failure(Fault.INTERRUPTED, "another worker found that our shortcuts change the job's scores")
        shared_datasets = result.examples.keys() & job.examples.keys()
        has_other_examples = any(result.examples[dataset] != job.examples[dataset] for dataset in shared_datasets)
        if not pending.repeat and has_other_examples:
            return Failure(Fault.INTERRUPTED, "another worker's examples were scored first")
        if result.artifacts:
            target = self.state.artifacts / str(pending.completes or pending.id)
            try:
                own_files.record(draft)
                own_files.remove(target)
                own_files.move(draft, target, partial(state_files.put_aside, self.state))
            except OSError as error:
                return Failure(Fault.JOB, f"cannot store artifacts in {target}: {error.strerror}")
        self._other_examples.pop((name, job.version.id), None)
        return result

    def _follow_successor(self, name: str) -> Failure:
        """Has the daemon move on to the job's next version. Returns the Failure that interrupts this evaluation."""
        self._replaced.add((name, self.planner.jobs[name].version.id))
        self.post(VersionReplaced())
        return _OTHER_VERSION

    def _check_recheck(self, pending: Pending, result: Result) -> Result | Failure:
        """Returns a recheck's result if it agrees with the stored scores, and otherwise a Failure."""
        comparison = self.rechecks.compare(pending, result.scores)
        if comparison is RecheckOutcome.DIFFERS:
            why = f"an earlier release gave {pending.checkpoint.name} other scores"
            return self._give_up_scores(self.planner.track_of(pending).job, why, failed_its_recheck=True)
        return result if comparison is RecheckOutcome.AGREES else Failure(Fault.INTERRUPTED, "its scores differ")

    def _give_up_scores(self, name: str, why: str, *, failed_its_recheck: bool = False) -> Failure:
        """Retires the job's scores, and gives it a new version."""
        version = self.planner.jobs[name].version.id
        versions.give_up_family(self.db, name, version, failed_its_recheck=failed_its_recheck)
        self.journal.say(f"corrected  {name}  {why}; its scores move to `all_results`")
        return self._follow_successor(name)

    def _check_other_examples(self, name: str, failure: Failure) -> Failure:
        """Deals with a worker whose data has other examples than the job's earlier results had.

        Once a second worker has loaded the same ones, the job gets a new version. Data that is new each time can rank
        nothing, so it is the job's fault.
        """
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
