"""Tells how far a job is behind its runs, and what would help."""

from typing import NamedTuple

from orchestrator.core.formatting import counted
from orchestrator.store.connection.reader import Reader
from orchestrator.store.fragments import CURRENT_VERSION, LOST


class Backlog(NamedTuple):
    """How many of a job's checkpoints have no score: those that may yet get one, and those that were gone too soon."""

    unscored: int = 0
    lost: int = 0


def _advice_on_waiting(db: Reader, job: str, *, is_alive: bool) -> str:
    paused, held, blocked_by = db.rows("SELECT paused, held, blocked_by FROM _jobs WHERE name = ?", job)[0]
    if paused:
        return f"`orchestrator resume {job}` goes on"
    if held or blocked_by:
        return "`orchestrator status` says what the job waits for"
    return "more `workers`, or `every`, would catch up sooner" if is_alive else "`orchestrator start --once` catches up"


def note_on_unscored(db: Reader, job: str, backlog: Backlog, *, is_alive: bool) -> list[str]:
    """Returns a note if checkpoints wait for their scores. `is_alive` says whether a daemon is running."""
    if not backlog.unscored:
        return []
    advice = _advice_on_waiting(db, job, is_alive=is_alive)
    return [f"{counted(backlog.unscored, 'checkpoint')} unscored, so the best may change; {advice}"]


def note_on_lost(backlog: Backlog) -> list[str]:
    """Returns a note if checkpoints were gone before their turn."""
    if not backlog.lost:
        return []
    advice = "raise `pin_budget` or `workers`, or have the trainer keep more"
    return [f"{counted(backlog.lost, 'checkpoint')} lost unscored; {advice}"]


def backlog_of(db: Reader, job: str) -> Backlog:
    """Returns the backlog of the job's current version. Repeats and checks of older scores do not count."""
    tracks = f"SELECT t.id FROM _tracks t {CURRENT_VERSION} WHERE t.job = ?1"
    query = f"""SELECT
        (SELECT coalesce(sum(t.queued + t.running), 0) FROM _tracks t {CURRENT_VERSION} WHERE t.job = ?1)
        - (SELECT count(*) FROM _evaluations INDEXED BY _evaluations_again WHERE track_id IN ({tracks})
            AND repeat != 0 AND state IN ('queued', 'running')),
        (SELECT count(*) FROM _evaluations INDEXED BY _evaluations_lost WHERE track_id IN ({tracks})
            AND {LOST} AND repeat = 0)"""
    return Backlog(*db.rows(query, job)[0])
