"""Reads log lines, for the command that follows them."""

from dataclasses import dataclass
from typing import NamedTuple

from orchestrator.store.connection.reader import Reader
from orchestrator.store.read.evaluations import Evaluation, select_evaluations

_RECENT_EVALUATIONS = 20


class Line(NamedTuple):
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
    lines: list[Line]
    ended: list[Evaluation]
    bookmark: Bookmark


def news_since(db: Reader, seen: Bookmark, *, job: str | None, evaluation_id: int | None) -> News:
    """The first news is of the evaluations that have not ended, and of the last few that have."""
    wanted, value = ("t.job = coalesce(?, t.job)", job) if evaluation_id is None else ("e.id = ?", evaluation_id)
    is_first = seen.last_line is None
    clauses = f"WHERE {wanted} AND e.finished_at > ? ORDER BY e.finished_at DESC LIMIT ?"
    ended = select_evaluations(db, clauses, value, seen.last_finish, _RECENT_EVALUATIONS if is_first else -1)
    recent = f"(e.finished_at IS NULL OR e.id IN ({','.join(str(each.id) for each in ended)}))" if is_first else "1"
    query = f"""SELECT l.at, l.evaluation_id, l.level, l.message FROM _logs l
        JOIN _evaluations e ON e.id = l.evaluation_id JOIN _tracks t ON t.id = e.track_id
        WHERE l.id > ? AND {wanted} AND {recent} ORDER BY l.id"""
    lines = [Line(*row) for row in db.rows(query, seen.last_line or 0, value)]
    last_finish = ended[0].finished_at or "" if ended else seen.last_finish
    return News(lines, ended, Bookmark(db.value("SELECT coalesce(max(id), 0) FROM _logs"), last_finish))
