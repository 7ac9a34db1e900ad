"""Reads a metric's curves across runs: ours, and those that the trainers logged."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import NamedTuple

from orchestrator.analysis.bands import BandPoint, band_of
from orchestrator.analysis.settings import Setting
from orchestrator.core.errors import OrchestratorError, did_you_mean, short_list
from orchestrator.core.formatting import counted, natural_order
from orchestrator.reports.study import settings_of
from orchestrator.store.connection.reader import Reader
from orchestrator.store.read import jobs, report, trainer_logs

ABOUT_BANDS = "the mean, and the lowest to the highest run"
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


class _Line(NamedTuple):
    """One run's curve, with the end of its label, which says what it is of."""

    run: str
    job: str
    suffix: str
    unit: str
    points: list[tuple[float, float]]


@dataclass
class Chart:
    """The lines of one plot, by label."""

    lines: dict[str, list[tuple[float, float]]]
    unit: str = "step"
    # The trainers' curves that count epochs, and cannot be drawn beside lines that count steps.
    left_out: list[str] = field(default_factory=list)
    # For each line that is the mean of a setting's runs, the band around it.
    bands: dict[str, list[BandPoint]] = field(default_factory=dict)


def setting_bands(settings: list[Setting], by_run: dict[str, list[tuple[float, float]]]) -> dict[str, list[BandPoint]]:
    """Returns the band of each setting that has curves, under a label that says how many of its runs have one."""
    bands = {}
    for setting in settings:
        curves = [by_run[run] for run in setting.runs if by_run.get(run)]
        curves = [points for points in curves if any(math.isfinite(value) for _, value in points)] or curves
        if curves:
            of_all = "" if len(curves) == len(setting.runs) else f"{len(curves)} of "
            bands[f"{setting.name} ({of_all}{counted(len(setting.runs), 'run')})"] = band_of(curves)
    return bands


def edges_of(band: list[BandPoint]) -> tuple[tuple[tuple[float, float], ...], tuple[tuple[float, float], ...]]:
    """Returns the lower and the upper edge of a band, as a terminal's chart takes them."""
    return tuple((point.step, point.low) for point in band), tuple((point.step, point.high) for point in band)


def mean_line(band: list[BandPoint]) -> list[tuple[float, float]]:
    return [(point.step, point.mean) for point in band]


def _unknown_metric_error(db: Reader, metric: str, runs: Iterable[str]) -> OrchestratorError:
    known = report.latest_metrics(db)
    known += sorted({curve.label for run in runs for curve in trainer_logs.names_of(db, run)} - set(known))
    hint = did_you_mean(metric, set(known) - {metric})
    if not hint:
        hint = f"; the metrics are {short_list(known, 20) or 'none so far'}"
    return OrchestratorError(f"no result matches for the metric {metric!r}{hint}")


def _read_lines(db: Reader, metrics: list[str], job: str | None, run: str | None, dataset: str | None) -> list[_Line]:
    """Returns our curves and the trainers' that have these names. Raises OrchestratorError if a name has none."""
    names = [job] if job else jobs.job_names(db)
    tracks = [track for name in names for track in jobs.current_tracks(db, job=name) if _is_chosen(track.run, run)]
    # Any of a run's tracks tells where its checkpoints lie.
    by_run = {track.run: track for track in sorted(tracks, key=lambda track: natural_order(track.run))}
    lines = []
    for metric in metrics:
        curves = read_curves(db, metric, job=job, run=run, dataset=dataset)
        suffix = f" · {metric}" if len(metrics) > 1 else ""
        found = [
            _Line(curve.run, curve.job, label.removeprefix(curve.run) + suffix, "step", curve.points)
            for label, curve in zip(_curve_labels(curves), curves, strict=True)
        ]
        for name, track in ({} if dataset else by_run).items():
            for logged in trainer_logs.drawn_curves(db, name, track.id, {metric}, _MOST_LOGGED_POINTS):
                found.append(_Line(name, track.job, f" · the trainer's {logged.label}", logged.unit, logged.points))
        if not found:
            raise _unknown_metric_error(db, metric, by_run)
        lines += found
    return lines


def _bands_of(db: Reader, lines: list[_Line]) -> dict[str, list[BandPoint]]:
    """Joins the lines of each setting's runs, and returns the bands by label."""
    alike: dict[tuple[str, str], dict[str, list[tuple[float, float]]]] = defaultdict(dict)
    for line in lines:
        alike[line.job, line.suffix][line.run] = line.points
    bands = {}
    for (job, suffix), by_run in alike.items():
        for label, band in setting_bands(settings_of(db, job).settings, by_run).items():
            bands[label + suffix] = band
    return bands


def read_chart(
    db: Reader, metrics: list[str], *, job: str | None, run: str | None, dataset: str | None, by_setting: bool = False
) -> Chart:
    """Returns a line for each run's curve of these names, or a line and a band for each setting's."""
    lines = _read_lines(db, metrics, job, run, dataset)
    unit = "step" if any(line.unit == "step" for line in lines) else "epoch"
    drawn = [line for line in lines if line.unit == unit]
    left_out = [line.run + line.suffix for line in lines if line.unit != unit]
    if not by_setting:
        return Chart({line.run + line.suffix: line.points for line in drawn}, unit, left_out)
    bands = _bands_of(db, drawn)
    return Chart({label: mean_line(band) for label, band in bands.items()}, unit, left_out, bands)
