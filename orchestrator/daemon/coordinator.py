"""Hands each message to the part that deals with it. It has no thread, clock or worker of its own."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from orchestrator.checkpoints import sources
from orchestrator.checkpoints.copies.fetching import Fetched
from orchestrator.checkpoints.copies.pins import ARRIVAL, Pins
from orchestrator.checkpoints.runs import find_runs, is_watched
from orchestrator.checkpoints.watch.events import Abandoned, Arrived, Described, Listed, Missed, Scanned
from orchestrator.config.schema import Config
from orchestrator.config.versions import Version
from orchestrator.core.formatting import counted
from orchestrator.daemon.actions import Action
from orchestrator.daemon.actions.early_stop import EarlyStopping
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
from orchestrator.daemon.results.rechecks import Rechecks
from orchestrator.daemon.scheduling.job_status import JobStatusWriter
from orchestrator.daemon.scheduling.journal import Journal
from orchestrator.daemon.scheduling.lineage import Lineage
from orchestrator.daemon.scheduling.planner import Planner
from orchestrator.daemon.scheduling.queues import Fetcher, Queues
from orchestrator.daemon.scheduling.ticks import Tick
from orchestrator.protocol.messages import Report, Request
from orchestrator.statedir import controls
from orchestrator.store.connection.writer import Database
from orchestrator.store.read import evaluations, jobs
from orchestrator.store.write import examples
from orchestrator.store.write.commands import CommandReply


@dataclass(frozen=True, kw_only=True)
class Services:
    """All that the coordinator asks of other threads and processes."""

    clock: Callable[[], float]
    post: Callable[[Message], None]
    say: Callable[[str], None]
    fetch: Fetcher
    submit: Callable[[Request], None]
    cancel: Callable[[int], None]
    capacity: Callable[[], int]
    call_hook: Callable[[HookTarget, dict], None]
    # Actions that work on threads of their own, such as exports.
    actions: list[Action]
    # Does a chore once the database, as it now stands, would survive the loss of this machine.
    afterwards: Callable[[Callable[[], None]], None] = lambda chore: chore()


class Coordinator:
    """A write may run several times, so each part changes the database first and the planner afterwards."""

    def __init__(self, config: Config, db: Database, pins: Pins, around: Services, *, once: bool = False) -> None:
        self.config, self._db, self._pins, self._clock, self._once = config, db, pins, around.clock, once
        state, journal = config.state, Journal(db, around.say)
        planner = self.planner = Planner(pins, retry_held_jobs=not once)
        self._journal, self.waiting, self.is_stopping = journal, JobStatusWriter(db, planner, pins, journal), False
        lines, hooks = Lineage(db, journal), HookCalls(db, planner, around.call_hook)
        self._best = BestCopies(
            db=db,
            state=state,
            planner=planner,
            pins=pins,
            journal=journal,
            fetch=around.fetch,
            afterwards=around.afterwards,
        )
        self._undo_time = UndoWindow(db=db, planner=planner, pins=pins, clock=around.clock)
        early_stopping = EarlyStopping(db=db, state=state, planner=planner, journal=journal, lines=lines, hooks=hooks)
        actions = self._actions = [self._best, hooks, early_stopping, self._undo_time, *around.actions]
        self._queues = Queues(db=db, planner=planner, pins=pins, fetch=around.fetch, cancel=around.cancel)
        shared: dict[str, Any] = {"db": db, "state": state, "planner": planner}
        self._admission = Admission(
            **shared, pins=pins, queues=self._queues, journal=journal, lines=lines, actions=actions
        )
        self._disk = DiskBudget(**shared, pins=pins, journal=journal, actions=actions, cancel=around.cancel)
        self._upkeep = LostFiles(**shared, actions=actions, clock=around.clock)
        self._rechecks = Rechecks(**shared, pins=pins, queues=self._queues, journal=journal)
        failures = Failures(
            db=db, planner=planner, journal=journal, rechecks=self._rechecks, actions=actions, clock=around.clock
        )
        self._dispatcher = Dispatcher(
            **shared,
            base=config.base,
            pins=pins,
            disk=self._disk,
            failures=failures,
            best=self._best,
            fetch=around.fetch,
            submit=around.submit,
            capacity=around.capacity,
            clock=around.clock,
        )
        self._committer = Committer(
            db=db,
            planner=planner,
            disk=self._disk,
            dispatcher=self._dispatcher,
            checks=Checks(
                **shared, pins=pins, disk=self._disk, journal=journal, rechecks=self._rechecks, post=around.post
            ),
            failures=failures,
            best=self._best,
            rechecks=self._rechecks,
            lines=lines,
            journal=journal,
            actions=actions,
        )
        self._survivors = pins.pinned()
        self._unlisted: tuple[str, ...] = ()

    def configure(self, config: Config, hashes: dict[str, Version]) -> None:
        versions = {
            name: replace(each, id=jobs.current_version(self._db, name, each.id)) for name, each in hashes.items()
        }
        for name, job in self.planner.jobs.items():
            if versions.get(name, job.version).id != job.version.id:
                self._journal.say(f"changed  {name}  it has a new version, so its checkpoints are evaluated again")
        if config != self.config:
            self._journal.say(f"reloaded  {config.path}")
        self.config = config
        self._pins.set_limits(config.settings.pin_budget, config.settings.min_free)
        edited = register_jobs(self._db, config, versions)
        self._rechecks.drop_waiting()
        self._undo_time.edited()
        self.planner.configure(config.jobs, versions)
        for name in edited:
            self.planner.note_edit(name, time.time())
        # Buckets are never asked on this thread. What they hold comes with the next search for runs.
        in_buckets = {
            name: run for name, run in self.planner.runs.items() if sources.traits_of(run.directory).is_remote
        }
        watched = {
            name: run._replace(
                jobs=tuple(n for n, job in config.jobs.items() if is_watched(run.directory, job, config.base))
            )
            for name, run in in_buckets.items()
        }
        self.planner.set_runs(
            find_runs(config, lambda _: []) | {name: run for name, run in watched.items() if run.jobs}
        )
        self._queues.reload(enrol=self._admission.enrol_pinned)
        self._admission.adopt(self._survivors)
        self._survivors = []
        self._rechecks.plan()
        self.waiting.scans.clear()
        self._tell_of_jobs()
        # No scan will enrol the tracks of a run whose directory has gone, but its best link must work.
        for track in self.planner.tracks.values():
            if track.run not in self.planner.runs:
                self._best.enrolled(track)
        for name in config.jobs if self._once else ():
            self.planner.release(name, math.inf)

    def _tell_of_jobs(self) -> None:
        for name in self.config.jobs:
            for action in self._actions:
                action.configured(name)

    def handle(self, message: Message) -> None:
        match message:
            case Report():
                self._committer.take_report(message, start_next=not self.is_stopping)
            case Arrived():
                self._admission.arrived(message)
            case Listed():
                self._admission.listed(message)
            case Described():
                self._admission.described(message)
            case StandingsReady(job, ranking, rows):
                examples.set_standings(self._db, job, ranking, rows)
            case SlicesReady(scores, signature):
                examples.replace_slices(self._db, scores, signature)
            case StatisticsProblem(job, note):
                self.waiting.remarks[job] = note
            case Scanned():
                self._scanned(message)
            case Missed():
                self._admission.missed(message)
            case Abandoned(key):
                self._pins.let_go(key, ARRIVAL)
            case Fetched():
                self._dispatcher.fetched(message)
            case Discovered():
                self.planner.set_runs(message.runs)
                self.waiting.discovered(message.unmatched, message.notes, is_whole=message.is_whole)
                self._unlisted = message.unlisted
            case Tick(job) if job in self.planner.jobs:
                self._queues.tick(job, self._clock())
            case HookFailed(evaluation_id, text):
                self._journal.warn(evaluation_id, text)

    def _scanned(self, message: Scanned) -> None:
        if not message.is_split:
            self.planner.scan_ended(message.run)
        self._admission.scan_ended(message.run)
        self.waiting.scanned(message)
        for action in self._actions:
            action.scanned()

    def dispatch(self) -> None:
        self._dispatcher.fill()

    def beat(self) -> str | None:
        """About twice a second. Returns what is the matter with the disk, if anything is."""
        self._upkeep.beat()
        for action in self._actions:
            action.beat()
        return self._disk.beat()

    def obey(self, action: str, target: str) -> CommandReply:
        answer = controls.answer_to(self._db, self.config.state, action, target)
        if answer.succeeded:
            self._journal.say(f"{action}  {answer.text}")
        if action in ("retry", "resume") and target in self.planner.jobs:
            self.planner.try_now(target)
        self._queues.reload()
        self._rechecks.plan()
        if action == "forget":
            self._tell_of_jobs()
        return answer

    def has_work(self) -> bool:
        """Repeats that have an end count; endless ones would keep an idle daemon for ever."""
        repeats_are_to_come = not self._once and self.planner.has_bounded_repeats_to_come(self._pins.has)
        return self.planner.has_work() or self._best.is_waiting or repeats_are_to_come

    def drop_spare_pins(self) -> None:
        """For a daemon that has ended by itself: only the pins of what is still queued stay."""
        self.planner.stop_repeating()
        self._best.stop_waiting()
        self._undo_time.keep_only_the_unscored()

    def shortfalls(self) -> list[str]:
        """What stands failed or undone."""
        problems = [
            f"{run}: it needs {scan.waiting_for}" for run, scan in self.waiting.scans.items() if scan.is_unreadable
        ]
        problems += self._unlisted
        for name, job in self.planner.jobs.items():
            failed = [
                each
                for track in job.tracks.values()
                for each in evaluations.of_track(self._db, track.id, "failed")
                if each.id in self.planner.failures or (each.is_present and track.enrolled)
            ]
            if failed:
                first = f"{failed[0].run}/{failed[0].checkpoint}: {failed[0].reason}"
                problems.append(f"{name}: {counted(len(failed), 'checkpoint')} failed, first {first}")
            if queued := self.planner.queued(name):
                why = (
                    job.held
                    or (job.lacks_room and f"it needs {job.lacks_room}")
                    or queued[0].lacks_room
                    or ("the job is paused" if job.paused else "the daemon was stopped")
                )
                problems.append(f"{name}: {counted(len(queued), 'checkpoint')} not evaluated: {why}")
            elif not any(track.done for track in job.tracks.values()) and not failed:
                self._journal.say(f"waiting  {name}  nothing to evaluate yet; it needs {self.waiting.of_job(name)[0]}")
        return problems
