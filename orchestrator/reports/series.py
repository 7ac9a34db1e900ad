"""Reads a metric's curves across runs."""

from dataclasses import dataclass
from fnmatch import fnmatchcase

from orchestrator.core.errors import OrchestratorError, did_you_mean, short_list
from orchestrator.store.connection.reader import Reader
from orchestrator.store.read import report


@dataclass
class Curve:
    """A metric's values by step, for one run, job and set."""

    run: str
    job: str
    dataset: str
    points: list[tuple[float, float]]


def read_curves(
    db: Reader,
    metric: str,
    *,
    job: str | None = None,
    run: str | None = None,
    dataset: str | None = None,
) -> list[Curve]:
    """Returns a metric's curves. `run` may be a glob. Raises OrchestratorError if nothing matches.

    Checkpoints without a step are numbered in order, or left out if others in their curve have one.
    """
    curves: dict[tuple[str, str, str], Curve] = {}
    with_steps = set()
    for point in report.points(db, metric, job, dataset):
        if run is not None and run != point.run and not fnmatchcase(point.run, run):
            continue
        key = point.run, point.job, point.dataset
        points = curves.setdefault(key, Curve(*key, [])).points
        if point.step is not None:
            with_steps.add(key)
            points.append((point.step, point.value))
        elif key not in with_steps:
            points.append((len(points), point.value))
    if not curves:
        known = report.latest_metrics(db)
        hint = did_you_mean(metric, set(known) - {metric})
        if not hint:
            hint = f"; the metrics are {short_list(known, 20) or 'none so far'}"
        raise OrchestratorError(f"no result matches for the metric {metric!r}{hint}")
    return list(curves.values())


def curve_labels(curves: list[Curve]) -> list[str]:
    """Returns a label for each curve: its run, with its job and its set where those differ between the curves."""
    parts = ["run"]
    for part in ("job", "dataset"):
        if len({getattr(curve, part) for curve in curves}) > 1:
            parts.append(part)
    return [" · ".join(getattr(curve, part) for part in parts) for curve in curves]
