"""Presents one batch's output beside its labels, in the forms that metrics need. Shapes never broadcast."""

import math
from functools import cached_property, reduce
from typing import Any

import numpy as np
from scipy.special import expit, log_softmax, logit, softmax

from orchestrator.config.metric_names import MetricEntry
from orchestrator.core.errors import EvaluationError, JobError
from orchestrator.evaluation.task import Reading
from orchestrator.evaluation.task.evidence import BatchOutput
from orchestrator.evaluation.task.form import add_up_to_one, are_in_range
from orchestrator.evaluation.task.kind import are_one_hot, lacks_axis, without_last_one
from orchestrator.protocol.task import DEFAULT_THRESHOLD, Label
from orchestrator.runtime.arrays import aligned, is_text

# Among a batch's views by output, that of the answers which a model has written goes by this name.
ANSWERS = ":answers"


def view_for(entry: MetricEntry, views: dict[str, "View"]) -> "View":
    """Returns the view that a metric reads."""
    return views[ANSWERS if ANSWERS in views and entry.reads_answers else entry.output]


def _product(parts: list[np.ndarray | None]) -> np.ndarray | None:
    """Multiplies the arrays that are not None, aligned on their first axes. Returns None if there are none."""
    present = [part for part in parts if part is not None]
    if not present:
        return None
    rank = max(part.ndim for part in present)
    return reduce(np.multiply, (aligned(part, rank) for part in present))


def _text_error(what: str, array: np.ndarray) -> EvaluationError:
    return EvaluationError(f"the {what} are text, such as {array.flat[0]!r:.40}, and this metric needs numbers")


