"""What runs a checkpoint: one package for each framework, imported only when a checkpoint needs it."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from orchestrator.checkpoints.formats.base import KERAS_ON, TENSORFLOW, TORCH
from orchestrator.core.errors import JobError, missing_extra

if TYPE_CHECKING:
    from orchestrator.backends.interface import Backend

JAX = "orchestrator.backends.jax.backend"
# By library: the module that seeds it, for code of the user's that has imported it.
_SEEDERS = {"tensorflow": "orchestrator.backends.tensorflow.randomness", "torch": "orchestrator.backends.torch.setup"}
# By the package of a back end, the innermost first: its extra, and what that installs.
_EXTRAS = {
    "torch.transformers": ("transformers", "torch transformers peft"),
    "torch.sb3": ("sb3", "stable-baselines3"),
    "torch": ("torch", "torch safetensors"),
    "jax": ("orbax", "flax tensorstore"),
}


def load_backend(module: str) -> "Backend":
    """`module` is what a format names as its back end."""
    try:
        return import_module(module).BACKEND
    except ModuleNotFoundError as error:
        extras = (extra for package, extra in _EXTRAS.items() if module.startswith(f"{__name__}.{package}."))
        if (extra := next(extras, None)) is None:
            raise
        raise JobError(missing_extra(*extra, f"this checkpoint, for lack of {error.name!r},")) from None


def runs_on_torch(module: str) -> bool:
    return module.startswith(f"{__name__}.torch.") or module == KERAS_ON["torch"]


def _is_one(model: Any, library: str, kind: str) -> bool:
    return library in sys.modules and isinstance(model, getattr(sys.modules[library], kind))


def backend_for(model: Any) -> "Backend":
    """For an object that a user's own code has made."""
    if _is_one(model, "keras", "Layer"):
        return load_backend(KERAS_ON.get(sys.modules["keras"].backend.backend(), TENSORFLOW))
    if _is_one(model, "stable_baselines3.common.base_class", "BaseAlgorithm") or _is_one(model, "torch.nn", "Module"):
        return load_backend(TORCH)
    return load_backend(JAX if _is_one(model, "flax.nnx", "Module") else TENSORFLOW)


def seed_libraries(seed: int) -> None:
    """Those that are in use, for a function that shuffles or augments data."""
    for library, seeder in _SEEDERS.items():
        if library in sys.modules:
            import_module(seeder).seed_library(seed)
