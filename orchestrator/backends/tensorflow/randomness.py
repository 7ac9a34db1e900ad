"""Resets the random generators that a model may draw from."""

import random
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from orchestrator.backends.keras import internals, layers

_STRIDE = 7919


def generators_in(model: Any) -> list[Any]:
    every = layers.all_layers(model)
    found = [generator for layer in every for generator in internals.seed_generators(layer)]
    members = [member for holder in (*every, model) for member in getattr(holder, "__dict__", {}).values()]
    return found + [member for member in members if isinstance(member, tf.random.Generator)]


def reset_generators(generators: list[Any], seed: int) -> None:
    """Their states are assigned, not replaced, since compiled functions hold on to them."""
    for index, generator in enumerate(generators):
        own_seed = (seed + index * _STRIDE) % 2**31
        if isinstance(generator, tf.random.Generator):
            generator.reset_from_seed(own_seed)
        else:
            generator.state.assign(np.array([own_seed, 0], generator.state.dtype))


def reset_global_generators(seed: int) -> None:
    """All but the seed of TensorFlow's plain random ops, since setting that throws away compiled kernels."""
    reset_generators([internals.global_seed_generator(), tf.random.get_global_generator()], seed + _STRIDE // 2)
    random.seed(seed)
    np.random.seed(seed % 2**32)


def seed_library(seed: int) -> None:
    if keras.backend.backend() == "tensorflow":
        reset_global_generators(seed)
    tf.random.set_seed(seed)
