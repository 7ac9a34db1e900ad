"""Converts values and computes a stand-in loss, for both of TensorFlow's probes."""

from typing import Any

import numpy as np
import tensorflow as tf

from orchestrator.backends.shared.probe import Unsupported
from orchestrator.runtime.attempt import Attempt


def as_array(value: Any) -> np.ndarray:
    """Returns a value as a dense array, in a type that NumPy can save."""
    if hasattr(value, "dense_shape") and hasattr(value, "indices"):
        value = tf.math.unsorted_segment_sum(value.values, value.indices, value.dense_shape[0])
    array = np.asarray(value.numpy() if hasattr(value, "numpy") else value)
    return array.astype("float32") if array.dtype.name == "bfloat16" else array


def _cross_entropy(view: Any, outputs: Any) -> Any:
    """Returns the cross-entropy at each position, with the outputs read as the view reads them."""
    scores = tf.reshape(outputs, view.scores.shape)
    are_logits = view.form in ("logits", "log-probabilities")
    if view.has_lone_scores:
        scores = tf.reshape(scores, view.true_classes.shape)
        other_class = tf.zeros_like(scores) if are_logits else 1 - scores
        scores = tf.stack([other_class, scores], -1)
    logs = tf.nn.log_softmax(scores) if are_logits else tf.math.log(tf.maximum(scores, 1e-30))
    labels = view.soft_labels
    if labels is None:
        labels = view.true_classes[..., None] == np.arange(logs.shape[-1])
    return -tf.reduce_sum(logs * labels.astype(outputs.dtype.as_numpy_dtype), -1)


def stand_in_loss(attempt: Attempt, batch: Any, outputs: Any) -> Any:
    """Returns a loss for a model that has none: cross-entropy if the job classifies, or else the squared error."""
    if batch is None or batch.y is None or not attempt.view_of:
        raise Unsupported("gradients need a loss, and there are no labels")
    view = attempt.view_of(batch, outputs.numpy())
    dtype = outputs.dtype.as_numpy_dtype
    task = view.description
    if task.class_axis is not None:
        outputs = tf.experimental.numpy.moveaxis(outputs, task.class_axis, -1)
    if task.kind == "regression":
        losses = tf.square(outputs - view.targets.astype(dtype))
    elif task.kind and task.blank is None and not view.gives_classes:
        losses = _cross_entropy(view, outputs)
    else:
        raise Unsupported("the model has no loss, and its labels are not in the shape of its outputs")
    weights = view.weights_for(tuple(losses.shape))
    return tf.reduce_sum(losses * (weights / weights.sum()).astype(dtype))
