"""The batch hooks of a LightningDataModule, which its loaders do not run by themselves."""

import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from orchestrator.backends.torch.lightning import package_of
from orchestrator.backends.torch.lightning.trainers import validating_trainer

_HOOKS = ("on_before_batch_transfer", "on_after_batch_transfer")
_DEFINING_MODULES = ("lightning.pytorch.core.datamodule", "pytorch_lightning.core.datamodule")


def _descendants(kind: Any) -> Iterator[type]:
    for child in kind.__subclasses__():
        yield child
        yield from _descendants(child)


def _kinds_with_hooks() -> tuple[type, ...]:
    """Returns the imported subclasses of LightningDataModule that override a batch hook."""
    bases = [sys.modules[name].LightningDataModule for name in _DEFINING_MODULES if name in sys.modules]
    return tuple(
        kind
        for base in bases
        for kind in _descendants(base)
        if any(getattr(kind, hook) is not getattr(base, hook) for hook in _HOOKS)
    )


def call_for_loader(function: Callable[[], Any]) -> tuple[Any, Any]:
    """Calls the function, and returns its result and the data module that made that result.

    The second is None unless the result is a loader from a data module with batch hooks.
    """
    if not (kinds := _kinds_with_hooks()):
        return function(), None
    made: list[tuple[Any, Any]] = []

    # A loader does not know who made it, so we watch the calls that return loaders.
    def watch(frame: FrameType, event: str, returned: Any) -> None:
        is_loader = event == "return" and frame.f_code.co_name.endswith("_dataloader")
        if not is_loader:
            return
        maker = frame.f_locals.get("self")
        if isinstance(maker, kinds):
            made.append((returned, maker))

    earlier = sys.getprofile()
    sys.setprofile(watch)
    try:
        returned = function()
    finally:
        sys.setprofile(earlier)
    return returned, next((maker for loader, maker in made if loader is returned), None)


def apply_batch_hooks(data_module: Any, batch: Any) -> Any:
    """Returns the batch as the data module's hooks leave it."""
    if data_module.trainer is None:
        data_module.trainer = validating_trainer(package_of(type(data_module), "LightningDataModule") or "")
    for hook in _HOOKS:
        batch = getattr(data_module, hook)(batch, 0)
    return batch
