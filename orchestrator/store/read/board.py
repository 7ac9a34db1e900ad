"""Reads one run's scores and resources for the board. Every query reads a bounded number of rows."""

import math
import sqlite3
import statistics
import time
from dataclasses import dataclass, field
from typing import Any

from orchestrator.core.formatting import epoch_seconds, metric_label
from orchestrator.store.connection.reader import Reader
from orchestrator.store.fragments import NEWEST_FIRST, ON_THE_LINE
from orchestrator.store.read import trainer_logs
from orchestrator.store.read.evaluations import phase_costs
from orchestrator.store.read.leaderboard import leader_of, ranking_of
from orchestrator.store.read.status import JobStatus, RunStatus, newest
from orchestrator.store.read.trainer_logs import DrawnCurve

_TREND_POINTS = 40
_CURVE_POINTS = 300
_SAMPLES = 300
_LOG_LINES = 60
_RECENT = 20
_LOGGED_CURVES = 12
_WHOLE_LOG_LINES = 20_000
_FAILURES = 1_000


@dataclass
class Glance:
    """A run's line on the board."""

    metric: str = ""
    trend: list[float] = field(default_factory=list)
    best: float | None = None
    best_step: int | None = None
    step: int | None = None
    behind: int | None = None
    fraction: float | None = None
    seconds_left: float | None = None
    seconds: float | None = None
    rss_mb: float | None = None
    failure: str | None = None
    warning: str | None = None
    # The seconds since its newest checkpoint was saved, and whether the newest evaluation to have ended has failed.
    age: float | None = None
    has_failed_last: bool = False


@dataclass
class Detail:
    """What the board shows of the selected run."""

    # Each metric's steps and values, by its label.
    curves: dict[str, list[tuple[float, float]]]
    logged: list[DrawnCurve]
    rewards: list[float]
    # Each sample has its seconds before the last sample, megabytes, and percent of a core.
    samples: list[tuple[float, float, float]]
    phases: dict[str, tuple[float, float | None]]
    log: list[tuple[str, str, str]]


def _nan_if_null(value: float | None) -> float:
    return math.nan if value is None else value


def _add_scores(db: Reader, job: JobStatus, run: RunStatus, evaluation_id: int, glance: Glance) -> None:
    """Adds the trend and the best of the metric that ranks the job, or else of the evaluation's first metric."""
    query = "SELECT dataset, metric FROM _scores WHERE evaluation_id = ? ORDER BY rowid"
    names = [tuple(row) for row in db.rows(query, evaluation_id)]
    if not names:
        return
    ranking = ranking_of(db, job.name)
    if ranking and (ranking.dataset, ranking.metric) not in names:
        ranking = None
    dataset, metric = (ranking.dataset, ranking.metric) if ranking else names[0]
    glance.metric = metric_label(dataset, metric)
    rows = db.rows(
        f"""SELECT s.value FROM (SELECT id, position FROM _evaluations e
        WHERE track_id = ? AND state = 'done' AND {ON_THE_LINE}
        ORDER BY {NEWEST_FIRST} LIMIT ?) e CROSS JOIN _scores s ON s.evaluation_id = e.id
        WHERE s.dataset = ? AND s.metric = ? ORDER BY {NEWEST_FIRST}""",
        run.track_id,
        _TREND_POINTS,
        dataset,
        metric,
    )
    glance.trend = [_nan_if_null(value) for (value,) in reversed(rows)]
    if ranking and (best := leader_of(db, run.track_id, ranking)):
        glance.best = best.value
        glance.best_step = best.step


def _non_finite_warning(db: Reader, evaluation_id: int) -> str | None:
    """Returns a warning if the evaluation found NaN or infinite weights."""
    query = "SELECT name, non_finite FROM _variables WHERE evaluation_id = ? AND non_finite > 0 ORDER BY rowid"
    broken = db.rows(query, evaluation_id)
    if not broken:
        return None
    more = f" and {len(broken) - 1} more" if len(broken) > 1 else ""
    return f"NaN or infinite weights in {broken[0]['name']}{more}"


def _steps_behind(scored_step: int | None, unfinished: list[sqlite3.Row]) -> int | None:
    """Returns by how many steps the last result lags behind these evaluations, or None if no step is known."""
    steps = [row["step"] for row in unfinished if row["step"] is not None]
    if steps:
        return max(0, max(steps) - (scored_step or 0))
    return None if scored_step is None else 0


def _add_progress(db: Reader, run: RunStatus, running: list[sqlite3.Row], glance: Glance) -> None:
    """Adds the progress and the memory of the running evaluation, and the time until the run's queue is empty."""
    seconds_each = glance.seconds
    seconds_left = 0.0
    # The counts say that nothing is running if the daemon has died, whatever rows it has left.
    if running and run.counts["running"]:
        row = running[0]
        elapsed = max(0.0, time.time() - epoch_seconds(row["started_at"]))
        if row["progress_total"] and row["progress_done"]:
            glance.fraction = min(1.0, row["progress_done"] / row["progress_total"])
            seconds_each = seconds_each or elapsed / glance.fraction
        if glance.fraction:
            seconds_left = elapsed * (1 / glance.fraction - 1)
        else:
            seconds_left = max(0.0, (seconds_each or 0) - elapsed)
        query = "SELECT rss_mb FROM _samples WHERE evaluation_id = ? ORDER BY id DESC LIMIT 1"
        glance.rss_mb = db.value(query, row["id"]) or glance.rss_mb
    if seconds_each is not None and (run.counts["queued"] or run.counts["running"]):
        glance.seconds_left = seconds_left + seconds_each * run.counts["queued"]


