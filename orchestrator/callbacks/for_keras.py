"""The Keras callback that `orchestrator.callbacks` offers to trainers."""

import os
import time
from typing import Any

import keras

from orchestrator.callbacks.signal import StopSignal


class EarlyStop(keras.callbacks.Callback):
    """Stops `model.fit` when the daemon signals that the run in the directory `run` has stopped improving.

    A signal counts only if it rests on a checkpoint that was saved after this training began.
    `reason` then says why it stopped.
    """

    def __init__(
        self,
        run: str | os.PathLike[str],
        *,
        job: str | None = None,
        config: str | os.PathLike[str] = "orchestrator.toml",
        state_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        super().__init__()
        self._signal = StopSignal(run, job, config, state_dir)
        self.reason: str | None = None

    def on_train_begin(self, logs: Any = None) -> None:
        self._signal.began = time.time()
        self.reason = None

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._obey(self._signal.read_if_due())

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._obey(self._signal.read())

    def _obey(self, reason: str | None) -> None:
        if reason:
            self.reason = reason
            self.model.stop_training = True
