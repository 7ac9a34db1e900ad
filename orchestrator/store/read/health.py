"""Reads what the rules on a run's health go by."""

import math
from typing import NamedTuple

from orchestrator.analysis.health.base import Entry
from orchestrator.core.formatting import epoch_seconds
from orchestrator.protocol.messages import BROKEN_WEIGHTS
from orchestrator.store.connection.reader import Reader
from orchestrator.store.fragments import CURRENT_VERSION, LOST, NEWEST_FIRST, ON_THE_LINE
from orchestrator.store.read.leaderboard import first_score_name, ranking_of

_MOST_ENTRIES = 2_000
_STATES = "'queued', 'running', 'done', 'failed', 'skipped', 'cancelled'"


class WatchedTrack(NamedTuple):
    """A run that a job of the config has taken up."""

    id: int
    run: str
    is_unwatched: bool
    is_told_to_stop: bool


def tracks_of(db: Reader, job: str) -> list[WatchedTrack]:
    query = f"""SELECT t.id, r.name, t.is_unwatched, t.early_stop NOT NULL FROM _tracks t {CURRENT_VERSION}
        JOIN _runs r ON r.id = t.run_id WHERE t.job = ?"""
    return list(map(WatchedTrack._make, db.rows(query, job)))


def watched_score(db: Reader, job: str) -> tuple[str, str]:
    """Returns the set and the metric that rank the job, or else those of its first score."""
    ranking = ranking_of(db, job)
    return (ranking.dataset, ranking.metric) if ranking else first_score_name(db, job) or ("", "")


def entries_of(db: Reader, track_id: int, dataset: str, metric: str) -> list[Entry]:
    """Returns the newest checkpoints on the track's line of training, the oldest first, with that score."""
    query = f"""SELECT e.id, c.name, e.step, e.state, e.reason, max(c.modified, coalesce(c.rewritten, 0)) AS saved_at,
            e.finished_at, s.value, s.rowid NOT NULL AS has_score, coalesce(e.weights, c.digest) AS weights,
            {LOST} AS is_lost, c.present
        FROM _evaluations e JOIN _checkpoints c ON c.id = e.checkpoint_id
        LEFT JOIN _scores s ON s.evaluation_id = e.id AND s.dataset = ? AND s.metric = ?
        WHERE e.track_id = ? AND e.state IN ({_STATES}) AND e.repeat = 0 AND {ON_THE_LINE}
        ORDER BY {NEWEST_FIRST} LIMIT {_MOST_ENTRIES}"""
    entries = []
    for row in reversed(db.rows(query, dataset, metric, track_id)):
        is_nan = row["has_score"] and row["value"] is None
        entry = Entry(
            evaluation_id=row["id"],
            checkpoint=row["name"],
            step=row["step"],
            state=row["state"],
            reason=row["reason"],
            saved_at=row["saved_at"],
            ended_at=epoch_seconds(row["finished_at"]) if row["finished_at"] else 0.0,
            value=math.nan if is_nan else row["value"],
            weights=row["weights"],
            has_broken_weights=row["weights"].startswith(BROKEN_WEIGHTS),
            is_lost=bool(row["is_lost"]),
            is_present=bool(row["present"]),
        )
        entries.append(entry)
    return entries


def planned_step_of(db: Reader, entries: list[Entry]) -> int | None:
    """Returns the last step that these checkpoints plan for, if they agree. A loop may plan anew for each save."""
    query = """SELECT json_extract(c.found, '$.planned_step') FROM _evaluations e
        JOIN _checkpoints c ON c.id = e.checkpoint_id WHERE e.id = ?"""
    plan, *other_plans = {db.value(query, entry.evaluation_id) for entry in entries}
    return None if other_plans else plan
