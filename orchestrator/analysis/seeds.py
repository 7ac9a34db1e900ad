"""Statistics across the seeds of settings. Each run gives one score, and the runs are independent of each other.

SciPy is imported only where there are several seeds, so a daemon without a study does without it.
"""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

_ALPHA = 0.05


class Spread(NamedTuple):
    """The mean of some runs' scores, with their standard deviation and Student's interval where there are several."""

    mean: float
    std: float | None = None
    low: float | None = None
    high: float | None = None


class Welch(NamedTuple):
    """The difference of two settings' means, with Welch's 95% interval and test."""

    difference: float
    low: float
    high: float
    p: float
    # The difference in standard errors, and its degrees of freedom.
    t: float
    freedom: float


def _margin(error: float, freedom: float) -> float:
    from scipy.special import stdtrit

    return error * float(stdtrit(freedom, 1 - _ALPHA / 2))


def spread_of(scores: Sequence[float]) -> Spread:
    mean = statistics.mean(scores)
    if len(scores) < 2:
        return Spread(mean)
    std = statistics.stdev(scores)
    margin = _margin(std / math.sqrt(len(scores)), len(scores) - 1)
    return Spread(mean, std, mean - margin, mean + margin)


def welch(first: Sequence[float], second: Sequence[float]) -> Welch | None:
    """Tests the first mean minus the second. Returns None unless each has several scores."""
    if min(len(first), len(second)) < 2:
        return None
    from scipy.special import stdtr

    difference = statistics.mean(first) - statistics.mean(second)
    errors = [statistics.stdev(scores) / math.sqrt(len(scores)) for scores in (first, second)]
    error = math.hypot(*errors)
    if error == 0:
        t = math.copysign(math.inf, difference) if difference else 0.0
        return Welch(difference, difference, difference, 0.0 if difference else 1.0, t, math.inf)
    shares = [(each / error) ** 2 for each in errors]
    freedom = 1 / (shares[0] ** 2 / (len(first) - 1) + shares[1] ** 2 / (len(second) - 1))
    margin = _margin(error, freedom)
    t = difference / error
    return Welch(difference, difference - margin, difference + margin, 2 * float(stdtr(freedom, -abs(t))), t, freedom)


def is_tied(first: Sequence[float], other: Sequence[float], settings: int) -> bool | None:
    """Returns whether luck explains the gap between the first of so many settings and another, or None without a test.

    This is Games and Howell's test, which lets each setting have its own spread.
    """
    test = welch(first, other)
    if test is None:
        return None
    # Its p lies between Welch's and Bonferroni's, which usually settle the matter, and far more quickly.
    if test.p >= _ALPHA:
        return True
    if test.p * math.comb(settings, 2) < _ALPHA:
        return False
    from scipy.stats import studentized_range

    return bool(studentized_range.sf(abs(test.t) * math.sqrt(2), settings, test.freedom) >= _ALPHA)


def interquartile_mean(scores: Sequence[float]) -> float:
    """Returns the mean of what is left without the lowest and the highest quarter, each rounded down."""
    quarter = len(scores) // 4
    return statistics.mean(sorted(scores)[quarter : len(scores) - quarter])


def chance_of_beating(first: Sequence[float], second: Sequence[float]) -> float:
    """Returns how often a run of the first setting has a higher score than one of the second. A draw counts half."""
    return statistics.fmean(0.5 if a == b else a > b for a in first for b in second)
