"""Reads a metric's curves across runs: ours, and those that the trainers logged."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from orchestrator.core.errors import OrchestratorError, did_you_mean, short_list
from orchestrator.core.formatting import natural_order
from orchestrator.store.connection.reader import Reader
from orchestrator.store.read import jobs, report, trainer_logs

_MOST_LOGGED_POINTS = 2_000


@dataclass
class Curve:
    """A metric's values by step, for one run, job and set."""

    run: str
    job: str
    dataset: str
    points: list[tuple[float, float]]


def _is_chosen(name: str, glob: str | None) -> bool:
    return glob is None or glob == name or fnmatchcase(name, glob)


def read_curves(
    db: Reader,
    metric: str,
    *,
    job: str | None = None,
    run: str | None = None,
    dataset: str | None = None,
) -> list[Curve]:
    """Returns a metric's curves. `run` may be a glob.

    Checkpoints without a step are numbered in order, or left out if others in their curve have one.
    """
    curves: dict[tuple[str, str, str], Curve] = {}
    with_steps = set()
    for point in report.points(db, metric, job, dataset):
        if not _is_chosen(point.run, run):
            continue
        key = point.run, point.job, point.dataset
        points = curves.setdefault(key, Curve(*key, [])).points
        if point.step is not None:
            with_steps.add(key)
            points.append((point.step, point.value))
        elif key not in with_steps:
            points.append((len(points), point.value))
    return sorted(curves.values(), key=lambda curve: natural_order(curve.run))


def _curve_labels(curves: list[Curve]) -> list[str]:
    """Returns a label for each curve: its run, with its job and its set where those differ between the curves."""
    parts = ["run"]
    for part in ("job", "dataset"):
        if len({getattr(curve, part) for curve in curves}) > 1:
            parts.append(part)
    return [" · ".join(getattr(curve, part) for part in parts) for curve in curves]


@dataclass
class Chart:
    """The lines of one plot, by label."""

    lines: dict[str, list[tuple[float, float]]]
    unit: str = "step"
    # The trainers' curves that count epochs, and cannot be drawn beside lines that count steps.
    left_out: list[str] = field(default_factory=list)


def _unknown_metric_error(db: Reader, metric: str, runs: Iterable[str]) -> OrchestratorError:
    known = report.latest_metrics(db)
    known += sorted({curve.label for run in runs for curve in trainer_logs.names_of(db, run)} - set(known))
    hint = did_you_mean(metric, set(known) - {metric})
    if not hint:
        hint = f"; the metrics are {short_list(known, 20) or 'none so far'}"
    return OrchestratorError(f"no result matches for the metric {metric!r}{hint}")


def read_chart(db: Reader, metrics: list[str], *, job: str | None, run: str | None, dataset: str | None) -> Chart:
    """Returns our curves and the trainers' that have these names. Raises OrchestratorError if a name has none."""
    names = [job] if job else jobs.job_names(db)
    tracks = [track for name in names for track in jobs.current_tracks(db, job=name) if _is_chosen(track.run, run)]
    # Any of a run's tracks tells where its checkpoints lie.
    track_ids = {track.run: track.id for track in sorted(tracks, key=lambda track: natural_order(track.run))}
    by_unit: dict[str, dict[str, list[tuple[float, float]]]] = {"step": {}, "epoch": {}}
    for metric in metrics:
        curves = read_curves(db, metric, job=job, run=run, dataset=dataset)
        suffix = f" · {metric}" if len(metrics) > 1 else ""
        for label, curve in zip(_curve_labels(curves), curves, strict=True):
            by_unit["step"][label + suffix] = curve.points
        is_known = bool(curves)
        for name, track_id in ({} if dataset else track_ids).items():
            for logged in trainer_logs.drawn_curves(db, name, track_id, {metric}, _MOST_LOGGED_POINTS):
                by_unit[logged.unit][f"{name} · the trainer's {logged.label}"] = logged.points
                is_known = True
        if not is_known:
            raise _unknown_metric_error(db, metric, track_ids)
    if by_unit["step"]:
        return Chart(by_unit["step"], left_out=list(by_unit["epoch"]))
    return Chart(by_unit["epoch"], "epoch")
