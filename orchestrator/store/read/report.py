"""Reads what plots and the report show of a job as a whole."""

import math
from typing import NamedTuple

from orchestrator.store.connection.reader import Reader
from orchestrator.store.fragments import OLDEST_FIRST, ON_THE_LINE
from orchestrator.store.read.evaluations import saved_images


class Point(NamedTuple):
    """One score on a curve."""

    run: str
    job: str
    dataset: str
    step: int | None
    value: float


class RankedRun(NamedTuple):
    """A kept copy with its rank in its run, as the view `best` has it."""

    run: str
    rank: int
    step: int | None
    checkpoint: str
    metric: str
    value: float
    tied: bool | None
    path: str


class RunCost(NamedTuple):
    """What a run's evaluations took: mean and longest seconds, total CPU seconds, and peak megabytes."""

    run: str
    evaluations: int
    seconds: float
    longest: float
    cpu: float
    peak: float | None


class Unscored(NamedTuple):
    """An evaluation that has a reason to show, such as why it failed or was skipped."""

    id: int
    run: str
    checkpoint: str
    state: str
    reason: str


def points(db: Reader, metric: str, job: str | None, dataset: str | None) -> list[Point]:
    """Returns the metric's scores on each run's current line of training.

    They come curve by curve, in step order, and those that have no step come last.
    """
    query = """SELECT run, job, dataset, step, value FROM results WHERE metric = ? AND job = coalesce(?, job)
        AND dataset = coalesce(?, dataset) AND evaluation_id NOT IN (SELECT evaluation_id FROM abandoned)
        ORDER BY run, job, dataset, step NULLS LAST, evaluation_id"""
    stored = map(Point._make, db.rows(query, metric, job, dataset))
    return [point._replace(value=math.nan) if point.value is None else point for point in stored]


def latest_metrics(db: Reader, job: str | None = None) -> list[str]:
    """Returns the sorted names of the metrics in the latest results, of that job or of all."""
    return db.column("SELECT DISTINCT metric FROM latest WHERE job = coalesce(?, job) ORDER BY 1", job)


def steps_with_episodes(db: Reader, track_id: int) -> dict[int, int | None]:
    """Returns the step of each of the track's evaluations that has episodes, by evaluation id and in step order."""
    query = """SELECT id, step FROM _evaluations e WHERE track_id = ? AND state = 'done' AND repeat = 0
        AND position >= 0 AND EXISTS (SELECT 1 FROM _episodes WHERE evaluation_id = e.id) ORDER BY step, id"""
    return db.pairs(query, track_id)


def steps_with_images(db: Reader, track_id: int) -> list[tuple[int | None, list[tuple[str, str]]]]:
    """Returns each step on the run's line of training that saved images, with their names and paths."""
    query = f"""SELECT id, step FROM _evaluations e WHERE track_id = ? AND state = 'done' AND repeat = 0
        AND {ON_THE_LINE} AND EXISTS (SELECT 1 FROM _artifacts WHERE evaluation_id = e.id) ORDER BY {OLDEST_FIRST}"""
    steps = []
    for evaluation_id, step in db.rows(query, track_id):
        if images := saved_images(db, evaluation_id):
            steps.append((step, images))
    return steps


def best(db: Reader, job: str) -> list[RankedRun]:
    """Returns the job's ranked copies, by run and then by rank."""
    query = f"SELECT {', '.join(RankedRun._fields)} FROM best WHERE job = ? ORDER BY run, rank"
    return [RankedRun(*row) for row in db.rows(query, job)]


def run_costs(db: Reader, job: str) -> list[RunCost]:
    query = """SELECT run, count(*), avg(seconds), max(seconds), sum(cpu_seconds), max(peak_rss_mb)
        FROM evaluations WHERE job = ? AND state = 'done' GROUP BY run ORDER BY run"""
    return [RunCost(*row) for row in db.rows(query, job)]


def mean_phase_seconds(db: Reader, job: str) -> dict[str, float]:
    """Returns the mean seconds of each phase of the job's evaluations, the longest first."""
    query = """SELECT phase, avg(p.seconds) FROM phases p JOIN evaluations e ON e.id = p.evaluation_id
        WHERE job = ? AND state = 'done' GROUP BY phase ORDER BY 2 DESC"""
    return db.pairs(query, job)


def unscored(db: Reader, job: str, most: int) -> list[Unscored]:
    """Returns the job's evaluations that have a reason: failures before the others, and the newest first in each."""
    query = f"""SELECT {", ".join(Unscored._fields)} FROM evaluations WHERE job = ? AND reason IS NOT NULL
        ORDER BY state != 'failed', id DESC LIMIT ?"""
    return [Unscored(*row) for row in db.rows(query, job, most)]
