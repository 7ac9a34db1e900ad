"""Hands each message to the part that deals with it. It has no thread, clock or worker of its own."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from orchestrator.checkpoints import sources
from orchestrator.checkpoints.copies.fetching import Fetched
from orchestrator.checkpoints.copies.pins import ARRIVAL, Pins
from orchestrator.checkpoints.runs import Runs, find_runs, is_watched
from orchestrator.checkpoints.watch.events import Abandoned, Arrived, HyperparametersRead, Listed, Missed, Scanned
from orchestrator.config.schema import Config
from orchestrator.config.versions import Version
from orchestrator.core.formatting import counted
from orchestrator.daemon.actions import Action
from orchestrator.daemon.actions.alerts import Alerts
from orchestrator.daemon.actions.early_stop import EarlyStopping
from orchestrator.daemon.actions.health import Judged
from orchestrator.daemon.actions.hooks import HookCalls, HookFailed, HookTarget
from orchestrator.daemon.actions.statistics import SlicesReady, StandingsReady, StatisticsProblem
from orchestrator.daemon.actions.undo_window import UndoWindow
from orchestrator.daemon.intake.admission import Admission
from orchestrator.daemon.intake.job_edits import register_jobs
from orchestrator.daemon.intake.scanner import Discovered
from orchestrator.daemon.lost_files import LostFiles
from orchestrator.daemon.messages import Message
from orchestrator.daemon.results.best import BestCopies
from orchestrator.daemon.results.checks import Checks
from orchestrator.daemon.results.commit import Committer
from orchestrator.daemon.results.disk_budget import DiskBudget
from orchestrator.daemon.results.dispatch import Dispatcher
from orchestrator.daemon.results.failures import Failures
from orchestrator.daemon.results.losses import Losses
from orchestrator.daemon.results.rechecks import Rechecks
from orchestrator.daemon.scheduling.job_status import JobStatusWriter
from orchestrator.daemon.scheduling.journal import Journal
from orchestrator.daemon.scheduling.lineage import Lineage
from orchestrator.daemon.scheduling.planner import Planner
from orchestrator.daemon.scheduling.queues import Fetcher, Queues, stored_points
from orchestrator.daemon.scheduling.state import JobState, Pending
from orchestrator.daemon.scheduling.ticks import Tick
from orchestrator.protocol.messages import Report, Request
from orchestrator.statedir import controls
from orchestrator.store.connection.writer import Database
from orchestrator.store.read import evaluations, jobs
from orchestrator.store.read.backlog import backlog_of, note_on_lost
from orchestrator.store.read.evaluations import Evaluation
from orchestrator.store.write import alerts, examples
from orchestrator.store.write.commands import CommandReply


@dataclass(frozen=True, kw_only=True)
class Services:
    """Holds everything that the coordinator asks of other threads and processes."""

    clock: Callable[[], float]
    post: Callable[[Message], None]
    say: Callable[[str], None]
    fetch: Fetcher
    submit: Callable[[Request], None]
    cancel: Callable[[int], None]
    capacity: Callable[[], int]
    call_hook: Callable[[HookTarget, dict], None]
    # These actions work on threads of their own, such as exports.
    actions: list[Action]
    # Does a chore once the database, as it now stands, would survive the loss of this machine.
    afterwards: Callable[[Callable[[], None]], None] = lambda chore: chore()


class Coordinator:
    """Builds the parts that own the daemon's state, and routes messages to them.

    A write may run several times, so each part changes the database first and the planner afterwards.
    """

    def __init__(self, config: Config, db: Database, pins: Pins, services: Services, *, once: bool = False) -> None:
        self.config = config
        self._db = db
        self._pins = pins
        self._clock = services.clock
        self._once = once
        state = config.state
        journal = Journal(db, services.say)
        planner = self.planner = Planner(pins, partial(stored_points, db), retry_held_jobs=not once)
        self._journal = journal
        self.job_status = JobStatusWriter(db, planner, pins, journal)
        self.is_stopping = False
        lineage = Lineage(db, journal)
        hooks = HookCalls(db, planner, services.call_hook)
        self._alerts = Alerts(db=db, planner=planner, journal=journal, hooks=hooks)
        self._best_copies = BestCopies(
            db=db,
            state=state,
            planner=planner,
            pins=pins,
            journal=journal,
            fetch=services.fetch,
            afterwards=services.afterwards,
        )
        self._undo_window = UndoWindow(db=db, planner=planner, pins=pins, clock=services.clock)
        early_stopping = EarlyStopping(
            db=db, state=state, planner=planner, journal=journal, lineage=lineage, hooks=hooks
        )
        actions = self._actions = [self._best_copies, hooks, early_stopping, self._undo_window, *services.actions]
        self._queues = Queues(db=db, planner=planner, pins=pins, fetch=services.fetch, cancel=services.cancel)
        shared: dict[str, Any] = {"db": db, "state": state, "planner": planner}
        self._admission = Admission(
            **shared, pins=pins, queues=self._queues, journal=journal, lineage=lineage, actions=actions
        )
        self._disk_budget = DiskBudget(**shared, pins=pins, journal=journal, actions=actions, cancel=services.cancel)
        self._lost_files = LostFiles(**shared, actions=actions, clock=services.clock)
        self._rechecks = Rechecks(**shared, pins=pins, queues=self._queues, journal=journal)
        failures = Failures(
            db=db, planner=planner, journal=journal, rechecks=self._rechecks, actions=actions, clock=services.clock
        )
        self._dispatcher = Dispatcher(
            **shared,
            base=config.base,
            pins=pins,
            disk_budget=self._disk_budget,
            failures=failures,
            best_copies=self._best_copies,
            fetch=services.fetch,
            submit=services.submit,
            capacity=services.capacity,
            clock=services.clock,
        )
        self._losses = Losses(db=db, planner=planner, pins=pins, failures=failures, fetch=services.fetch)
        checks = Checks(
            **shared,
            pins=pins,
            disk_budget=self._disk_budget,
            journal=journal,
            rechecks=self._rechecks,
            post=services.post,
        )
        self._committer = Committer(
            db=db,
            planner=planner,
            disk_budget=self._disk_budget,
            dispatcher=self._dispatcher,
            checks=checks,
            failures=failures,
            best_copies=self._best_copies,
            rechecks=self._rechecks,
            lineage=lineage,
            journal=journal,
            actions=actions,
        )
        # The first `configure` adopts the pins that the last daemon left.
        self._leftover_pins = pins.pinned()
        self._bucket_problems: tuple[str, ...] = ()

    def configure(self, config: Config, hashes: dict[str, Version]) -> None:
        """Stores the config's jobs and rebuilds the queues for them. `hashes` has their versions as computed."""
        versions = {
            name: replace(version, id=jobs.resolve_version(self._db, name, version.id))
            for name, version in hashes.items()
        }
        self._announce_edits(config, versions)
        self.config = config
        self._pins.set_limits(config.settings.pin_budget, config.settings.min_free)
        edited = register_jobs(self._db, config, versions)
        alerts.clear_without_track(self._db)
        self._rechecks.drop_waiting()
        self._undo_window.hold_cut_off_pins()
        self.planner.configure(config.jobs, versions)
        for name in edited:
            self.planner.note_edit(name, time.time())
        self.planner.set_runs(self._find_runs(config))
        self._queues.reload(enrol=self._admission.enrol_pinned)
        self._admission.adopt(self._leftover_pins)
        self._leftover_pins = []
        self._rechecks.plan()
        self.job_status.scans.clear()
        self._tell_actions_of_jobs()
        # No scan will enrol the tracks of a run whose directory is gone, but its best link must work.
        for track in self.planner.tracks.values():
            if track.run not in self.planner.runs:
                self._best_copies.enrolled(track)
        if self._once:
            for name in config.jobs:
                self.planner.release(name, math.inf)

    def _announce_edits(self, config: Config, versions: dict[str, Version]) -> None:
        for name, job in self.planner.jobs.items():
            if versions.get(name, job.version).id != job.version.id:
                self._journal.say(f"changed  {name}  it has a new version, so its checkpoints are evaluated again")
        if config != self.config:
            self._journal.say(f"reloaded  {config.path}")

    def _find_runs(self, config: Config) -> Runs:
        """Returns the config's runs on disks, and those known runs in buckets that it still watches.

        Buckets are never asked on this thread. What they hold comes with the next search for runs.
        """
        in_buckets = {}
        for name, run in self.planner.runs.items():
            if not sources.traits_of(run.directory).is_remote:
                continue
            watching = tuple(job for job, keys in config.jobs.items() if is_watched(run.directory, keys, config.base))
            if watching:
                in_buckets[name] = run._replace(jobs=watching)
        return find_runs(config, lambda _: []) | in_buckets

    def _tell_actions_of_jobs(self) -> None:
        for name in self.config.jobs:
            for action in self._actions:
                action.configured(name)

    def handle(self, message: Message) -> None:
        """Hands the message to the part that deals with it, if there is one."""
        match message:
            case Report():
                self._committer.take_report(message, start_next=not self.is_stopping)
            case Arrived():
                self._admission.arrived(message)
            case Listed():
                self._admission.listed(message)
                self._losses.listed(message)
            case HyperparametersRead():
                self._admission.described(message)
            case StandingsReady(standings):
                examples.set_standings(self._db, standings)
            case SlicesReady(scores, signature):
                examples.replace_slices(self._db, scores, signature)
            case StatisticsProblem(job, note):
                self.job_status.remarks[job] = note
            case Scanned():
                self._end_scan(message)
            case Missed():
                self._admission.missed(message)
            case Abandoned(key):
                self._pins.let_go(key, ARRIVAL)
            case Fetched():
                self._dispatcher.fetched(message)
                self._losses.fetched(message)
            case Discovered():
                self.planner.set_runs(message.runs)
                self.job_status.discovered(message.unmatched, message.notes, is_whole=message.is_whole)
                self._bucket_problems = message.unlisted
            case Tick(job) if job in self.planner.jobs:
                self._queues.tick(job, self._clock())
            case Judged():
                self._alerts.judged(message)
            case HookFailed(evaluation_id, text):
                self._journal.warn(evaluation_id, text)

    def _end_scan(self, message: Scanned) -> None:
        if not message.is_split:
            self.planner.scan_ended(message.run)
        self._admission.scan_ended(message.run)
        self._losses.scanned(message)
        self.job_status.scanned(message)
        for action in self._actions:
            action.scanned()

    def dispatch(self) -> None:
        """Starts as many evaluations as the executor has room for."""
        self._dispatcher.fill()

    def beat(self) -> str | None:
        """Does the periodic work, about twice a second. Returns the problem with the disk, if there is one."""
        self._lost_files.beat()
        for action in self._actions:
            action.beat()
        return self._disk_budget.beat()

    def obey(self, action: str, target: str) -> CommandReply:
        """Carries out a user's command, such as `pause` or `retry`, and rebuilds the queues from the rows."""
        answer = controls.answer_to(self._db, self.config.state, action, target)
        if answer.succeeded:
            self._journal.say(f"{action}  {answer.text}")
        if action in ("retry", "resume") and target in self.planner.jobs:
            self.planner.try_now(target)
        self._queues.reload()
        self._rechecks.plan()
        if action == "forget":
            self._tell_actions_of_jobs()
        return answer

    def has_work(self) -> bool:
        """Returns whether any work is left. Endless repeats do not count, or an idle daemon would never end."""
        repeats_are_to_come = not self._once and self.planner.has_bounded_repeats_to_come(self._pins.has)
        return self.planner.has_work() or self._best_copies.is_waiting or repeats_are_to_come

    def drop_spare_pins(self) -> None:
        """Releases the pins that no evaluation still needs. A daemon that ends by itself calls this."""
        self.planner.stop_repeating()
        self._best_copies.stop_waiting()
        self._undo_window.release_spare_pins()

    def shortfalls(self) -> list[str]:
        """Returns a line for each run that cannot be read, and for each job with failed or unfinished evaluations."""
        problems = [
            f"{run}: it needs {scan.waiting_for}" for run, scan in self.job_status.scans.items() if scan.is_unreadable
        ]
        problems += self._bucket_problems
        for name, job in self.planner.jobs.items():
            for note in note_on_lost(backlog_of(self._db, name)):
                self._journal.say(f"lost  {name}  {note}")
            failed = self._failed_evaluations(job)
            if failed:
                first = f"{failed[0].run}/{failed[0].checkpoint}: {failed[0].reason}"
                problems.append(f"{name}: {counted(len(failed), 'checkpoint')} failed, first {first}")
            if queued := self.planner.queued(name):
                why = _why_not_evaluated(job, queued[0])
                problems.append(f"{name}: {counted(len(queued), 'checkpoint')} not evaluated: {why}")
            elif not any(track.done for track in job.tracks.values()) and not failed:
                waiting_for = self.job_status.waiting_for(name)
                self._journal.say(f"waiting  {name}  nothing to evaluate yet; it needs {waiting_for}")
        return problems

    def _failed_evaluations(self, job: JobState) -> list[Evaluation]:
        """Returns the job's evaluations that failed under this daemon, or failed earlier and could be tried again."""
        return [
            evaluation
            for track in job.tracks.values()
            for evaluation in evaluations.of_track(self._db, track.id, "failed")
            if evaluation.id in self.planner.failures or (evaluation.is_present and track.enrolled)
        ]


def _why_not_evaluated(job: JobState, first_queued: Pending) -> str:
    if job.held:
        return job.held
    if job.lacks_room:
        return f"it needs {job.lacks_room}"
    if first_queued.lacks_room:
        return first_queued.lacks_room
    return "the job is paused" if job.paused else "the daemon was stopped"
