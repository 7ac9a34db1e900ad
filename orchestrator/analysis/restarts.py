"""Tells that a run has started again from its times and scores alone, where its names and steps do not show it."""

import math
from collections.abc import Iterable, Mapping
from itertools import pairwise
from statistics import median_low

from orchestrator.analysis.history import Save

# No trainer starts again more quickly.
_LEAST_PAUSE_SECONDS = 5.0
# A pause is long once it is twice the run's usual one, or this much longer.
_DOWNTIME_SECONDS = 300.0
# A trainer that starts again may first save what it has loaded, so the fall may come this many scores after the pause.
_SCORES_TO_FALL_IN = 2
# A fall is large if it gives up this share of what the run had gained, or of its best score.
_SHARE_OF_GAIN = 1 / 3
_SHARE_OF_SCORE = 0.1
# A run that has gained next to nothing wavers by more than that.
_LEAST_SHARE_OF_SCORE = 0.02


def usual_pause(saves: list[Save]) -> float:
    """Returns the median seconds between saves, or infinity if there are too few.

    It measures within each series, so that the files of one save, such as `last` and a numbered one, count as one.
    """
    by_series: dict[str, list[float]] = {}
    for save in saves:
        by_series.setdefault(save.series, []).append(save.modified)
    pauses = []
    for times in by_series.values():
        pauses += [later - earlier for earlier, later in pairwise(times)]
    if not pauses:
        # Where every name is unlike the others, there are no series.
        pauses = [later.modified - earlier.modified for earlier, later in pairwise(saves)]
    return median_low(pauses) if pauses else math.inf


def _is_large_fall(best: float, worst: float, last: float, merit: float) -> bool:
    """Returns whether `merit` lies far below the run's best, and is not close to the score before it."""
    large = min((best - worst) * _SHARE_OF_GAIN, abs(best) * _SHARE_OF_SCORE)
    large = max(large, abs(best) * _LEAST_SHARE_OF_SCORE)
    # A run that lay far below its best already, and stays where it was, has only gone on.
    stays_where_it_was = abs(merit - last) <= large / 2
    return best - merit > large and not stays_where_it_was


def last_restart(line: Iterable[Save], merits: Mapping[int, float]) -> float:
    """Returns the time of the last save that fell far soon after a long pause, or else -inf.

    `merits` has the scores so far, by id, turned so that higher is better. Taking a pause for a restart only puts an
    early stop off, so the bounds are generous.
    """
    saves = sorted(line, key=lambda save: save.modified)
    usual = usual_pause(saves)
    long_pause = max(_LEAST_PAUSE_SECONDS, usual + min(usual, _DOWNTIME_SECONDS))
    began = -math.inf
    best = -math.inf
    worst = math.inf
    last = math.nan
    previous = None
    scores_left = 0
    for save in saves:
        if previous is not None and save.modified - previous.modified > long_pause:
            scores_left = _SCORES_TO_FALL_IN
        previous = save
        merit = merits.get(save.id)
        if merit is None:
            continue
        if scores_left > 0 and math.isfinite(best) and _is_large_fall(best, worst, last, merit):
            began = save.modified
            best = -math.inf
            worst = math.inf
            scores_left = 0
        scores_left -= 1
        last = merit
        if math.isfinite(merit):
            best = max(best, merit)
            worst = min(worst, merit)
    return began
