"""Tells the database what each job and run is waiting for, since readers see nothing else."""

import math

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


class JobStatusWriter:
    def __init__(self, db: Database, planner: Planner, pins: Pins, journal: Journal) -> None:
        self._db, self._planner, self._pins, self._journal = db, planner, pins, journal
        self.scans: dict[str, Scanned] = {}
        self.has_discovered = False
        self._unmatched: dict[str, str] = {}
        self._notes: dict[str, list[str]] = {}
        self.remarks: dict[str, str | None] = {}
        self._written: dict[str, JobNews] = {}

    def discovered(self, unmatched: dict[str, str], notes: dict[str, list[str]], *, is_whole: bool = True) -> None:
        for job in unmatched.keys() - self._unmatched.keys():
            self._journal.say(f"waiting  {job}  for {unmatched[job]}")
        for note in set().union(*notes.values()).difference(*self._notes.values()):
            self._journal.say(f"note  {note}")
        self._unmatched, self._notes, self.has_discovered = unmatched, notes, is_whole

    def scanned(self, event: Scanned) -> None:
        earlier, self.scans[event.run] = self.scans.get(event.run), event
        if earlier is None or earlier.waiting_for != event.waiting_for:
            registration.publish_run_wait(self._db, event.run, event.waiting_for)
        for note in set(event.notes) - set(earlier.notes if earlier else ()):
            self._journal.say(f"note  {note}")

    def of_job(self, name: str) -> tuple[str, list[str]]:
        scans = [self.scans[run] for run, (_, jobs) in self._planner.runs.items() if name in jobs and run in self.scans]
        unfinished = [f"{scan.run}/{scan.waiting_for}" for scan in scans if scan.undecided]
        all_empty = scans and all(scan.waiting_for for scan in scans)
        reasons = [self._unmatched.get(name), *unfinished, scans[0].waiting_for if all_empty else None]
        notes = [
            *filter(None, [self.remarks.get(name)]),
            *self._notes.get(name, ()),
            *(note for scan in scans for note in scan.notes),
        ]
        if len(notes) > _NOTES_PER_JOB:
            notes[_NOTES_PER_JOB:] = [f"{counted(len(notes) - _NOTES_PER_JOB, 'more note')}, in the daemon's output"]
        return storable(next(filter(None, reasons), "a new checkpoint")), notes

    def publish(self, next_ticks: dict[str, float | None], executor_waits_for: str | None) -> None:
        for name, job in self._planner.jobs.items():
            waiting_for, notes = self.of_job(name)
            heads = (track.queue[0] for track in job.tracks.values() if track.queue)
            no_room = next(filter(None, (job.lacks_room or pending.lacks_room for pending in heads)), None)
            if unpinned := self._unpinned(job):
                notes.append(
                    f"{counted(unpinned, 'waiting checkpoint')} without a copy, which "
                    "the trainer could still delete; see pin_budget"
                )
            news = JobNews(
                held=job.held,
                waiting_for=waiting_for,
                blocked_by=executor_waits_for or (no_room and storable(no_room)),
                notes=notes,
                next_tick_at=timestamp(at) if (at := next_ticks.get(name)) else None,
            )
            if news != self._written.get(name):
                registration.publish_job_news(self._db, name, news)
                self._written[name] = news

    def _unpinned(self, job: JobState) -> int:
        """Among each run's newest few, which are the ones that a live trainer is about to delete."""
        recent = (pending for track in job.tracks.values() for pending in track.queue[-_RECENT:])
        return sum(
            pending.seen_at > -math.inf
            and not self._pins.has(pending.key)
            and not (pending.is_remote and job.config.skips_some)
            for pending in recent
        )
