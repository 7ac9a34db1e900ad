"""LightningModules, which a real Trainer restores and validates. Lightning is imported only by the user's own code."""

from typing import Any


def package_of(kind: Any, base: str = "LightningModule") -> str | None:
    """Returns "lightning.pytorch" or "pytorch_lightning" for a subclass of Lightning's `base`, and otherwise None."""
    for ancestor in getattr(kind, "__mro__", ()):
        package, is_lightnings, _ = ancestor.__module__.partition(".core.")
        if ancestor.__name__ == base and is_lightnings:
            return package
    return None


def is_module_class(kind: Any) -> bool:
    """Returns whether the value is a subclass of LightningModule."""
    return package_of(kind) is not None


def overrides(module: Any, method: str) -> bool:
    """Returns whether the module's class has a method of that name other than Lightning's default."""
    own = getattr(type(module), method, None)
    return own is not None and not own.__module__.endswith(("core.module", "core.hooks"))
