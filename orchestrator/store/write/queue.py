"""Adds evaluations, and moves them between their states."""

import sqlite3
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, delete, insert, select, update

from orchestrator.checkpoints.saved import SavedCheckpoint
from orchestrator.checkpoints.steps import Step
from orchestrator.config.ranking import Ranking
from orchestrator.core.formatting import storable, timestamp
from orchestrator.store.connection.writer import Database, atomic
from orchestrator.store.fragments import COMPLETION, EVALUATIONS, NEWEST_FIRST, RECHECK
from orchestrator.store.tables import Cause, evaluations, jobs, tracks
from orchestrator.store.write.checkpoints import CheckpointRecord, of_evaluation

# The evaluation that a completion or a recheck `e` is for. It is NULL for any other row.
_COMPLETES = """iif(e.repeat < 0,
    (SELECT id FROM _evaluations WHERE checkpoint_id = c.id AND track_id = t.id AND repeat = 0), NULL)"""
_ADD = insert(evaluations)


class Order(NamedTuple):
    """The key that sorts a run's evaluations from the oldest to the newest."""

    scan: int
    # This is -1 for a checkpoint without a step.
    step: int
    modified: float
    id: int


@dataclass(frozen=True)
class QueueEntry:
    """An evaluation with what it takes to run it."""

    id: int
    track_id: int
    checkpoint: SavedCheckpoint
    order: Order
    step: Step
    repeat: int
    attempts: int
    is_requested: bool
    # The evaluation that is to get this one's scores, or to be compared with them.
    completes: int | None
    is_recheck: bool


class RowState(NamedTuple):
    """The state of the row that a checkpoint has in a track."""

    id: int
    state: str
    cause: str | None
    is_partial: bool


class ScoredEntry(NamedTuple):
    """A done evaluation's place in its run, with its score for one metric."""

    order: Order
    step: int | None
    value: float | None


def _order_of(row: sqlite3.Row) -> Order:
    step_order = -1 if row["step"] is None else row["step"]
    return Order(row["scan"], step_order, row["modified"], row["id"])


def _entry_from(row: sqlite3.Row) -> QueueEntry:
    return QueueEntry(
        id=row["id"],
        track_id=row["track_id"],
        checkpoint=SavedCheckpoint.from_json(row["found"]),
        order=_order_of(row),
        step=Step(row["step"], row["step_source"]),
        repeat=max(row["repeat"], 0),
        attempts=row["attempts"],
        is_requested=row["cause"] == Cause.REQUESTED or row["repeat"] < 0,
        completes=row["completes"],
        is_recheck=row["repeat"] == RECHECK,
    )


def _entries(db: Database, clauses: str, *parameters: object) -> list[QueueEntry]:
    """Returns the entries that these SQL clauses select."""
    query = f"SELECT e.*, c.found, {_COMPLETES} AS completes FROM {EVALUATIONS} {clauses}"
    return [_entry_from(row) for row in db.rows(query, *parameters)]


def entry(db: Database, evaluation_id: int) -> QueueEntry:
    return _entries(db, "WHERE e.id = ?", evaluation_id)[0]


def queued(db: Database, track_id: int) -> list[QueueEntry]:
    return _entries(db, "WHERE e.track_id = ? AND e.state = 'queued'", track_id)


def newest_done(db: Database, track_id: int) -> QueueEntry | None:
    clauses = f"WHERE e.track_id = ? AND e.state = 'done' ORDER BY {NEWEST_FIRST} LIMIT 1"
    return next(iter(_entries(db, clauses, track_id)), None)


def scored(db: Database, track_id: int, ranking: Ranking | None) -> list[ScoredEntry]:
    """Returns the track's done evaluations, without repeats, each with its score for the ranking if it has one."""
    query = """SELECT e.id, e.scan, e.step, e.modified, s.value FROM _evaluations e
        LEFT JOIN _scores s ON s.evaluation_id = e.id AND s.dataset = ? AND s.metric = ?
        WHERE e.track_id = ? AND e.state = 'done' AND e.repeat = 0"""
    dataset, metric, _ = ranking or (None, None, None)
    return [ScoredEntry(_order_of(row), row["step"], row["value"]) for row in db.rows(query, dataset, metric, track_id)]


def without_originals(db: Database, track_id: int) -> set[int]:
    """Returns the ids of the track's queued evaluations whose checkpoints the trainer no longer has."""
    query = """SELECT e.id FROM _evaluations e JOIN _checkpoints c ON c.id = e.checkpoint_id
        WHERE e.track_id = ? AND e.state = 'queued' AND NOT c.present"""
    return set(db.column(query, track_id))


def row_state(db: Database, track_id: int, checkpoint_id: int, repeat: int = 0) -> RowState | None:
    """Returns the state of the checkpoint's row in that track, or None if it has none."""
    query = (
        "SELECT id, state, cause, is_partial FROM _evaluations WHERE checkpoint_id = ? AND track_id = ? AND repeat = ?"
    )
    return next(map(RowState._make, db.rows(query, checkpoint_id, track_id, repeat)), None)


def state_of(db: Database, evaluation_id: int) -> str | None:
    return db.value("SELECT state FROM _evaluations WHERE id = ?", evaluation_id)


def last_id(db: Database) -> int:
    """Returns the highest id that an evaluation has ever had."""
    return db.value("SELECT coalesce(max(seq), 0) FROM sqlite_sequence WHERE name = '_evaluations'")


