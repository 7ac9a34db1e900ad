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
    """A job's version has a successor, which is to take its place."""


@dataclass(kw_only=True)
class Checks:
    db: Database
    state: StateDir
    planner: Planner
    pins: Pins
    disk: DiskBudget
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
        if self.disk.ran_out(pending, outcome):
            return Failure(Fault.INTERRUPTED, "the disk had no room for what it writes")
        if outcome is None:
            return None
        if isinstance(outcome, Failure) and not self.pins.take(pending.key):
            return Failure(Fault.INTERRUPTED, "someone deleted our copy of it")
        name = self.planner.track_of(pending).job
        job = self.planner.jobs[name]
        if (name, job.version.id) in self._replaced:
            return _OTHER_VERSION
        if isinstance(outcome, Failure) and outcome.is_refusal and pending.is_recheck:
            why = f"an earlier release scored {pending.checkpoint.name}, and this one refuses to"
            return self._give_up_scores(name, why, failed_its_recheck=True)
        if isinstance(outcome, Failure):
            return self._met_other_examples(name, outcome) if outcome.other_examples else outcome
        if pending.is_recheck:
            return self._rechecked(pending, outcome)
        if outcome.settled and job.inherited.contradicts(outcome.settled):
            return self._give_up_scores(name, "since the last edit, its outputs are taken to mean something else")
        if outcome.settled and job.settled.descriptions and job.settled != outcome.settled:
            return Failure(Fault.INTERRUPTED, "another worker settled first what the outputs mean")
        if outcome.settled and outcome.settled.route == "fast" and job.settled.route == "plain":
            return Failure(Fault.INTERRUPTED, "another worker found that our shortcuts change the job's scores")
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
        self._replaced.add((name, self.planner.jobs[name].version.id))
        self.post(VersionReplaced())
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
