"""Computes a Keras model's own loss, as `model.evaluate` reports it."""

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
    """Returns whether the model's class takes this method from outside Keras."""
    return not getattr(type(model), method).__module__.startswith(("keras.", "tf_keras."))


def has_loss(model: Any) -> bool:
    """Returns whether this is a Keras model that is compiled, or that computes a loss in its own code."""
    if not layers.family(model) or not hasattr(model, "compute_loss"):
        return False
    return internals.is_compiled(model) or _is_overridden(model, "compute_loss") or has_own_test_step(model)


def has_own_test_step(model: Any) -> bool:
    return bool(layers.family(model)) and hasattr(model, "test_step") and _is_overridden(model, "test_step")


def loss_of(model: Any, output: Output) -> Any:
    """Returns an output's loss as a function or an object, or None if it has none."""
    package = layers.family(model)
    loss = loss_for(getattr(model, "loss", None), output)
    return package.losses.get(loss) if package and loss else None


def _shape_error(labels: tuple, outputs: tuple) -> EvaluationError:
    return EvaluationError(f"the labels have shape {labels}, but the model's loss takes outputs of shape {outputs}")


def compares_by_position(loss: Any) -> bool:
    """Returns whether this is one of Keras's losses whose labels line up with the outputs."""
    name = name_and_settings(loss)[0]
    return hint_of(loss).family not in (None, "ctc") or name == "categoricalhinge"


def _with_rank_of_outputs(y: np.ndarray, shape: tuple[int, ...], axis: int) -> np.ndarray:
    """Drops a spare last axis from the labels, or adds the class axis. Raises EvaluationError if neither helps."""
    if y.ndim == len(shape) + 1 and y.shape[-1] == 1:
        y = y[..., 0]
    if y.ndim == len(shape) - 1:
        y = np.expand_dims(y, axis)
    if y.ndim != len(shape):
        raise _shape_error(y.shape, shape)
    return y


def _kept_positions(ignored: np.ndarray, axis: int) -> Any:
    """Returns the positions whose labels are not ignored. Raises EvaluationError if only some of one's are."""
    if ignored.ndim <= 1:
        return ~ignored
    if (ignored.any(axis) != ignored.all(axis)).any():
        raise EvaluationError("Keras's loss cannot leave out single labels of an example; use `cross_entropy`")
    return ~ignored.any(axis)


def fit_labels(loss: Any, y: Any, shape: tuple[int, ...], labelling: Labelling) -> tuple[np.ndarray, np.ndarray | None]:
    """Returns the labels in the form that the loss wants, and a mask of the positions that count.

    The mask is None if all count, or if the loss knows them itself. `shape` is that of the outputs for another
    batch, so only its rank and its number of classes are relied on.
    """
    counted: Any = y.filled() if isinstance(y, Ragged) else None
    y = dense(y, _SEQUENCE_PADDING)
    if not compares_by_position(loss):
        if is_text(y) and labelling.classes:
            y = labelling.class_numbers(y, None, None)
        return y, None

    hint = hint_of(loss)
    name = name_and_settings(loss)[0]
    axis = (hint.class_axis or -1) % len(shape)
    class_count = shape[axis] if len(shape) > 1 else 1
    y = _with_rank_of_outputs(y, shape, axis)

    is_one_hot = hint.family == "categorical" and y.shape[axis] > 1
    if is_one_hot:
        ignored = np.expand_dims(labelling.ignores_rows(np.moveaxis(y, axis, -1)), axis)
    else:
        ignored = labelling.is_ignored(y)
    if hint.family != "regression" and ignored.any():
        kept = _kept_positions(ignored, axis)
        counted = kept if counted is None else counted & kept
    # This is `counted` with as many axes as the labels.
    label_mask = counted
    if counted is not None and counted.ndim != y.ndim:
        label_mask = np.expand_dims(counted, axis)

    has_one_label_per_position = y.shape[axis] == 1 and class_count > 1
    if has_one_label_per_position and (hint.family == "categorical" or name == "categoricalhinge"):
        numbers = labelling.class_numbers(y, label_mask, class_count).squeeze(axis)
        if name in _TAKING_CLASS_NUMBERS:
            return numbers, counted
        one_hot = numbers[..., None] == np.arange(class_count)
        return np.moveaxis(one_hot, -1, axis).astype("float32"), counted
    if name in _TAKING_CLASS_NUMBERS:
        return y.argmax(axis), counted
    if is_text(y) or (hint.family != "regression" and class_count == 1 and labelling.translates(y)):
        y = labelling.class_numbers(y, label_mask, 2)
    if label_mask is not None:
        y = np.where(label_mask, y, 0)
    return y, counted


