"""The batch hooks of a LightningDataModule, which its loaders do not run by themselves."""

import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from orchestrator.backends.torch.lightning import package_of
from orchestrator.backends.torch.lightning.trainers import validating_trainer

_HOOKS = ("on_before_batch_transfer", "on_after_batch_transfer")
_HOMES = ("lightning.pytorch.core.datamodule", "pytorch_lightning.core.datamodule")


def _descendants(kind: Any) -> Iterator[type]:
    for child in kind.__subclasses__():
        yield child
        yield from _descendants(child)


def _kinds_with_hooks() -> tuple[type, ...]:
    bases = [sys.modules[home].LightningDataModule for home in _HOMES if home in sys.modules]
    return tuple(
        kind
        for base in bases
        for kind in _descendants(base)
        if any(getattr(kind, hook) is not getattr(base, hook) for hook in _HOOKS)
    )


def call_for_loader(function: Callable[[], Any]) -> tuple[Any, Any]:
    """Returns what the function does, and the data module with hooks that made that, if one did."""
    if not (kinds := _kinds_with_hooks()):
        return function(), None
    made: list[tuple[Any, Any]] = []

    # A loader does not know who made it.
    def watch(frame: FrameType, event: str, returned: Any) -> None:
        is_loader = event == "return" and frame.f_code.co_name.endswith("_dataloader")
        if is_loader and isinstance(maker := frame.f_locals.get("self"), kinds):
            made.append((returned, maker))

    earlier = sys.getprofile()
    sys.setprofile(watch)
    try:
        returned = function()
    finally:
        sys.setprofile(earlier)
    return returned, next((maker for loader, maker in made if loader is returned), None)


def after_hooks(data_module: Any, batch: Any) -> Any:
    if data_module.trainer is None:
        data_module.trainer = validating_trainer(package_of(type(data_module), "LightningDataModule") or "")
    for hook in _HOOKS:
        batch = getattr(data_module, hook)(batch, 0)
    return batch
