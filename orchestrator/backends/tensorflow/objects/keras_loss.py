"""A Keras model's own loss, as `model.evaluate` reports it."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from orchestrator.backends.keras import internals, layers
from orchestrator.backends.keras.loss_hints import hint_of, loss_for, name_and_settings
from orchestrator.backends.model import Output
from orchestrator.core.errors import EvaluationError
from orchestrator.runtime.arrays import Ragged, dense, is_text
from orchestrator.runtime.labels import Labelling

_TAKING_CLASS_NUMBERS = ("sparsecategoricalcrossentropy", "categoricalgeneralizedcrossentropy")
_SEQUENCE_PADDING = -1


def _is_overridden(model: Any, method: str) -> bool:
    return not getattr(type(model), method).__module__.startswith(("keras.", "tf_keras."))


def has_loss(model: Any) -> bool:
    if not layers.family(model) or not hasattr(model, "compute_loss"):
        return False
    return internals.is_compiled(model) or _is_overridden(model, "compute_loss") or has_own_test_step(model)


def has_own_test_step(model: Any) -> bool:
    return bool(layers.family(model)) and hasattr(model, "test_step") and _is_overridden(model, "test_step")


def loss_of(model: Any, output: Output) -> Any:
    """As a function or an object. None for an output without one."""
    package, loss = layers.family(model), loss_for(getattr(model, "loss", None), output)
    return package.losses.get(loss) if package and loss else None


def shapes_differ(labels: tuple, outputs: tuple) -> EvaluationError:
    return EvaluationError(f"the labels have shape {labels}, but the model's loss takes outputs of shape {outputs}")


def compares_by_position(loss: Any) -> bool:
    """Whether it is a loss of Keras's whose labels line up with the outputs."""
    name = name_and_settings(loss)[0]
    return hint_of(loss).family not in (None, "ctc") or name == "categoricalhinge"


def fit_labels(loss: Any, y: Any, shape: tuple[int, ...], labelling: Labelling) -> tuple[np.ndarray, np.ndarray | None]:
    """The labels in the form that the loss wants, and the positions that count, unless the loss knows them itself.

    `shape` is that of the outputs for another batch, so only its rank and its number of classes are relied on.
    """
    counted: Any = y.filled() if isinstance(y, Ragged) else None
    y = dense(y, _SEQUENCE_PADDING)
    if not compares_by_position(loss):
        return labelling.class_numbers(y, None, None) if is_text(y) and labelling.classes else y, None
    hint, name = hint_of(loss), name_and_settings(loss)[0]
    axis = (hint.class_axis or -1) % len(shape)
    count = shape[axis] if len(shape) > 1 else 1
    if y.ndim == len(shape) + 1 and y.shape[-1] == 1:
        y = y[..., 0]
    if y.ndim == len(shape) - 1:
        y = np.expand_dims(y, axis)
    if y.ndim != len(shape):
        raise shapes_differ(y.shape, shape)
    is_one_for_all = y.shape[axis] == 1 and count > 1
    is_one_hot = hint.family == "categorical" and y.shape[axis] > 1
    ignored = (
        np.expand_dims(labelling.ignores_rows(np.moveaxis(y, axis, -1)), axis)
        if is_one_hot
        else labelling.is_ignored(y)
    )
    if hint.family != "regression" and ignored.any():
        if y.ndim > 1 and (ignored.any(axis) != ignored.all(axis)).any():
            raise EvaluationError("Keras's loss cannot leave out single labels of an example; use `cross_entropy`")
        kept = ~ignored.any(axis) if y.ndim > 1 else ~ignored
        counted = kept if counted is None else counted & kept
    shown = counted if counted is None or counted.ndim == y.ndim else np.expand_dims(counted, axis)
    if is_one_for_all and (hint.family == "categorical" or name == "categoricalhinge"):
        numbers = labelling.class_numbers(y, shown, count)
        if name in _TAKING_CLASS_NUMBERS:
            return numbers.squeeze(axis), counted
        return np.moveaxis(numbers.squeeze(axis)[..., None] == np.arange(count), -1, axis).astype("float32"), counted
    if name in _TAKING_CLASS_NUMBERS:
        return y.argmax(axis), counted
    is_coded = is_text(y) or (hint.family != "regression" and count == 1 and labelling.translates(y))
    y = labelling.class_numbers(y, shown, 2) if is_coded else y
    return y if shown is None else np.where(shown, y, 0), counted


