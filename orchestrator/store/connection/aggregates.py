"""The aggregates that `query` adds to SQLite's. Like SQLite's own, they leave out NULL."""

import math
import sqlite3
from typing import Any

NAMES = "stdev(X), median(X) and percentile(X, P)"


class _Numbers:
    """Collects a group's values. SQLite fails the query if a method raises."""

    def __init__(self) -> None:
        self.values: list[float] = []

    def step(self, value: Any) -> None:
        if isinstance(value, str | bytes):
            raise TypeError("it is not a number")
        if value is not None:
            self.values.append(value)


class _Stdev(_Numbers):
    def finalize(self) -> float | None:
        import statistics

        if len(self.values) < 2 or not all(map(math.isfinite, self.values)):
            return None
        return statistics.stdev(self.values)


class _Percentile(_Numbers):
    percent = 50.0

    def step(self, value: Any, percent: float = 50.0) -> None:
        if not 0 <= percent <= 100:
            raise ValueError("it is not a percentage")
        self.percent = percent
        super().step(value)

    def finalize(self) -> float | None:
        if not self.values:
            return None
        # NumPy's would give NaN beside an infinity, even at a rank that is whole.
        ordered = sorted(self.values)
        rank = (len(ordered) - 1) * self.percent / 100
        lower = ordered[math.floor(rank)]
        upper = ordered[math.ceil(rank)]
        return lower if lower == upper else lower * (1 - rank % 1) + upper * (rank % 1)


def add_to(connection: sqlite3.Connection) -> None:
    aggregates: list[tuple[str, int, Any]] = [
        ("stdev", 1, _Stdev),
        ("median", 1, _Percentile),
        ("percentile", 2, _Percentile),
    ]
    for name, arguments, kind in aggregates:
        connection.create_aggregate(name, arguments, kind)
