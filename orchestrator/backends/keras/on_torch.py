"""The back end for Keras on PyTorch. Keras chooses its framework once, when it is first imported."""

import os
from importlib import import_module

os.environ["KERAS_BACKEND"] = "torch"
BACKEND = import_module("orchestrator.backends.keras.backend").BACKEND
