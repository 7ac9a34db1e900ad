"""Holds what is known of a run's scores, and finds the waiting checkpoints that would add most to it."""

import math
from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from operator import attrgetter
from typing import NamedTuple

from orchestrator.config.ranking import Ranking
from orchestrator.store.write.queue import Order

by_order = attrgetter("order")


class Point(NamedTuple):
    """A checkpoint that has been scored, or is being scored."""

    order: Order
    step: int | None
    # Its score on a scale where more is better. A score that is missing or not finite is the worst.
    merit: float = -math.inf


def merit_of(value: float | None, ranking: Ranking | None) -> float:
    """Returns a point's merit, given its score for the metric that ranks its job."""
    if ranking is None or value is None or not math.isfinite(value):
        return -math.inf
    return ranking.merit(value)


class Gap(NamedTuple):
    """The waiting checkpoints between two points, as a range of places in their list."""

    start: int
    end: int
    # The merit of the better of the two points.
    merit: float

    @property
    def width(self) -> int:
        return self.end - self.start

    @property
    def middle(self) -> int:
        return (self.start + self.end - 1) // 2


class Curve:
    """A track's scored checkpoints in order. The stored ones are read only when a backlog calls for them."""

    def __init__(self, read_stored: Callable[[], Iterable[Point]] = tuple) -> None:
        self._read_stored = read_stored
        self.forget()

    def forget(self) -> None:
        """Frees the points. All of them must be in the database by now."""
        self._points: list[Point] = []
        self._best_merit = -math.inf
        self._is_whole = False

    def add(self, point: Point) -> None:
        insort(self._points, point, key=by_order)
        self._best_merit = max(self._best_merit, point.merit)

    def _make_whole(self) -> None:
        if not self._is_whole:
            # The last result is known here before it is stored, so it may be in both.
            distinct = {point.order: point for point in (*self._read_stored(), *self._points)}
            self._points = sorted(distinct.values(), key=by_order)
            self._best_merit = max((point.merit for point in self._points), default=-math.inf)
            self._is_whole = True

    @property
    def best_merit(self) -> float:
        self._make_whole()
        return self._best_merit

    def around(self, first: Order, last: Order) -> list[Point]:
        """Returns the points between two checkpoints, and the nearest one on either side."""
        self._make_whole()
        start = bisect_left(self._points, first, key=by_order)
        end = bisect_right(self._points, last, key=by_order)
        return self._points[max(0, start - 1) : end + 1]


def gaps_between(points: Sequence[Point], waiting: Sequence[Order]) -> Iterator[Gap]:
    """Yields the stretches into which the points cut the waiting checkpoints. Both are sorted."""
    cuts = [(bisect_left(waiting, point.order), point.merit) for point in points]
    edges = [(0, -math.inf), *cuts, (len(waiting), -math.inf)]
    for (start, merit_before), (end, merit_after) in pairwise(edges):
        if end > start:
            yield Gap(start, end, max(merit_before, merit_after))
