"""One run's scores and resources, for the board. Every query reads a bounded number of rows."""

import math
import statistics
import time
from dataclasses import dataclass, field
from typing import Any

from orchestrator.core.formatting import epoch_seconds, metric_label
from orchestrator.store.connection.reader import Reader
from orchestrator.store.fragments import NEWEST_FIRST, ON_THE_LINE
from orchestrator.store.read.evaluations import phase_costs
from orchestrator.store.read.leaderboard import leader_of, ranking_of
from orchestrator.store.read.status import JobStatus, RunStatus, newest

_TREND_POINTS = 40
_CURVE_POINTS = 300
_SAMPLES = 300
_LOG_LINES = 60
_RECENT = 20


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


@dataclass
class Detail:
    curves: dict[str, list[tuple[float, float]]]
    rewards: list[float]
    # Seconds before the last sample, megabytes, and percent of a core.
    samples: list[tuple[float, float, float]]
    phases: dict[str, tuple[float, float | None]]
    log: list[tuple[str, str, str]]


def _add_scores(db: Reader, job: JobStatus, run: RunStatus, evaluation_id: int, glance: Glance) -> None:
    """Shows the metric that ranks the job, or else the first that the evaluation has."""
    ranking = ranking_of(db, job.name)
    query = "SELECT dataset, metric FROM _scores WHERE evaluation_id = ? ORDER BY rowid LIMIT 1"
    names = [ranking[:2]] if ranking else db.rows(query, evaluation_id)
    if not names:
        return
    dataset, metric = names[0]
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
    glance.trend = [math.nan if value is None else value for (value,) in rows][::-1]
    if ranking and (best := leader_of(db, run.track_id, ranking)):
        glance.best, glance.best_step = best.value, best.step


def glance_at(db: Reader, job: JobStatus, run: RunStatus) -> Glance:
    glance, done = Glance(), newest(db, run.track_id, "done", 5)
    running, queued, failed = (newest(db, run.track_id, state) for state in ("running", "queued", "failed"))
    if done:
        _add_scores(db, job, run, done[0]["id"], glance)
        glance.step, glance.rss_mb = done[0]["step"], done[0]["peak_rss_mb"]
        glance.seconds = statistics.median(row["seconds"] or 0 for row in done)
        query = "SELECT name, non_finite FROM _variables WHERE evaluation_id = ? AND non_finite > 0 ORDER BY rowid"
        if broken := db.rows(query, done[0]["id"]):
            more = f" and {len(broken) - 1} more" if len(broken) > 1 else ""
            glance.warning = f"NaN or infinite weights in {broken[0]['name']}{more}"
    if steps := [row["step"] for row in (*queued, *running) if row["step"] is not None]:
        glance.behind = max(0, max(steps) - (glance.step or 0))
    elif glance.step is not None:
        glance.behind = 0
    if failed:
        glance.failure = f"{failed[0]['checkpoint']}: {failed[0]['reason']}"
    elif queued and queued[0]["reason"] and job.state != "held":
        glance.warning = f"to be tried again: {queued[0]['reason']}"
    left, each = 0.0, glance.seconds
    for row in running if run.counts["running"] else ():
        elapsed = max(0.0, time.time() - epoch_seconds(row["started_at"]))
        if row["progress_total"] and row["progress_done"]:
            glance.fraction = min(1.0, row["progress_done"] / row["progress_total"])
            each = each or elapsed / glance.fraction
        left = elapsed * (1 / glance.fraction - 1) if glance.fraction else max(0.0, (each or 0) - elapsed)
        query = "SELECT rss_mb FROM _samples WHERE evaluation_id = ? ORDER BY id DESC LIMIT 1"
        glance.rss_mb = db.value(query, row["id"]) or glance.rss_mb
    if each is not None and (run.counts["queued"] or run.counts["running"]):
        glance.seconds_left = left + each * run.counts["queued"]
    return glance


def _last_done(db: Reader, run: RunStatus) -> list[Any]:
    return [row for row in newest(db, run.track_id, "done", _CURVE_POINTS)[::-1] if row["position"] >= 0]


def scores_by_step(
    db: Reader, run: RunStatus, done: list[Any] | None = None
) -> dict[tuple[str, str], list[tuple[float, float]]]:
    """By dataset and metric. Checkpoints without a step are numbered, unless others have one."""
    done = _last_done(db, run) if done is None else done
    curves: dict[tuple[str, str], list[tuple[float, float]]] = {}
    for index, row in enumerate([row for row in done if row["step"] is not None] or done):
        for dataset, metric, value in db.rows(
            "SELECT dataset, metric, value FROM _scores WHERE evaluation_id = ? ORDER BY rowid LIMIT 12", row["id"]
        ):
            point = index if row["step"] is None else row["step"], math.nan if value is None else value
            curves.setdefault((dataset, metric), []).append(point)
    return curves


def detail_of(db: Reader, run: RunStatus) -> Detail:
    done = _last_done(db, run)
    curves = {metric_label(*name): points for name, points in scores_by_step(db, run, done).items()}
    others = [row for state in ("running", "failed", "queued") for row in newest(db, run.track_id, state, 3)]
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
    return Detail(
        curves,
        [math.nan if reward is None else reward for (reward,) in rewards],
        [(epoch_seconds(at) - end, rss, cpu) for at, rss, cpu in reversed(samples)],
        {phase: (seconds, peak) for phase, seconds, peak in phase_costs(db, last)},
        [tuple(row) for row in log][::-1],
    )
