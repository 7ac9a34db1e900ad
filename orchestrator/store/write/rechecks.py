"""The scores that an earlier release gave, until this one has borne them out.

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
    evaluation_id: int
    # The evaluation under whose id a copy of its checkpoint is kept, if one is.
    kept_as: int | None


def survivors(db: Reader, job: str, ranking: Ranking | None) -> Iterator[Survivor]:
    """Yields the unchecked evaluations whose checkpoints may still exist: by that ranking, or else the newest first."""
    score = "LEFT JOIN _scores s ON s.evaluation_id = e.id AND s.dataset = ?2 AND s.metric = ?3"
    by_score = f"s.value IS NULL, s.value {'DESC' if ranking and ranking.mode == 'max' else ''}, e.id"
    query = f"""SELECT e.id, {_KEPT_AS} AS kept_as FROM {EVALUATIONS} {CURRENT_VERSION} {score}
        WHERE t.job = ?1 AND e.is_unchecked = 1 AND e.state = 'done' AND e.repeat = 0 AND (c.present OR kept_as)
        ORDER BY {by_score if ranking else "e.modified DESC, e.id DESC"}"""
    return map(Survivor._make, db.rows(query, job, *(ranking[:2] if ranking else ("", ""))))


def has_open_recheck(db: Reader, job: str) -> bool:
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
    db.change(f"UPDATE _evaluations SET is_unchecked = 0 WHERE {UNCHECKED}", {"job": job})
