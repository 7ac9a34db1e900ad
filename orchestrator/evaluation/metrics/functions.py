"""Users' metric functions, which get the whole set at once."""

import inspect
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from orchestrator.config.metric_names import MetricEntry
from orchestrator.core.errors import EvaluationError, JobError
from orchestrator.core.usercode import located
from orchestrator.evaluation.data.batch import LABEL_PADDING
from orchestrator.evaluation.metrics.base import Metric
from orchestrator.evaluation.metrics.view import View
from orchestrator.evaluation.returned import as_number, checked_scores
from orchestrator.runtime.arrays import aligned, dense, joined, mapped

Value = float | dict[str, float]


def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    with suppress(TypeError, ValueError):
        return inspect.signature(function).parameters
    return {}


def wants_probabilities(function: Callable[..., Any]) -> bool:
    return list(_parameters(function))[1:2] in (["y_prob"], ["y_proba"])


def _agree(a: Value, b: Value) -> bool:
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_agree(a[key], b[key]) for key in a)
    return (
        isinstance(a, float)
        and isinstance(b, float)
        and (math.isclose(a, b, rel_tol=1e-5, abs_tol=1e-9) or (math.isnan(a) and math.isnan(b)))
    )


@dataclass(frozen=True)
class _Part:
    """One batch. `counted` is None if all of it counts."""

    labels: Any
    outputs: np.ndarray
    weights: np.ndarray | None
    counted: np.ndarray | None
    own_labels: np.ndarray | None


class WholeSet(Metric):
    def __init__(self, entry: MetricEntry, function: Callable[..., Any]) -> None:
        self._entry, self._function = entry, function
        self._parts: list[_Part] = []
        parameters = _parameters(function)
        self._takes_weights = "sample_weight" in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        self._needs_weights = (
            "sample_weight" in parameters and parameters["sample_weight"].default is inspect.Parameter.empty
        )

    def update(self, view: View) -> None:
        own, outputs = view.seen.labels, view.seen.outputs
        labels = own if self._entry.output else mapped(lambda part: dense(part, LABEL_PADDING), view.all_labels)
        if view.seen.weights is not None and not self._takes_weights:
            raise JobError(f"the data has sample weights, so {self._entry.name} must take an argument `sample_weight`")
        if view.counted is not None:
            own, outputs = None if own is None else view.labels, view.outputs
            labels = own if isinstance(labels, np.ndarray) else labels
        if wants_probabilities(self._function):
            probabilities = view.probabilities if view.form == "scores" else view.checked_probabilities
            outputs = probabilities.reshape(view.outputs.shape)
            if own is not None and view.description.classes and own.size == view.true_classes.size:
                labels = own = view.true_classes.reshape(own.shape)
        self._parts.append(_Part(labels, outputs, view.seen.weights, view.counted, own))

    def _call(self, labels: Any, outputs: np.ndarray, weights: np.ndarray | None) -> Value:
        if weights is None and self._needs_weights:
            weights = np.ones(outputs.shape[:-1] or outputs.shape)
        name, weighing = self._entry.name, {} if weights is None else {"sample_weight": weights}
        try:
            value = self._function(labels, outputs, **weighing, **self._entry.arguments)
        except Exception as error:
            raise EvaluationError(f"{name} failed: {located(error)}") from error
        return checked_scores(value, name) if isinstance(value, Mapping) else as_number(value, f"what {name} returns")

    def _whole(self) -> tuple[Any, np.ndarray, np.ndarray | None]:
        try:
            return joined([(part.labels, part.outputs, part.weights) for part in self._parts])
        except ValueError:
            raise EvaluationError(
                f"the batches differ in shape, and {self._entry.name} gets them as one array; pad them alike"
            ) from None

    def result(self) -> Value:
        rank = max((part.counted.ndim for part in self._parts if part.counted is not None), default=0)
        if not rank:
            return self._call(*self._whole())
        shapes = [part.outputs.shape[:rank] for part in self._parts]
        counted = [
            np.broadcast_to(True if part.counted is None else aligned(part.counted, rank), shape)
            for part, shape in zip(self._parts, shapes, strict=True)
        ]
        if (value := self._if_it_leaves_them_out(counted, by_weights=False)) is not None:
            return value
        if self._takes_weights and (value := self._if_it_leaves_them_out(counted, by_weights=True)) is not None:
            return value
        return self._on_counted_positions(counted)

    def _if_it_leaves_them_out(self, counted: list[np.ndarray], *, by_weights: bool) -> Value | None:
        """A function that leaves out the padding itself gives the same for any outputs there."""
        with suppress(EvaluationError):
            labels, outputs, weights = self._whole()
            shown = np.concatenate(counted)
            if by_weights:
                weights = (
                    shown * 1.0 if weights is None else aligned(weights, shown.ndim) * aligned(shown, weights.ndim)
                )
            rows = outputs.reshape(-1, outputs.shape[-1])
            others = [np.roll(outputs, 1, -1), np.random.default_rng(0).permutation(rows).reshape(outputs.shape)]
            changed = (np.where(aligned(shown, outputs.ndim), outputs, other) for other in others)
            value = self._call(labels, outputs.copy(), weights)
            if all(_agree(value, self._call(labels, each, weights)) for each in changed):
                return value
        return None

    def _on_counted_positions(self, counted: list[np.ndarray]) -> Value:
        """As one long sequence, and as many of length 1: a function for which those differ is about sequences."""
        rank, parts = counted[0].ndim, []
        for part, shown in zip(self._parts, counted, strict=True):
            weights = (
                None
                if part.weights is None
                else np.broadcast_to(aligned(part.weights, rank), shown.shape + part.weights.shape[rank:])
            )
            parts.append(mapped(lambda array, shown=shown: array[shown], (part.own_labels, part.outputs, weights)))  # type: ignore[misc]
        flat, values, errors = joined(parts), list[Value](), []
        for added in dict.fromkeys([tuple(range(1, rank)), (0, *range(2, rank))[: rank - 1], ()]):
            try:
                if added or not values:
                    values.append(self._call(*mapped(lambda array, added=added: np.expand_dims(array, added), flat)))  # type: ignore[misc]
            except EvaluationError as error:
                errors.append(error)
        if not values:
            raise errors[0]
        if all(_agree(values[0], value) for value in values):
            return values[0]
        advice = "have it follow" if self._takes_weights else "give it an argument"
        raise JobError(
            f"some positions are masked or ignored, and {self._entry.name} would count them; "
            f"{advice} `sample_weight`, which is 0 at those positions"
        )
