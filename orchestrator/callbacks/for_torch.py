"""What the callbacks for Lightning and for Transformers share."""

import time

import torch
from torch import distributed

from orchestrator.callbacks.signal import PathLike, StopSignal

# Processes that train together must ask each other at the same steps, and asking holds them up.
_STEPS_BETWEEN_ASKING = 20


class Stopper:
    """Stops training when the daemon signals that the run in the directory `run` has stopped improving.

    A signal counts only if it rests on a checkpoint that was saved after this training began.
    `reason` then says why it stopped.
    """

    def __init__(
        self,
        run: PathLike,
        *,
        job: str | None = None,
        config: PathLike = "orchestrator.toml",
        state_dir: PathLike | None = None,
    ) -> None:
        self._signal = StopSignal(run, job, config, state_dir)
        self.reason: str | None = None

    def _begin(self) -> None:
        self._signal.began, self.reason = time.time(), None

    def _is_told_to_stop(self, device: torch.device, step: int | None = None) -> bool:
        """`step` is None at the end of an epoch."""
        if not (distributed.is_available() and distributed.is_initialized()):
            self.reason = self.reason or (self._signal.look() if step is None else self._signal.glance())
        elif step is None or step % _STEPS_BETWEEN_ASKING == 0:
            self.reason = self.reason or self._signal.look()
            # If one process stopped alone, the others would wait for it for ever.
            distributed.all_reduce(votes := torch.tensor(int(bool(self.reason)), device=device))
            self.reason = self.reason or ("another process was told to stop" if votes else None)
        return bool(self.reason)
