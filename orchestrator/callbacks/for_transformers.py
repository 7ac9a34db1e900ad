"""The callback for the Trainer of Transformers that `orchestrator.callbacks` offers."""

from typing import Any

from transformers import TrainerCallback

from orchestrator.callbacks.for_torch import Stopper


class TransformersEarlyStop(Stopper, TrainerCallback):
    """Stops a Trainer of Transformers when the daemon signals that the run has stopped improving."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._begin()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_training_stop |= self._is_told_to_stop(args.device, state.global_step)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_training_stop |= self._is_told_to_stop(args.device)
