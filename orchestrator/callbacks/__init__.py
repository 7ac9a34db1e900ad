"""Callbacks with which a trainer can obey `early_stop`. Nothing else in the trainer needs to change."""

from importlib import import_module
from typing import Any

# Each name is imported from its module on first use, so that a trainer imports no framework but its own.
_MODULES = {
    "EarlyStop": "for_keras",
    "LightningEarlyStop": "for_lightning",
    "TransformersEarlyStop": "for_transformers",
    "should_stop": "signal",
}
# `import *` must not need the other frameworks.
__all__ = ["EarlyStop"]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
