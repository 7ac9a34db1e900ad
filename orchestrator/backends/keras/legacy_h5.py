"""Pairs a model's variables with the arrays of the old `.h5` layout, which lists layers and weights in order."""

from typing import Any

import numpy as np

from orchestrator.backends.keras import layers, pairing
from orchestrator.backends.keras.files import listed, member, read_array, text
from orchestrator.backends.shared.differences import Differences
from orchestrator.core.errors import EvaluationError

_GATES = {"LSTM": 4, "GRU": 3}


def _role(name: str) -> str:
    """Returns the last part of a weight's name, such as "kernel" or "bias"."""
    return name.removesuffix(":0").rpartition("/")[2]


def _from_cudnn(stored: list[Any], gates: int) -> list[np.ndarray]:
    """Converts the kernel, recurrent kernel and bias of a cuDNN layer to those of the plain layer.

    cuDNN holds each gate's matrix the other way round, and has two biases where an LSTM has their sum.
    """
    kernel, recurrent, bias = map(read_array, stored)
    kernel = np.hstack([gate.reshape(gate.shape[::-1]).T for gate in np.hsplit(kernel, gates)])
    recurrent = np.hstack([gate.T for gate in np.hsplit(recurrent, gates)])
    biases = bias.reshape(2, -1)
    return [kernel, recurrent, biases.sum(0) if gates == _GATES["LSTM"] else biases]


class LegacyPairing:
    """Pairs variables with stored arrays in `pairs`. Making one raises EvaluationError if they do not fit."""

    def __init__(self, model: Any, group: Any, *, check_names: bool) -> None:
        self._model = model
        self._check_names = check_names
        self._differences = Differences()
        # Each variable with its stored array.
        self.pairs: list[tuple[Any, Any]] = []
        self._pair_layers(group)
        self._differences.check()
        refuse_theano_kernels(group, model)

    def _pair_layers(self, group: Any) -> None:
        """Pairs the weights of each layer, and then those that belong to the model itself."""
        model = self._model
        differences = self._differences
        names = [name for name in listed(group, "layer_names") if listed(member(group, name), "weight_names")]
        weighted_layers = [layer for layer in model.layers if layer.weights]
        order = pairing.pair_layers([(layer.name, type(layer).__name__) for layer in weighted_layers], names)
        differences.unexpected = [f"layer {name}" for position, name in enumerate(names) if position not in order]
        for layer, position in zip(weighted_layers, order, strict=True):
            if position is None:
                differences.missing.append(f"layer {layer.name}")
                continue
            if self._check_names:
                pairing.compare_names(differences, names[position], layer.name, type(layer).__name__)
            weights = layer.trainable_weights + layer.non_trainable_weights
            self._pair_weights(layer, member(group, names[position]), weights)
        in_layers = {id(weight) for layer in weighted_layers for weight in layer.weights}
        all_weights = model.trainable_weights + model.non_trainable_weights
        top_level_weights = [weight for weight in all_weights if id(weight) not in in_layers]
        if "top_level_model_weights" in group:
            self._pair_weights(model, member(group, "top_level_model_weights"), top_level_weights)
        else:
            differences.missing += map(layers.variable_name, top_level_weights)

    def _pair_weights(self, layer: Any, group: Any, weights: list[Any]) -> None:
        """Pairs one layer's weights with the arrays in its group, by name where that is clear and else by position."""
        differences = self._differences
        names = listed(group, "weight_names")
        if order := pairing.pair_weights([layers.variable_name(weight) for weight in weights], names):
            names = [names[position] for position in order]
        differences.missing += [f"{layer.name}/{_role(weight.name)}" for weight in weights[len(names) :]]
        differences.unexpected += names[len(weights) :]
        stored_roles = [_role(name) for name in names]
        roles = [_role(weight.name) for weight in weights]
        # Freezing a part of a nested model reorders its weights, and those of normalisation all look alike.
        if stored_roles != roles and sorted(stored_roles) == sorted(roles):
            differences.renamed.append(f"{layer.name} has its weights in another order; make the same layers trainable")
        arrays = {id(weight): member(group, name) for weight, name in zip(weights, names, strict=False)}
        _convert_cudnn(layer, arrays)
        for weight in weights[: len(names)]:
            differences.compare_shapes(f"{layer.name}/{_role(weight.name)}", arrays[id(weight)].shape, weight.shape)
            self.pairs.append((weight, arrays[id(weight)]))


def _convert_cudnn(layer: Any, arrays: dict[int, Any]) -> None:
    """Converts, within `arrays`, the weights of layers that were trained as CuDNNLSTM or CuDNNGRU.

    Such a layer is recognised by a flat bias of twice the usual length.
    """
    for inner in layers.all_layers(layer):
        keys = [id(weight) for weight in inner.weights]
        gates = _GATES.get(type(inner).__name__)
        stored = [arrays[key] for key in keys if key in arrays]
        if gates and len(stored) == 3 and stored[2].shape == (2 * gates * inner.units,):
            arrays.update(zip(keys, _from_cudnn(stored, gates), strict=True))


def refuse_theano_kernels(group: Any, model: Any) -> None:
    """Raises EvaluationError if Theano wrote the file and the model has a convolution."""
    is_theano = text(group.attrs.get("backend", group.file.attrs.get("backend", ""))) == "theano"
    if is_theano and any("Conv" in type(layer).__name__ for layer in layers.all_layers(model)):
        raise EvaluationError("Theano wrote this file, and its convolution kernels are mirrored; convert it first")
