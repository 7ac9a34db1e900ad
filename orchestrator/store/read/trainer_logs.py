"""Reads the curves that trainers have logged. Each query reads a bounded number of points."""

import math
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import NamedTuple

from orchestrator.analysis.trainer_curves import LoggedPoint, Place, TrainerCurve, by_step
from orchestrator.checkpoints.steps import epoch_in_name
from orchestrator.store.connection.reader import Reader
from orchestrator.store.fragments import CURRENT_VERSION, EVALUATIONS, FORMAT, NEWEST_FIRST, ON_THE_LINE

_CURVES = "_trainer_curves c JOIN _trainer_logs l ON l.id = c.trainer_log_id JOIN _runs r ON r.id = l.run_id"
_PLACES = 20


class DrawnCurve(NamedTuple):
    """A trainer's curve as it is drawn. Its unit is "step" where the steps are certain, and otherwise "epoch"."""

    label: str
    unit: str
    points: list[tuple[float, float]]


def _points(db: Reader, curve_id: int, logged: int, stride: int, most: int) -> list[LoggedPoint]:
    """Returns about `most` evenly spaced points of a curve, with its newest."""
    spacing = stride * math.ceil(logged / stride / most)
    places = ",".join(map(str, [*range(0, logged, spacing), logged - 1]))
    query = f"""SELECT step, epoch, value FROM _trainer_points WHERE trainer_curve_id = ? AND place IN ({places})
        ORDER BY place"""
    return [
        LoggedPoint(step, epoch, math.nan if value is None else value)
        for step, epoch, value in db.rows(query, curve_id)
    ]


def names_of(db: Reader, run: str) -> list[TrainerCurve]:
    """Returns the run's curves without their points, the losses first."""
    query = f"SELECT c.metric, l.source FROM {_CURVES} WHERE r.name = ? ORDER BY c.metric NOT LIKE '%loss%', l.id, c.id"
    return [TrainerCurve(metric, source, []) for metric, source in db.rows(query, run)]


def curves_of(db: Reader, run: str, is_wanted: Callable[[TrainerCurve], bool], most_points: int) -> list[TrainerCurve]:
    """Returns the run's curves that are wanted, which is asked before their points are read.

    A trainer that starts again writes another event file into the same folder, which takes the curve over from its
    first step.
    """
    query = (
        f"SELECT c.id, c.metric, l.source, c.logged, c.stride FROM {_CURVES} WHERE r.name = ? ORDER BY l.source, c.id"
    )
    curves: dict[tuple[str, str], TrainerCurve] = {}
    for curve_id, metric, source, logged, stride in db.rows(query, run):
        curve = TrainerCurve(metric, source, [])
        if is_wanted(curve):
            key = metric, source.partition("events.out.tfevents.")[0]
            points = _points(db, curve_id, logged, stride, most_points)
            earlier = [point for point in curves.get(key, curve).points if (point.step or 0) < (points[0].step or 0)]
            curves[key] = replace(curve, points=earlier + points)
    return list(curves.values())


def plan_and_time(db: Reader, run: str) -> tuple[int | None, float]:
    """Returns the step at which the run's logs say that it is to end, and when they were last written."""
    query = """SELECT max(planned_step), coalesce(max(modified), 0) FROM _trainer_logs l
        JOIN _runs r ON r.id = l.run_id WHERE r.name = ?"""
    planned_step, modified = db.rows(query, run)[0]
    return planned_step, modified


def places_of(db: Reader, track_id: int, most: int = _PLACES) -> dict[int, Place]:
    """Returns where the track's newest scored checkpoints lie, by evaluation id and with the oldest first."""
    query = f"""SELECT e.id, e.step, c.name, {FORMAT} FROM {EVALUATIONS} {CURRENT_VERSION}
        WHERE e.track_id = ? AND e.state = 'done' AND e.repeat = 0 AND {ON_THE_LINE} ORDER BY {NEWEST_FIRST} LIMIT ?"""
    rows = reversed(db.rows(query, track_id, most))
    return {id_: Place(step, epoch_in_name(name), format_name) for id_, step, name, format_name in rows}


def drawn_curves(db: Reader, run: str, track_id: int, names: Collection[str], most_points: int) -> list[DrawnCurve]:
    """Returns the run's curves that have these names or labels. Where several logs have one label, it names its log."""
    curves = curves_of(db, run, lambda curve: curve.metric in names or curve.label in names, most_points)
    places = list(places_of(db, track_id).values()) if any(curve.counts_epochs for curve in curves) else []
    labels = [curve.label for curve in curves]
    drawn = []
    for curve in curves:
        label = curve.label
        if labels.count(label) > 1:
            label += f" in {curve.source.partition('/events.out.tfevents.')[0]}"
        if points := by_step(curve, places):
            drawn.append(DrawnCurve(label, "step", points))
        elif points := curve.along("epoch"):
            drawn.append(DrawnCurve(label, "epoch", points))
    return drawn
