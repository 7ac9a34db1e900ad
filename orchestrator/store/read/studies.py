"""Reads how far each of a job's runs has come, for ranking its settings."""

from typing import NamedTuple

from orchestrator.config.ranking import Ranking
from orchestrator.store.connection.reader import Reader
from orchestrator.store.fragments import CURRENT_VERSION, NEWEST_FIRST, ON_THE_LINE


class RunProgress(NamedTuple):
    """A run's last scored checkpoint, and what has become of the run since."""

    run: str
    step: int | None
    saved_at: float | None
    # The digest of its weights, where the back end gives one.
    weights: str | None
    # Its weights or its last score in the ranking's metric are NaN or infinite.
    has_diverged: bool
    has_ended: bool
    has_waiting: bool
    has_failed_last: bool


def progress_of_runs(db: Reader, job: str, ranking: Ranking) -> list[RunProgress]:
    """Returns the progress of each run of the job's current version."""
    of_track = f"FROM _evaluations e WHERE e.track_id = t.id AND {ON_THE_LINE}"
    query = f"""SELECT r.name, last.step, last.modified, last.weights,
            EXISTS (SELECT 1 FROM _scores WHERE evaluation_id = last.id AND dataset = ?2 AND metric = ?3
                AND NOT coalesce(abs(value) < 9e999, 0))
            OR EXISTS (SELECT 1 FROM _alerts
                WHERE job = t.job AND run_id = r.id AND kind = 'not_finite' AND cleared_at IS NULL),
            t.has_ended OR t.early_stop NOT NULL,
            EXISTS (SELECT 1 {of_track} AND e.state IN ('queued', 'running') AND e.repeat = 0),
            EXISTS (SELECT 1 {of_track} AND e.state = 'failed' AND e.position > coalesce(last.position, -1))
        FROM _tracks t {CURRENT_VERSION} JOIN _runs r ON r.id = t.run_id
        LEFT JOIN _evaluations last ON last.id = coalesce(
            (SELECT e.id {of_track} AND e.state = 'done' AND e.step NOT NULL ORDER BY {NEWEST_FIRST} LIMIT 1),
            (SELECT e.id {of_track} AND e.state = 'done' ORDER BY {NEWEST_FIRST} LIMIT 1)
        ) WHERE t.job = ?1"""
    return list(map(RunProgress._make, db.rows(query, job, ranking.dataset, ranking.metric)))
