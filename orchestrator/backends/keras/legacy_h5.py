"""Pairs a model's variables with the arrays of the old `.h5` layout, which lists layers and weights in order."""

from typing import Any

import numpy as np

from orchestrator.backends.keras import layers, pairing
from orchestrator.backends.keras.files import listed, member, read_array, text
from orchestrator.backends.shared.differences import Differences
from orchestrator.core.errors import EvaluationError

_GATES = {"LSTM": 4, "GRU": 3}


def _role(name: str) -> str:
    return name.removesuffix(":0").rpartition("/")[2]


def _from_cudnn(stored: list[Any], gates: int) -> list[np.ndarray]:
    """cuDNN holds each gate's matrix the other way round, and has two biases where an LSTM has their sum."""
    kernel, recurrent, bias = map(read_array, stored)
    kernel = np.hstack([gate.reshape(gate.shape[::-1]).T for gate in np.hsplit(kernel, gates)])
    recurrent = np.hstack([gate.T for gate in np.hsplit(recurrent, gates)])
    biases = bias.reshape(2, -1)
    return [kernel, recurrent, biases.sum(0) if gates == _GATES["LSTM"] else biases]


class LegacyPairing:
    def __init__(self, model: Any, group: Any, *, check_names: bool) -> None:
        self._model, self._check_names, self._differences = model, check_names, Differences()
        # Each variable with its stored array.
        self.pairs: list[tuple[Any, Any]] = []
        self._pair_layers(group)
        self._differences.check()
        refuse_theano_kernels(group, model)

    def _pair_layers(self, group: Any) -> None:
        model, differences = self._model, self._differences
        names = [name for name in listed(group, "layer_names") if listed(member(group, name), "weight_names")]
        ours = [layer for layer in model.layers if layer.weights]
        order = pairing.pair_layers([(layer.name, type(layer).__name__) for layer in ours], names)
        differences.unexpected = [f"layer {name}" for position, name in enumerate(names) if position not in order]
        for layer, position in zip(ours, order, strict=True):
            if position is None:
                differences.missing.append(f"layer {layer.name}")
                continue
            if self._check_names:
                pairing.compare_names(differences, names[position], layer.name, type(layer).__name__)
            weights = layer.trainable_weights + layer.non_trainable_weights
            self._pair_weights(layer, member(group, names[position]), weights)
        in_layers = {id(weight) for layer in ours for weight in layer.weights}
        own = [w for w in model.trainable_weights + model.non_trainable_weights if id(w) not in in_layers]
        if "top_level_model_weights" in group:
            self._pair_weights(model, member(group, "top_level_model_weights"), own)
        else:
            differences.missing += map(layers.variable_name, own)

    def _pair_weights(self, layer: Any, group: Any, weights: list[Any]) -> None:
        differences, names = self._differences, listed(group, "weight_names")
        if order := pairing.pair_weights([layers.variable_name(weight) for weight in weights], names):
            names = [names[position] for position in order]
        differences.missing += [f"{layer.name}/{_role(weight.name)}" for weight in weights[len(names) :]]
        differences.unexpected += names[len(weights) :]
        stored_roles, roles = [_role(name) for name in names], [_role(weight.name) for weight in weights]
        # Freezing a part of a nested model reorders its weights, and those of normalisation all look alike.
        if stored_roles != roles and sorted(stored_roles) == sorted(roles):
            differences.renamed.append(f"{layer.name} has its weights in another order; make the same layers trainable")
        arrays = {id(weight): member(group, name) for weight, name in zip(weights, names, strict=False)}
        _convert_cudnn(layer, arrays)
        for weight in weights[: len(names)]:
            differences.compare_shapes(f"{layer.name}/{_role(weight.name)}", arrays[id(weight)].shape, weight.shape)
            self.pairs.append((weight, arrays[id(weight)]))


def _convert_cudnn(layer: Any, arrays: dict[int, Any]) -> None:
    """A layer that was trained as CuDNNLSTM or CuDNNGRU shows by a flat bias of twice the length."""
    for inner in layers.all_layers(layer):
        keys, gates = [id(weight) for weight in inner.weights], _GATES.get(type(inner).__name__)
        stored = [arrays[key] for key in keys if key in arrays]
        if gates and len(stored) == 3 and stored[2].shape == (2 * gates * inner.units,):
            arrays.update(zip(keys, _from_cudnn(stored, gates), strict=True))


def refuse_theano_kernels(group: Any, model: Any) -> None:
    is_theano = text(group.attrs.get("backend", group.file.attrs.get("backend", ""))) == "theano"
    if is_theano and any("Conv" in type(layer).__name__ for layer in layers.all_layers(model)):
        raise EvaluationError("Theano wrote this file, and its convolution kernels are mirrored; convert it first")
