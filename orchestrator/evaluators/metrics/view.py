"""One batch's outputs beside its labels, in the forms that metrics need. Shapes never broadcast."""

from functools import cached_property

import numpy as np
from scipy.special import expit, softmax

from orchestrator.errors import EvaluationError
from orchestrator.evaluators.data.batch import Batch
from orchestrator.evaluators.metrics.logits import Reading
from orchestrator.models.base import Model, Prediction


def _without_last_axis(array: np.ndarray) -> np.ndarray:
    return array[..., 0] if array.ndim > 1 and array.shape[-1] == 1 else array


class View:
    def __init__(self, prediction: Prediction, batch: Batch, model: Model, reading: Reading) -> None:
        self.prediction, self.batch, self._model, self._reading = prediction, batch, model, reading
        # References and hypotheses, decoded once for all the text metrics.
        self.texts: tuple[list[str], list[str]] | None = None

    @property
    def outputs(self) -> np.ndarray:
        assert self.prediction.outputs is not None
        return self.prediction.outputs

    @property
    def labels(self) -> np.ndarray:
        return self._model.labels_for_output(self.batch.y)

    def _require_numbers(self) -> None:
        for what, array in (("labels", self.labels), ("outputs", self.outputs)):
            if array.dtype.kind not in "biuf":
                raise EvaluationError(
                    f"the {what} are text, such as {array.flat[0]!r:.40}, and this metric needs numbers"
                )

    def _mismatch(self, expected: str) -> EvaluationError:
        return EvaluationError(
            f"the labels have shape {self.labels.shape} and the outputs {self.outputs.shape}; {expected}"
        )

    def weights_for(self, shape: tuple[int, ...]) -> np.ndarray:
        weights = self.batch.weights
        if weights is None:
            return np.ones(shape)
        if weights.shape != shape[: weights.ndim]:
            raise EvaluationError(
                f"the sample weights have shape {weights.shape}; give one for each example, or each position of {shape}"
            )
        return np.broadcast_to(weights.reshape(weights.shape + (1,) * (len(shape) - weights.ndim)), shape)

    @cached_property
    def targets(self) -> np.ndarray:
        """The labels in the outputs' own shape."""
        self._require_numbers()
        if _without_last_axis(self.labels).shape != _without_last_axis(self.outputs).shape:
            raise self._mismatch("this metric needs them equal")
        return self.labels.reshape(self.outputs.shape).astype(float)

    @cached_property
    def errors(self) -> np.ndarray:
        return self.outputs - self.targets

    @cached_property
    def gives_classes(self) -> bool:
        """The model has already chosen, as one that ends in an argmax has."""
        return self.outputs.dtype.kind in "biu"

    @cached_property
    def scores(self) -> np.ndarray:
        """With classes on the last axis, which has length 1 for a model with one output for two classes."""
        self._require_numbers()
        if self.gives_classes:
            raise EvaluationError("the model's output is a class, and this metric needs its scores; set `output`")
        return self.outputs[:, None] if self.outputs.ndim == 1 else self.outputs

    @property
    def class_count(self) -> int | None:
        return None if self.gives_classes else max(2, self.scores.shape[-1])

    @cached_property
    def true_classes(self) -> np.ndarray:
        return self.batch.remembered("classes", (self.outputs.shape, self.gives_classes), self._read_classes)

    def _read_classes(self) -> np.ndarray:
        self._require_numbers()
        labels, count = self.labels, self.class_count
        positions = _without_last_axis(self.outputs).shape if count is None else self.scores.shape[:-1]
        if labels.shape[:-1] == positions and labels.shape[-1] > 1 and count in (None, labels.shape[-1]):
            if (labels < 0).any() or not np.allclose(labels.sum(-1), 1, atol=1e-3):
                raise EvaluationError(
                    "the labels have a column for each class, but they are not one-hot; "
                    "for several labels on one example, use Keras's BinaryAccuracy, Precision or Recall"
                )
            return labels.argmax(-1)
        if labels.shape not in (positions, (*positions, 1)):
            raise self._mismatch("labels must be one class for each row of outputs, or one-hot")
        labels = labels.reshape(positions)
        if (odd := labels[labels != np.round(labels)] if labels.dtype.kind == "f" else labels[:0]).size:
            raise EvaluationError(f"the label {odd[0]} is not a class; use mae, mse or r2 for a regression")
        if (outside := labels[(labels < 0) | (labels >= (count or 2**24))]).size:
            known = f"the model's {count} classes (0 to {count - 1})" if count else "the classes, which count from 0"
            raise EvaluationError(f"the label {int(outside[0])} is outside {known}; check the labels")
        return labels.astype(np.int64)

    @cached_property
    def are_logits(self) -> bool:
        return self._reading.are_logits(self.scores)

    @cached_property
    def predicted_classes(self) -> np.ndarray:
        if self.gives_classes:
            return _without_last_axis(self.outputs).astype(np.int64)
        if self.scores.shape[-1] > 1:
            return self.scores.argmax(-1)
        return (self.scores[..., 0] > (0 if self.are_logits else 0.5)).astype(np.int64)

    @cached_property
    def probabilities(self) -> np.ndarray:
        """In the shape of `scores`."""
        if not self.are_logits:
            return self.scores
        scores = self.scores.astype(float)
        return expit(scores) if scores.shape[-1] == 1 else softmax(scores, axis=-1)
