"""A Keras model's own loss, as `model.evaluate` reports it."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from orchestrator.errors import EvaluationError
from orchestrator.models import layers


def _is_overridden(model: Any, method: str) -> bool:
    return not getattr(type(model), method).__module__.startswith(("keras.", "tf_keras."))


def has_loss(model: Any) -> bool:
    if not layers.family(model) or not hasattr(model, "compute_loss"):
        return False
    is_compiled = getattr(model, "compiled", False) or getattr(model, "_is_compiled", False)
    return bool(is_compiled or _is_overridden(model, "compute_loss") or has_own_test_step(model))


def has_own_test_step(model: Any) -> bool:
    return _is_overridden(model, "test_step")


def _single_loss(model: Any) -> Any:
    loss = getattr(model, "loss", None)
    if isinstance(loss, list | tuple | dict) and len(loss) == 1:
        loss = next(iter(loss.values() if isinstance(loss, dict) else loss))
    package = layers.family(model)
    if package is None or not loss or isinstance(loss, list | tuple | dict):
        return None
    return package.losses.get(loss)


def _name(loss: Any) -> str:
    return (getattr(loss, "__name__", None) or type(loss).__name__).replace("_", "").lower()


def takes_logits(loss_config: Any) -> bool | None:
    """From a loss or from its stored config. None when it does not say what outputs are."""
    if hasattr(loss_config, "get_config"):
        loss_config = {"class_name": type(loss_config).__name__, "config": loss_config.get_config()}
    described = str(getattr(loss_config, "__name__", loss_config)).lower()
    if "'from_logits': true" in described:
        return True
    return False if any(word in described for word in ("crossentropy", "bce", "mse", "squared")) else None


def fit_labels(model: Any, y: np.ndarray, output_shape: tuple[int, ...]) -> np.ndarray:
    """Integers or one-hot, as the loss wants them. Keras would broadcast other shapes without a word."""
    loss = _single_loss(model)
    if loss is None or not type(loss).__module__.startswith(("keras", "tf_keras", "builtins")):
        return y
    if not getattr(loss, "__module__", "").startswith(("keras", "tf_keras")) or "ctc" in _name(loss):
        return y
    name, classes = _name(loss), output_shape[-1]
    is_ids = y.shape in (output_shape[:-1], (*output_shape[:-1], 1)) and len(output_shape) > 1 and classes > 1
    if is_ids and ("categorical" in name or "kld" in name):
        ids = y.reshape(output_shape[:-1])
        ignored = loss.get_config().get("ignore_class") if hasattr(loss, "get_config") else None
        if (outside := ids[((ids < 0) | (ids >= classes) | (ids != np.round(ids))) & (ids != ignored)]).size:
            raise EvaluationError(
                f"the label {outside[0]} is outside the model's {classes} classes (0 to {classes - 1})"
            )
        return ids if "sparse" in name else (ids[..., None] == np.arange(classes)).astype("float32")
    if y.shape == output_shape and "sparse" in name:
        return y.argmax(-1)
    if y.shape in (output_shape, (*output_shape, 1)) or (*y.shape, 1) == output_shape:
        return y.reshape(output_shape)
    raise EvaluationError(
        f"the labels have shape {y.shape}, but the model's loss takes outputs of shape {output_shape}"
    )


def total_loss(model: Any, x: Any, y: Any, outputs: Any, weights: Any) -> Any:
    if layers.family(model) is keras:
        return model._compute_loss(x=x, y=y, y_pred=outputs, sample_weight=weights, training=False)
    return model.compute_loss(x, y, outputs, weights)


def example_losses(model: Any, y: Any, outputs: Any, weights: Any, total: Any) -> Any:
    """Each example's share of the total, with penalties spread evenly. None where that cannot be told."""
    loss = _single_loss(model)
    is_mean = getattr(loss, "reduction", "auto") in ("auto", "sum_over_batch_size")
    is_masked = getattr(outputs, "_keras_mask", None) is not None
    compiled = getattr(model, "_compile_loss", None) or getattr(model, "compiled_loss", None)
    is_scaled = getattr(compiled, "_user_loss_weights", None) is not None
    if (
        loss is None
        or not is_mean
        or is_masked
        or is_scaled
        or tf.nest.is_nested(outputs)
        or _is_overridden(model, "compute_loss")
    ):
        return None
    each = tf.cast(getattr(loss, "call", loss)(tf.cast(y, outputs.dtype), outputs), total.dtype)
    if not each.shape.rank or (weights is not None and weights.shape.rank != 1):
        return None
    each = tf.reduce_mean(tf.reshape(each, [tf.shape(each)[0], -1]), axis=1)
    each = each if weights is None else each * tf.cast(weights, each.dtype)
    return each + (total - tf.reduce_mean(each))
