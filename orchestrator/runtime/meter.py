"""Time and peak memory for each phase of an evaluation."""

import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import psutil

from orchestrator.core.formatting import MEGABYTE
from orchestrator.protocol.messages import Usage

_ALWAYS_REPORTED = ("restore", "data", "evaluate", "save")


def _cpu_seconds() -> float:
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def _memory_mb() -> tuple[float, float]:
    """Now, and at its highest since the last call. Only Linux can tell the latter."""
    try:
        with open("/proc/self/status", "rb", buffering=0) as file:
            peak, now = re.findall(rb"Vm(?:HWM|RSS):\s+(\d+)", file.read())
        with open("/proc/self/clear_refs", "wb", buffering=0) as file:
            file.write(b"5")
        return int(now) * 1024 / MEGABYTE, int(peak) * 1024 / MEGABYTE
    except (OSError, ValueError):
        rss = psutil.Process().memory_info().rss / MEGABYTE
        return rss, rss


class Meter:
    """Phases nest, and time counts for the innermost."""

    def __init__(self, announce: Callable[[str], None]) -> None:
        self._announce = announce
        self._seconds = dict.fromkeys(_ALWAYS_REPORTED, 0.0)
        self._peaks: dict[str, float] = {}
        self._stack: list[str] = []
        self._since, self._cpu = time.perf_counter(), _cpu_seconds()
        self.rss_mb = self._first_rss_mb = _memory_mb()[0]

    def _account(self) -> None:
        now, (self.rss_mb, peak) = time.perf_counter(), _memory_mb()
        with suppress(IndexError):
            name = self._stack[-1]
            self._seconds[name] = self._seconds.get(name, 0.0) + now - self._since
            self._peaks[name] = max(self._peaks.get(name, 0.0), peak)
        self._since = now

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self._account()
        self._stack.append(name)
        self._announce(name)
        try:
            yield
        finally:
            self._account()
            self._stack.pop()
            if self._stack:
                self._announce(self._stack[-1])

    def move(self, seconds: float, name: str) -> None:
        """Books time that has just passed to another phase, for stretches too short to be worth measuring."""
        self._seconds[name] += seconds
        self._since += seconds

    def measure_memory(self) -> float:
        self._account()
        return self.rss_mb

    def usage(self) -> Usage:
        phases = {name: (seconds, self._peaks.get(name, self._first_rss_mb)) for name, seconds in self._seconds.items()}
        return Usage(phases, _cpu_seconds() - self._cpu, self.rss_mb)
