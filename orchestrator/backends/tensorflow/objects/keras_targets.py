"""A batch's labels and weights, as a Keras model's loss takes them."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import starmap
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
    y: Any
    weights: Any
    # The positions that count, by the output's name, where the loss would not know.
    counted: dict[str, Any]
    # The shapes of the labels that must line up with their outputs.
    to_compare: dict[Output, tuple[int, ...]]

    @property
    def _parts(self) -> tuple:
        return self.y, self.weights, self.counted

    @cached_property
    def tensors(self) -> list[Any]:
        return leaves(self._parts)

    @cached_property
    def layout(self) -> str:
        """Equal for targets that one compiled function can take."""
        return repr(mapped(lambda tensor: tensor.dtype, self._parts))

    def with_tensors(self, tensors: Any) -> "Targets":
        replacements = dict(zip(map(id, self.tensors), tensors, strict=True))
        y, weights, counted = mapped(lambda tensor: replacements[id(tensor)], self._parts)
        return replace(self, y=y, weights=weights, counted=counted)

    def beside(self, outputs: dict[Output, Any]) -> Any:
        """The labels, after putting masks on the outputs whose positions do not all count."""
        for output, tensor in outputs.items():
            if (counted := self.counted.get(output.names[0])) is not None:
                keras_loss.hide(tensor, counted)
        return self.y

    def require_shapes(self, keras_model: Any, output_shapes: list[tuple[int, ...]]) -> None:
        for (output, labels), shape in zip(self.to_compare.items(), output_shapes, strict=True):
            keras_loss.require_same_positions(keras_loss.loss_of(keras_model, output), labels, shape)


def _output_of(place: int | str | None, outputs: list[Output]) -> Output | None:
    """The output that labels are for, by their key in a dict or their position in a tuple."""
    return next((output for output in outputs if place in (None, output.position, *output.names)), None)


def _for_each_position(weights: Any, model: Model, keras_model: Any, labels: dict[Output, tuple[int, ...]]) -> Any:
    """Keras would line up an example's weight with the last axis of a loss that has one for each position."""

    def spread(place: int | str | None, given: Any) -> Any:
        output = _output_of(place, model.outputs)
        if output not in labels or (place is None and len(model.outputs) > 1) or not isinstance(given, np.ndarray):
            return given
        shape = keras_loss.positions_of(keras_loss.loss_of(keras_model, output), labels[output])
        return np.broadcast_to(aligned(given, len(shape)), shape) if given.shape == shape[: given.ndim] else given

    if isinstance(weights, dict):
        return {key: spread(key, part) for key, part in weights.items()}
    return tuple(starmap(spread, enumerate(weights))) if isinstance(weights, tuple) else spread(None, weights)


def make_targets(
    model: Model, keras_model: Any, shapes: list[tuple] | None, y: Any, weights: Any, *, is_same_input: bool
) -> Targets:
    """`shapes` are the outputs' for one batch, perhaps of other lengths. Without them, labels go as given."""
    counted, to_compare = {}, {}

    def fitted(place: int | str | None, labels: Any) -> Any:
        output = _output_of(place, model.outputs)
        if output is None or shapes is None or isinstance(labels, dict | tuple):
            return mapped(dense, labels)
        shape, loss = shapes[model.outputs.index(output)], keras_loss.loss_of(keras_model, output)
        if not shape or (isinstance(labels, Ragged) and None in shape):  # The output is ragged too.
            return labels
        labels, mask = keras_loss.fit_labels(loss, labels, shape, model.labelling(output))
        to_compare[output] = labels.shape
        if is_same_input:
            keras_loss.require_same_positions(loss, labels.shape, (len(labels), *shape[1:]))
        counted.update({} if mask is None else {output.names[0]: tf.constant(mask)})
        return labels

    if shapes is not None and len(shapes) == len(leaves(y)) == 1 and isinstance(y, dict):
        y = y if y.keys() & set(model.outputs[0].names) else leaves(y)[0]
    if isinstance(y, dict):
        y = {key: fitted(key, part) for key, part in y.items()}
    elif isinstance(y, tuple):
        y = tuple(fitted(position, part) for position, part in enumerate(y)) if len(y) == len(model.outputs) else y
    elif y is not None:
        if shapes is not None and len(shapes) > 1:
            raise EvaluationError("the model's loss covers several outputs, so the data must give labels for each")
        y = fitted(None, y)
    weights = _for_each_position(weights, model, keras_model, to_compare)
    return Targets(mapped(as_float32_tensor, y), mapped(as_float32_tensor, weights), counted, to_compare)
