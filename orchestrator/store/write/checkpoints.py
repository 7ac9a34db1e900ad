"""The checkpoints that have been seen in each run."""

from dataclasses import dataclass
from typing import Any

from sqlalchemy import ColumnElement, delete, func, insert, select, update

from orchestrator.checkpoints.saved import SavedCheckpoint
from orchestrator.core.formatting import storable, timestamp
from orchestrator.store.connection.writer import Database, atomic
from orchestrator.store.fragments import CURRENT_VERSION, EVALUATIONS, FORMAT
from orchestrator.store.tables import Cause, checkpoints, evaluations, runs
from orchestrator.store.write.registration import ensure_run


@dataclass(frozen=True)
class CheckpointRecord:
    id: int
    # With the step, these give the order of arrival.
    scan: int
    modified: float
    is_present: bool
    # None for one that never came whole.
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
    return db.value("SELECT coalesce(max(scan), 0) FROM _checkpoints")


def present(db: Database) -> list[SavedCheckpoint]:
    return list(map(SavedCheckpoint.from_json, db.column("SELECT found FROM _checkpoints WHERE present = 1")))


def find(db: Database, saved: SavedCheckpoint) -> CheckpointRecord | None:
    query = """SELECT c.* FROM _checkpoints c JOIN _runs r ON r.id = c.run_id
        WHERE r.name = ? AND c.name = ? AND digest = ?"""
    return next(map(_record, db.rows(query, saved.run, storable(saved.name), saved.digest)), None)


def of_evaluation(db: Database, evaluation_id: int) -> CheckpointRecord:
    return _record(db.rows(f"SELECT c.* FROM {EVALUATIONS} WHERE e.id = ?", evaluation_id)[0])


def unknown_to(db: Database, track_id: int) -> list[CheckpointRecord]:
    """Those of the track's run that are present, and for which it has no row, or one that is not final."""
    query = """SELECT c.* FROM _checkpoints c JOIN _tracks t ON t.run_id = c.run_id
        LEFT JOIN _evaluations e ON e.checkpoint_id = c.id AND e.track_id = t.id AND e.repeat = 0
        WHERE t.id = ? AND c.present = 1 AND c.found IS NOT NULL AND (e.id IS NULL OR e.cause IN (?, ?) OR e.is_partial)
        ORDER BY c.scan, c.id"""
    return list(map(_record, db.rows(query, track_id, Cause.GONE, Cause.SUPERSEDED)))


def departed_before(db: Database, track_id: int) -> list[Departed]:
    """Of those that the track has yet to score in full: the kept ones, and the ones that no version scored."""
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
    """By its current version."""
    query = f"SELECT DISTINCT {FORMAT} FROM {EVALUATIONS} {CURRENT_VERSION} WHERE t.job = ? AND e.state = 'done'"
    return list(filter(None, db.column(query, job)))


def cut_off(db: Database, saved: SavedCheckpoint, since: str) -> list[int]:
    """Its evaluations that an edit took out of their queues after that time."""
    query = """SELECT id FROM _evaluations
        WHERE checkpoint_id = ? AND +state = 'cancelled' AND cause = ? AND finished_at > ?"""
    return db.column(query, record.id, Cause.SUPERSEDED, since) if (record := find(db, saved)) else []


def _named(run: str, name: str) -> ColumnElement[bool]:
    run_id = select(runs.c.id).where(runs.c.name == run).scalar_subquery()
    return (checkpoints.c.run_id == run_id) & (checkpoints.c.name == storable(name))


def _drop_damage_reports(db: Database, run: str, name: str, *, but: str = "") -> None:
    """A checkpoint that failed as incomplete is a new question once it changes."""
    failed = select(evaluations.c.id).where(
        evaluations.c.checkpoint_id == checkpoints.c.id, evaluations.c.state == "failed"
    )
    unread = checkpoints.c.found.is_(None) & (checkpoints.c.digest != but) & failed.exists()
    db.execute(delete(checkpoints).where(_named(run, name), unread))


@atomic
def mark_absent(db: Database, run: str, *, changed: list[str], vanished: list[str]) -> None:
    for name in (*changed, *vanished):
        db.execute(update(checkpoints).where(_named(run, name)).values(present=False))
    for name in changed:
        _drop_damage_reports(db, run, name)


def _write(
    db: Database, run: str, name: str, digest: str, values: dict[str, Any]
) -> tuple[CheckpointRecord, CheckpointRecord | None]:
    run_id, namesakes = ensure_run(db, run), _named(run, name)
    before = db.execute(select(checkpoints).where(namesakes, checkpoints.c.digest == digest)).mappings().first()
    if before is None:
        values |= {"run_id": run_id, "name": storable(name), "digest": digest, "discovered_at": timestamp()}
        return _by_id(db, db.execute(insert(checkpoints), values).lastrowid), None
    newest_scan = db.execute(select(func.max(checkpoints.c.scan)).where(namesakes)).scalar()
    if before["scan"] == newest_scan or not values["present"]:
        # Merely touched. Had other content stood in between, it would be the newest again.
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
    """Returns its record, and the one that it had before if it is not new."""
    _drop_damage_reports(db, saved.run, saved.name)
    values = {"stored_step": saved.metadata.stored_step, "learning_rate": saved.metadata.learning_rate}
    order = {"scan": scan, "modified": saved.candidate.modified}
    return _write(
        db, saved.run, saved.name, saved.digest, values | order | {"present": is_present, "found": saved.to_json()}
    )


@atomic
def record_unread(
    db: Database, run: str, name: str, digest: str, *, stored_step: int | None, scan: int, modified: float
) -> CheckpointRecord:
    """For one that was damaged, or gone too soon. `digest` only tells one such state from another."""
    _drop_damage_reports(db, run, name, but=digest)
    return _write(
        db, run, name, digest, {"stored_step": stored_step, "scan": scan, "modified": modified, "present": False}
    )[0]
