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
from orchestrator.checkpoints.watch.events import Arrived, Described, Listed, Missed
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
    db: Database
    state: StateDir
    planner: Planner
    pins: Pins
    queues: Queues
    journal: Journal
    lines: Lineage
    actions: list[Action]

    def __post_init__(self) -> None:
        self._last_scan = checkpoints.last_scan(self.db)
        self._scans: dict[str, tuple[float, int]] = {}
        # The runs in whose present scan a known checkpoint has turned up again, as all do in a copied project.
        self._with_returns: set[str] = set()

    def _scan_number(self, run: str, seen_at: float) -> int:
        if self._scans.get(run, (None,))[0] != seen_at:
            self._last_scan += 1
            self._scans[run] = seen_at, self._last_scan
        return self._scans[run][1]

    def enrol_pinned(self, checkpoint: SavedCheckpoint) -> None:
        """A pin still exists, even if its original does not."""
        is_unwatched = checkpoint.run not in self.planner.runs and os.path.isdir(checkpoint.directory)
        if not is_unwatched and (record := checkpoints.find(self.db, checkpoint)):
            self._admit_known(self.queues.tracks_of(checkpoint.run), [(record, checkpoint)])

    def _admit_known(self, tracks: list[Track], known: list[tuple[CheckpointRecord, SavedCheckpoint]]) -> list[Pending]:
        wanted = [(claim, record) for record, saved in known for claim in self.queues.claims(tracks, saved)]
        return self.queues.enqueue(arrivals.admit_known(self.db, wanted))

    def adopt(self, survivors: list[SavedCheckpoint]) -> None:
        """The last daemon may have died between making a pin and recording it."""
        for checkpoint in survivors:
            is_new, metadata = not checkpoints.find(self.db, checkpoint), checkpoint.metadata
            if is_new and (
                not metadata.must_settle or metadata.lacks_companion or self.pins.is_marked_whole(checkpoint.key)
            ):
                self.arrived(Arrived(checkpoint, -math.inf), is_present=False)
                continue
            if is_new and not checkpoint.is_unchanged:
                reason = "it changed or was deleted before it was known to be complete"
                self.missed(
                    Missed(checkpoint.run, checkpoint.candidate, metadata.stored_step, reason, False, -math.inf)
                )
            self.pins.let_go(checkpoint.key, ARRIVAL)

    def listed(self, event: Listed) -> None:
        if event.changed or event.vanished:
            checkpoints.mark_absent(self.db, event.run, changed=event.changed, vanished=event.vanished)
            self.lines.forget_last()
        self.planner.scan_began(event.run)
        for track in self.queues.tracks_of(event.run):
            if not track.enrolled:
                self._enrol(track)

    def _enrol(self, track: Track) -> None:
        records = checkpoints.unknown_to(self.db, track.id)
        queued = self._admit_known([track], [(each, each.saved) for each in records if each.saved])
        self.queues.pin_in_background(queued)
        for departed in checkpoints.departed_before(self.db, track.id):
            self._inherit(track, departed)
        self.planner.enrol(track)
        self.lines.outdate(track)
        self.lines.update(track)
        for action in self.actions:
            action.enrolled(track)

    def _inherit(self, track: Track, departed: Departed) -> None:
        """Of the checkpoints that only earlier versions saw, kept ones still exist, and unscored ones get a row."""
        record, checkpoint = departed.record, departed.record.saved
        assert checkpoint is not None
        if departed.kept_as and self.pins.pin_own_copy(checkpoint, self.state.kept / str(departed.kept_as)):
            self._admit_known([track], [(record, checkpoint)])
            self.pins.let_go(checkpoint.key, ARRIVAL)
            return
        for claim in self.queues.claims([track], checkpoint):
            arrivals.admit_departed(self.db, claim, record)

    def arrived(self, event: Arrived, *, is_present: bool = True) -> None:
        checkpoint = event.checkpoint
        tracks, scan = self.queues.tracks_of(checkpoint.run), self._scan_number(checkpoint.run, event.seen_at)
        claims = self.queues.claims(tracks, checkpoint)
        ids, before = arrivals.add_arrival(self.db, checkpoint, scan, claims, is_present=is_present)
        queued = self.queues.enqueue(ids, -math.inf if event.at_start else event.seen_at)
        self.queues.pin_in_background([pending for pending in queued if pending.is_remote])
        for track in tracks:
            self.lines.outdate(track)
        if before:
            self.planner.seen_again(checkpoint, tracks)
            self._with_returns.add(checkpoint.run)
            self._renew_kept_copies(before.id, checkpoint, tracks)
        if event.pinned and checkpoint.metadata.must_settle:
            self.pins.mark_whole(checkpoint.key)
        if event.pinned:
            self.pins.let_go(checkpoint.key, ARRIVAL)

    def _renew_kept_copies(self, checkpoint_id: int, checkpoint: SavedCheckpoint, tracks: list[Track]) -> None:
        """It may have gained a file or been closed to others, and its kept copies follow while it is still there."""
        for kept in files.kept_folders(self.db, checkpoint_id):
            restrict_to_originals(self.state.kept / str(kept.evaluation_id), checkpoint)
        lacking = check_kept_copies(self.db, self.state, checkpoint_id=checkpoint_id)
        if checkpoint.candidate.extras and self.pins.has(checkpoint.key):
            for kept in (kept for kept in files.kept_folders(self.db, checkpoint_id) if not kept.is_lost):
                renew_extras(self.state, kept, self.pins.files(checkpoint.key))
        for track in (track for track in tracks if track.id in lacking):
            for action in self.actions:
                action.files_changed(track)

    def missed(self, event: Missed) -> None:
        name, state = event.candidate.name, "failed" if event.damaged else "skipped"
        watching = {track: self.planner.job_of(track).config for track in self.queues.tracks_of(event.run)}
        tracks = [track for track, job in watching.items() if wants(job, name, is_foreign=event.is_foreign)]
        tracks = tracks or [track for track, job in watching.items() if wants(job, name)]
        look = [(file.name, file.size, file.mtime_ns) for file in event.candidate.files]
        digest = f"{state}-{xxhash.xxh3_64_hexdigest(json.dumps(look).encode())}"
        scan, modified = self._scan_number(event.run, event.seen_at), event.candidate.modified
        steps = {t: resolve_step(watching[t].step, name, event.stored_step) for t in tracks}
        unread = Unread(event.run, name, digest, event.stored_step, scan, modified)
        claims = [Claim(track.id, step) for track, step in steps.items()]
        added, known_ids = arrivals.add_unread(self.db, unread, claims, state, event.reason)
        if event.damaged:
            self.planner.note_failures([*known_ids, *added.values()])
        for track_id, evaluation_id in added.items():
            track = self.planner.tracks[track_id]
            self.lines.outdate(track)
            self.journal.about(state, track, name, steps[track].number, event.reason)
            for action in self.actions if event.damaged else ():
                action.failed(track, evaluation_id)

    def scan_ended(self, run: str) -> None:
        for track in (job.tracks[run] for job in self.planner.jobs.values() if run in job.tracks):
            has_moved = self.lines.update(track)
            for action in self.actions:
                if has_moved:
                    action.reordered(track)
                if run in self._with_returns:
                    action.files_changed(track)
        self._with_returns.discard(run)

    def described(self, event: Described) -> None:
        """What failed for want of them, or with wrong ones, gets another try."""
        earlier = hyperparameters.of_run(self.db, event.run, event.key)
        if earlier and earlier.to_json() == event.found.to_json():
            return
        jobs = {track: self.planner.job_of(track).config for track in self.queues.tracks_of(event.run)}
        tracks = [track for track, job in jobs.items() if job.builder and (job.hyperparameters or "") == event.key]
        ids = [track.id for track in tracks]
        self.queues.enqueue(
            arrivals.add_hyperparameters(self.db, event.run, event.key, event.found, event.modified, ids)
        )
        for track in jobs:
            for action in self.actions:
                action.described(track)
