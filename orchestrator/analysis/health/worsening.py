"""Tells whether a run's scores have fallen for longer and further than its own noise explains."""

import math
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

# A fall counts once this many scores in a row lie below the bar, after at least `_LEVEL_WIDTH` others.
_FALL_LENGTH = 4
# A run's level is the median of this many scores in a row, so that one lucky score sets no level.
_LEVEL_WIDTH = 3
_NOISES = 3.5
# A fall that is no deeper than an earlier dip counts once it is this long.
_LONG_FALL_LENGTH = 10
# However smooth the run, a fall must be this large: a loss by this factor, and another score by this share of itself.
_LEAST_FACTOR_OF_A_LOSS = 1.25
_LEAST_SHARE_OF_A_SCORE = 0.05
_LEAST_FALL_OF_A_SHARE = 0.02
# Agents often lose much of what they have gained and then win it back, so rewards must lose this share of their gain.
_LEAST_SHARE_OF_REWARDS_GAIN = 0.7
# For independent normal noise, the median size of a second difference is this many deviations.
_SECOND_DIFFERENCE_SCALE = 0.6745 * math.sqrt(6)


class Fall(NamedTuple):
    """A fall that lasts to the end of a run's scores. Both fields are indices of those scores."""

    best: int
    first_bad: int


def _jitter(merits: Sequence[float]) -> float:
    """Returns the noise from one score to the next. A steady rise or fall adds nothing to it."""
    bends = [abs(a - 2 * b + c) for a, b, c in zip(merits, merits[1:], merits[2:], strict=False)]
    return median(bends) / _SECOND_DIFFERENCE_SCALE


def _deepest_dip(merits: Sequence[float]) -> float:
    """Returns how far the run has ever lain below its level for two scores in a row, and then come back from."""
    deepest = 0.0
    level = -math.inf
    best_later = list(merits)
    for index in range(len(merits) - 2, -1, -1):
        best_later[index] = max(merits[index], best_later[index + 1])
    for index in range(1, len(merits) - 2):
        level = max(level, merits[index - 1])
        low = max(merits[index], merits[index + 1])
        deepest = max(deepest, min(level, best_later[index + 2]) - low)
    return deepest


def find_fall(values: Sequence[float], mode: str, *, is_reward: bool, is_standing: bool = False) -> Fall | None:
    """Returns the fall at the end of these finite scores, if there is one.

    A fall that `is_standing` lasts until the run has come half the way back, so that its alert does not flicker.
    """
    if len(values) < _LEVEL_WIDTH + _FALL_LENGTH:
        return None
    # A loss wavers in proportion to its size.
    is_loss = mode == "min" and min(values) > 0
    if is_loss:
        merits = [-math.log(value) for value in values]
    else:
        merits = [value if mode == "max" else -value for value in values]
    before = merits[:-_FALL_LENGTH]
    level = max(median(before[start : start + _LEVEL_WIDTH]) for start in range(len(before) - _LEVEL_WIDTH + 1))
    if is_loss:
        least = math.log(_LEAST_FACTOR_OF_A_LOSS)
    elif is_reward:
        least = max(_LEAST_SHARE_OF_REWARDS_GAIN * (level - min(before)), _LEAST_SHARE_OF_A_SCORE * abs(level))
    else:
        least = _LEAST_SHARE_OF_A_SCORE * max(abs(level), level - merits[0])
        if all(0 <= value <= 1 for value in values):
            least = max(least, _LEAST_FALL_OF_A_SHARE)
    large = max(least, _NOISES * _jitter(merits))
    is_deep = max(merits[-_FALL_LENGTH:]) < level - max(large, _deepest_dip(merits))
    is_long = max(merits[-_LONG_FALL_LENGTH:]) < level - large
    is_still_down = is_standing and median(merits[-_LEVEL_WIDTH:]) < level - large / 2
    if not (is_deep or is_long or is_still_down):
        return None
    last_good = max(index for index, merit in enumerate(merits[:-2]) if merit >= level - large / 2)
    return Fall(before.index(max(before)), last_good + 1)
