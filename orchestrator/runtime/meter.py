"""Measures the time and the peak memory of each phase of an evaluation."""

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
    """Returns the CPU time that this process and its finished children have used."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def _memory_mb() -> tuple[float, float]:
    """Returns the memory in use, and its peak since the last call. Only Linux can tell the peak."""
    try:
        with open("/proc/self/status", "rb", buffering=0) as file:
            peak, now = re.findall(rb"Vm(?:HWM|RSS):\s+(\d+)", file.read())
        with open("/proc/self/clear_refs", "wb", buffering=0) as file:
            file.write(b"5")  # This resets the peak.
        return int(now) * 1024 / MEGABYTE, int(peak) * 1024 / MEGABYTE
    except (OSError, ValueError):
        rss = psutil.Process().memory_info().rss / MEGABYTE
        return rss, rss


class Meter:
    """Measures the phases of one evaluation. Phases nest, and time counts for the innermost."""

    def __init__(self, announce: Callable[[str], None]) -> None:
        self._announce = announce
        self._seconds = dict.fromkeys(_ALWAYS_REPORTED, 0.0)
        self._peaks: dict[str, float] = {}
        self._stack: list[str] = []
        self._since = time.perf_counter()
        self._first_cpu_seconds = _cpu_seconds()
        self.rss_mb = self._first_rss_mb = _memory_mb()[0]

    def _account(self) -> None:
        """Books the time and the peak memory since the last call to the innermost phase, if there is one."""
        now = time.perf_counter()
        self.rss_mb, peak = _memory_mb()
        with suppress(IndexError):
            name = self._stack[-1]
            self._seconds[name] = self._seconds.get(name, 0.0) + now - self._since
            self._peaks[name] = max(self._peaks.get(name, 0.0), peak)
        self._since = now

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Counts the block as this phase, and announces each change of phase."""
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
        """Returns the megabytes that this process has in use."""
        self._account()
        return self.rss_mb

    def usage(self) -> Usage:
        phases = {name: (seconds, self._peaks.get(name, self._first_rss_mb)) for name, seconds in self._seconds.items()}
        return Usage(phases, _cpu_seconds() - self._first_cpu_seconds, self.rss_mb)
