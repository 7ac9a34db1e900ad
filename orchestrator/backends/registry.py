"""One record for each back end, with all that the rest of the program must know of it without importing it."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import import_module
from typing import TYPE_CHECKING, Any

from orchestrator.checkpoints.formats.base import TENSORFLOW, TORCH
from orchestrator.core.errors import JobError, missing_extra

if TYPE_CHECKING:
    from orchestrator.backends.interface import Backend
    from orchestrator.protocol.messages import Request

JAX = "orchestrator.backends.jax.backend"


@dataclass(frozen=True)
class Registration:
    """What a back end needs in order to be installed, chosen and given a worker."""

    # The module whose `BACKEND` is the back end. Formats name this module.
    module: str
    # The extra that installs it, and the packages of that extra.
    extra: str | None = None
    to_install: str = ""
    # The packages whose versions a Dask worker must share with the daemon.
    packages: tuple[str, ...] = ()
    # The variables that are set in its workers before any import, and the packages that they may never import.
    environment: Mapping[str, str] = field(default_factory=dict)
    hidden: tuple[str, ...] = ()
    # Packages that its framework imports if it can, for features that no evaluation uses. Jobs may still import them.
    postponed: tuple[str, ...] = ()
    # The value of `keras_backend` that chooses it for Keras's files.
    keras_backend: str | None = None
    # The base classes of the models that it restores into, as "module:name".
    model_classes: tuple[str, ...] = ()
    # The library that users' own code may draw random numbers from, and the module whose `seed_library` seeds it.
    seeds: tuple[str, str] | None = None
    # Whether its data loaders start processes, whose sockets need a temporary folder with a short path.
    starts_processes: bool = False


# TensorFlow and PyTorch have crashed each other in one process.
_ON_TORCH: dict[str, Any] = {
    "environment": {"KERAS_BACKEND": "torch"},
    "hidden": ("tensorflow", "tf_keras"),
    "starts_processes": True,
}
REGISTRATIONS = [
    Registration(
        TENSORFLOW,
        packages=("tensorflow", "keras", "tf-keras"),
        postponed=("matplotlib", "sklearn", "jax"),
        keras_backend="tensorflow",
        seeds=("tensorflow", "orchestrator.backends.tensorflow.randomness"),
    ),
    Registration(
        TORCH,
        extra="torch",
        to_install="torch safetensors",
        packages=("torch", "lightning", "pytorch-lightning"),
        model_classes=("torch.nn:Module", "stable_baselines3.common.base_class:BaseAlgorithm"),
        seeds=("torch", "orchestrator.backends.torch.setup"),
        **_ON_TORCH,
    ),
    Registration(
        "orchestrator.backends.torch.transformers.backend",
        extra="transformers",
        to_install="torch transformers peft",
        packages=("transformers", "tokenizers", "peft"),
        **_ON_TORCH,
    ),
    Registration(
        "orchestrator.backends.torch.sb3.backend",
        extra="sb3",
        to_install="stable-baselines3",
        packages=("stable-baselines3", "sb3-contrib"),
        **_ON_TORCH,
    ),
    Registration(
        JAX, extra="orbax", to_install="flax tensorstore", packages=("jax", "flax"), model_classes=("flax.nnx:Module",)
    ),
    Registration(
        "orchestrator.backends.keras.on_torch", extra="torch", to_install="torch", keras_backend="torch", **_ON_TORCH
    ),
    Registration(
        "orchestrator.backends.keras.on_jax",
        extra="orbax",
        to_install="jax",
        environment={"KERAS_BACKEND": "jax"},
        keras_backend="jax",
    ),
]


def registration_of(module: str) -> Registration:
    """Returns the record of that back end. One that needs nothing special need not have any."""
    for record in REGISTRATIONS:
        if record.module == module:
            return record
    return Registration(module)


def keras_on(name: str | None) -> str:
    """Returns the module of the back end that runs Keras on that framework, or else TensorFlow's."""
    for record in REGISTRATIONS:
        if name and record.keras_backend == name:
            return record.module
    return TENSORFLOW


def backend_of(request: "Request") -> str:
    """Returns the module that the checkpoint's format names, unless the job has Keras run on something else."""
    module = request.checkpoint.backend or TENSORFLOW
    if module == TENSORFLOW:
        return keras_on(getattr(request.job, "keras_backend", None))
    return module


def load_backend(module: str) -> "Backend":
    """Imports a back end. Raises JobError, with the command that installs it, if its framework is missing."""
    try:
        return import_module(module).BACKEND
    except ModuleNotFoundError as error:
        record = registration_of(module)
        if record.extra is None:
            raise
        purpose = f"this checkpoint, for lack of {error.name!r},"
        raise JobError(missing_extra(record.extra, record.to_install, purpose)) from None


def _is_instance(model: Any, reference: str) -> bool:
    """Returns whether the model is of the class "module:name", without importing that module.

    A model cannot be of a class that nobody has imported.
    """
    library, _, name = reference.partition(":")
    return library in sys.modules and isinstance(model, getattr(sys.modules[library], name))


def backend_for_model(model: Any) -> "Backend":
    """Returns the back end for an object that a user's own code has made."""
    if _is_instance(model, "keras:Layer"):
        return load_backend(keras_on(sys.modules["keras"].backend.backend()))
    for record in REGISTRATIONS:
        if any(_is_instance(model, reference) for reference in record.model_classes):
            return load_backend(record.module)
    return load_backend(TENSORFLOW)


def seed_libraries(seed: int) -> None:
    """Seeds the frameworks that are in use, for a function that shuffles or augments data."""
    for record in REGISTRATIONS:
        if record.seeds:
            library, seeder = record.seeds
            if library in sys.modules:
                import_module(seeder).seed_library(seed)