@atomic
def add(db: Database, track_id: int, checkpoint: CheckpointRecord, step: Step, *, repeat: int = 0) -> int:
    """Queues an evaluation, and returns its id.

    The unique index refuses a second row for the same checkpoint, track and repeat.
    """
    values = {"state": "queued", "track_id": track_id, "checkpoint_id": checkpoint.id, "repeat": repeat}
    order = {"scan": checkpoint.scan, "modified": checkpoint.modified, "step": step.number, "step_source": step.source}
    if repeat:
        query = "SELECT position FROM _evaluations WHERE checkpoint_id = ? AND track_id = ? AND repeat = 0"
        values["position"] = db.value(query, checkpoint.id, track_id)
    return db.execute(_ADD, values | order).lastrowid


@atomic
def add_repeat(db: Database, track_id: int, checkpoint: CheckpointRecord, step: Step) -> int:
    """Queues a further evaluation of a checkpoint that the track has already, and returns its id."""
    query = "SELECT max(repeat) + 1 FROM _evaluations WHERE checkpoint_id = ? AND track_id = ?"
    repeat = db.value(query, checkpoint.id, track_id)
    return add(db, track_id, checkpoint, step, repeat=repeat)


@atomic
def add_completion(db: Database, track_id: int, checkpoint: CheckpointRecord, step: Step) -> int | None:
    """Queues a row that completes the checkpoint's partial result, and returns its id.

    Returns None if there is such a row already, unless that was superseded and can be reopened.
    """
    known = row_state(db, track_id, checkpoint.id, COMPLETION)
    if known is None:
        return add(db, track_id, checkpoint, step, repeat=COMPLETION)
    if known.cause == Cause.SUPERSEDED:
        reopen(db, [known.id])
        return known.id
    return None


def add_recheck(db: Database, evaluation_id: int) -> int:
    """Queues a row that scores the evaluation's checkpoint again for comparison, and returns its id."""
    first = entry(db, evaluation_id)
    return add(db, first.track_id, of_evaluation(db, evaluation_id), first.step, repeat=RECHECK)


def drop(db: Database, ids: list[int]) -> None:
    db.execute(delete(evaluations).where(evaluations.c.id.in_(ids)))


def _update(db: Database, which: ColumnElement[bool], **values: Any) -> None:
    db.execute(update(evaluations).where(which), values)


def _close(db: Database, which: ColumnElement[bool], state: str, reason: str, cause: Cause | None) -> None:
    _update(db, which, state=state, reason=storable(reason), cause=cause, finished_at=timestamp(), phase=None)


def _requeue(db: Database, which: ColumnElement[bool], reason: str | None = None, **values: Any) -> None:
    cleared = dict.fromkeys(("finished_at", "phase", "progress_done", "progress_total"))
    _update(db, which, state="queued", reason=reason and storable(reason), **cleared, **values)


@atomic
def close(db: Database, ids: Iterable[int], state: str, reason: str, cause: Cause | None = None) -> None:
    """Ends the evaluations without a result, in that state and for that reason."""
    for evaluation_id in ids:
        _close(db, evaluations.c.id == evaluation_id, state, reason, cause)


@atomic
def reopen(db: Database, ids: Iterable[int], cause: Cause | None = None) -> None:
    """Queues closed evaluations again."""
    for evaluation_id in ids:
        _requeue(db, evaluations.c.id == evaluation_id, cause=cause)


def put_back(db: Database, evaluation_id: int, reason: str | None, attempts: int) -> None:
    """Queues an evaluation again after an attempt that gave no result, and sets its count of attempts."""
    _requeue(db, evaluations.c.id == evaluation_id, reason, attempts=attempts)


def put_back_all_running(db: Database) -> None:
    """Queues every evaluation again that is marked as running."""
    interrupted = evaluations.c.track_id.in_(select(tracks.c.id).where(tracks.c.running > 0))
    _requeue(db, interrupted & (evaluations.c.state == "running"))


def cancel_outdated(db: Database) -> None:
    """Cancels the open evaluations of removed jobs and earlier versions, which no worker could evaluate."""
    current = (jobs.c.name == tracks.c.job) & (jobs.c.version == tracks.c.version) & jobs.c.position.is_not(None)
    outdated = select(tracks.c.id).where(~select(jobs.c.name).where(current).exists())
    is_open = evaluations.c.track_id.in_(outdated) & evaluations.c.state.in_(["queued", "running"])
    _close(db, is_open, "cancelled", "its job was changed or removed before its turn", Cause.SUPERSEDED)


def reconsider_skipped(db: Database, job: str) -> None:
    """Allows the evaluations that the job's policy skipped to be reopened."""
    of_job = evaluations.c.track_id.in_(select(tracks.c.id).where(tracks.c.job == job))
    _update(db, of_job & (evaluations.c.cause == Cause.POLICY), cause=Cause.SUPERSEDED)


def reconsider_failed(db: Database, job: str) -> None:
    """Allows the job's failed evaluations to be reopened."""
    of_job = evaluations.c.track_id.in_(select(tracks.c.id).where(tracks.c.job == job))
    _update(db, of_job & (evaluations.c.state == "failed"), cause=Cause.SUPERSEDED)


@atomic
def renumber(db: Database, job: str, step_of: Callable[[str, int | None], Step]) -> None:
    """Gives each of the job's evaluations the step that `step_of` returns for its checkpoint's name and stored step."""
    query = f"SELECT e.id, c.name, c.stored_step FROM {EVALUATIONS} WHERE t.job = ?"
    for evaluation_id, name, stored in db.rows(query, job):
        step = step_of(name, stored)
        _update(db, evaluations.c.id == evaluation_id, step=step.number, step_source=step.source)
