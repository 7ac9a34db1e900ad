"""Reads log lines, for the command that follows them."""

from dataclasses import dataclass
from typing import NamedTuple

from orchestrator.store.connection.reader import Reader
from orchestrator.store.read.evaluations import Evaluation, select_evaluations

_RECENT_EVALUATIONS = 20
_NO_LIMIT = -1


class Line(NamedTuple):
    """A line of an evaluation's log."""

    at: str
    evaluation_id: int
    level: str
    message: str


@dataclass(frozen=True)
class Bookmark:
    """How far a reader has come. At first it has seen nothing."""

    last_line: int | None = None
    last_finish: str = ""


@dataclass(frozen=True)
class News:
    """The lines that were logged and the evaluations that ended since a bookmark, and the next bookmark."""

    lines: list[Line]
    ended: list[Evaluation]
    bookmark: Bookmark


def news_since(
    db: Reader, seen: Bookmark, *, job: str | None = None, run: str | None = None, evaluation_id: int | None = None
) -> News:
    """Returns what has happened since the bookmark, to that evaluation, run or job, or else to all.

    The first news is of the evaluations that have not ended, and of the last few that have.
    """
    value: object
    if evaluation_id is not None:
        wanted, value = "e.id = ?", evaluation_id
    elif run is not None:
        wanted, value = "t.run_id = (SELECT id FROM _runs WHERE name = ?)", run
    else:
        wanted, value = "t.job = coalesce(?, t.job)", job
    is_first = seen.last_line is None
    limit = _RECENT_EVALUATIONS if is_first else _NO_LIMIT
    clauses = f"WHERE {wanted} AND e.finished_at > ? ORDER BY e.finished_at DESC LIMIT ?"
    ended = select_evaluations(db, clauses, value, seen.last_finish, limit)

    recent = "1"
    if is_first:
        ended_ids = ",".join(str(evaluation.id) for evaluation in ended)
        recent = f"(e.finished_at IS NULL OR e.id IN ({ended_ids}))"
    query = f"""SELECT l.at, l.evaluation_id, l.level, l.message FROM _logs l
        JOIN _evaluations e ON e.id = l.evaluation_id JOIN _tracks t ON t.id = e.track_id
        WHERE l.id > ? AND {wanted} AND {recent} ORDER BY l.id"""
    lines = [Line(*row) for row in db.rows(query, seen.last_line or 0, value)]

    last_line = db.value("SELECT coalesce(max(id), 0) FROM _logs")
    last_finish = seen.last_finish
    if ended:
        last_finish = ended[0].finished_at or ""
    return News(lines, ended, Bookmark(last_line, last_finish))
