"""A metric's curves, across runs."""

from dataclasses import dataclass
from fnmatch import fnmatchcase

from orchestrator.core.errors import OrchestratorError, did_you_mean, short_list
from orchestrator.store.connection.reader import Reader
from orchestrator.store.read import report


@dataclass
class Curve:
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
    """By step; checkpoints without one are numbered in order, unless others have one. `run` may be a glob."""
    curves: dict[tuple[str, str, str], Curve] = {}
    stepped = set()
    for point in report.points(db, metric, job, dataset):
        if run is None or run == point.run or fnmatchcase(point.run, run):
            key = point.run, point.job, point.dataset
            points = curves.setdefault(key, Curve(*key, [])).points
            if point.step is not None:
                stepped.add(key)
            elif key in stepped:
                continue
            points.append((len(points) if point.step is None else point.step, point.value))
    if not curves:
        known = report.latest_metrics(db)
        hint = (
            did_you_mean(metric, set(known) - {metric}) or f"; the metrics are {short_list(known, 20) or 'none so far'}"
        )
        raise OrchestratorError(f"no result matches for the metric {metric!r}{hint}")
    return list(curves.values())


def labels(curves: list[Curve]) -> list[str]:
    """The run, and whatever else tells the curves apart."""
    parts = ["run", *(part for part in ("job", "dataset") if len({getattr(curve, part) for curve in curves}) > 1)]
    return [" · ".join(getattr(curve, part) for part in parts) for curve in curves]
