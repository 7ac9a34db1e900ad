"""What both of TensorFlow's probes need."""

from typing import Any

import numpy as np
import tensorflow as tf

from orchestrator.backends.shared.probe import Unsupported
from orchestrator.runtime.attempt import Attempt


def as_array(value: Any) -> np.ndarray:
    """Dense, and in a type that NumPy can save."""
    if hasattr(value, "dense_shape") and hasattr(value, "indices"):
        value = tf.math.unsorted_segment_sum(value.values, value.indices, value.dense_shape[0])
    array = np.asarray(value.numpy() if hasattr(value, "numpy") else value)
    return array.astype("float32") if array.dtype.name == "bfloat16" else array


def stand_in_loss(attempt: Attempt, batch: Any, outputs: Any) -> Any:
    """For a model with no loss of its own: cross-entropy where the job classifies, else the squared error."""
    if batch is None or batch.y is None or not attempt.view_of:
        raise Unsupported("gradients need a loss, and there are no labels")
    view = attempt.view_of(batch, outputs.numpy())
    dtype, task = outputs.dtype.as_numpy_dtype, view.description
    if task.class_axis is not None:
        outputs = tf.experimental.numpy.moveaxis(outputs, task.class_axis, -1)
    if task.kind == "regression":
        each = tf.square(outputs - view.targets.astype(dtype))
    elif task.kind and task.blank is None and not view.gives_classes:
        scores, are_logits = tf.reshape(outputs, view.scores.shape), view.form in ("logits", "log-probabilities")
        if view.has_lone_scores:
            scores = tf.reshape(scores, view.true_classes.shape)
            scores = tf.stack([tf.zeros_like(scores) if are_logits else 1 - scores, scores], -1)
        logs = tf.nn.log_softmax(scores) if are_logits else tf.math.log(tf.maximum(scores, 1e-30))
        one_hot = (
            view.true_classes[..., None] == np.arange(logs.shape[-1]) if view.soft_labels is None else view.soft_labels
        )
        each = -tf.reduce_sum(logs * one_hot.astype(dtype), -1)
    else:
        raise Unsupported("the model has no loss, and its labels are not in the shape of its outputs")
    weights = view.weights_for(tuple(each.shape))
    return tf.reduce_sum(each * (weights / weights.sum()).astype(dtype))
