"""The Lightning callback that `orchestrator.callbacks` offers to trainers."""

import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from orchestrator.callbacks.for_torch import Stopper

# Lightning is published under two names, and a Trainer takes only the callbacks of its own package.
_IS_OLD_NAME = "lightning.pytorch" not in sys.modules and (
    "pytorch_lightning" in sys.modules or not find_spec("lightning")
)
_Callback: Any = import_module("pytorch_lightning" if _IS_OLD_NAME else "lightning.pytorch").Callback


class LightningEarlyStop(Stopper, _Callback):
    """Stops a Lightning Trainer when the daemon signals that the run has stopped improving."""

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._begin()

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        trainer.should_stop |= self._is_told_to_stop(pl_module.device, batch_idx)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        trainer.should_stop |= self._is_told_to_stop(pl_module.device)