def positions_of(loss: Any, labels: tuple[int, ...]) -> tuple[int, ...]:
    """Returns the shape of the loss's values before they are averaged, or () if that is not known."""
    name = name_and_settings(loss)[0]
    if name in _TAKING_CLASS_NUMBERS:
        return labels
    if not compares_by_position(loss) or name in ("dice", "tversky"):
        return ()
    axis = (hint_of(loss).class_axis or -1) % len(labels)
    return labels[:axis] + labels[axis + 1 :]


def require_same_positions(loss: Any, labels: tuple, outputs: tuple) -> None:
    """Raises EvaluationError unless the labels line up with the outputs. Keras would broadcast them silently."""
    if compares_by_position(loss):
        axis = (hint_of(loss).class_axis or -1) % len(outputs)
        lacks_axis = name_and_settings(loss)[0] in _TAKING_CLASS_NUMBERS
        expected = outputs[:axis] + outputs[axis + 1 :] if lacks_axis else outputs
        if labels != expected:
            raise _shape_error(labels, outputs)


def add_mask(tensor: Any, counted: Any) -> None:
    """Narrows an output's Keras mask to the positions that count. Every loss of Keras's follows that mask."""
    existing = internals.mask_of(tensor)
    if existing is not None:
        counted = tf.logical_and(tf.cast(existing, tf.bool), counted)
    internals.set_mask(tensor, counted)


def _in_order_of_outputs(model: Any, given: Any) -> Any:
    """Turns a dict with an entry for each output into a tuple in the outputs' order.

    Keras 3.6 would pair a list of outputs with the dict's sorted keys.
    """
    names = getattr(model, "output_names", None) or []
    return tuple(given[name] for name in names) if isinstance(given, dict) and given.keys() == set(names) else given


def total_loss(model: Any, x: Any, y: Any, outputs: Any, weights: Any) -> Any:
    """Returns the model's whole loss for a batch, with `loss_weights` and penalties."""
    if layers.family(model) is keras:
        is_by_name = isinstance(getattr(model, "loss", None), dict) or _is_overridden(model, "compute_loss")
        if isinstance(outputs, list | tuple) and not is_by_name:
            y, weights = _in_order_of_outputs(model, y), _in_order_of_outputs(model, weights)
        return internals.inference_loss(model, x, y, outputs, weights)
    return model.compute_loss(x, y, outputs, weights)


def loss_of_one_output(model: Any, output: Output, y: Any, tensor: Any, weights: Any) -> Any:
    """Returns one output's loss for a batch, before `loss_weights` and without penalties."""
    if (loss := loss_of(model, output)) is None:
        raise EvaluationError(f"the output {output.names[0]!r} has no loss; remove `loss` from its metrics")
    package = layers.family(model)
    assert package is not None
    if not isinstance(loss, package.losses.Loss):
        methods = {"call": lambda _, labels, outputs, function=loss: function(labels, outputs)}
        loss = type("OwnLoss", (package.losses.Loss,), methods)()
    return loss(y, tensor, weights)


def example_losses(model: Any, output: Output, y: Any, outputs: Any, weights: Any, total: Any) -> Any:
    """Returns each example's share of the total, with penalties spread evenly, or None if it is not known."""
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
    unreduced_loss = getattr(loss, "call", loss)
    values = tf.cast(unreduced_loss(tf.cast(y, outputs.dtype), outputs), total.dtype)
    if not values.shape.rank or (weights is not None and weights.shape.rank != 1):
        return None
    shares = tf.reduce_mean(tf.reshape(values, [tf.shape(values)[0], -1]), axis=1)
    if weights is not None:
        shares = shares * tf.cast(weights, shares.dtype)
    penalties = total - tf.reduce_mean(shares)
    return shares + penalties