def positions_of(loss: Any, labels: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of the loss's values before they are averaged. Empty where that is not known."""
    name = name_and_settings(loss)[0]
    if not compares_by_position(loss) or name in ("dice", "tversky") or name in _TAKING_CLASS_NUMBERS:
        return labels if name in _TAKING_CLASS_NUMBERS else ()
    axis = (hint_of(loss).class_axis or -1) % len(labels)
    return labels[:axis] + labels[axis + 1 :]


def require_same_positions(loss: Any, labels: tuple, outputs: tuple) -> None:
    """Keras would broadcast other shapes without a word."""
    if compares_by_position(loss):
        axis = (hint_of(loss).class_axis or -1) % len(outputs)
        lacks_axis = name_and_settings(loss)[0] in _TAKING_CLASS_NUMBERS
        if labels != (outputs[:axis] + outputs[axis + 1 :] if lacks_axis else outputs):
            raise shapes_differ(labels, outputs)


def hide(tensor: Any, counted: Any) -> None:
    """Adds to the mask that rides on an output, which every loss of Keras's follows."""
    own = internals.mask_of(tensor)
    internals.set_mask(tensor, counted if own is None else tf.logical_and(tf.cast(own, tf.bool), counted))


def _in_order_of_outputs(model: Any, given: Any) -> Any:
    """Keras 3.6 would pair a list of outputs with a dict's sorted keys."""
    names = getattr(model, "output_names", None) or []
    return tuple(given[name] for name in names) if isinstance(given, dict) and given.keys() == set(names) else given


def total_loss(model: Any, x: Any, y: Any, outputs: Any, weights: Any) -> Any:
    if layers.family(model) is keras:
        is_by_name = isinstance(getattr(model, "loss", None), dict) or _is_overridden(model, "compute_loss")
        if isinstance(outputs, list | tuple) and not is_by_name:
            y, weights = _in_order_of_outputs(model, y), _in_order_of_outputs(model, weights)
        return internals.inference_loss(model, x, y, outputs, weights)
    return model.compute_loss(x, y, outputs, weights)


def loss_of_one_output(model: Any, output: Output, y: Any, tensor: Any, weights: Any) -> Any:
    """Before `loss_weights`, and without penalties."""
    if (loss := loss_of(model, output)) is None:
        raise EvaluationError(f"the output {output.names[0]!r} has no loss; remove `loss` from its metrics")
    package = layers.family(model)
    assert package is not None
    if not isinstance(loss, package.losses.Loss):
        methods = {"call": lambda _, labels, outputs, function=loss: function(labels, outputs)}
        loss = type("OwnLoss", (package.losses.Loss,), methods)()
    return loss(y, tensor, weights)


def example_losses(model: Any, output: Output, y: Any, outputs: Any, weights: Any, total: Any) -> Any:
    """Each example's share of the total, with penalties spread evenly. None where that cannot be told."""
    loss = loss_of(model, output)
    is_mean = getattr(loss, "reduction", "auto") in ("auto", "sum_over_batch_size")
    is_scaled = internals.has_loss_weights(model)
    if (
        loss is None
        or not is_mean
        or is_scaled
        or not all(isinstance(part, tf.Tensor) for part in (y, outputs))
        or internals.mask_of(outputs) is not None
        or _is_overridden(model, "compute_loss")
    ):
        return None
    each = tf.cast(getattr(loss, "call", loss)(tf.cast(y, outputs.dtype), outputs), total.dtype)
    if not each.shape.rank or (weights is not None and weights.shape.rank != 1):
        return None
    each = tf.reduce_mean(tf.reshape(each, [tf.shape(each)[0], -1]), axis=1)
    each = each if weights is None else each * tf.cast(weights, each.dtype)
    return each + (total - tf.reduce_mean(each))
