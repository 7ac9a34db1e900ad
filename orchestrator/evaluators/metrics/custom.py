"""Metrics that are not ours: Keras's classes, and users' functions."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from orchestrator.config import metric_names
from orchestrator.errors import EvaluationError, JobError, describe, did_you_mean
from orchestrator.evaluators.metrics.base import Metric
from orchestrator.evaluators.metrics.view import View
from orchestrator.job import as_number
from orchestrator.usercode import located

# Keras's modules whose metrics compare outputs with a threshold or take their logarithm.
_ON_PROBABILITIES = ("confusion_metrics", "f_score_metrics", "probabilistic_metrics")


class WholeSet(Metric):
    def __init__(self, reference: str, function: Callable[..., Any]) -> None:
        self._reference, self._function = reference, function
        self._parts: list[tuple[Any, Any, Any]] = []

    def update(self, view: View) -> None:
        self._parts.append((view.batch.y, view.outputs, view.batch.weights))

    def result(self) -> float:
        labels, outputs, weights = tf.nest.map_structure(
            lambda *parts: None if parts[0] is None else np.concatenate(parts), *self._parts
        )
        parameters = inspect.signature(self._function).parameters
        weighing = {} if weights is None else {"sample_weight": weights}
        if (
            weighing
            and "sample_weight" not in parameters
            and not any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        ):
            raise JobError(f"the data has sample weights, so {self._reference} must take an argument `sample_weight`")
        try:
            value = self._function(labels, outputs, **weighing)
        except Exception as error:
            raise EvaluationError(f"{self._reference} failed: {located(error)}") from error
        return as_number(value, f"what {self._reference} returns")


class KerasMetric(Metric):
    def __init__(self, kind: type) -> None:
        self._name, self._module = kind.__name__, kind.__module__
        self._metric = kind()

    def _arguments(self, view: View) -> tuple[np.ndarray, ...]:
        """Labels and outputs in the one form that the class reads as it is meant to."""
        if self._name in ("Mean", "Sum"):
            return (view.outputs,)
        if self._name == "Accuracy":
            return view.true_classes, view.predicted_classes
        is_probabilistic = self._module.endswith(_ON_PROBABILITIES) and self._name != "Poisson"
        outputs = view.probabilities if is_probabilistic or self._name.startswith("Binary") else view.outputs
        if self._name.startswith("Sparse"):
            return view.true_classes, outputs
        if view.labels.size == outputs.size:
            return view.targets.reshape(outputs.shape), outputs
        if "Categorical" in self._name or is_probabilistic:
            classes = view.true_classes[..., None]
            # With two classes a threshold metric is about class 1, like the built-in ones.
            if outputs.shape[-1] == 2 and self._module.endswith("confusion_metrics"):
                return classes, outputs[..., 1:]
            return (classes == np.arange(outputs.shape[-1])).astype("float32"), outputs
        return view.targets, outputs

    def update(self, view: View) -> None:
        arguments, weights = self._arguments(view), view.batch.weights
        if weights is not None and self._module.endswith("confusion_metrics"):
            weights = view.weights_for(arguments[-1].shape)
        self._metric.update_state(*arguments, sample_weight=weights)

    def result(self) -> float | np.ndarray:
        value = np.asarray(self._metric.result())
        return float(value.item()) if value.size == 1 else value


def keras_metric(name: str) -> Callable[[], Metric]:
    classes = {key: value for key, value in vars(keras.metrics).items() if inspect.isclass(value) and key != "Metric"}
    if name not in classes:
        raise JobError(
            f"`metrics` has {name!r}, which is no Keras metric{did_you_mean(name, [*classes, *metric_names.BUILT_IN])}"
        )
    try:
        classes[name]()
    except TypeError as error:
        raise JobError(
            f"the Keras metric {name} needs arguments, so wrap it in a function: {describe(error)}"
        ) from None
    return partial(KerasMetric, classes[name])
