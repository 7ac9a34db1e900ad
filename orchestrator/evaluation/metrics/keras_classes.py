"""Runs Keras's metric classes, and gives each its labels and outputs in the one form that it reads rightly."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from orchestrator.config import metric_names
from orchestrator.config.metric_names import MetricEntry
from orchestrator.core.errors import JobError, describe, did_you_mean
from orchestrator.evaluation.metrics.base import Metric
from orchestrator.evaluation.metrics.view import View

# Keras's modules whose metrics compare outputs with a threshold or take their logarithm.
_ON_PROBABILITIES = ("confusion_metrics", "f_score_metrics", "probabilistic_metrics")
_ON_CLASSES = (*_ON_PROBABILITIES, "accuracy_metrics", "iou_metrics")


def _metric_classes() -> dict[str, type]:
    # This is imported late, so that the built-in metrics need no TensorFlow.
    from orchestrator.backends.keras.metrics import metric_classes

    return metric_classes()


def is_for_classes(name: str) -> bool:
    """Returns whether the Keras metric of this name judges a classifier."""
    return _metric_classes()[name].__module__.endswith(_ON_CLASSES) and name != "Poisson"


def _one_hot(view: View) -> np.ndarray:
    return (view.true_classes[..., None] == np.arange(view.scores.shape[-1])).astype("float32")


class KerasMetric(Metric):
    """One of Keras's metrics, with the job's arguments and threshold."""

    def __init__(self, kind: type, arguments: dict[str, Any], threshold: float | None) -> None:
        self._name = kind.__name__
        self._module = kind.__module__
        self._given = arguments
        takes = inspect.signature(kind).parameters
        # We move the classes to the last axis, and leave out what is ignored.
        settings = {key: value for key, value in arguments.items() if key != "ignore_class"}
        if "axis" in arguments and is_for_classes(self._name):
            settings["axis"] = -1
        has_own_threshold = arguments.keys() & {"threshold", "thresholds", "top_k"}
        if threshold is not None and not has_own_threshold and self._name != "AUC":
            settings |= {key: threshold for key in ("threshold", "thresholds") if key in takes}
        self._metric = kind(**settings)

    def _scores(self, view: View) -> np.ndarray:
        """Returns the outputs in the form that this metric reads: probabilities, or as the model gives them."""
        threshold = self._given.get("threshold")
        if self._given.get("from_logits") and view.form not in ("logits", "log-probabilities"):
            raise JobError(
                f"{self._name} has `from_logits`, but the outputs are {view.form}; remove it, or set logits = true"
            )
        if self._given.get("from_logits") or (threshold is not None and not 0 < threshold < 1):
            return view.scores
        is_probabilistic = self._module.endswith(_ON_PROBABILITIES) and self._name != "Poisson"
        if is_probabilistic or self._name.startswith("Binary"):
            return view.probabilities
        return view.scores if is_for_classes(self._name) and not view.gives_classes else view.outputs

    def _for_overlap(self, view: View) -> tuple[np.ndarray, np.ndarray]:
        """Returns the labels and the predictions for an IoU metric, each as classes or one-hot as it wants."""
        if self._name == "BinaryIoU" and not view.gives_classes:
            scores = self._scores(view)
            return view.true_classes[..., None], scores[..., None] if view.is_multilabel else scores[..., -1:]
        true = view.true_classes
        predicted = view.predicted_classes
        all_classes = np.arange(self._metric.num_classes)

        def encoded(classes: np.ndarray, is_sparse: bool) -> np.ndarray:
            return classes[..., None] if is_sparse else (classes[..., None] == all_classes).astype("float32")

        return encoded(true, self._metric.sparse_y_true), encoded(predicted, self._metric.sparse_y_pred)

    def _arguments(self, view: View) -> tuple[np.ndarray, ...]:
        """Returns the arrays for `update_state`. Each has rows on its last axis, unless it has only one axis."""
        if self._name in ("Mean", "Sum"):
            return (view.outputs,)
        if self._name == "Accuracy":
            return view.true_classes[..., None], view.predicted_classes[..., None]
        if self._module.endswith("iou_metrics"):
            return self._for_overlap(view)
        outputs = self._scores(view)
        if self._name.startswith("Sparse"):
            return view.true_classes[..., None], outputs
        if view.labels.size == outputs.size:
            is_coded = is_for_classes(self._name) and outputs.shape[-1] == 1 and view.description.classes
            labels = view.true_classes if is_coded else view.targets
            return labels.reshape(outputs.shape), outputs
        if "Categorical" not in self._name and not is_for_classes(self._name):
            return view.targets, outputs
        # With two classes a threshold metric is about class 1, like the built-in ones.
        picks_classes = self._given.keys() & {"class_id", "top_k", "multi_label"}
        is_of_one_class = self._module.endswith("confusion_metrics") and not picks_classes
        if outputs.shape[-1] == 1 or (outputs.shape[-1] == 2 and is_of_one_class):
            return view.true_classes[..., None], outputs[..., -1:]
        return _one_hot(view), outputs

    def _as_rows(self, arguments: list[np.ndarray], view: View) -> tuple[list[np.ndarray], np.ndarray | None]:
        """Returns the arguments with one row for each position that has any weight, and those rows' weights."""
        arguments = [array[:, None] if array.ndim == 1 else array for array in arguments]
        if view.weights is None:
            return [array.reshape(-1, array.shape[-1]) for array in arguments], None
        shape = arguments[-1].shape
        is_by_element = self._module.endswith("confusion_metrics") or self._name in ("Mean", "Sum")
        if is_by_element:
            weights = view.weights_for(shape).reshape(-1, shape[-1])
        elif view.weights.ndim == len(shape):
            # Each element has a weight of its own, so each becomes a row.
            arguments = [array[..., None] for array in arguments]
            weights = view.weights_for(shape).reshape(-1, 1)
        else:
            weights = view.weights_for(shape[:-1]).reshape(-1, 1)
        rows = [array.reshape(-1, array.shape[-1]) for array in arguments]
        # What weighs nothing may hold anything, and Keras would check it all the same.
        kept = weights.any(1)
        rows = [np.where(weights[kept] > 0, array[kept], 0) for array in rows]
        return rows, (weights[kept] if is_by_element else weights[kept, 0])

    def update(self, view: View) -> None:
        if "ignore_class" in self._given:
            view = view.ignoring(self._given["ignore_class"])
        arguments = list(self._arguments(view))
        if arguments[-1].ndim == 1 and "axis" not in inspect.signature(type(self._metric)).parameters:
            # Keras would take the batch for one example, so that a short last batch weighed as much as the others.
            arguments = [array[:, None] for array in arguments]
        needs_rows = self._module.endswith(("f_score_metrics", "iou_metrics")) or self._name == "R2Score"
        if view.weights is None and not view.description.is_masked and not needs_rows:
            self._metric.update_state(*arguments)
            return
        rows, weights = self._as_rows(arguments, view)
        if len(rows[0]):
            self._metric.update_state(*rows, sample_weight=weights)

    def result(self) -> float | np.ndarray:
        value = np.asarray(self._metric.result())
        return float(value.item()) if value.size == 1 else value


def maker(entry: MetricEntry, threshold: float | None) -> Callable[[], Metric]:
    """Returns a function that makes this Keras metric. Raises JobError if its name or its arguments are wrong."""
    name = entry.name
    classes = _metric_classes()
    if name not in classes:
        hint = did_you_mean(name, [*classes, *metric_names.BUILT_IN], cutoff=0.75)
        raise JobError(f"`metrics` has {name!r}, which is no Keras metric{hint}")
    try:
        classes[name](**entry.arguments)
    except (TypeError, ValueError) as error:
        parameters = inspect.signature(classes[name]).parameters.values()
        required = [p.name for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
        wanted = "".join(f", {parameter} = …" for parameter in required)
        advice = f'write {{ name = "{name}"{wanted} }}' if wanted and not entry.arguments else "correct its arguments"
        raise JobError(f"the Keras metric {name} cannot be made; {advice}: {describe(error)}") from None
    return partial(KerasMetric, classes[name], entry.arguments, threshold)
