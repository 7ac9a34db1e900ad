"""The back end for Keras on JAX. Keras chooses its framework once, when it is first imported."""

import os
from importlib import import_module

os.environ["KERAS_BACKEND"] = "jax"
BACKEND = import_module("orchestrator.backends.keras.backend").BACKEND
