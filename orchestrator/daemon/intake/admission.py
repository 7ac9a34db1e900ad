"""Gives every checkpoint a row for every job that watches it."""

import json
import math
import os
from dataclasses import dataclass

import xxhash

from orchestrator.checkpoints.copies.copying import restrict_to_originals
from orchestrator.checkpoints.copies.pins import ARRIVAL, Pins
from orchestrator.checkpoints.listing import wants
from orchestrator.checkpoints.saved import SavedCheckpoint
from orchestrator.checkpoints.steps import resolve_step
from orchestrator.checkpoints.watch.events import Arrived, HyperparametersRead, Listed, Missed
from orchestrator.config.jobs import Job
from orchestrator.core.paths import StateDir
from orchestrator.daemon.actions import Action
from orchestrator.daemon.scheduling.journal import Journal
from orchestrator.daemon.scheduling.lineage import Lineage
from orchestrator.daemon.scheduling.planner import Planner
from orchestrator.daemon.scheduling.queues import Queues
from orchestrator.daemon.scheduling.state import Pending, Track
from orchestrator.statedir.reconcile import check_kept_copies, renew_extras
from orchestrator.store.connection.writer import Database
from orchestrator.store.read import hyperparameters
from orchestrator.store.write import arrivals, checkpoints, files
from orchestrator.store.write.arrivals import Claim, Unread
from orchestrator.store.write.checkpoints import CheckpointRecord, Departed


