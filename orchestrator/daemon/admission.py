"""Gives every checkpoint a row for every job that watches it, and keeps the queues true to the rows."""

import json
import math
import os
import shutil
from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any

import xxhash
from sqlalchemy import Connection, select

from orchestrator.checkpoints.pins import Found
from orchestrator.checkpoints.steps import resolve_step
from orchestrator.checkpoints.watcher import Arrived, Listed, Missed, wants
from orchestrator.config.schema import Config, Job
from orchestrator.config.versions import Version
from orchestrator.daemon.books import Books, subject
from orchestrator.daemon.planner import JobState, Pending, Track
from orchestrator.formatting import storable, timestamp
from orchestrator.store import catalogue
from orchestrator.store.catalogue import Cause, by_id
from orchestrator.store.reading import EVALUATIONS, NEWEST_FIRST
from orchestrator.store.tables import evaluations, tracks

_POLICY = ("select", "every", "max_evaluations", "step")
_PENDING = f"SELECT e.*, c.found FROM {EVALUATIONS}"


def _summary(job: Job) -> dict[str, Any]:
    """What readers need to know of a job, since they do not read the config."""
    summary = job.model_dump(include={"kind", "watch", "interval", "repeat", "summaries", *_POLICY})
    return summary | {"goal": job.goal and asdict(job.goal), "metrics": job.metric_names, "sets": list(job.data)}


def _pending(row: Mapping[str, Any], seen_at: float = -math.inf) -> Pending:
    found, step = Found.from_json(row["found"]), row["step"]
    order = row["scan"], -1 if step is None else step, row["modified"], row["id"]
    requested = row["cause"] == Cause.REQUESTED
    return Pending(
        row["id"], row["track_id"], found.key, found, order, step, row["repeat"], row["attempts"], seen_at, requested
    )


