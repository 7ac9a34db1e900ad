"""Resets the random generators that a model may draw from."""

import random
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from orchestrator.backends.keras import internals, layers

# The distance between the seeds of one generator and the next.
_SEED_STRIDE = 7919


def generators_in(model: Any) -> list[Any]:
    """Returns the Keras seed generators and the `tf.random.Generator`s of a model and its layers."""
    all_layers = layers.all_layers(model)
    seed_generators = [generator for layer in all_layers for generator in internals.seed_generators(layer)]
    members = [member for holder in (*all_layers, model) for member in getattr(holder, "__dict__", {}).values()]
    return seed_generators + [member for member in members if isinstance(member, tf.random.Generator)]


def reset_generators(generators: list[Any], seed: int) -> None:
    """Gives each generator a seed of its own, derived from `seed`.

    Their states are assigned, not replaced, since compiled functions hold on to them.
    """
    for index, generator in enumerate(generators):
        own_seed = (seed + index * _SEED_STRIDE) % 2**31
        if isinstance(generator, tf.random.Generator):
            generator.reset_from_seed(own_seed)
        else:
            generator.state.assign(np.array([own_seed, 0], generator.state.dtype))


def reset_global_generators(seed: int) -> None:
    """Seeds the global generators of Keras, TensorFlow, Python and NumPy.

    The seed of TensorFlow's plain random ops is left alone, since setting it throws away compiled kernels.
    """
    reset_generators([internals.global_seed_generator(), tf.random.get_global_generator()], seed + _SEED_STRIDE // 2)
    random.seed(seed)
    np.random.seed(seed % 2**32)


def seed_library(seed: int) -> None:
    """Seeds TensorFlow's plain random ops, and the global generators too if Keras runs on TensorFlow."""
    if keras.backend.backend() == "tensorflow":
        reset_global_generators(seed)
    tf.random.set_seed(seed)
