"""Writes jobs, runs and tracks."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from sqlalchemy import Table, delete, insert, select, update
from sqlalchemy.dialects.sqlite import insert as upsert

from orchestrator.checkpoints.saved import SavedCheckpoint
from orchestrator.config.ranking import Ranking
from orchestrator.core.formatting import storable
from orchestrator.store.connection.writer import Database, atomic
from orchestrator.store.fragments import EVALUATIONS
from orchestrator.store.read.job_summary import JobSummary
from orchestrator.store.tables import jobs, runs, tracks

_FORGOTTEN_AT_ONCE = 50


@dataclass(frozen=True)
class JobNews:
    """What the daemon tells readers of a job, since they see nothing but the database."""

    held: str | None
    waiting_for: str
    blocked_by: str | None
    notes: list[str]
    next_tick_at: str | None


def _ensure(db: Database, table: Table, **identity: Any) -> int:
    """Returns the id of the row with these values, which it inserts if there is none."""
    known_id = db.execute(select(table.c.id).filter_by(**identity)).scalar()
    if known_id:
        return known_id
    return db.execute(insert(table).values(**identity)).lastrowid


@atomic
def ensure_run(db: Database, run: str) -> int:
    """Returns the run's id, and adds the run if it is new."""
    return db.value("SELECT id FROM _runs WHERE name = ?", run) or _ensure(db, runs, name=run)


@atomic
def ensure_track(db: Database, job: str, version: str, run: str) -> int:
    """Returns the track's id, and adds the track and its run if they are new."""
    return _ensure(db, tracks, job=job, version=version, run_id=ensure_run(db, run))


def register_job(
    db: Database, name: str, version: str, position: int, summary: JobSummary, ranking: Ranking | None
) -> None:
    """Adds the job or updates it, and makes that version its current one."""
    values = {
        "version": version,
        "position": position,
        "summary": summary.to_json(),
        "ranking": json.dumps(ranking._asdict()) if ranking else None,
    }
    db.execute(upsert(jobs).values(name=name, **values).on_conflict_do_update(["name"], set_=values))


def retire_other_jobs(db: Database, names: Iterable[str]) -> None:
    """Marks every job but these as removed from the config. Their results stay."""
    db.execute(update(jobs).where(jobs.c.name.not_in(list(names))).values(position=None))


@atomic
def set_unwatched(db: Database, job: str, track_ids: list[int]) -> None:
    """Marks these tracks of the job as unwatched, and its others as watched."""
    db.execute(update(tracks).filter_by(job=job).values(is_unwatched=tracks.c.id.in_(track_ids)))


def set_paused(db: Database, job: str, paused: bool) -> None:
    db.execute(update(jobs).filter_by(name=job), {"paused": paused})


def publish_job_news(db: Database, job: str, news: JobNews) -> None:
    db.execute(update(jobs).filter_by(name=job), asdict(news) | {"notes": json.dumps(news.notes)})


def publish_run_wait(db: Database, run: str, waiting_for: str | None) -> None:
    """Stores what the run is waiting for, so that readers can show it."""
    db.execute(update(runs).filter_by(name=run), {"waiting_for": waiting_for and storable(waiting_for)})


@atomic
def move_run(db: Database, old: str, new: str, directory: Path) -> None:
    """Renames a run, and stores its new name and directory with each of its checkpoints."""
    db.execute(update(runs).filter_by(name=old), {"name": new})
    query = "SELECT c.id, found FROM _checkpoints c JOIN _runs r ON r.id = c.run_id WHERE r.name = ? AND found NOT NULL"
    for checkpoint_id, text in db.rows(query, new):
        moved = replace(SavedCheckpoint.from_json(text), run=new, directory=directory)
        db.change(
            "UPDATE _checkpoints SET found = :found WHERE id = :id", {"id": checkpoint_id, "found": moved.to_json()}
        )


def forget_run(db: Database, run: str) -> None:
    """Deletes a run with all its evaluations.

    It deletes a few at a time, so that the log stays small enough for a disk that is all but full.
    """
    batch = f"SELECT e.id FROM {EVALUATIONS} WHERE r.name = :run LIMIT {_FORGOTTEN_AT_ONCE}"
    while db.change(batch, {"run": run}):
        db.change(f"DELETE FROM _evaluations WHERE id IN ({batch})", {"run": run})
        db.shrink()
    db.transaction(lambda: db.execute(delete(runs).where(runs.c.name == run)), durable=True)
