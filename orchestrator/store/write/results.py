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

_UPDATE = update(evaluations).where(evaluations.c.id == bindparam("which"))
_START = _UPDATE.values(attempts=evaluations.c.attempts + 1)
_INSERT = {table: insert(table) for table in tables.metadata.tables.values()}
_CLEARED_AT_START = ("finished_at", "seconds", "cpu_seconds", "peak_rss_mb", "progress_done", "progress_total")
_COMMAND_ROWS = 100


class Started(NamedTuple):
    """An attempt at an evaluation that has just begun."""

    evaluation_id: int
    at: str
    is_another_attempt: bool


def _add_rows(db: Database, table: Table, evaluation_id: int, rows: Iterable[dict[str, Any]]) -> None:
    """Inserts rows that belong to the evaluation, if there are any."""
    filled = [{"evaluation_id": evaluation_id, **row} for row in rows]
    if filled:
        db.execute(_INSERT[table], filled)


@atomic
def mark_running(db: Database, starts: list[Started]) -> None:
    """Marks the evaluations as running, counts their attempts, and clears what earlier attempts measured."""
    for start in starts:
        values = {"state": "running", "reason": None, "started_at": start.at, "phase": "start"}
        db.execute(_START, {"which": start.evaluation_id, **dict.fromkeys(_CLEARED_AT_START), **values})
        if start.is_another_attempt:
            for table in (tables.phases, tables.samples):
                db.execute(delete(table).where(table.c.evaluation_id == start.evaluation_id))


@atomic
def add_log(db: Database, evaluation_id: int, level: str, message: str) -> None:
    """Adds a line without secrets to the evaluation's log, unless the evaluation has been deleted."""
    if db.value("SELECT 1 FROM _evaluations WHERE id = ?", evaluation_id):
        line = LogLine(timestamp(), level, hide_in_text(storable(message)))
        _add_rows(db, tables.logs, evaluation_id, [vars(line)])


@atomic
def add_progress(db: Database, report: Report, **values: Any) -> None:
    """Stores a report's log lines, samples and progress. `values` sets further columns of the evaluation."""
    _add_rows(db, tables.logs, report.evaluation_id, map(vars, report.logs))
    _add_rows(db, tables.samples, report.evaluation_id, map(vars, report.samples))
    news = {
        "host": report.host,
        "phase": report.phase,
        "progress_done": report.progress.done if report.progress else None,
        "progress_total": report.progress.total if report.progress else None,
    }
    db.execute(_UPDATE, {"which": report.evaluation_id, **news, **values})


@atomic
def add_usage(db: Database, report: Report, saving_seconds: float = 0.0, **values: Any) -> None:
    """Stores an attempt's last report, with the time and memory that it took.

    `saving_seconds` is added to the phase "save". `values` sets further columns of the evaluation.
    """
    usage = {"seconds": report.seconds, "cpu_seconds": report.usage.cpu_seconds, "peak_rss_mb": report.peak_rss_mb}
    add_progress(db, report, phase=None, **usage, **values)
    phases = []
    for phase, (seconds, peak) in report.usage.phases.items():
        if phase == "save":
            seconds += saving_seconds
        phases.append({"phase": phase, "seconds": seconds, "peak_rss_mb": peak})
    _add_rows(db, tables.phases, report.evaluation_id, phases)


@atomic
def clear_partial_result(db: Database, evaluation_id: int, attempt_id: int) -> None:
    """Deletes an evaluation's partial result, if it has one, to make room for the whole one.

    If another row made the attempt, the evaluation takes over that row's log and starting time, and that row is
    deleted.
    """
    if not db.value("SELECT is_partial FROM _evaluations WHERE id = ?", evaluation_id):
        return
    for table in (tables.scores, tables.outcomes, tables.artifacts, tables.variables, tables.phases):
        db.execute(delete(table).where(table.c.evaluation_id == evaluation_id))
    records = tables.records
    db.execute(delete(records).where(records.c.evaluation_id == evaluation_id, records.c.dataset.is_not(None)))
    if attempt_id != evaluation_id:
        ids = {"id": evaluation_id, "attempt": attempt_id}
        started_at = "SELECT started_at FROM _evaluations WHERE id = :attempt"
        db.change("UPDATE _logs SET evaluation_id = :id WHERE evaluation_id = :attempt", ids)
        db.change(f"UPDATE _evaluations SET started_at = ({started_at}) WHERE id = :id", ids)
        db.change("DELETE FROM _evaluations WHERE id = :attempt", ids)


@atomic
def add_result(db: Database, report: Report, result: Result, *, ranked_in: int | None, finished_at: str) -> None:
    """Stores a result's scores, outcomes, episodes, artifacts and variables, and marks the evaluation as done."""
    began = time.perf_counter()
    evaluation_id = report.evaluation_id
    # SQLite turns NaN into NULL by itself, and keeps infinity.
    scores = (
        {"dataset": dataset, "metric": metric, "value": value, "ranked_in": ranked_in}
        for (dataset, metric), value in result.scores.items()
    )
    outcomes = (
        {
            "dataset": dataset,
            "metric": metric,
            "examples": outcome.examples,
            "count": outcome.count,
            "packed": outcome.values,
            "weights": outcome.weights,
        }
        for (dataset, metric), outcome in result.outcomes.items()
    )
    episodes = ({"episode": index, **vars(episode)} for index, episode in enumerate(result.episodes))
    artifacts = (
        {"name": storable(name), "path": storable(f"artifacts/{evaluation_id}/{path}")}
        for name, path in result.artifacts.items()
    )
    _add_rows(db, tables.scores, evaluation_id, scores)
    _add_rows(db, tables.outcomes, evaluation_id, outcomes)
    _add_rows(db, tables.episodes, evaluation_id, episodes)
    _add_rows(db, tables.artifacts, evaluation_id, artifacts)
    _add_rows(db, tables.variables, evaluation_id, map(vars, result.variables))
    ending = {"state": "done", "reason": None, "finished_at": finished_at, "is_partial": False, "is_unchecked": False}
    saving_seconds = time.perf_counter() - began
    add_usage(db, report, saving_seconds, weights=result.weights, same_as=None, **ending)


@atomic
def drop_oldest_logs(db: Database) -> None:
    """Deletes the oldest log lines, samples and commands, down to each table's limit."""
    most_rows = {tables.logs: limits.LOG_ROWS, tables.samples: limits.SAMPLE_ROWS, tables.commands: _COMMAND_ROWS}
    for table, most in most_rows.items():
        last_to_delete = select(func.max(table.c.id) - most).scalar_subquery()
        db.execute(delete(table).where(table.c.id <= last_to_delete))
