"""Says which copies tell least of their runs, so that those which are kept cover each run evenly."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple


class Survivor(NamedTuple):
    """A checkpoint that has a score or a pin, at its place in its run."""

    place: float
    # The key of its pin, if that may be deleted.
    key: str | None


def places_in_run(saves: Sequence[tuple[int | None, float]]) -> list[float]:
    """Returns how far along its run each save lies, from 0 to 1, given their steps and times from the oldest on.

    Steps measure that where every save has one and they rise. Otherwise times do.
    """
    steps = [step for step, _ in saves if step is not None]
    do_steps_rise = len(steps) == len(saves) and all(earlier <= later for earlier, later in pairwise(steps))
    values: Sequence[float] = steps if do_steps_rise else [modified for _, modified in saves]
    first = min(values, default=0)
    span = max(values, default=0) - first
    return [(value - first) / span if span else 0.0 for value in values]


def _gap_without(survivors: Sequence[Survivor], index: int) -> float:
    """Returns the gap that a survivor would leave. At a run's ends a gap counts double, having only one neighbour."""
    if len(survivors) == 1:
        return math.inf
    if index == 0:
        return 2 * survivors[1].place
    if index == len(survivors) - 1:
        return 2 * (1 - survivors[-2].place)
    return survivors[index + 1].place - survivors[index - 1].place


def least_telling_first(runs: Iterable[Iterable[Survivor]]) -> Iterator[tuple[str, float]]:
    """Yields the pins of these runs in the order in which to lose them, each with the gap that it then leaves."""
    remaining = [sorted(survivors, key=lambda survivor: survivor.place) for survivors in runs]
    while True:
        gaps = (
            (_gap_without(survivors, index), run, index)
            for run, survivors in enumerate(remaining)
            for index, survivor in enumerate(survivors)
            if survivor.key
        )
        if (least := min(gaps, default=None)) is None:
            return
        gap, run, index = least
        yield str(remaining[run].pop(index).key), gap


def worth_of(place: float, surviving: Sequence[float]) -> float:
    """Returns the gap that a pin at this place would be worth leaving elsewhere. `surviving` has sorted places."""
    index = bisect_left(surviving, place)
    distance = min((abs(place - other) for other in surviving[max(0, index - 1) : index + 1]), default=math.inf)
    # Beyond the last survivor, later saves will close the gap from the other side.
    return distance if index == len(surviving) else 2 * distance