@dataclass(kw_only=True)
class Admission:
    """Turns the events of scans into rows and queued evaluations."""

    db: Database
    state: StateDir
    planner: Planner
    pins: Pins
    queues: Queues
    journal: Journal
    lineage: Lineage
    actions: list[Action]

    def __post_init__(self) -> None:
        self._last_scan = checkpoints.last_scan(self.db)
        # By run: when its latest scan began, and that scan's number.
        self._scans: dict[str, tuple[float, int]] = {}
        # The runs in whose present scan a known checkpoint has turned up again, as all do in a copied project.
        self._with_returns: set[str] = set()

    def _scan_number(self, run: str, seen_at: float) -> int:
        """Returns the number of the run's scan that began at `seen_at`. A new scan gets the next number."""
        if run not in self._scans or self._scans[run][0] != seen_at:
            self._last_scan += 1
            self._scans[run] = seen_at, self._last_scan
        return self._scans[run][1]

    def enrol_pinned(self, checkpoint: SavedCheckpoint) -> None:
        """Queues a pinned checkpoint for each job that lacks a row for it, even if its original is gone."""
        is_unwatched = checkpoint.run not in self.planner.runs and os.path.isdir(checkpoint.directory)
        if not is_unwatched and (record := checkpoints.find(self.db, checkpoint)):
            self._admit_known(self.queues.tracks_of(checkpoint.run), [(record, checkpoint)])

    def _admit_known(self, tracks: list[Track], known: list[tuple[CheckpointRecord, SavedCheckpoint]]) -> list[Pending]:
        """Gives the tracks their rows for checkpoints that are already stored. Returns what was queued."""
        wanted = [(claim, record) for record, saved in known for claim in self.queues.claims(tracks, saved)]
        return self.queues.enqueue(arrivals.admit_known(self.db, wanted))

    def adopt(self, leftover_pins: list[SavedCheckpoint]) -> None:
        """Takes over the last daemon's pins. It may have died between making a pin and recording it."""
        for checkpoint in leftover_pins:
            is_new = not checkpoints.find(self.db, checkpoint)
            if is_new and self._is_known_whole(checkpoint):
                self.arrived(Arrived(checkpoint, -math.inf), is_present=False)
                continue
            if is_new and not checkpoint.is_unchanged:
                reason = "it changed or was deleted before it was known to be complete"
                step = checkpoint.metadata.stored_step
                self.missed(
                    Missed(checkpoint.run, checkpoint.candidate, step, reason, damaged=False, seen_at=-math.inf)
                )
            self.pins.let_go(checkpoint.key, ARRIVAL)

    def _is_known_whole(self, checkpoint: SavedCheckpoint) -> bool:
        """Returns whether a pinned checkpoint need not be watched any longer to tell that it is complete."""
        metadata = checkpoint.metadata
        return bool(not metadata.must_settle or metadata.lacks_companion or self.pins.is_marked_whole(checkpoint.key))

    def listed(self, event: Listed) -> None:
        """Begins a run's scan: it marks the checkpoints that are gone, and enrols the run's new tracks."""
        if event.changed or event.vanished:
            checkpoints.mark_absent(self.db, event.run, changed=event.changed, vanished=event.vanished)
            self.lineage.clear_cache()
        self.planner.scan_began(event.run)
        for track in self.queues.tracks_of(event.run):
            if not track.enrolled:
                self._enrol(track)

    def _enrol(self, track: Track) -> None:
        """Gives the track a row for each stored checkpoint of its run, and tells the actions."""
        records = checkpoints.needing_evaluation(self.db, track.id)
        queued = self._admit_known([track], [(each, each.saved) for each in records if each.saved])
        self.queues.pin_in_background(queued)
        for departed in checkpoints.departed_before(self.db, track.id):
            self._inherit(track, departed)
        self.planner.enrol(track)
        self.lineage.outdate(track)
        self.lineage.update(track)
        for action in self.actions:
            action.enrolled(track)

    def _inherit(self, track: Track, departed: Departed) -> None:
        """Gives the track a row for a checkpoint that only earlier versions saw, and queues it if a copy was kept."""
        record = departed.record
        checkpoint = departed.record.saved
        assert checkpoint is not None
        if departed.kept_as and self.pins.pin_from_kept_copy(checkpoint, self.state.kept / str(departed.kept_as)):
            self._admit_known([track], [(record, checkpoint)])
            self.pins.let_go(checkpoint.key, ARRIVAL)
            return
        for claim in self.queues.claims([track], checkpoint):
            arrivals.admit_departed(self.db, claim, record)

    def arrived(self, event: Arrived, *, is_present: bool = True) -> None:
        """Stores a complete checkpoint, and queues it for each job that wants it."""
        checkpoint = event.checkpoint
        tracks = self.queues.tracks_of(checkpoint.run)
        scan = self._scan_number(checkpoint.run, event.seen_at)
        claims = self.queues.claims(tracks, checkpoint)
        ids, earlier = arrivals.add_arrival(self.db, checkpoint, scan, claims, is_present=is_present)
        seen_at = -math.inf if event.at_start else event.seen_at
        queued = self.queues.enqueue(ids, seen_at)
        if queued:
            self.planner.scan_brought_one(checkpoint.run, event.seen_at, event.scan_size)
        self.queues.pin_in_background([pending for pending in queued if pending.is_remote])
        for track in tracks:
            self.lineage.outdate(track)
        if earlier:
            self.planner.seen_again(checkpoint, tracks)
            self._with_returns.add(checkpoint.run)
            self._renew_kept_copies(earlier.id, checkpoint, tracks)
        if event.pinned and checkpoint.metadata.must_settle:
            self.pins.mark_whole(checkpoint.key)
        if event.pinned:
            self.pins.let_go(checkpoint.key, ARRIVAL)

    def _renew_kept_copies(self, checkpoint_id: int, checkpoint: SavedCheckpoint, tracks: list[Track]) -> None:
        """Brings a checkpoint's kept copies up to date, since it may have gained a file or been closed to others."""
        for kept in files.kept_folders(self.db, checkpoint_id):
            restrict_to_originals(self.state.kept / str(kept.evaluation_id), checkpoint)
        changed_tracks = check_kept_copies(self.db, self.state, checkpoint_id=checkpoint_id)
        if checkpoint.candidate.extras and self.pins.has(checkpoint.key):
            for kept in files.kept_folders(self.db, checkpoint_id):
                if not kept.is_lost:
                    renew_extras(self.state, kept, self.pins.files(checkpoint.key))
        for track in tracks:
            if track.id in changed_tracks:
                for action in self.actions:
                    action.files_changed(track)

    def _jobs_by_track(self, run: str) -> dict[Track, Job]:
        return {track: self.planner.job_of(track).config for track in self.queues.tracks_of(run)}

    def missed(self, event: Missed) -> None:
        """Stores a checkpoint that cannot be evaluated: as failed if it is damaged, and otherwise as skipped."""
        name = event.candidate.name
        state = "failed" if event.damaged else "skipped"
        jobs = self._jobs_by_track(event.run)
        tracks = [track for track, job in jobs.items() if wants(job, name, is_foreign=event.is_foreign)]
        if not tracks:
            tracks = [track for track, job in jobs.items() if wants(job, name)]
        # Its content was never read, so its files' names, sizes and times stand for it.
        stamps = [(file.name, file.size, file.mtime_ns) for file in event.candidate.files]
        digest = f"{state}-{xxhash.xxh3_64_hexdigest(json.dumps(stamps).encode())}"
        scan = self._scan_number(event.run, event.seen_at)
        unread = Unread(event.run, name, digest, event.stored_step, scan, event.candidate.modified)
        steps = {track: resolve_step(jobs[track].step, name, event.stored_step) for track in tracks}
        claims = [Claim(track.id, step) for track, step in steps.items()]
        added, known_ids = arrivals.add_unread(self.db, unread, claims, state, event.reason)
        if event.damaged:
            self.planner.note_failures([*known_ids, *added.values()])
        for track_id, evaluation_id in added.items():
            track = self.planner.tracks[track_id]
            self.lineage.outdate(track)
            self.journal.say_of_checkpoint(state, track, name, steps[track].number, event.reason)
            if event.damaged:
                for action in self.actions:
                    action.failed(track, evaluation_id)

    def scan_ended(self, run: str) -> None:
        """Puts the rows of the run's tracks in order, and tells the actions what the scan has changed."""
        for job in self.planner.jobs.values():
            if run not in job.tracks:
                continue
            track = job.tracks[run]
            has_moved = self.lineage.update(track)
            for action in self.actions:
                if has_moved:
                    action.reordered(track)
                if run in self._with_returns:
                    action.files_changed(track)
        self._with_returns.discard(run)

    def described(self, event: HyperparametersRead) -> None:
        """Stores a run's new hyperparameters, and queues again what failed without them or with wrong ones."""
        earlier = hyperparameters.of_run(self.db, event.run, event.key)
        if earlier and earlier.to_json() == event.found.to_json():
            return
        jobs = self._jobs_by_track(event.run)
        ids = [track.id for track, job in jobs.items() if job.builder and (job.hyperparameters or "") == event.key]
        reopened = arrivals.add_hyperparameters(self.db, event.run, event.key, event.found, event.modified, ids)
        self.queues.enqueue(reopened)
        for track in jobs:
            for action in self.actions:
                action.described(track)