class View:
    """One output for one batch. Each form of it is worked out once, when a metric first asks for it.

    A *position* is what has one answer: an example, a token or a pixel. Classes lie on the last axis.
    """

    def __init__(self, seen: BatchOutput, reading: Reading, all_labels: Any = None) -> None:
        self.seen = seen
        self.reading = reading
        self.description = reading.description
        # The labels of every output, as the data gives them.
        self.all_labels = all_labels
        self.size = len(seen.outputs)
        # References and hypotheses, decoded once for all the text metrics.
        self.texts: tuple[list[str], list[str]] | None = None
        axis = self.description.class_axis
        self._moved_axis = None if axis in (None, seen.outputs.ndim - 1) else axis

    def ignoring(self, label: Label) -> "View":
        """Returns a view of the same batch that also ignores this label."""
        return View(self.seen, self.reading.ignoring(label), self.all_labels)

    @cached_property
    def outputs(self) -> np.ndarray:
        """Returns the outputs with their classes last. If any is not finite, the masked ones are set to 0."""
        outputs = self.seen.outputs
        mask = self.seen.mask
        if mask is not None and outputs.dtype.kind == "f" and not np.isfinite(outputs).all():
            outputs = np.where(aligned(mask, outputs.ndim), outputs, 0)
        return outputs if self._moved_axis is None else np.moveaxis(outputs, self._moved_axis, -1)

    @cached_property
    def labels(self) -> np.ndarray:
        """Returns the labels with their axes in the order of `outputs`. Raises JobError if there are none."""
        labels = self.seen.labels
        if labels is None:
            raise JobError("the data has no labels, which this metric needs; give it `y`, or set `label`")
        axis = self._moved_axis
        shape = self.seen.outputs.shape
        if axis is not None and labels.shape == shape:
            return np.moveaxis(labels, axis, -1)
        if axis is not None and lacks_axis(labels.shape, shape, axis):
            return labels.reshape(self.outputs.shape[:-1])
        return labels

    def in_outputs_order(self, array: np.ndarray) -> np.ndarray:
        """Moves the classes back to the axis on which the model has them."""
        return array if self._moved_axis is None else np.moveaxis(array, -1, self._moved_axis)

    def _mismatch(self, expected: str) -> EvaluationError:
        assert self.seen.labels is not None
        return EvaluationError(
            f"the labels have shape {self.seen.labels.shape} and the outputs {self.seen.outputs.shape}; {expected}"
        )

    # Which positions count, and how much.

    @cached_property
    def _positions(self) -> tuple[int, ...]:
        """Returns the shape of `true_classes`."""
        if self.is_multilabel:
            return self.outputs.shape
        if self.description.class_axis is None:
            return without_last_one(self.outputs.shape)
        return self.outputs.shape[:-1]

    @cached_property
    def _are_one_hot(self) -> bool:
        """Returns whether the labels have a column for each class. Their values are not checked here."""
        shape = self.labels.shape
        count = self.description.class_count
        classifies = self.description.kind in ("binary", "multiclass")
        return classifies and shape[:-1] == self._positions and shape[-1] > 1 and count in (None, shape[-1])

    @cached_property
    def _not_ignored(self) -> np.ndarray | None:
        """Returns where the label is not an ignored one, or None if none is ignored or the shapes do not fit."""
        labelling = self.reading.labelling
        if self.seen.labels is None or not labelling.ignored:
            return None
        if self._are_one_hot and not is_text(self.labels):
            return ~labelling.ignores_rows(self.labels) & self.labels.any(-1)
        shape = without_last_one(self.labels.shape)
        if shape not in (without_last_one(self._positions), without_last_one(self.outputs.shape)):
            return None
        return ~labelling.is_ignored(self.labels).reshape(shape)

    @cached_property
    def counted(self) -> np.ndarray | None:
        """Returns where there is neither a mask, nor padding, nor an ignored label, or None if that is everywhere."""
        self.reading.require("is_masked")
        labelled = self.seen.labelled
        if labelled is not None and labelled.shape != self.outputs.shape[:2]:
            labelled = None
        counted = _product([self.seen.mask, labelled, self._not_ignored])
        if counted is None or counted.all():
            return None
        return counted[..., 0] if counted.ndim > 1 and counted.shape[-1] == 1 else counted

    @cached_property
    def weights(self) -> np.ndarray | None:
        """Returns the sample weights, with 0 for what does not count. They may lack the outputs' last axes."""
        weights = self.seen.weights
        shape = self.outputs.shape
        if weights is not None and weights.shape != shape[: weights.ndim]:
            raise EvaluationError(
                f"the sample weights have shape {weights.shape}; give one for each example, or each position of {shape}"
            )
        if self.counted is None:
            return weights
        return _product([weights, self.counted.astype(float)])

    def weights_for(self, shape: tuple[int, ...]) -> np.ndarray:
        """Returns the weights spread over this shape. Raises EvaluationError if they do not fit it."""
        if self.weights is None:
            return np.ones(shape)
        if self.weights.shape != shape[: self.weights.ndim]:
            raise EvaluationError(
                f"this metric has values of shape {shape}, "
                f"so it cannot follow weights or a mask of shape {self.weights.shape}"
            )
        return np.broadcast_to(aligned(self.weights, len(shape)), shape)

    @property
    def example_weights(self) -> np.ndarray:
        """Returns one weight for each example, for a metric that takes each as a whole."""
        if self.seen.weights is None:
            return np.ones(self.size)
        if self.seen.weights.ndim > 1:
            raise EvaluationError(f"the sample weights have shape {self.seen.weights.shape}; give one for each example")
        return self.seen.weights

    def _counted_in(self, shape: tuple[int, ...]) -> np.ndarray | None:
        """Returns where the weight is above 0, or None without weights. Any label may stand elsewhere."""
        return None if self.weights is None else self.weights_for(shape) > 0

    # As numbers to be compared.

    @cached_property
    def targets(self) -> np.ndarray:
        """Returns the labels as floats in the outputs' shape. Raises EvaluationError if they cannot be that."""
        if is_text(self.outputs):
            raise _text_error("outputs", self.outputs)
        if is_text(self.labels) and not self.description.classes:
            raise _text_error("labels", self.labels)
        if without_last_one(self.labels.shape) != without_last_one(self.outputs.shape):
            raise self._mismatch("this metric needs them equal")
        numbers = self.true_classes if is_text(self.labels) else self.labels
        return numbers.reshape(self.outputs.shape).astype(float)

    @cached_property
    def errors(self) -> np.ndarray:
        return self.outputs - self.targets

    # As classes.

    @property
    def is_multilabel(self) -> bool:
        return self.description.kind == "multilabel"

    @property
    def gives_classes(self) -> bool:
        """Returns whether the model has already chosen a class, as one that ends in an argmax has."""
        return self.outputs.dtype.kind != "f"

    @cached_property
    def scores(self) -> np.ndarray:
        """Returns each position's scores on the last axis, which has length 1 for one output for two classes."""
        if self.description.kind == "regression":
            raise JobError('the task is "regression", and this metric is for classes; remove it, or correct `task`')
        if self.gives_classes:
            raise EvaluationError("the model's output is a class, and this metric needs its scores; set `output`")
        if self.description.class_axis is None and not self.is_multilabel:
            return self.outputs.reshape(*self._positions, 1)
        return self.outputs

    def _require_one_hot(self) -> None:
        self.reading.require("kind")
        counted = self._counted_in(self._positions)
        if not are_one_hot(self.labels if counted is None else self.labels[counted]):
            raise JobError(
                "the labels have a column for each class, but they are not one-hot; "
                'for several labels on one example, set task = "multilabel"'
            )

    @cached_property
    def true_classes(self) -> np.ndarray:
        """Returns the number of each position's true class, or for a multi-label task 0 or 1 for each label."""
        self.reading.require("kind")
        labels = self.labels
        positions = self._positions
        if self._are_one_hot:
            self._require_one_hot()
            return labels.argmax(-1)
        if without_last_one(labels.shape) != without_last_one(positions):
            expected = "one class for each row of outputs, or one-hot"
            if self.is_multilabel:
                expected = "0 or 1 for each output"
            raise self._mismatch(f"labels must be {expected}")
        labels = labels.reshape(positions)
        counted = self._counted_in(positions)
        if self.is_multilabel:
            return self.reading.labelling.marks(labels, counted, positions[-1])
        return self.reading.labelling.class_numbers(labels, counted, self.description.class_count)

    @cached_property
    def soft_labels(self) -> np.ndarray | None:
        """Returns one-hot or soft labels in the shape of `distributions`, or None if they are plain classes."""
        labels = self.labels
        if self._are_one_hot:
            self._require_one_hot()
            return labels
        if labels.dtype.kind != "f" or not self.has_lone_scores or labels.size != self.scores.size:
            return None
        is_soft = are_in_range(labels) and (labels != np.round(labels)).any()
        return self._with_complement(1 - labels, labels) if is_soft else None

    @cached_property
    def form(self) -> str:
        """Returns the outputs' form. Raises EvaluationError if this batch refutes a guess of probabilities."""
        form = self.reading.require("form").form
        scores = self.scores
        assert form is not None
        if form == "probabilities" and self.reading.is_form_guessed:
            rows = scores if self.counted is None else scores[self._counted_in(self._positions)]
            are_probabilities = are_in_range if self.description.is_sigmoid or not rows.size else add_up_to_one
            if not are_probabilities(rows):
                raise EvaluationError(
                    "these outputs are not probabilities, but the job's earlier ones seemed to be; "
                    "set logits = true if they are all logits, or use two jobs"
                )
        return form

    def _exceeds_threshold(self, scores: np.ndarray) -> np.ndarray:
        """Returns 1 where a score's probability is above the threshold, and 0 elsewhere."""
        threshold = self.description.threshold
        scale = {"logits": logit(threshold), "log-probabilities": math.log(threshold)}
        return (scores > scale.get(self.form, threshold)).astype(np.int64)

    @cached_property
    def predicted_classes(self) -> np.ndarray:
        """Returns the model's answers in the form of `true_classes`."""
        self.reading.require("kind")
        if self.gives_classes:
            chosen = self.outputs.reshape(self._positions)
            if is_text(chosen):
                return self.reading.labelling.class_numbers(chosen, None, self.description.class_count)
            return chosen.astype(np.int64)
        if self.is_multilabel:
            return self._exceeds_threshold(self.scores)
        if self.scores.shape[-1] == 1:
            return self._exceeds_threshold(self.scores[..., 0])
        if self.scores.shape[-1] == 2 and self.description.threshold != DEFAULT_THRESHOLD:
            return (self.probabilities[..., 1] > self.description.threshold).astype(np.int64)
        return self.scores.argmax(-1)

    @cached_property
    def probabilities(self) -> np.ndarray:
        """Returns probabilities in the shape of `scores`. Those that the model gives itself are not checked."""
        if self.form not in ("logits", "log-probabilities"):
            return self.scores
        scores = self.scores.astype(float)
        if not self.reading.require("is_sigmoid").is_sigmoid:
            return softmax(scores, axis=-1)
        if self.form == "log-probabilities":
            return np.exp(scores)
        return expit(scores)

    @cached_property
    def checked_probabilities(self) -> np.ndarray:
        """Returns `probabilities`. Raises EvaluationError if they leave the range 0 to 1."""
        if not are_in_range(self.probabilities):
            raise EvaluationError(
                "this metric needs probabilities, but the outputs leave the range 0 to 1; "
                "set logits = true if they are logits"
            )
        return self.probabilities

    @property
    def has_lone_scores(self) -> bool:
        """Returns whether each score stands for a yes or no of its own."""
        return self.is_multilabel or self.scores.shape[-1] == 1

    def _with_complement(self, negative: np.ndarray, positive: np.ndarray) -> np.ndarray:
        """Stacks the values for no and for yes on a last axis, as two classes."""
        return np.stack([negative, positive], -1).reshape(*self._positions, 2)

    @cached_property
    def distributions(self) -> np.ndarray:
        """Returns for each position the probability of each of its classes. A lone score has two classes."""
        probabilities = self.checked_probabilities.astype(float)
        return self._with_complement(1 - probabilities, probabilities) if self.has_lone_scores else probabilities

    @cached_property
    def log_distributions(self) -> np.ndarray:
        """Returns the logarithm of `distributions`, from logits if possible, so that nothing is rounded to 0."""
        if self.form == "logits" or (self.form == "log-probabilities" and not self.has_lone_scores):
            scores = self.scores.astype(float)
            if self.has_lone_scores:
                scores = self._with_complement(np.zeros_like(scores), scores)
            return log_softmax(scores, axis=-1)
        least = np.finfo(self.scores.dtype).eps
        return np.log(np.clip(self.distributions, least, 1 - least))
