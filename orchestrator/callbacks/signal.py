"""Reads the daemon's `early_stop` signals in a trainer of any framework. It needs only the standard library."""

import json
import math
import os
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from orchestrator.config.document import locate_root
from orchestrator.core.errors import OrchestratorError
from orchestrator.core.paths import DEFAULT_STATE_DIR, StateDir, absolute, shown

PathLike = str | os.PathLike[str]
_POLL_SECONDS = 1.0


class StopSignal:
    """Reads the daemon's signal to stop one run.

    A signal counts only if it rests on a checkpoint that was saved after the time `began`.
    """

    def __init__(self, run: PathLike, job: str | None, config: PathLike, state_dir: PathLike | None) -> None:
        self._run = shown(run)
        self._directory = os.path.realpath(run)
        self._job = job
        try:
            root = locate_root(Path(config), Path(state_dir) if state_dir else None)
        except OrchestratorError:  # A faulty config must not keep training from starting.
            root = absolute(state_dir or Path(config).with_name(DEFAULT_STATE_DIR))
        self._signals = StateDir(root, root).signals
        self.began = time.time()
        self._read_at = -math.inf

    def read(self) -> str | None:
        """Returns the reason to stop, if there is one."""
        self._read_at = time.monotonic()
        with suppress(OSError):
            for path in self._signals.rglob("*.json"):
                with suppress(OSError, ValueError, KeyError, TypeError):
                    signal = json.loads(path.read_bytes())
                    if self._applies(signal):
                        return signal["reason"]
        return None

    def _applies(self, signal: dict[str, Any]) -> bool:
        """Returns whether a signal is for this run and job, and rests on a checkpoint of this training."""
        is_for_this_run = signal["run"] == self._run or os.path.realpath(signal["directory"]) == self._directory
        return is_for_this_run and self._job in (None, signal["job"]) and signal["saved_at"] >= self.began

    def read_if_due(self) -> str | None:
        """Reads the signal at most once a second, and otherwise returns None. It is cheap enough for every batch."""
        return self.read() if time.monotonic() - self._read_at >= _POLL_SECONDS else None


def _age_of_this_process() -> float:
    """Returns the process's age in seconds, or 0 if the system does not say, since it is safer to err late."""
    with suppress(OSError, AttributeError):
        # The 22nd field counts ticks from the boot. The second is a name, which may hold spaces.
        ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19])
        return max(0.0, time.clock_gettime(time.CLOCK_BOOTTIME) - (ticks + 1) / os.sysconf("SC_CLK_TCK"))
    return 0.0


@cache
def _signal_of_this_process(run: str, job: str | None, config: str, state_dir: str | None) -> StopSignal:
    """Returns the one reader for these arguments, which counts training from the start of the process."""
    signal = StopSignal(run, job, config, state_dir)
    signal.began -= _age_of_this_process()
    return signal


def should_stop(
    run: PathLike, *, job: str | None = None, config: PathLike = "orchestrator.toml", state_dir: PathLike | None = None
) -> str | None:
    """Returns the reason if the daemon has signalled that the run in the directory `run` has stopped improving.

    A signal counts only if it rests on a checkpoint that was saved after this process started.
    """
    return _signal_of_this_process(os.fspath(run), job, os.fspath(config), os.fspath(state_dir or "")).read()
