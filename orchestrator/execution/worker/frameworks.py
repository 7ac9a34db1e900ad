"""Keeps TensorFlow and PyTorch out of one process, where they have crashed each other."""

import os
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any, ClassVar

from orchestrator.backends.registry import backend_of, keras_on, registration_of
from orchestrator.backends.shared import formats
from orchestrator.checkpoints.formats import DEFAULT_BACKEND
from orchestrator.core.errors import JobError
from orchestrator.core.usercode import import_module, module_of
from orchestrator.protocol.messages import Request

KERAS_ADVICE = '; if its layers need PyTorch or JAX, set keras_backend = "torch" or "jax"'
_OTHER_FRAMEWORK = re.compile(r"torch|jax|flax", re.IGNORECASE)


class _HidingFinder(PathFinder):
    """An import finder that does not find the hidden packages, so that libraries do without them."""

    hidden: ClassVar[set[str]] = set()

    @classmethod
    def find_spec(cls, name: str, path: Sequence[str] | None = None, target: Any = None) -> ModuleSpec | None:
        return None if name in cls.hidden else super().find_spec(name, path, target)


def keep_others_from(backend: str) -> None:
    """Sets this process up as that back end's record says. It must come before any framework is imported."""
    record = registration_of(backend)
    os.environ.update(record.environment)
    if record.hidden:
        _HidingFinder.hidden.update(record.hidden)
        sys.meta_path[:] = [_HidingFinder if finder is PathFinder else finder for finder in sys.meta_path]


def isolate(request: Request) -> None:
    """Sets this process up for the back end that a request needs, if its job tells which."""
    if request.job.loads_models:
        keep_others_from(backend_of(request))
    elif name := getattr(request.job, "keras_backend", None):
        keep_others_from(keras_on(name))


def keras_backend_in_use() -> str:
    """Returns what Keras runs on, or what the environment asks for if Keras has not been imported."""
    keras = sys.modules.get("keras")
    return keras.backend.backend() if keras else os.environ.get("KERAS_BACKEND", "")


def lacks_keras_backend(reason: str, request: Request) -> bool:
    """Returns whether a Keras model that failed on TensorFlow seems to need PyTorch or JAX."""
    is_keras_file = request.checkpoint.format in ("", *formats.KERAS_FILES)
    has_own_code = bool(request.job.code) or getattr(request.job, "trust", False)
    if not (request.job.loads_models and is_keras_file and has_own_code):
        return False
    if backend_of(request) != DEFAULT_BACKEND:
        return False
    is_set_by_its_code = keras_on(os.environ.get("KERAS_BACKEND")) != DEFAULT_BACKEND
    return is_set_by_its_code or bool(_OTHER_FRAMEWORK.search(reason)) or _imports_another_framework(request)


def _imports_another_framework(request: Request) -> bool:
    """Returns whether one of the job's modules has imported something from PyTorch or JAX.

    TensorFlow imports JAX by itself, so only the job's own modules tell.
    """
    for name in request.job.code:
        with suppress(JobError):
            module = import_module(module_of(name), request.base)
            members = vars(module).values()
            origins = {getattr(member, "__module__", None) or getattr(member, "__name__", "") for member in members}
            if any(_OTHER_FRAMEWORK.match(str(origin)) for origin in origins):
                return True
    return False


def advice_on(reason: str) -> str:
    """Returns advice to add to a failure's reason if it comes from TensorFlow being hidden, or else ""."""
    if "No module named 'tensorflow'" in reason and "tensorflow" in _HidingFinder.hidden:
        return "; a PyTorch worker never imports TensorFlow, so give the data as arrays, a file or a DataLoader"
    return ""
