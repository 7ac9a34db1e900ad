"""Reads and writes the rows of the checkpoints that have been seen in each run."""

from dataclasses import dataclass
from typing import Any

from sqlalchemy import ColumnElement, func, insert, select, update

from orchestrator.checkpoints.saved import SavedCheckpoint
from orchestrator.core.formatting import storable, timestamp
from orchestrator.store.connection.writer import Database, atomic
from orchestrator.store.fragments import CURRENT_VERSION, EVALUATIONS, FORMAT
from orchestrator.store.tables import Cause, checkpoints, evaluations, runs
from orchestrator.store.write.registration import ensure_run

_ADD = insert(checkpoints)


@dataclass(frozen=True)
class CheckpointRecord:
    """A checkpoint's row in the database."""

    id: int
    # With the step, these give the order of arrival.
    scan: int
    modified: float
    is_present: bool
    # This is None for a checkpoint that was never complete.
    saved: SavedCheckpoint | None


@dataclass(frozen=True)
class Departed:
    """A checkpoint that has left its run, and the evaluation under whose id a copy of it is kept, if one is."""

    record: CheckpointRecord
    kept_as: int | None


def _record(row: Any) -> CheckpointRecord:
    saved = row["found"] and SavedCheckpoint.from_json(row["found"])
    return CheckpointRecord(row["id"], row["scan"], row["modified"], bool(row["present"]), saved)


def _by_id(db: Database, checkpoint_id: int) -> CheckpointRecord:
    return _record(db.rows("SELECT * FROM _checkpoints WHERE id = ?", checkpoint_id)[0])


def last_scan(db: Database) -> int:
    """Returns the number of the last scan that stored a checkpoint, or 0."""
    return db.value("SELECT coalesce(max(scan), 0) FROM _checkpoints")


def present(db: Database) -> list[SavedCheckpoint]:
    """Returns the checkpoints that are marked as present, in all runs."""
    return list(map(SavedCheckpoint.from_json, db.column("SELECT found FROM _checkpoints WHERE present = 1")))


def find(db: Database, saved: SavedCheckpoint) -> CheckpointRecord | None:
    """Returns the record with this checkpoint's run, name and digest, or None."""
    query = """SELECT c.* FROM _checkpoints c JOIN _runs r ON r.id = c.run_id
        WHERE r.name = ? AND c.name = ? AND digest = ?"""
    return next(map(_record, db.rows(query, saved.run, storable(saved.name), saved.digest)), None)


def of_evaluation(db: Database, evaluation_id: int) -> CheckpointRecord:
    return _record(db.rows(f"SELECT c.* FROM {EVALUATIONS} WHERE e.id = ?", evaluation_id)[0])


def needing_evaluation(db: Database, track_id: int) -> list[CheckpointRecord]:
    """Returns the present checkpoints of the track's run for which it has no row, or one that is not final."""
    query = """SELECT c.* FROM _checkpoints c JOIN _tracks t ON t.run_id = c.run_id
        LEFT JOIN _evaluations e ON e.checkpoint_id = c.id AND e.track_id = t.id AND e.repeat = 0
        WHERE t.id = ? AND c.present = 1 AND c.found IS NOT NULL
        AND (e.id IS NULL OR e.cause IN (?, ?, ?) OR e.is_partial)
        ORDER BY c.scan, c.id"""
    return list(map(_record, db.rows(query, track_id, Cause.GONE, Cause.GONE_EARLIER, Cause.SUPERSEDED)))


def departed_before(db: Database, track_id: int) -> list[Departed]:
    """Returns the checkpoints that have left the run, and that the track has yet to score in full.

    It returns only those of which a copy is kept, and those that no version has scored.
    """
    query = """SELECT c.*, max(k.evaluation_id) AS kept FROM _tracks ours
        JOIN _tracks t ON t.job = ours.job AND t.run_id = ours.run_id
        JOIN _evaluations e ON e.track_id = t.id AND (t.id != ours.id OR e.is_partial)
        JOIN _checkpoints c ON c.id = e.checkpoint_id
        LEFT JOIN _kept k ON k.evaluation_id = e.id AND NOT k.is_lost
        WHERE ours.id = ? AND NOT c.present AND c.found IS NOT NULL AND NOT EXISTS (
            SELECT 1 FROM _evaluations WHERE checkpoint_id = c.id AND track_id = ours.id AND NOT is_partial)
        GROUP BY c.id HAVING kept OR NOT max(e.state = 'done' OR e.is_partial) ORDER BY c.scan, c.id"""
    return [Departed(_record(row), row["kept"]) for row in db.rows(query, track_id)]


