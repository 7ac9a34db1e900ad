"""What diagnostics can ask of a model, whatever its format."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from orchestrator.config import metric_names
from orchestrator.dumps import Recorded
from orchestrator.job import Attempt


class Unsupported(Exception):
    """This format or kind of job cannot give that. The text says why."""


def unique(names: Iterable[str]) -> list[str]:
    """Layers of nested models may share a name."""
    counts: dict[str, int] = {}
    result = []
    for name in names:
        counts[name] = counts.get(name, 0) + 1
        result.append(name if counts[name] == 1 else f"{name}#{counts[name]}")
    return result


def as_array(value: Any) -> np.ndarray:
    """Dense, and in a type that NumPy can save."""
    if hasattr(value, "dense_shape") and hasattr(value, "indices"):
        value = tf.math.unsorted_segment_sum(value.values, value.indices, value.dense_shape[0])
    array = np.asarray(value.numpy() if hasattr(value, "numpy") else value)
    return array.astype("float32") if array.dtype.name == "bfloat16" else array


def is_broken(array: np.ndarray) -> bool:
    return array.dtype.kind == "f" and not np.isfinite(array).all()


def stand_in_loss(attempt: Attempt, batch: Any, outputs: Any) -> Any:
    """For a model with no loss of its own: cross-entropy where the job classifies, else the squared error."""
    job = attempt.task.job
    if batch is None or batch.y is None:
        raise Unsupported("gradients need a loss, and there are no labels")
    labels = attempt.model.labels_for_output(batch.y)
    if not set(job.metrics) & set(metric_names.CLASSIFICATION):
        if labels.size != np.prod(outputs.shape) or labels.dtype.kind not in "biuf":
            raise Unsupported("the model has no loss, and its labels are not in the shape of its outputs")
        each = tf.square(outputs - labels.reshape(outputs.shape).astype(outputs.dtype.as_numpy_dtype))
    else:
        scores = outputs[:, None] if outputs.shape.rank == 1 else outputs
        decided = job.logits if job.logits is not None else attempt.result.logits
        is_plain = attempt.model.ending == "probabilities" or bool(
            np.min(scores) >= 0 and np.allclose(np.sum(scores, -1), 1, atol=1e-2)
        )
        are_logits = not is_plain if decided is None else decided
        if scores.shape[-1] == 1:
            scores = tf.concat([tf.zeros_like(scores) if are_logits else 1 - scores, scores], -1)
        logs = tf.nn.log_softmax(scores) if are_logits else tf.math.log(tf.maximum(scores, 1e-30))
        one_hot = (
            labels
            if labels.shape == logs.shape
            else labels.reshape(logs.shape[:-1])[..., None] == np.arange(logs.shape[-1])
        )
        each = -tf.reduce_sum(logs * one_hot.astype(logs.dtype.as_numpy_dtype), -1)
    each = tf.reduce_mean(tf.reshape(each, [batch.size, -1]), 1)
    weights = np.ones(batch.size) if batch.weights is None else batch.weights.reshape(batch.size, -1).mean(1)
    return tf.reduce_sum(each * (weights / weights.sum()).astype(each.dtype.as_numpy_dtype))


class Probe(ABC):
    """`batch` is None where the model brings its own input."""

    @abstractmethod
    def variables(self) -> list[tuple[str, np.ndarray, bool]]:
        """Each floating-point variable's name and value, and whether it is trainable."""

    @abstractmethod
    def gradients(self, batch: Any) -> dict[str, np.ndarray]: ...

    @abstractmethod
    def activations(self, batch: Any) -> dict[str, np.ndarray]: ...

    @abstractmethod
    def record(self, batch: Any, is_wanted: Callable[[str], bool]) -> list[Recorded]: ...

    @abstractmethod
    def first_non_finite(self, batch: Any) -> tuple[str, np.ndarray] | None: ...

    @abstractmethod
    def graph_def(self, batch: Any) -> Any: ...

    def add_own_summaries(self, summary: Any) -> None:  # noqa: B027
        """Only a `graph` job has any."""
