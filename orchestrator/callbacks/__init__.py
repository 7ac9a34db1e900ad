"""For the trainer's side, if it wants to obey `early_stop`. Nothing else there needs to change."""

from importlib import import_module
from typing import Any

# Resolved on first use, so that a trainer imports no framework but its own.
_HOMES = {
    "EarlyStop": "for_keras",
    "LightningEarlyStop": "for_lightning",
    "TransformersEarlyStop": "for_transformers",
    "should_stop": "signal",
}
# What `import *` gives, which must not need the other frameworks.
__all__ = ["EarlyStop"]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
