"""What a tracker is told of a track."""

import json
from dataclasses import dataclass
from typing import Any, NamedTuple

from orchestrator.store.connection.reader import Reader
from orchestrator.store.read import hyperparameters, jobs
from orchestrator.store.read.job_summary import summary_of


class Score(NamedTuple):
    evaluation_id: int
    dataset: str
    metric: str
    step: int | None
    # None for NaN.
    value: float | None
    evaluated_at: str


@dataclass(frozen=True)
class Tracked:
    job: str
    run: str
    # When this database first met the job, which tells it from a namesake in any other.
    since: str
    # Versions of one family share their scores.
    family: str
    scores: list[Score]
    hyperparameters: dict[str, Any]
    # A run that is forgotten and scored again gets another.
    track_id: int
    # All that we may ever have sent of this job and run, which tells ours from what a user has added.
    every_score: list[Score]
    every_setting: list[dict[str, Any]]


def _every_score(db: Reader, job: str, run: str) -> list[Score]:
    query = (
        "SELECT evaluation_id, dataset, metric, step, value, evaluated_at FROM all_results WHERE job = ? AND run = ?"
    )
    return [Score(*row) for row in db.rows(query, job, run) if row["evaluated_at"]]


def _every_setting(db: Reader, run: str) -> list[dict[str, Any]]:
    query = "SELECT shown FROM _hyperparameters h JOIN _runs r ON r.id = h.run_id WHERE r.name = ?"
    return [json.loads(text) for text in db.column(query, run)]


def tracked(db: Reader, track_id: int) -> Tracked | None:
    """None for one that is no longer current."""
    for track in jobs.current_tracks(db, track_id=track_id):
        query = """SELECT x.evaluation_id, x.dataset, x.metric, e.step, x.value, e.finished_at
            FROM _evaluations e JOIN _scores x ON x.evaluation_id = e.id WHERE e.track_id = ? ORDER BY e.id"""
        found = hyperparameters.of_run(db, track.run, summary_of(db, track.job).hyperparameters)
        return Tracked(
            track.job,
            track.run,
            db.value("SELECT min(created_at) FROM _versions WHERE job = ?", track.job),
            db.value("SELECT family FROM _versions WHERE job = ? AND version = ?", track.job, track.version),
            [Score(*row) for row in db.rows(query, track_id)],
            found.shown() if found else {},
            track_id,
            _every_score(db, track.job, track.run),
            _every_setting(db, track.run),
        )
    return None
