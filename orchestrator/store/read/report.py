"""Reads what plots and the report show of a job as a whole."""

import math
from typing import NamedTuple

from orchestrator.store.connection.reader import Reader
from orchestrator.store.fragments import OLDEST_FIRST, ON_THE_LINE
from orchestrator.store.read.evaluations import saved_images


class Point(NamedTuple):
    run: str
    job: str
    dataset: str
    step: int | None
    value: float


class RankedRun(NamedTuple):
    run: str
    rank: int
    step: int | None
    checkpoint: str
    metric: str
    value: float
    tied: bool | None
    path: str


class RunCost(NamedTuple):
    run: str
    evaluations: int
    seconds: float
    longest: float
    cpu: float
    peak: float | None


class Unscored(NamedTuple):
    id: int
    run: str
    checkpoint: str
    state: str
    reason: str


def points(db: Reader, metric: str, job: str | None, dataset: str | None) -> list[Point]:
    """Of each run's current line, curve by curve, in step order, with those that have no step last."""
    query = """SELECT run, job, dataset, step, value FROM results WHERE metric = ? AND job = coalesce(?, job)
        AND dataset = coalesce(?, dataset) AND evaluation_id NOT IN (SELECT evaluation_id FROM abandoned)
        ORDER BY run, job, dataset, step NULLS LAST, evaluation_id"""
    found = map(Point._make, db.rows(query, metric, job, dataset))
    return [point._replace(value=math.nan) if point.value is None else point for point in found]


def latest_metrics(db: Reader, job: str | None = None) -> list[str]:
    return db.column("SELECT DISTINCT metric FROM latest WHERE job = coalesce(?, job) ORDER BY 1", job)


def steps_with_episodes(db: Reader, track_id: int) -> dict[int, int | None]:
    """By evaluation, in step order."""
    query = """SELECT id, step FROM _evaluations e WHERE track_id = ? AND state = 'done' AND repeat = 0
        AND position >= 0 AND EXISTS (SELECT 1 FROM _episodes WHERE evaluation_id = e.id) ORDER BY step, id"""
    return db.pairs(query, track_id)


def steps_with_images(db: Reader, track_id: int) -> list[tuple[int | None, list[tuple[str, str]]]]:
    """Along the run's line of training, each with the names and paths of the images that it saved."""
    query = f"""SELECT id, step FROM _evaluations e WHERE track_id = ? AND state = 'done' AND repeat = 0
        AND {ON_THE_LINE} AND EXISTS (SELECT 1 FROM _artifacts WHERE evaluation_id = e.id) ORDER BY {OLDEST_FIRST}"""
    return [(step, images) for id_, step in db.rows(query, track_id) if (images := saved_images(db, id_))]


def best(db: Reader, job: str) -> list[RankedRun]:
    query = f"SELECT {', '.join(RankedRun._fields)} FROM best WHERE job = ? ORDER BY run, rank"
    return [RankedRun(*row) for row in db.rows(query, job)]


def run_costs(db: Reader, job: str) -> list[RunCost]:
    query = """SELECT run, count(*), avg(seconds), max(seconds), sum(cpu_seconds), max(peak_rss_mb)
        FROM evaluations WHERE job = ? AND state = 'done' GROUP BY run ORDER BY run"""
    return [RunCost(*row) for row in db.rows(query, job)]


def mean_phase_seconds(db: Reader, job: str) -> dict[str, float]:
    """The longest first."""
    query = """SELECT phase, avg(p.seconds) FROM phases p JOIN evaluations e ON e.id = p.evaluation_id
        WHERE job = ? AND state = 'done' GROUP BY phase ORDER BY 2 DESC"""
    return db.pairs(query, job)


def unscored(db: Reader, job: str, most: int) -> list[Unscored]:
    """Failures first, and the newest of each kind first."""
    query = f"""SELECT {", ".join(Unscored._fields)} FROM evaluations WHERE job = ? AND reason IS NOT NULL
        ORDER BY state != 'failed', id DESC LIMIT ?"""
    return [Unscored(*row) for row in db.rows(query, job, most)]
