"""Makes a Trainer that runs on the CPU, writes nothing, and takes its checkpoint from us."""

import logging
import tempfile
from collections.abc import Callable
from functools import cache
from importlib import import_module
from types import SimpleNamespace
from typing import Any


@cache
def _classes_of(package: str) -> SimpleNamespace:
    """Returns the library of that name, with our Trainer and Strategy for it.

    Lightning comes as two packages, and a module works only with the classes of its own.
    """
    library: Any = import_module(package)
    logging.getLogger(package).setLevel(logging.ERROR)

    class Trainer(library.Trainer):
        """Lets us set the epoch and the step, so that hooks see those of the checkpoint, as they did in training."""

        current_epoch = global_step = 0

    class Strategy(library.strategies.SingleDeviceStrategy):
        """Takes the checkpoint from us. Lightning's own strategy would unpickle whatever the file holds."""

        def __init__(self, checkpoint: dict[str, Any], restore: Callable[[Any], None]) -> None:
            super().__init__("cpu")
            self._checkpoint = checkpoint
            self._restore = restore

        def load_checkpoint(self, *_: Any, **__: Any) -> dict[str, Any]:
            return {"pytorch-lightning_version": library.__version__} | self._checkpoint

        def load_model_state_dict(self, checkpoint: Any, *_: Any, **__: Any) -> None:
            self._restore(checkpoint)

    return SimpleNamespace(library=library, Trainer=Trainer, Strategy=Strategy)


def make_trainer(
    package: str, checkpoint: dict[str, Any], restore: Callable[[Any], None], hooks: dict[str, Callable[..., None]]
) -> Any:
    """Returns a Trainer that loads this checkpoint.

    `restore` gets the checkpoint after `on_load_checkpoint`. `hooks` are the methods of a callback, by their names.
    """
    classes = _classes_of(package)
    callback = classes.library.Callback()
    vars(callback).update(hooks)
    trainer = classes.Trainer(
        accelerator="cpu",
        strategy=classes.Strategy(checkpoint, restore),
        # Otherwise it would take a Slurm job that the daemon runs in for its own.
        plugins=[import_module(f"{package}.plugins.environments").LightningEnvironment()],
        callbacks=[callback],
        # It takes any call and does nothing, for the hooks that draw pictures.
        logger=import_module(f"{package}.loggers.logger").DummyLogger(),
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        inference_mode=False,
        default_root_dir=tempfile.gettempdir(),
    )
    trainer.current_epoch = checkpoint.get("epoch", 0)
    trainer.global_step = checkpoint.get("global_step", 0)
    return trainer


def validating_trainer(package: str) -> Any:
    """Returns a Trainer that says it is validating, for hooks that only ask which stage it is in."""
    trainer = make_trainer(package, {}, lambda _: None, {})
    trainer.validating = True
    return trainer
