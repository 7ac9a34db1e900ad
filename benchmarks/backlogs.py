"""How soon a backlog shows the best of a sweep, and the state of a run that saves faster than we score."""

import statistics
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from benchmarks.rig import Row, await_done, new_project
from benchmarks.trained_sweeps import CHECKPOINTS, HIDDEN_UNITS, Sweep, trained_sweeps
from orchestrator.core.formatting import epoch_seconds
from tests.support.project import Project

_MODEL = """
from torch import nn

def build(hyperparameters):
    inputs, hidden, classes = hyperparameters["widths"]
    return nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, classes))
"""
_EVALUATION_SECONDS = 0.5
_FAST_SAVES = 400


def _order_of_scoring(project: Project, sweep: Sweep) -> list[tuple[int, int]]:
    """Scores a finished sweep, and returns each evaluation's run and step in the order in which they started."""
    project.write("model.py", _MODEL)
    np.savez(project.root / "valid.npz", x=sweep.x, y=sweep.y)
    widths = [sweep.x.shape[1], HIDDEN_UNITS, int(sweep.y.max()) + 1]
    for run, checkpoints in enumerate(sweep.runs):
        project.write(f"runs/{run}/params.json", f'{{"widths": {widths}}}')
        for step, weights in enumerate(checkpoints, start=1):
            save_file(weights, project.root / f"runs/{run}/step-{step}.safetensors")
    metric = "accuracy" if sweep.metric == "accuracy" else "cross_entropy"
    keys = f'model = "model.py:build"\ndata = "valid.npz"\nmetrics = ["{metric}"]\nlogits = true'
    project.config(f'[jobs.j]\nwatch = "runs/*"\n{keys}')
    project.once()
    rows = project.rows("SELECT run, step FROM evaluations ORDER BY started_at, id")
    return [(int(run.removeprefix("runs/")), step) for run, step in rows]


def _first_good(order: list[tuple[int, int]], good: set[tuple[int, int]]) -> int:
    return next(count for count, name in enumerate(order, start=1) if name in good)


def _summary(counts: list[int]) -> str:
    return f"{statistics.median(counts):g} ({min(counts)}-{max(counts)})"


def order(folder: Path) -> Iterator[Row]:
    """The peer is step order, in which the runs take turns."""
    ours = []
    in_step_order = []
    for sweep in trained_sweeps():
        good = sweep.good_checkpoints()
        with new_project(folder) as project:
            ours.append(_first_good(_order_of_scoring(project, sweep), good))
        steps = [(run, step) for step in range(1, CHECKPOINTS + 1) for run in range(len(sweep.runs))]
        in_step_order.append(_first_good(steps, good))
    yield Row(
        "evaluations until a sweep has one within a standard error of its best, against step order",
        _summary(ours),
        _summary(in_step_order),
        f"{statistics.median(in_step_order) / statistics.median(ours):.0f}x as soon",
        "12, and at worst 40",
        statistics.median(ours) <= 12 and max(ours) <= 40,
    )


def freshness(folder: Path) -> Iterator[Row]:
    """The age is the time since the newest scored checkpoint was saved, and is taken at every save."""
    with new_project(folder) as project:
        project.toy_config()
        project.save(0)
        project.start()
        await_done(project, 1)
        saved_at = {0: time.time()}
        for step in range(1, _FAST_SAVES + 1):
            project.save(step, do=f"time.sleep({_EVALUATION_SECONDS})")
            saved_at[step] = time.time()
            time.sleep(_EVALUATION_SECONDS / 10)
        rows = project.rows("SELECT step, finished_at FROM evaluations WHERE state = 'done' ORDER BY finished_at")
    finished = [(step, epoch_seconds(at)) for step, at in rows]
    each = statistics.median(np.diff([at for _, at in finished[1:]]))
    ages = [(now - saved_at[max(step for step, at in finished if at <= now)]) / each for now in saved_at.values()]
    yield Row(
        "age of the newest score, beside a run that saves ten times as fast as we score",
        f"{statistics.median(ages):.1f} evaluations' time",
        "",
        f"at most {max(ages):.1f}",
        "at most 3",
        max(ages) <= 3,
    )
