"""Reads what MLflow is told of a track."""

import json
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from orchestrator.store.connection.reader import Reader
from orchestrator.store.read import hyperparameters, jobs
from orchestrator.store.read.job_summary import summary_of

_FIRST_OPEN = "SELECT min(id) FROM _evaluations WHERE track_id = ? AND state IN ('queued', 'running') AND repeat >= 0"


class Score(NamedTuple):
    """One evaluation's score for one metric."""

    evaluation_id: int
    dataset: str
    metric: str
    step: int | None
    # This is None for NaN.
    value: float | None
    evaluated_at: str


@dataclass(frozen=True)
class Tracked:
    """A track with its scores and its run's hyperparameters."""

    job: str
    run: str
    # When this database first met the job, which tells it from a namesake in any other.
    since: str
    # Versions of one family share their scores.
    family: str
    scores: list[Score]
    hyperparameters: dict[str, Any]
    # A run that is forgotten and scored again gets another id.
    track_id: int
    # All that we may ever have sent of this job and run, which tells ours from what a user has added.
    every_score: list[Score]
    every_setting: list[dict[str, Any]]


def _every_score(db: Reader, job: str, run: str) -> list[Score]:
    """Returns the run's scores under every version of the job."""
    query = (
        "SELECT evaluation_id, dataset, metric, step, value, evaluated_at FROM all_results WHERE job = ? AND run = ?"
    )
    return [Score(*row) for row in db.rows(query, job, run) if row["evaluated_at"]]


def _every_setting(db: Reader, run: str) -> list[dict[str, Any]]:
    """Returns every state of the run's hyperparameters, as users see them."""
    query = "SELECT shown FROM _hyperparameters h JOIN _runs r ON r.id = h.run_id WHERE r.name = ?"
    return [json.loads(text) for text in db.column(query, run)]


def tracked(db: Reader, track_id: int) -> Tracked | None:
    """Returns what MLflow is told of the track, or None if it does not belong to its job's current version."""
    tracks = jobs.current_tracks(db, track_id=track_id)
    if not tracks:
        return None
    track = tracks[0]
    query = """SELECT x.evaluation_id, x.dataset, x.metric, e.step, x.value, e.finished_at
            FROM _evaluations e JOIN _scores x ON x.evaluation_id = e.id WHERE e.track_id = ? ORDER BY e.id"""
    scores = [Score(*row) for row in db.rows(query, track_id)]
    if all(score.step is None for score in scores):
        # These are numbered in order, and MLflow takes no number back, so they wait for those before them.
        first_open = db.value(_FIRST_OPEN, track_id) or math.inf
        scores = [score for score in scores if score.evaluation_id < first_open]
    settings = hyperparameters.of_run(db, track.run, summary_of(db, track.job).hyperparameters)
    return Tracked(
        job=track.job,
        run=track.run,
        since=db.value("SELECT min(created_at) FROM _versions WHERE job = ?", track.job),
        family=db.value("SELECT family FROM _versions WHERE job = ? AND version = ?", track.job, track.version),
        scores=scores,
        hyperparameters=settings.shown() if settings else {},
        track_id=track_id,
        every_score=_every_score(db, track.job, track.run),
        every_setting=_every_setting(db, track.run),
    )