def read_glance(db: Reader, job: JobStatus, run: RunStatus) -> Glance:
    """Returns the run's line on the board, from its newest evaluations in each state."""
    done = newest(db, run.track_id, "done", 5)
    running = newest(db, run.track_id, "running")
    queued = newest(db, run.track_id, "queued")
    failed = newest(db, run.track_id, "failed")
    glance = Glance()
    if done:
        latest = done[0]
        _add_scores(db, job, run, latest["id"], glance)
        glance.step = latest["step"]
        glance.rss_mb = latest["peak_rss_mb"]
        glance.seconds = statistics.median(row["seconds"] or 0 for row in done)
        glance.warning = _non_finite_warning(db, latest["id"])
    glance.behind = _steps_behind(glance.step, queued + running)
    saves = [row["saved_at"] for row in (*done, *running, *queued, *failed, *newest(db, run.track_id, "skipped"))]
    if saves:
        glance.age = max(0.0, time.time() - max(saves))
    if failed:
        glance.has_failed_last = not done or failed[0]["position"] > done[0]["position"]
        glance.failure = f"{failed[0]['checkpoint']}: {failed[0]['reason']}"
    elif queued and queued[0]["reason"] and job.state != "held":
        glance.warning = f"to be tried again: {queued[0]['reason']}"
    _add_progress(db, run, running, glance)
    return glance


def _last_done(db: Reader, run: RunStatus) -> list[Any]:
    """Returns the last evaluations that are done on the run's line of training, the oldest first."""
    rows = newest(db, run.track_id, "done", _CURVE_POINTS)
    return [row for row in reversed(rows) if row["position"] >= 0]


def scores_by_step(
    db: Reader, run: RunStatus, done: list[Any] | None = None
) -> dict[tuple[str, str], list[tuple[float, float]]]:
    """Returns the run's curves, by dataset and metric.

    Checkpoints without a step are left out. If none has a step, they are numbered instead.
    """
    if done is None:
        done = _last_done(db, run)
    with_steps = [row for row in done if row["step"] is not None]
    query = "SELECT dataset, metric, value FROM _scores WHERE evaluation_id = ? ORDER BY rowid LIMIT 12"
    curves: dict[tuple[str, str], list[tuple[float, float]]] = {}
    for index, row in enumerate(with_steps or done):
        step = index if row["step"] is None else row["step"]
        for dataset, metric, value in db.rows(query, row["id"]):
            curves.setdefault((dataset, metric), []).append((step, _nan_if_null(value)))
    return curves


def detail_of(db: Reader, run: RunStatus) -> Detail:
    """Returns the run's curves, with the resources and the log of its recent evaluations."""
    done = _last_done(db, run)
    curves = {metric_label(*name): points for name, points in scores_by_step(db, run, done).items()}
    others = []
    for state in ("running", "failed", "queued"):
        others += newest(db, run.track_id, state, 3)
    recent = ",".join(str(row["id"]) for row in (*done[-_RECENT:], *others))
    last = done[-1]["id"] if done else None
    samples = db.rows(
        "SELECT at, rss_mb, cpu_percent FROM _samples WHERE evaluation_id IN "
        f"({recent}) ORDER BY id DESC LIMIT {_SAMPLES}"
    )
    end = epoch_seconds(samples[0]["at"]) if samples else 0
    log = db.rows(
        f"SELECT at, level, message FROM _logs WHERE evaluation_id IN ({recent}) ORDER BY id DESC LIMIT {_LOG_LINES}"
    )
    rewards = db.rows("SELECT reward FROM _episodes WHERE evaluation_id = ? ORDER BY episode LIMIT 1000", last)
    labels = list(dict.fromkeys(curve.label for curve in trainer_logs.names_of(db, run.name)))[:_LOGGED_CURVES]
    logged = trainer_logs.drawn_curves(db, run.name, run.track_id, labels, _CURVE_POINTS)
    return Detail(
        curves=curves,
        logged=sorted(logged, key=lambda curve: "loss" not in curve.label.lower()),
        rewards=[_nan_if_null(reward) for (reward,) in rewards],
        samples=[(epoch_seconds(at) - end, rss, cpu) for at, rss, cpu in reversed(samples)],
        phases={phase: (seconds, peak) for phase, seconds, peak in phase_costs(db, last)},
        log=[tuple(row) for row in reversed(log)],
    )


def whole_log(db: Reader, run: RunStatus) -> list[tuple[str, str, str, str]]:
    """Returns the checkpoint, the time, the level and the text of each line that the run's evaluations have logged."""
    query = """SELECT c.name, l.at, l.level, l.message FROM _evaluations e
        CROSS JOIN _logs l ON l.evaluation_id = e.id JOIN _checkpoints c ON c.id = e.checkpoint_id
        WHERE e.track_id = ? ORDER BY l.id DESC LIMIT ?"""
    return [tuple(row) for row in reversed(db.rows(query, run.track_id, _WHOLE_LOG_LINES))]


def failures(db: Reader, run: RunStatus) -> list[tuple[int, str, str]]:
    """Returns the id, the checkpoint and the reason of each of the run's failed evaluations, the newest first."""
    return [(row["id"], row["checkpoint"], row["reason"]) for row in newest(db, run.track_id, "failed", _FAILURES)]
