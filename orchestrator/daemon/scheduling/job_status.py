"""Tells the database what each job and run is waiting for, since readers see nothing else."""

import math
import time

from orchestrator.checkpoints.copies.pins import Pins
from orchestrator.checkpoints.watch.events import Scanned
from orchestrator.core.formatting import counted, storable, timestamp
from orchestrator.daemon.scheduling.journal import Journal
from orchestrator.daemon.scheduling.planner import Planner
from orchestrator.daemon.scheduling.state import JobState
from orchestrator.store.connection.writer import Database
from orchestrator.store.write import registration
from orchestrator.store.write.registration import JobNews

_NOTES_PER_JOB = 5
_RECENT = 20
# A checkpoint that was found at the start may be a live trainer's if it is younger than this.
_LIVE_SECONDS = 600.0


def _lack_of_room(job: JobState) -> str | None:
    """Returns why the disk has no room for one of the job's next evaluations, if that is so."""
    for track in job.tracks.values():
        if track.queue and (reason := job.lacks_room or track.lacks_room):
            return storable(reason)
    return None


class JobStatusWriter:
    """Gathers what the scans have found, and stores each job's status whenever it changes."""

    def __init__(self, db: Database, planner: Planner, pins: Pins, journal: Journal) -> None:
        self._db = db
        self._planner = planner
        self._pins = pins
        self._journal = journal
        self.scans: dict[str, Scanned] = {}
        self.has_discovered = False
        self._unmatched: dict[str, str] = {}
        self._notes: dict[str, list[str]] = {}
        # By job: the problem with its statistics, if there is one.
        self.remarks: dict[str, str | None] = {}
        self._notes_on_logs: dict[str, list[str]] = {}
        self._written: dict[str, JobNews] = {}

    def discovered(self, unmatched: dict[str, str], notes: dict[str, list[str]], *, is_whole: bool = True) -> None:
        """Takes in a search for runs, and prints the waits and the notes that are new."""
        for job in unmatched.keys() - self._unmatched.keys():
            self._journal.say(f"waiting  {job}  for {unmatched[job]}")
        for note in set().union(*notes.values()).difference(*self._notes.values()):
            self._journal.say(f"note  {note}")
        self._unmatched = unmatched
        self._notes = notes
        self.has_discovered = is_whole

    def scanned(self, event: Scanned) -> None:
        """Takes in a run's scan, stores what the run waits for, and prints the notes that are new."""
        earlier = self.scans.get(event.run)
        self.scans[event.run] = event
        if earlier is None or earlier.waiting_for != event.waiting_for:
            registration.publish_run_wait(self._db, event.run, event.waiting_for)
        earlier_notes = earlier.notes if earlier else ()
        for note in set(event.notes) - set(earlier_notes):
            self._journal.say(f"note  {note}")

    def logs_read(self, run: str, notes: list[str]) -> None:
        """Takes in the notes on a run's logs, and prints those that are new."""
        for note in notes:
            if note not in self._notes_on_logs.get(run, ()):
                self._journal.say(f"note  {note}")
        self._notes_on_logs[run] = notes

    def _scans_of(self, name: str) -> list[Scanned]:
        return [self.scans[run] for run, (_, jobs) in self._planner.runs.items() if name in jobs and run in self.scans]

    def waiting_for(self, name: str) -> str:
        """Returns what the job needs before it has more to evaluate."""
        if unmatched := self._unmatched.get(name):
            return storable(unmatched)
        scans = self._scans_of(name)
        for scan in scans:
            if scan.undecided:
                return storable(f"{scan.run}/{scan.waiting_for}")
        if scans and scans[0].waiting_for and all(scan.waiting_for for scan in scans):
            return storable(scans[0].waiting_for)
        return "a new checkpoint"

    def _notes_of(self, name: str, job: JobState) -> list[str]:
        """Returns the first few notes on the job and its runs, and a warning if waiting checkpoints lack a pin."""
        notes = []
        if remark := self.remarks.get(name):
            notes.append(remark)
        notes += self._notes.get(name, ())
        scans = self._scans_of(name)
        for scan in scans:
            notes += scan.notes
        if job.config.trainer_logs is not False:
            for scan in scans:
                notes += self._notes_on_logs.get(scan.run, ())
        if len(notes) > _NOTES_PER_JOB:
            notes[_NOTES_PER_JOB:] = [f"{counted(len(notes) - _NOTES_PER_JOB, 'more note')}, in the daemon's output"]
        if unpinned := self._count_unpinned(job):
            notes.append(
                f"{counted(unpinned, 'waiting checkpoint')} without a copy, which "
                "the trainer could still delete; see pin_budget"
            )
        return notes

    def publish(self, next_ticks: dict[str, float | None], executor_waits_for: str | None) -> None:
        """Stores the status of each job for which it has changed."""
        for name, job in self._planner.jobs.items():
            next_tick = next_ticks.get(name)
            news = JobNews(
                held=job.held,
                waiting_for=self.waiting_for(name),
                blocked_by=executor_waits_for or _lack_of_room(job),
                notes=self._notes_of(name, job),
                next_tick_at=timestamp(next_tick) if next_tick else None,
            )
            if news != self._written.get(name):
                registration.publish_job_news(self._db, name, news)
                self._written[name] = news

    def _count_unpinned(self, job: JobState) -> int:
        """Counts the unpinned among each run's newest checkpoints, which a live trainer is about to delete."""
        recent = (pending for track in job.tracks.values() for pending in track.queue[-_RECENT:])
        lately = time.time() - _LIVE_SECONDS
        return sum(
            (pending.seen_at > -math.inf or pending.order.modified > lately)
            and not self._pins.has(pending.key)
            and not (pending.is_remote and job.config.skips_some)
            for pending in recent
        )
