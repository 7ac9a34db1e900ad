"""The trainer's side of `early_stop`, whatever its framework. It needs nothing but the standard library."""

import json
import math
import os
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

from orchestrator.config.document import locate_root
from orchestrator.core.errors import OrchestratorError
from orchestrator.core.paths import DEFAULT_STATE_DIR, StateDir, absolute, shown

PathLike = str | os.PathLike[str]
_POLL_SECONDS = 1.0


class StopSignal:
    """It counts only if it rests on a checkpoint that was saved after this training began."""

    def __init__(self, run: PathLike, job: str | None, config: PathLike, state_dir: PathLike | None) -> None:
        self._run, self._directory, self._job = shown(run), os.path.realpath(run), job
        try:
            root = locate_root(Path(config), Path(state_dir) if state_dir else None)
        except OrchestratorError:  # Never a reason to keep training from starting.
            root = absolute(state_dir or Path(config).with_name(DEFAULT_STATE_DIR))
        self._signals = StateDir(root, root).signals
        self.began, self._looked_at = time.time(), -math.inf

    def look(self) -> str | None:
        """Returns the reason to stop, if there is one."""
        self._looked_at = time.monotonic()
        with suppress(OSError):
            for path in self._signals.rglob("*.json"):
                with suppress(OSError, ValueError, KeyError, TypeError):
                    signal = json.loads(path.read_bytes())
                    is_ours = signal["run"] == self._run or os.path.realpath(signal["directory"]) == self._directory
                    if is_ours and self._job in (None, signal["job"]) and signal["saved_at"] >= self.began:
                        return signal["reason"]
        return None

    def glance(self) -> str | None:
        """Cheap enough for every batch."""
        return self.look() if time.monotonic() - self._looked_at >= _POLL_SECONDS else None


def _age_of_this_process() -> float:
    """In seconds. Where the system does not say, it is 0, since it is safer to err late."""
    with suppress(OSError, AttributeError):
        # The 22nd field counts ticks from the boot. The second is a name, which may hold spaces.
        ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19])
        return max(0.0, time.clock_gettime(time.CLOCK_BOOTTIME) - (ticks + 1) / os.sysconf("SC_CLK_TCK"))
    return 0.0


@cache
def _signal_of_this_process(run: str, job: str | None, config: str, state_dir: str | None) -> StopSignal:
    signal = StopSignal(run, job, config, state_dir)
    signal.began -= _age_of_this_process()
    return signal


def should_stop(
    run: PathLike, *, job: str | None = None, config: PathLike = "orchestrator.toml", state_dir: PathLike | None = None
) -> str | None:
    """The reason, if the daemon has signalled that the run in the directory `run` has stopped improving.

    A signal counts only if it rests on a checkpoint that was saved after this process started.
    """
    return _signal_of_this_process(os.fspath(run), job, os.fspath(config), os.fspath(state_dir or "")).look()
