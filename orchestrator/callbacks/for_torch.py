"""The base class of the callbacks for Lightning and for Transformers."""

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
        self._signal.began = time.time()
        self.reason = None

    def _is_told_to_stop(self, device: torch.device, step: int | None = None) -> bool:
        """Returns whether to stop, on which all processes agree. `step` is None at the end of an epoch."""
        is_distributed = distributed.is_available() and distributed.is_initialized()
        if not is_distributed:
            if not self.reason:
                self.reason = self._signal.read() if step is None else self._signal.read_if_due()
        elif step is None or step % _STEPS_BETWEEN_ASKING == 0:
            self.reason = self.reason or self._signal.read()
            # If one process stopped alone, the others would wait for it for ever.
            votes = torch.tensor(1 if self.reason else 0, device=device)
            distributed.all_reduce(votes)
            if not self.reason:
                self.reason = "another process was told to stop" if votes else None
        return bool(self.reason)
