"""Puts a batch's labels and weights into the form that a Keras model's loss takes."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from orchestrator.backends.model import Model, Output
from orchestrator.backends.tensorflow.objects import keras_loss
from orchestrator.backends.tensorflow.tensors import as_float32_tensor
from orchestrator.core.errors import EvaluationError
from orchestrator.runtime.arrays import Ragged, aligned, dense, leaves, mapped


@dataclass(frozen=True)
class Targets:
    """A batch's labels and weights as tensors, ready for the loss."""

    y: Any
    weights: Any
    # These masks give the positions that count, by the output's name, where the loss would not know them.
    counted: dict[str, Any]
    # These are the shapes of the labels that must line up with their outputs.
    to_compare: dict[Output, tuple[int, ...]]

    @property
    def _parts(self) -> tuple:
        return self.y, self.weights, self.counted

    @cached_property
    def tensors(self) -> list[Any]:
        return leaves(self._parts)

    @cached_property
    def layout(self) -> str:
        """Returns a key that is equal for all targets that one compiled function can take."""
        return repr(mapped(lambda tensor: tensor.dtype, self._parts))

    def with_tensors(self, tensors: Any) -> "Targets":
        """Returns targets of the same structure that hold these tensors, given in the order of `self.tensors`."""
        replacements = dict(zip(map(id, self.tensors), tensors, strict=True))
        y, weights, counted = mapped(lambda tensor: replacements[id(tensor)], self._parts)
        return replace(self, y=y, weights=weights, counted=counted)

    def mask_outputs(self, outputs: dict[Output, Any]) -> None:
        """Puts a Keras mask on each output whose positions do not all count."""
        for output, tensor in outputs.items():
            if (counted := self.counted.get(output.names[0])) is not None:
                keras_loss.add_mask(tensor, counted)

    def require_shapes(self, keras_model: Any, output_shapes: list[tuple[int, ...]]) -> None:
        """Raises EvaluationError unless the labels line up with outputs of these shapes."""
        for (output, labels), shape in zip(self.to_compare.items(), output_shapes, strict=True):
            keras_loss.require_same_positions(keras_loss.loss_of(keras_model, output), labels, shape)


def _output_of(place: int | str | None, outputs: list[Output]) -> Output | None:
    """Returns the output that labels are for, by their key in a dict or their position in a tuple.

    Labels that stand alone have the place None, and are for the first output.
    """
    return next((output for output in outputs if place in (None, output.position, *output.names)), None)


def _spread_weights(weights: Any, model: Model, keras_model: Any, labels: dict[Output, tuple[int, ...]]) -> Any:
    """Repeats each example's weight for all its positions, where the loss has a value for each position.

    Keras would line the weights up with the last axis instead.
    """

    def spread(place: int | str | None, given: Any) -> Any:
        output = _output_of(place, model.outputs)
        if output not in labels or (place is None and len(model.outputs) > 1) or not isinstance(given, np.ndarray):
            return given
        shape = keras_loss.positions_of(keras_loss.loss_of(keras_model, output), labels[output])
        if given.shape != shape[: given.ndim]:
            return given
        return np.broadcast_to(aligned(given, len(shape)), shape)

    if isinstance(weights, dict):
        return {key: spread(key, part) for key, part in weights.items()}
    if isinstance(weights, tuple):
        return tuple(spread(position, part) for position, part in enumerate(weights))
    return spread(None, weights)


def make_targets(
    model: Model, keras_model: Any, shapes: list[tuple] | None, y: Any, weights: Any, *, is_same_input: bool
) -> Targets:
    """Fits a batch's labels and weights to the loss of each output.

    `shapes` are those of the outputs for one batch, which may have had other lengths unless `is_same_input` holds.
    Without them, the labels are passed on as they were given.
    """
    counted = {}
    to_compare = {}

    def fitted(place: int | str | None, labels: Any) -> Any:
        output = _output_of(place, model.outputs)
        if output is None or shapes is None or isinstance(labels, dict | tuple):
            return mapped(dense, labels)
        shape = shapes[model.outputs.index(output)]
        loss = keras_loss.loss_of(keras_model, output)
        if not shape or (isinstance(labels, Ragged) and None in shape):  # The output is ragged too.
            return labels
        labels, mask = keras_loss.fit_labels(loss, labels, shape, model.labelling(output))
        to_compare[output] = labels.shape
        if is_same_input:
            keras_loss.require_same_positions(loss, labels.shape, (len(labels), *shape[1:]))
        if mask is not None:
            counted[output.names[0]] = tf.constant(mask)
        return labels

    # The only labels are for the only output, whatever the data calls them.
    has_one_of_each = shapes is not None and len(shapes) == len(leaves(y)) == 1
    if has_one_of_each and isinstance(y, dict) and not y.keys() & set(model.outputs[0].names):
        y = leaves(y)[0]
    if isinstance(y, dict):
        y = {key: fitted(key, part) for key, part in y.items()}
    elif isinstance(y, tuple):
        if len(y) == len(model.outputs):
            y = tuple(fitted(position, part) for position, part in enumerate(y))
    elif y is not None:
        if shapes is not None and len(shapes) > 1:
            raise EvaluationError("the model's loss covers several outputs, so the data must give labels for each")
        y = fitted(None, y)
    weights = _spread_weights(weights, model, keras_model, to_compare)
    return Targets(mapped(as_float32_tensor, y), mapped(as_float32_tensor, weights), counted, to_compare)
