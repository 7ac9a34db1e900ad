"""Users' metric functions, which get the whole set at once."""

import inspect
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from orchestrator.config.metric_names import MetricEntry
from orchestrator.core.errors import EvaluationError, JobError
from orchestrator.core.usercode import describe_with_location
from orchestrator.evaluation.data.batch import LABEL_PADDING
from orchestrator.evaluation.metrics.base import Metric
from orchestrator.evaluation.metrics.view import View
from orchestrator.evaluation.returned import as_number, checked_scores
from orchestrator.runtime.arrays import aligned, dense, joined, mapped, sliced

Value = float | dict[str, float]


def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    with suppress(TypeError, ValueError):
        return inspect.signature(function).parameters
    return {}


def wants_probabilities(function: Callable[..., Any]) -> bool:
    """Returns whether the function's second parameter is named as scikit-learn names probabilities."""
    return list(_parameters(function))[1:2] in (["y_prob"], ["y_proba"])


def _agree(a: Value, b: Value) -> bool:
    """Returns whether two results are equal but for rounding. NaN equals NaN."""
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

    def counted_positions(self, rank: int) -> np.ndarray:
        """Returns which positions count, in the shape of the outputs' first `rank` axes."""
        counted = True if self.counted is None else aligned(self.counted, rank)
        return np.broadcast_to(counted, self.outputs.shape[:rank])

    def picked(self, shown: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray | None]:
        """Returns this output's labels, outputs and weights at the shown positions only."""
        weights = self.weights
        if weights is not None:
            weights = np.broadcast_to(aligned(weights, shown.ndim), shown.shape + weights.shape[shown.ndim :])
        return sliced((self.own_labels, self.outputs, weights), shown)


class WholeSet(Metric):
    """Collects every batch, and calls a user's function on them all."""

    def __init__(self, entry: MetricEntry, function: Callable[..., Any]) -> None:
        self._entry = entry
        self._function = function
        self._parts: list[_Part] = []
        parameters = _parameters(function)
        self._takes_weights = "sample_weight" in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        self._needs_weights = (
            "sample_weight" in parameters and parameters["sample_weight"].default is inspect.Parameter.empty
        )

    def update(self, view: View) -> None:
        own_labels = view.seen.labels
        outputs = view.seen.outputs
        labels = own_labels if self._entry.output else mapped(lambda part: dense(part, LABEL_PADDING), view.all_labels)
        if view.seen.weights is not None and not self._takes_weights:
            raise JobError(f"the data has sample weights, so {self._entry.name} must take an argument `sample_weight`")
        if view.counted is not None:
            if own_labels is not None:
                own_labels = view.labels
            outputs = view.outputs
            if isinstance(labels, np.ndarray):
                labels = own_labels
        if wants_probabilities(self._function):
            probabilities = view.probabilities if view.form == "scores" else view.checked_probabilities
            outputs = probabilities.reshape(view.outputs.shape)
            if own_labels is not None and view.description.classes and own_labels.size == view.true_classes.size:
                labels = own_labels = view.true_classes.reshape(own_labels.shape)
        self._parts.append(_Part(labels, outputs, view.seen.weights, view.counted, own_labels))

    def _call(self, labels: Any, outputs: np.ndarray, weights: np.ndarray | None) -> Value:
        """Calls the function and checks what it returns. Raises EvaluationError if it fails."""
        if weights is None and self._needs_weights:
            weights = np.ones(outputs.shape[:-1] or outputs.shape)
        name = self._entry.name
        weighing = {} if weights is None else {"sample_weight": weights}
        try:
            value = self._function(labels, outputs, **weighing, **self._entry.arguments)
        except Exception as error:
            raise EvaluationError(f"{name} failed: {describe_with_location(error)}") from error
        if isinstance(value, Mapping):
            return checked_scores(value, name)
        return as_number(value, f"what {name} returns")

    def _whole(self) -> tuple[Any, np.ndarray, np.ndarray | None]:
        """Returns the labels, the outputs and the weights of all batches, each joined into one."""
        try:
            return joined([(part.labels, part.outputs, part.weights) for part in self._parts])
        except ValueError:
            raise EvaluationError(
                f"the batches differ in shape, and {self._entry.name} gets them as one array; pad them alike"
            ) from None

    def result(self) -> Value:
        """Returns the function's value, in a way that leaves out the positions that do not count."""
        rank = max((part.counted.ndim for part in self._parts if part.counted is not None), default=0)
        if not rank:
            return self._call(*self._whole())
        counted = [part.counted_positions(rank) for part in self._parts]
        if (value := self._value_if_padding_is_ignored(counted, by_weights=False)) is not None:
            return value
        if self._takes_weights and (value := self._value_if_padding_is_ignored(counted, by_weights=True)) is not None:
            return value
        return self._on_counted_positions(counted)

    def _value_if_padding_is_ignored(self, counted: list[np.ndarray], *, by_weights: bool) -> Value | None:
        """Returns the value on the whole set, or None if it changes with the outputs at uncounted positions.

        With `by_weights`, the function is told of those positions by weights of 0.
        """
        with suppress(EvaluationError):
            labels, outputs, weights = self._whole()
            shown = np.concatenate(counted)
            if by_weights and weights is None:
                weights = shown.astype(float)
            elif by_weights and weights is not None:
                weights = aligned(weights, shown.ndim) * aligned(shown, weights.ndim)
            rows = outputs.reshape(-1, outputs.shape[-1])
            others = [np.roll(outputs, 1, -1), np.random.default_rng(0).permutation(rows).reshape(outputs.shape)]
            changed = (np.where(aligned(shown, outputs.ndim), outputs, other) for other in others)
            value = self._call(labels, outputs.copy(), weights)
            if all(_agree(value, self._call(labels, altered, weights)) for altered in changed):
                return value
        return None

    def _on_counted_positions(self, counted: list[np.ndarray]) -> Value:
        """Returns the value on the counted positions alone.

        They are passed as one long sequence, and as many of length 1. A function for which those differ is about
        sequences, and then this raises JobError.
        """
        rank = counted[0].ndim
        flat = joined([part.picked(shown) for part, shown in zip(self._parts, counted, strict=True)])
        # Each layout is the axes of length 1 that are added to the flat positions.
        as_many_sequences = tuple(range(1, rank))
        as_one_sequence = (0, *range(2, rank))[: rank - 1]
        values: list[Value] = []
        errors = []
        for axes in dict.fromkeys([as_many_sequences, as_one_sequence, ()]):
            # Flat arrays are only tried if the function takes neither of the others.
            if not axes and values:
                continue
            try:
                values.append(self._call(*mapped(partial(np.expand_dims, axis=axes), flat)))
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