class Admission:
    def __init__(
        self, books: Books, on_enrolled: Callable[[Track], None], on_failed: Callable[[Track, int], None]
    ) -> None:
        self._books, self._db, self._planner = books, books.db, books.planner
        self._on_enrolled, self._on_failed = on_enrolled, on_failed
        self._last_scan = self._db.read("SELECT coalesce(max(scan), 0) FROM _checkpoints")[0][0]
        self._scans: dict[str, tuple[float, int]] = {}

    def recover(self) -> None:
        """Undoes what a daemon that was killed left half done."""
        state = self._books.config.state

        def requeue(tx: Connection) -> None:
            catalogue.set_home(tx, str(state.root))
            interrupted = evaluations.c.track_id.in_(select(tracks.c.id).where(tracks.c.running > 0))
            catalogue.requeue(tx, interrupted & (evaluations.c.state == "running"))

        self._db.write(requeue)
        shutil.rmtree(state.scratch, ignore_errors=True)
        state.scratch.mkdir(exist_ok=True)
        for folder, owners in (
            (state.artifacts, "SELECT 1 FROM _evaluations WHERE id = ? AND state = 'done'"),
            (state.kept, "SELECT 1 FROM _kept WHERE evaluation_id = ?"),
        ):
            # Only the newest can be half made, and a database that was replaced must not cost old copies.
            newest = self._db.read("SELECT coalesce(max(seq), 0) FROM sqlite_sequence WHERE name = '_evaluations'")[0][
                0
            ]
            for path in folder.iterdir() if folder.is_dir() else ():
                if path.name.isdecimal() and int(path.name) <= newest and not self._db.read(owners, int(path.name)):
                    shutil.rmtree(path, ignore_errors=True)

    def configure(self, config: Config, versions: dict[str, Version]) -> None:
        self._books.config = config
        self._db.write(lambda tx: self._register(tx, config, versions))
        earlier, self._planner.jobs = self._planner.jobs, {}
        for name, job in config.jobs.items():
            state = self._planner.jobs[name] = earlier.get(name) or JobState(job, versions[name])
            if (state.config, state.version.id) != (job, versions[name].id):
                state.held, state.held_until, state.holds = None, -math.inf, 0
                for pending in self._planner.queued(name):
                    pending.crashes, pending.not_before = 0, -math.inf
            state.config, state.version = job, versions[name]
        self.reload(enrol=True)

    def _register(self, tx: Connection, config: Config, versions: dict[str, Version]) -> None:
        for position, (name, job) in enumerate(config.jobs.items()):
            summary = _summary(job)
            for row in self._db.read("SELECT summary FROM _jobs WHERE name = ?", name):
                self._apply_new_policy(tx, name, json.loads(row[0]), summary)
            keys = json.dumps(job.model_dump(exclude_defaults=True, exclude={"on"}), default=str)
            catalogue.register_job(tx, name, versions[name].id, position, json.dumps(summary), keys)
        catalogue.retire_other_jobs(tx, config.jobs)

    def _apply_new_policy(self, tx: Connection, job: str, old: dict[str, Any], new: dict[str, Any]) -> None:
        if any(old.get(key) != new[key] for key in _POLICY):
            of_job = evaluations.c.track_id.in_(select(tracks.c.id).where(tracks.c.job == job))
            catalogue.change(tx, of_job & (evaluations.c.cause == Cause.POLICY), cause=Cause.SUPERSEDED)
        if old.get("step") != new["step"]:
            for row in self._db.read(f"SELECT e.id, c.name, c.stored_step FROM {EVALUATIONS} WHERE t.job = ?", job):
                step, source = resolve_step(new["step"], row["name"], row["stored_step"])
                catalogue.change(tx, by_id(row["id"]), step=step, step_source=source)

    def reload(self, *, enrol: bool = False) -> None:
        """Rebuilds the queues from the rows. With `enrol`, every job is owed a look at what is there."""
        planner = self._planner
        earlier_tracks, earlier = planner.tracks, planner.clear_queues()
        self._books.repeating.clear()
        for name, job in planner.jobs.items():
            job.paused = bool(self._db.read("SELECT paused FROM _jobs WHERE name = ?", name)[0][0])
            decided = self._db.read("SELECT logits FROM _versions WHERE job = ? AND version = ?", name, job.version.id)
            job.logits = None if decided[0][0] is None else bool(decided[0][0])
            query = "SELECT t.id, r.name FROM _tracks t JOIN _runs r ON r.id = t.run_id WHERE job = ? AND version = ?"
            for track_id, run in self._db.read(query, name, job.version.id):
                track = self._load_track(track_id, name, run)
                if old := earlier_tracks.get(track_id):
                    track.served, track.enrolled = old.served, old.enrolled and not enrol
                for row in self._db.read(f"{_PENDING} WHERE e.track_id = ? AND e.state = 'queued'", track_id):
                    pending = _pending(dict(row))
                    if known := earlier.get(pending.id):
                        known.step, known.order, known.requested = (pending.step, pending.order, pending.requested)
                    planner.enqueue(known or pending)
        for pending in planner.running.values():
            if not self._db.read("SELECT 1 FROM _evaluations WHERE id = ? AND state = 'running'", pending.id):
                pending.abandoned = True
                self._books.cancel(pending.id)
        for found in self._books.pins.survivors():
            if enrol:
                self._enrol_pinned(found)
            self._books.release(found.key)
        self._pin_in_background([p for p in planner.queued() if p.id not in earlier])

    def _load_track(self, track_id: int, job: str, run: str) -> Track:
        track = Track(track_id, job, run, done=self._db.read("SELECT done FROM _tracks WHERE id = ?", track_id)[0][0])
        if newest := self._newest_done(track):
            track.done_step, track.done_order = newest["step"], _pending(newest).order
            if self._planner.jobs[job].config.repeat:
                self._books.repeating[track_id] = Found.from_json(newest["found"]).key
        self._planner.add_track(track)
        return track

    def _newest_done(self, track: Track) -> dict[str, Any] | None:
        query = f"{_PENDING} WHERE e.track_id = ? AND e.state = 'done' ORDER BY {NEWEST_FIRST} LIMIT 1"
        return next(map(dict, self._db.read(query, track.id)), None)

    def _pin_in_background(self, pendings: list[Pending]) -> None:
        for found in {p.key: p.found for p in pendings if not self._books.pins.held(p.key)}.values():
            self._books.fetch(found, False)

    def _tracks(self, run: str) -> list[Track]:
        """A run whose directory has gone still belongs to the jobs that have rows for it."""
        if run in self._books.runs:
            names = list(self._books.runs[run][1])
        else:
            query = "SELECT DISTINCT job FROM _tracks t JOIN _runs r ON r.id = t.run_id WHERE r.name = ?"
            names = [row[0] for row in self._db.read(query, run)]
        return [self._track(name, run) for name in names if name in self._planner.jobs]

    def _track(self, name: str, run: str) -> Track:
        job = self._planner.jobs[name]
        if run not in job.tracks:
            track_id = self._db.write(lambda tx: catalogue.ensure_track(tx, name, job.version.id, run))
            self._load_track(track_id, name, run)
        return job.tracks[run]

    def _scan_number(self, run: str, seen_at: float) -> int:
        if self._scans.get(run, (None,))[0] != seen_at:
            self._last_scan += 1
            self._scans[run] = seen_at, self._last_scan
        return self._scans[run][1]

    def _admit(
        self, tx: Connection, track: Track, checkpoint: Mapping[str, Any], found: Found, changed: bool = False
    ) -> int | None:
        """Returns the id of the row that this queued, if any."""
        job = self._planner.jobs[track.job].config
        if not wants(job, found.candidate.name, found.facts.format):
            return None
        query = "SELECT id, state, cause FROM _evaluations WHERE checkpoint_id = ? AND track_id = ? AND repeat = 0"
        if not (rows := self._db.read(query, checkpoint["id"], track.id)):
            step = resolve_step(job.step, found.candidate.name, found.facts.stored_step)
            return catalogue.add_evaluation(tx, track.id, checkpoint, step)
        if rows[0]["cause"] in (Cause.GONE, Cause.SUPERSEDED) or (changed and rows[0]["state"] == "failed"):
            catalogue.requeue(tx, by_id(rows[0]["id"]), cause=None)
            return rows[0]["id"]
        return None

    def _enqueue(self, ids: list[int | None], seen_at: float = -math.inf) -> list[Pending]:
        rows = (self._db.read(f"{_PENDING} WHERE e.id = ?", queued)[0] for queued in ids if queued)
        pendings = [_pending(dict(row), seen_at) for row in rows]
        for pending in pendings:
            self._planner.enqueue(pending)
        return pendings

    def _checkpoint_row(self, found: Found) -> dict[str, Any] | None:
        query = (
            "SELECT c.* FROM _checkpoints c JOIN _runs r ON r.id = c.run_id "
            "WHERE r.name = ? AND c.name = ? AND digest = ?"
        )
        return next(map(dict, self._db.read(query, found.run, storable(found.candidate.name), found.digest)), None)

    def _enrol_pinned(self, found: Found) -> None:
        """A pin still exists, even if its original does not."""
        is_unwatched = found.run not in self._books.runs and os.path.isdir(found.directory)
        if not is_unwatched and (row := self._checkpoint_row(found)):
            owners = self._tracks(found.run)
            self._enqueue(self._db.write(lambda tx: [self._admit(tx, track, row, found) for track in owners]))

    def adopt(self, survivors: list[Found]) -> None:
        """The last daemon may have died between making a pin and recording it."""
        for found in survivors:
            is_new = not self._checkpoint_row(found)
            if is_new and (not found.facts.must_settle or found.facts.lacks_graph):
                self.arrived(Arrived(found, -math.inf), present=False)
                continue
            if is_new and not found.candidate.is_unchanged(found.directory):
                reason = "it changed or was deleted before it was known to be complete"
                self.missed(Missed(found.run, found.candidate, found.facts.stored_step, reason, False, -math.inf))
            self._books.pins.claim(found.key)
            self._books.release(found.key)

    def listed(self, event: Listed) -> None:
        def forget_old_files(tx: Connection) -> None:
            catalogue.mark_absent(tx, event.run, event.changed + event.vanished)
            for name in event.changed:
                catalogue.drop_damage_reports(tx, event.run, name)

        if event.changed or event.vanished:
            self._db.write(forget_old_files)
        self._planner.arriving.add(event.run)
        for track in self._tracks(event.run):
            if not track.enrolled:
                self._enrol(track)

    def _enrol(self, track: Track) -> None:
        rows = self._db.read(
            """SELECT c.* FROM _checkpoints c JOIN _tracks t ON t.run_id = c.run_id
            LEFT JOIN _evaluations e ON e.checkpoint_id = c.id AND e.track_id = t.id AND e.repeat = 0
            WHERE t.id = ? AND c.present = 1 AND c.found IS NOT NULL AND (e.id IS NULL OR e.cause IN (?, ?))
            ORDER BY c.scan, c.id""",
            *(track.id, Cause.GONE, Cause.SUPERSEDED),
        )
        ids = self._db.write(lambda tx: [self._admit(tx, track, dict(r), Found.from_json(r["found"])) for r in rows])
        self._pin_in_background(self._enqueue(ids))
        self._inherit(track)
        track.enrolled = True
        self._on_enrolled(track)

    def _inherit(self, track: Track) -> None:
        """Of the checkpoints that only earlier versions saw, kept ones still exist, and unscored ones get a row."""
        rows = self._db.read(
            """SELECT c.*, max(k.evaluation_id) AS kept FROM _tracks ours
            JOIN _tracks t ON t.job = ours.job AND t.run_id = ours.run_id AND t.id != ours.id
            JOIN _evaluations e ON e.track_id = t.id JOIN _checkpoints c ON c.id = e.checkpoint_id
            LEFT JOIN _kept k ON k.evaluation_id = e.id
            WHERE ours.id = ? AND NOT c.present AND c.found IS NOT NULL
            AND NOT EXISTS (SELECT 1 FROM _evaluations WHERE checkpoint_id = c.id AND track_id = ours.id)
            GROUP BY c.id HAVING kept OR NOT max(e.state = 'done') ORDER BY c.scan, c.id""",
            track.id,
        )
        for row in map(dict, rows):
            self._inherit_one(track, row, Found.from_json(row["found"]))

    def _inherit_one(self, track: Track, row: dict[str, Any], found: Found) -> None:
        books, reason = self._books, "it was gone before this version of the job could evaluate it"
        exists = bool(row["kept"]) and books.pins.pin_own_copy(found, books.config.state.kept / str(row["kept"]))

        def admit(tx: Connection) -> int | None:
            if (queued := self._admit(tx, track, row, found)) and not exists:
                catalogue.close(tx, by_id(queued), "skipped", reason, Cause.GONE)
            return queued if exists else None

        self._enqueue([self._db.write(admit)])
        books.release(found.key)

    def arrived(self, event: Arrived, *, present: bool = True) -> None:
        found, candidate = event.found, event.found.candidate
        owners, scan = self._tracks(found.run), self._scan_number(found.run, event.seen_at)
        facts = {"stored_step": found.facts.stored_step, "learning_rate": found.facts.learning_rate}
        facts |= {"scan": scan, "modified": candidate.modified, "present": present}

        def record(tx: Connection) -> tuple[list[int | None], bool]:
            catalogue.drop_damage_reports(tx, found.run, candidate.name)
            row, before = catalogue.record_checkpoint(
                tx, found.run, candidate.name, found.digest, found=found.to_json(), **facts
            )
            # The same variables, but a `.meta` has come or changed.
            changed = before is not None and Found.from_json(before.found).candidate.size != candidate.size
            return [self._admit(tx, track, row._asdict(), found, changed) for track in owners], before is None

        ids, is_new = self._db.write(record)
        self._enqueue(ids, -math.inf if event.at_start else event.seen_at)
        for pending in () if is_new else (p for track in owners for p in track.queue if p.key == found.key):
            pending.found = found
        if event.pinned:
            self._books.pins.claim(found.key)
        self._books.release(found.key)

    def missed(self, event: Missed) -> None:
        name, state = event.candidate.name, "failed" if event.damaged else "skipped"
        owners = [t for t in self._tracks(event.run) if wants(self._planner.jobs[t.job].config, name)]
        look = [(file.name, file.size, file.mtime_ns) for file in event.candidate.files]
        digest = f"{state}-{xxhash.xxh3_64_hexdigest(json.dumps(look).encode())}"
        facts = {"scan": self._scan_number(event.run, event.seen_at), "modified": event.candidate.modified}

        def record(tx: Connection) -> list[tuple[Track, int, int | None]]:
            catalogue.drop_damage_reports(tx, event.run, name, but=digest)
            row = catalogue.record_checkpoint(
                tx, event.run, name, digest, stored_step=event.stored_step, present=False, **facts
            )[0]
            closed = {"state": state, "reason": storable(event.reason), "finished_at": timestamp()}
            added = []
            for track in owners:
                query = "SELECT id FROM _evaluations WHERE checkpoint_id = ? AND track_id = ?"
                if known := self._db.read(query, row.id, track.id):
                    self._books.failures.update([known[0][0]] if event.damaged else [])
                    continue
                step = resolve_step(self._planner.jobs[track.job].config.step, name, event.stored_step)
                added.append((track, catalogue.add_evaluation(tx, track.id, row._asdict(), step, **closed), step[0]))
            return added

        for track, evaluation_id, step in self._db.write(record):
            self._books.say(f"{state}  {subject(track.job, track.run, name, step)}  {event.reason}")
            if event.damaged:
                self._on_failed(track, evaluation_id)

    def tick(self, name: str, now: float) -> None:
        job = self._planner.jobs[name]
        job.released_until = now
        if not job.config.repeat or job.paused or job.held:
            return
        for track in job.tracks.values():
            is_idle = not track.queue and not self._planner.running_in(track) and not self._planner.is_finished(track)
            if is_idle and track.enrolled and (newest := self._newest_done(track)):
                self._repeat(track, newest)

    def _repeat(self, track: Track, newest: dict[str, Any]) -> None:
        checkpoint = dict(self._db.read("SELECT * FROM _checkpoints WHERE id = ?", newest["checkpoint_id"])[0])
        if checkpoint["present"] or self._books.pins.held(Found.from_json(newest["found"]).key):
            query = "SELECT max(repeat) + 1 FROM _evaluations WHERE checkpoint_id = ? AND track_id = ?"
            repeat, step = (
                self._db.read(query, checkpoint["id"], track.id)[0][0],
                (newest["step"], newest["step_source"]),
            )
            self._enqueue(
                [self._db.write(lambda tx: catalogue.add_evaluation(tx, track.id, checkpoint, step, repeat=repeat))]
            )
