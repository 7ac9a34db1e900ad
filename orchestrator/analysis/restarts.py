"""Tells that a run has started again from its times and scores alone, where its names and steps do not show it."""

import math
from collections.abc import Iterable, Mapping
from itertools import pairwise
from statistics import median_low

from orchestrator.analysis.history import Save

# No trainer starts again more quickly, and a pause is long once it is this many times the run's usual one.
_LEAST_PAUSE_SECONDS = 5.0
_LONG_PAUSE = 2.0
# A fall is large if it gives up this share of what the run had gained, or of its best score.
_SHARE_OF_GAIN, _SHARE_OF_SCORE = 1 / 3, 0.1
# A run that has gained next to nothing wavers by more than that.
_LEAST_SHARE_OF_SCORE = 0.02


def _usual_pause(saves: list[Save]) -> float:
    """The files of one save, such as `last` and a numbered one, count as one."""
    by_series: dict[str, list[float]] = {}
    for save in saves:
        by_series.setdefault(save.series, []).append(save.modified)
    pauses = [later - earlier for times in by_series.values() for earlier, later in pairwise(times)]
    # Where every name is unlike the others, there are no series.
    pauses = pauses or [later.modified - earlier.modified for earlier, later in pairwise(saves)]
    return median_low(pauses) if pauses else math.inf


def _is_large_fall(best: float, worst: float, merit: float) -> bool:
    large = min((best - worst) * _SHARE_OF_GAIN, abs(best) * _SHARE_OF_SCORE)
    return best - merit > max(large, abs(best) * _LEAST_SHARE_OF_SCORE)


def last_restart(line: Iterable[Save], merits: Mapping[int, float]) -> float:
    """Returns the time of the first save after the last long pause that a large fall followed, or else -inf.

    `merits` has the scores so far, by id, turned so that higher is better. Taking a pause for a restart only puts an
    early stop off, so the bounds are generous.
    """
    saves = sorted(line, key=lambda save: save.modified)
    long_pause = max(_LEAST_PAUSE_SECONDS, _LONG_PAUSE * _usual_pause(saves))
    began, best, worst = -math.inf, -math.inf, math.inf
    resumed_at = previous = None
    for save in saves:
        if previous is not None and save.modified - previous.modified > long_pause:
            resumed_at = save.modified
        previous = save
        if (merit := merits.get(save.id)) is None:
            continue
        if resumed_at is not None and math.isfinite(best) and _is_large_fall(best, worst, merit):
            began, best, worst = resumed_at, -math.inf, math.inf
        resumed_at = None
        if math.isfinite(merit):
            best, worst = max(best, merit), min(worst, merit)
    return began
