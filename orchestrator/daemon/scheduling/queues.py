"""Adds rows to the queue, and keeps the planner true to them."""

import math
from collections.abc import Callable, Iterable

from orchestrator.checkpoints.copies.pins import Pins
from orchestrator.checkpoints.listing import wants
from orchestrator.checkpoints.saved import SavedCheckpoint
from orchestrator.checkpoints.steps import resolve_step
from orchestrator.config.ranking import Ranking
from orchestrator.daemon.scheduling.curve import Point, merit_of
from orchestrator.daemon.scheduling.planner import Planner
from orchestrator.daemon.scheduling.state import Pending, Track
from orchestrator.store.connection.writer import Database
from orchestrator.store.read import jobs, leaderboard
from orchestrator.store.read.jobs import TrackRecord
from orchestrator.store.write import checkpoints, queue, registration
from orchestrator.store.write.arrivals import Claim
from orchestrator.store.write.queue import QueueEntry

# Asks for a pin in the background; `True` lets it pass the budget. The answer is a `Fetched`.
Fetcher = Callable[[SavedCheckpoint, bool], None]


def _to_pending(entry: QueueEntry, seen_at: float = -math.inf) -> Pending:
    return Pending(
        id=entry.id,
        track_id=entry.track_id,
        key=entry.checkpoint.key,
        checkpoint=entry.checkpoint,
        order=entry.order,
        step=entry.step.number,
        repeat=entry.repeat,
        attempts=entry.attempts,
        seen_at=seen_at,
        requested=entry.is_requested,
        completes=entry.completes,
        is_recheck=entry.is_recheck,
    )


def stored_points(db: Database, track: Track, ranking: Ranking | None) -> list[Point]:
    """Returns the points of a track's curve that the database has."""
    return [Point(each.order, each.step, merit_of(each.value, ranking)) for each in queue.scored(db, track.id, ranking)]


class Queues:
    """Loads the planner's tracks and queues from the database, and adds to them."""

    def __init__(
        self, *, db: Database, planner: Planner, pins: Pins, fetch: Fetcher, cancel: Callable[[int], None]
    ) -> None:
        self._db = db
        self._planner = planner
        self._pins = pins
        self._fetch = fetch
        self._cancel = cancel

    def reload(self, *, enrol: Callable[[SavedCheckpoint], None] | None = None) -> None:
        """Rebuilds the queues from the rows, and cancels each running evaluation whose row says otherwise.

        If `enrol` is given, it is called for each pin, and every track is enrolled again at its run's next scan.
        """
        db = self._db
        planner = self._planner
        with self._pins.all_held():
            with planner.rebuilding(keep_enrolment=enrol is None) as was_queued:
                for name in planner.jobs:
                    self._load_job(name)
            for pending in list(planner.running.values()):
                if queue.state_of(db, pending.id) != "running":
                    planner.abandon(pending)
                    self._cancel(pending.id)
            if enrol:
                for checkpoint in self._pins.pinned():
                    enrol(checkpoint)
        self.pin_in_background([pending for pending in planner.queued() if pending.id not in was_queued])

    def _load_job(self, name: str) -> None:
        self._planner.load_job(name, jobs.job_record(self._db, name), leaderboard.ranking_of(self._db, name))
        for track in jobs.current_tracks(self._db, job=name):
            self._load_track(track)
            for entry in queue.queued(self._db, track.id):
                self._planner.enqueue(_to_pending(entry))

    def _load_track(self, record: TrackRecord) -> None:
        newest = queue.newest_done(self._db, record.id)
        track = Track(record.id, record.job, record.run, record.done)
        self._planner.add_track(track, _to_pending(newest) if newest else None)

    def pin_in_background(self, pendings: list[Pending]) -> None:
        """Asks for the pins that these evaluations lack, where they are worth making before their turn."""
        wanted = self._planner.worth_a_download(pendings)
        unpinned = {pending.key: pending.checkpoint for pending in wanted if not self._pins.has(pending.key)}
        for checkpoint in unpinned.values():
            self._fetch(checkpoint, False)

    def tracks_of(self, run: str) -> list[Track]:
        """Returns the run's track for each job that watches it, and creates those that are missing.

        A run whose directory is gone still belongs to the jobs that have rows for it.
        """
        names = self._planner.runs[run].jobs if run in self._planner.runs else jobs.jobs_of_run(self._db, run)
        return [self._ensure_track(name, run) for name in names if name in self._planner.jobs]

    def _ensure_track(self, name: str, run: str) -> Track:
        job = self._planner.jobs[name]
        if run not in job.tracks:
            track_id = registration.ensure_track(self._db, name, job.version.id, run)
            self._load_track(jobs.current_tracks(self._db, track_id=track_id)[0])
        return job.tracks[run]

    def claims(self, tracks: list[Track], checkpoint: SavedCheckpoint) -> list[Claim]:
        """Returns a claim for each track whose job wants the checkpoint, with the step that it has for that job."""
        claims = []
        for track in tracks:
            job = self._planner.job_of(track).config
            if wants(job, checkpoint.name, is_foreign=checkpoint.metadata.is_foreign):
                step = resolve_step(job.step, checkpoint.name, checkpoint.metadata.stored_step)
                claims.append(Claim(track.id, step))
        return claims

    def enqueue(self, ids: Iterable[int | None], seen_at: float = -math.inf) -> list[Pending]:
        """Puts the rows with these ids into the planner's queues, and returns them. A None is passed over."""
        pendings = [_to_pending(queue.entry(self._db, queued), seen_at) for queued in ids if queued]
        for pending in pendings:
            self._planner.enqueue(pending)
        return pendings

    def tick(self, name: str, now: float) -> None:
        """Lets the job's waiting checkpoints run, and queues a repeat for each track that is due one."""
        self._planner.release(name, now)
        for track in self._planner.tracks_to_repeat(name):
            if (newest := queue.newest_done(self._db, track.id)) is None:
                continue
            record = checkpoints.of_evaluation(self._db, newest.id)
            if record.is_present or self._pins.has(newest.checkpoint.key):
                self.enqueue([queue.add_repeat(self._db, track.id, record, newest.step)])