def formats_scored(db: Database, job: str) -> list[str]:
    """Returns the formats of the checkpoints that the job's current version has scored."""
    query = f"SELECT DISTINCT {FORMAT} FROM {EVALUATIONS} {CURRENT_VERSION} WHERE t.job = ? AND e.state = 'done'"
    return list(filter(None, db.column(query, job)))


def cancelled_since(db: Database, saved: SavedCheckpoint, since: str) -> list[int]:
    """Returns the ids of the checkpoint's evaluations that an edit took out of their queues after that time."""
    record = find(db, saved)
    if record is None:
        return []
    query = """SELECT id FROM _evaluations
        WHERE checkpoint_id = ? AND +state = 'cancelled' AND cause = ? AND finished_at > ?"""
    return db.column(query, record.id, Cause.SUPERSEDED, since)


def _named(run: str, name: str) -> ColumnElement[bool]:
    """Returns the condition for the checkpoints of that name in that run, whatever their digests."""
    run_id = select(runs.c.id).where(runs.c.name == run).scalar_subquery()
    return (checkpoints.c.run_id == run_id) & (checkpoints.c.name == storable(name))


def _drop_damage_reports(db: Database, run: str, name: str, *, but: str = "") -> None:
    """Deletes the rows of that name that failed as incomplete, except the one whose digest is `but`.

    Such a checkpoint is a new question once it changes.
    """
    change = """DELETE FROM _checkpoints AS c WHERE run_id = (SELECT id FROM _runs WHERE name = :run) AND name = :name
        AND found IS NULL AND digest != :but
        AND EXISTS (SELECT 1 FROM _evaluations WHERE checkpoint_id = c.id AND +state = 'failed')"""
    db.change(change, {"run": storable(run), "name": storable(name), "but": but})


@atomic
def mark_absent(db: Database, run: str, *, changed: list[str], vanished: list[str]) -> None:
    """Marks the run's checkpoints with these names as absent, and forgets that the changed ones were damaged."""
    for name in (*changed, *vanished):
        db.execute(update(checkpoints).where(_named(run, name)).values(present=False))
    for name in changed:
        _drop_damage_reports(db, run, name)


def _write(
    db: Database, run: str, name: str, digest: str, values: dict[str, Any]
) -> tuple[CheckpointRecord, CheckpointRecord | None]:
    """Inserts or updates a checkpoint's row. Returns its record, and its earlier record if it is not new."""
    run_id = ensure_run(db, run)
    query = "SELECT * FROM _checkpoints WHERE run_id = ? AND name = ? AND digest = ?"
    before = next(iter(db.rows(query, run_id, storable(name), digest)), None)
    if before is None:
        values |= {"run_id": run_id, "name": storable(name), "digest": digest, "discovered_at": timestamp()}
        checkpoint_id = db.execute(_ADD, values).lastrowid
        return _by_id(db, checkpoint_id), None
    newest_scan = db.execute(select(func.max(checkpoints.c.scan)).where(_named(run, name))).scalar()
    if before["scan"] == newest_scan or not values["present"]:
        # It was merely touched, and keeps its place. Had other content stood in between, it would be the newest again.
        rewritten = values["modified"] if values["modified"] > before["modified"] else None
        values |= {"scan": before["scan"], "modified": before["modified"], "rewritten": rewritten}
    else:
        values["rewritten"] = None
    order = {"scan": values["scan"], "modified": values["modified"]}
    db.execute(update(evaluations).where(evaluations.c.checkpoint_id == before["id"]), order)
    db.execute(update(checkpoints).where(checkpoints.c.id == before["id"]), values)
    return _by_id(db, before["id"]), _record(before)


@atomic
def record_whole(
    db: Database, saved: SavedCheckpoint, scan: int, *, is_present: bool
) -> tuple[CheckpointRecord, CheckpointRecord | None]:
    """Stores a complete checkpoint. Returns its record, and its earlier record if it is not new."""
    _drop_damage_reports(db, saved.run, saved.name)
    values = {
        "stored_step": saved.metadata.stored_step,
        "learning_rate": saved.metadata.learning_rate,
        "scan": scan,
        "modified": saved.candidate.modified,
        "present": is_present,
        "found": saved.to_json(),
    }
    return _write(db, saved.run, saved.name, saved.digest, values)


@atomic
def record_unread(
    db: Database, run: str, name: str, digest: str, *, stored_step: int | None, scan: int, modified: float
) -> CheckpointRecord:
    """Stores a checkpoint that was damaged or gone too soon. `digest` only tells one such state from another."""
    _drop_damage_reports(db, run, name, but=digest)
    values = {"stored_step": stored_step, "scan": scan, "modified": modified, "present": False}
    record, _ = _write(db, run, name, digest, values)
    return record
