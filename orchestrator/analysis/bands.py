"""Joins the curves of a setting's seeds into one curve with a band."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

Points = Sequence[tuple[float, float]]
_MOST_STEPS = 500


class BandPoint(NamedTuple):
    """The mean, the lowest and the highest of the runs that have a finite score at a step, and how many those are."""

    step: float
    mean: float
    low: float
    high: float
    runs: int


def band_of(curves: Sequence[Points]) -> list[BandPoint]:
    """Returns a point for each step that any of the curves has.

    Seeds may be scored at different steps, so each curve counts as straight between its own points.
    """
    curves = [sorted(points) for points in curves if points]
    steps = sorted({step for points in curves for step, _ in points})
    stride = math.ceil(len(steps) / _MOST_STEPS) or 1
    steps = steps[::-stride][::-1]
    by_curve = [np.interp(steps, each[:, 0], each[:, 1], np.nan, np.nan) for each in map(np.array, curves)]
    band = []
    for step, values in zip(steps, np.transpose(by_curve), strict=True):
        finite = values[np.isfinite(values)]
        figures = (finite.mean(), finite.min(), finite.max()) if finite.size else (math.nan,) * 3
        mean, low, high = map(float, figures)
        band.append(BandPoint(step, mean, low, high, finite.size))
    return band
