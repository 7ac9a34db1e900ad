"""Keeps track of the scores that an earlier release gave, until this one has confirmed them.

A release that may score a kind of job differently sets `is_unchecked` on that kind's evaluations in its migration.
"""

from collections.abc import Iterator
from typing import NamedTuple

from orchestrator.config.ranking import Ranking
from orchestrator.store.connection.reader import Reader
from orchestrator.store.connection.writer import Database
from orchestrator.store.fragments import CURRENT_VERSION, EVALUATIONS, RECHECK
from orchestrator.store.read.unchecked import JOB_TRACKS, UNCHECKED

_KEPT_AS = """(SELECT max(k.evaluation_id) FROM _evaluations o JOIN _kept k ON k.evaluation_id = o.id
    WHERE o.checkpoint_id = c.id AND NOT k.is_lost)"""


class Survivor(NamedTuple):
    """An unchecked evaluation whose checkpoint may still exist."""

    evaluation_id: int
    # The evaluation under whose id a copy of its checkpoint is kept, if one is.
    kept_as: int | None


def survivors(db: Reader, job: str, ranking: Ranking | None) -> Iterator[Survivor]:
    """Returns the job's survivors, the best first by that ranking, or the newest first if there is none."""
    if ranking:
        dataset = ranking.dataset
        metric = ranking.metric
        direction = "DESC" if ranking.mode == "max" else ""
        order = f"s.value IS NULL, s.value {direction}, e.id"
    else:
        dataset = metric = ""
        order = "e.modified DESC, e.id DESC"
    score = "LEFT JOIN _scores s ON s.evaluation_id = e.id AND s.dataset = ?2 AND s.metric = ?3"
    query = f"""SELECT e.id, {_KEPT_AS} AS kept_as FROM {EVALUATIONS} {CURRENT_VERSION} {score}
        WHERE t.job = ?1 AND e.is_unchecked = 1 AND e.state = 'done' AND e.repeat = 0 AND (c.present OR kept_as)
        ORDER BY {order}"""
    return map(Survivor._make, db.rows(query, job, dataset, metric))


def has_open_recheck(db: Reader, job: str) -> bool:
    """Returns whether a recheck of the job is queued or running."""
    query = (
        f"SELECT 1 FROM _evaluations WHERE track_id IN ({JOB_TRACKS}) AND state IN ('queued', 'running') AND repeat = ?"
    )
    return bool(db.value(query.replace(":job", "?"), job, RECHECK))


def drop_rechecks(db: Database, *states: str) -> list[int]:
    """Deletes the rows of rechecks in these states. Returns the evaluations that those were to check."""
    tracks = " OR ".join(f"{state} > 0" for state in states)
    rows = f"""FROM _evaluations AS e WHERE e.track_id IN (SELECT id FROM _tracks WHERE {tracks})
        AND e.state IN ({", ".join(map(repr, states))}) AND e.repeat = {RECHECK}"""
    first = "SELECT id FROM _evaluations WHERE checkpoint_id = e.checkpoint_id AND track_id = e.track_id AND repeat = 0"
    if checked := db.column(f"SELECT ({first}) {rows}"):
        db.change(f"DELETE {rows}", {})
    return checked


def mark_checked(db: Database, job: str) -> None:
    """Marks all the scores of the job's current version as checked."""
    db.change(f"UPDATE _evaluations SET is_unchecked = 0 WHERE {UNCHECKED}", {"job": job})
