"""Writes what an evaluation reports."""

import time
from collections.abc import Iterable
from typing import Any, NamedTuple

from sqlalchemy import Table, bindparam, delete, func, insert, select, update

from orchestrator.core import limits
from orchestrator.core.formatting import storable, timestamp
from orchestrator.core.secrets import hide_in_text
from orchestrator.protocol.messages import LogLine, Report, Result
from orchestrator.store import tables
from orchestrator.store.connection.writer import Database, atomic
from orchestrator.store.tables import evaluations

_CHANGE = update(evaluations).where(evaluations.c.id == bindparam("which"))
_START = _CHANGE.values(attempts=evaluations.c.attempts + 1)
_INSERT = {table: insert(table) for table in tables.metadata.tables.values()}
_MEASURES = ("finished_at", "seconds", "cpu_seconds", "peak_rss_mb", "progress_done", "progress_total")


class Started(NamedTuple):
    evaluation_id: int
    at: str
    is_another_attempt: bool


def _add(db: Database, table: Table, evaluation_id: int, rows: Iterable[dict[str, Any]]) -> None:
    if filled := [{"evaluation_id": evaluation_id, **row} for row in rows]:
        db.execute(_INSERT[table], filled)


@atomic
def mark_running(db: Database, starts: list[Started]) -> None:
    for start in starts:
        values = {"state": "running", "reason": None, "started_at": start.at, "phase": "start"}
        db.execute(_START, {"which": start.evaluation_id, **dict.fromkeys(_MEASURES), **values})
        if start.is_another_attempt:
            for table in (tables.phases, tables.samples):
                db.execute(delete(table).where(table.c.evaluation_id == start.evaluation_id))


@atomic
def add_log(db: Database, evaluation_id: int, level: str, message: str) -> None:
    if db.value("SELECT 1 FROM _evaluations WHERE id = ?", evaluation_id):
        _add(db, tables.logs, evaluation_id, [vars(LogLine(timestamp(), level, hide_in_text(storable(message))))])


@atomic
def add_progress(db: Database, report: Report, **values: Any) -> None:
    _add(db, tables.logs, report.evaluation_id, map(vars, report.logs))
    _add(db, tables.samples, report.evaluation_id, map(vars, report.samples))
    done, total = (report.progress.done, report.progress.total) if report.progress else (None, None)
    news = {"host": report.host, "phase": report.phase, "progress_done": done, "progress_total": total}
    db.execute(_CHANGE, {"which": report.evaluation_id, **news, **values})


@atomic
def add_usage(db: Database, report: Report, saving_seconds: float = 0.0, **values: Any) -> None:
    usage = {"seconds": report.seconds, "cpu_seconds": report.usage.cpu_seconds, "peak_rss_mb": report.peak_rss_mb}
    add_progress(db, report, phase=None, **usage, **values)
    phases = (
        {"phase": phase, "seconds": seconds + saving_seconds * (phase == "save"), "peak_rss_mb": peak}
        for phase, (seconds, peak) in report.usage.phases.items()
    )
    _add(db, tables.phases, report.evaluation_id, phases)


@atomic
def clear_partial_result(db: Database, evaluation_id: int, attempt_id: int) -> None:
    """For the result of an evaluation that had a partial one. If another row made the attempt, that row goes."""
    if not db.value("SELECT is_partial FROM _evaluations WHERE id = ?", evaluation_id):
        return
    for table in (tables.scores, tables.outcomes, tables.artifacts, tables.variables, tables.phases):
        db.execute(delete(table).where(table.c.evaluation_id == evaluation_id))
    db.execute(
        delete(tables.records).where(
            tables.records.c.evaluation_id == evaluation_id, tables.records.c.dataset.is_not(None)
        )
    )
    if attempt_id != evaluation_id:
        ids = {"id": evaluation_id, "attempt": attempt_id}
        started_at = "SELECT started_at FROM _evaluations WHERE id = :attempt"
        db.change("UPDATE _logs SET evaluation_id = :id WHERE evaluation_id = :attempt", ids)
        db.change(
            f"UPDATE _evaluations SET started_at = ({started_at}) WHERE id = :id",
            ids,
        )
        db.change("DELETE FROM _evaluations WHERE id = :attempt", ids)


@atomic
def add_result(
    db: Database, report: Report, result: Result, *, ranked_in: int | None, same_as: int | None, finished_at: str
) -> None:
    """SQLite turns NaN into NULL by itself, and keeps infinity."""
    began, evaluation_id = time.perf_counter(), report.evaluation_id
    scores = (
        {"dataset": dataset, "metric": metric, "value": value, "ranked_in": ranked_in}
        for (dataset, metric), value in result.scores.items()
    )
    outcomes = (
        {
            "dataset": dataset,
            "metric": metric,
            "examples": o.examples,
            "count": o.count,
            "packed": o.values,
            "weights": o.weights,
        }
        for (dataset, metric), o in result.outcomes.items()
    )
    episodes = ({"episode": index, **vars(episode)} for index, episode in enumerate(result.episodes))
    artifacts = (
        {"name": storable(name), "path": storable(f"artifacts/{evaluation_id}/{path}")}
        for name, path in result.artifacts.items()
    )
    _add(db, tables.scores, evaluation_id, scores)
    _add(db, tables.outcomes, evaluation_id, outcomes)
    _add(db, tables.episodes, evaluation_id, episodes)
    _add(db, tables.artifacts, evaluation_id, artifacts)
    _add(db, tables.variables, evaluation_id, map(vars, result.variables))
    ending = {"state": "done", "reason": None, "finished_at": finished_at, "is_partial": False}
    ending["is_unchecked"] = False
    add_usage(db, report, time.perf_counter() - began, weights=result.weights, same_as=same_as, **ending)


@atomic
def drop_oldest_logs(db: Database) -> None:
    for table, most in ((tables.logs, limits.LOG_ROWS), (tables.samples, limits.SAMPLE_ROWS), (tables.commands, 100)):
        db.execute(delete(table).where(table.c.id <= select(func.max(table.c.id) - most).scalar_subquery()))
