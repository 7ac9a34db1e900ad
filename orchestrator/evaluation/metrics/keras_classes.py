"""Keras's metric classes, each given labels and outputs in the one form that it reads as it is meant to."""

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


def _classes() -> dict[str, type]:
    # Only now, so that the built-in metrics need no TensorFlow.
    from orchestrator.backends.keras.metrics import metric_classes

    return metric_classes()


def is_for_classes(name: str) -> bool:
    return _classes()[name].__module__.endswith(_ON_CLASSES) and name != "Poisson"


def _one_hot(view: View) -> np.ndarray:
    return (view.true_classes[..., None] == np.arange(view.scores.shape[-1])).astype("float32")


class KerasMetric(Metric):
    def __init__(self, kind: type, arguments: dict[str, Any], threshold: float | None) -> None:
        self._name, self._module, self._given = kind.__name__, kind.__module__, arguments
        takes = inspect.signature(kind).parameters
        # We move the classes to the last axis, and leave out what is ignored.
        settings = {key: value for key, value in arguments.items() if key != "ignore_class"}
        settings |= {"axis": -1} if "axis" in arguments and is_for_classes(self._name) else {}
        if (
            threshold is not None
            and not arguments.keys() & {"threshold", "thresholds", "top_k"}
            and self._name != "AUC"
        ):
            settings |= {key: threshold for key in ("threshold", "thresholds") if key in takes}
        self._metric = kind(**settings)

    def _scores(self, view: View) -> np.ndarray:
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
        if self._name == "BinaryIoU" and not view.gives_classes:
            scores = self._scores(view)
            return view.true_classes[..., None], scores[..., None] if view.is_multilabel else scores[..., -1:]
        sides = ((view.true_classes, "sparse_y_true"), (view.predicted_classes, "sparse_y_pred"))
        count = np.arange(self._metric.num_classes)
        true, predicted = (
            classes[..., None] if getattr(self._metric, key) else (classes[..., None] == count).astype("float32")
            for classes, key in sides
        )
        return true, predicted

    def _arguments(self, view: View) -> tuple[np.ndarray, ...]:
        """Each has a row of values on its last axis, unless there is only the examples' axis."""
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
            return (view.true_classes if is_coded else view.targets).reshape(outputs.shape), outputs
        if "Categorical" not in self._name and not is_for_classes(self._name):
            return view.targets, outputs
        # With two classes a threshold metric is about class 1, like the built-in ones.
        is_of_one_class = self._module.endswith("confusion_metrics") and not self._given.keys() & {
            "class_id",
            "top_k",
            "multi_label",
        }
        if outputs.shape[-1] == 1 or (outputs.shape[-1] == 2 and is_of_one_class):
            return view.true_classes[..., None], outputs[..., -1:]
        return _one_hot(view), outputs

    def update(self, view: View) -> None:
        view = view.ignoring(self._given["ignore_class"]) if "ignore_class" in self._given else view
        arguments = list(self._arguments(view))
        if arguments[-1].ndim == 1 and "axis" not in inspect.signature(type(self._metric)).parameters:
            # Keras would take the batch for one example, so that a short last batch weighed as much as the others.
            arguments = [array[:, None] for array in arguments]
        needs_rows = self._module.endswith(("f_score_metrics", "iou_metrics")) or self._name == "R2Score"
        if view.weights is None and not view.description.is_masked and not needs_rows:
            self._metric.update_state(*arguments)
            return
        arguments = [array[:, None] if array.ndim == 1 else array for array in arguments]
        shape, weights = arguments[-1].shape, None
        if view.weights is not None:
            is_by_element = self._module.endswith("confusion_metrics") or self._name in ("Mean", "Sum")
            if view.weights.ndim == len(shape) and not is_by_element:
                arguments, shape = [array[..., None] for array in arguments], (*shape, 1)
            weights = view.weights_for(shape if is_by_element else shape[:-1]).reshape(
                -1, shape[-1] if is_by_element else 1
            )
        rows = [array.reshape(-1, array.shape[-1]) for array in arguments]
        if weights is not None:
            # What weighs nothing may hold anything, and Keras would check it all the same.
            kept = weights.any(1)
            rows = [np.where(weights[kept] > 0, array[kept], 0) for array in rows]
            weights = weights[kept] if is_by_element else weights[kept, 0]
        if len(rows[0]):
            self._metric.update_state(*rows, sample_weight=weights)

    def result(self) -> float | np.ndarray:
        value = np.asarray(self._metric.result())
        return float(value.item()) if value.size == 1 else value


def maker(entry: MetricEntry, threshold: float | None) -> Callable[[], Metric]:
    name, classes = entry.name, _classes()
    if name not in classes:
        hint = did_you_mean(name, [*classes, *metric_names.BUILT_IN], cutoff=0.75)
        raise JobError(f"`metrics` has {name!r}, which is no Keras metric{hint}")
    try:
        classes[name](**entry.arguments)
    except (TypeError, ValueError) as error:
        parameters = inspect.signature(classes[name]).parameters.values()
        wanted = "".join(
            f", {each.name} = …"
            for each in parameters
            if each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD
        )
        advice = f'write {{ name = "{name}"{wanted} }}' if wanted and not entry.arguments else "correct its arguments"
        raise JobError(f"the Keras metric {name} cannot be made; {advice}: {describe(error)}") from None
    return partial(KerasMetric, classes[name], entry.arguments, threshold)
