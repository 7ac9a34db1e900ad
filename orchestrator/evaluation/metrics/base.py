"""What every metric offers, and the weighted mean that most of them are."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np

from orchestrator.core import limits
from orchestrator.core.errors import EvaluationError
from orchestrator.evaluation.metrics.view import View

EachExample = tuple[np.ndarray, np.ndarray] | None


class Metric(ABC):
    """A figure that is built up batch by batch over one pass."""

    @abstractmethod
    def update(self, view: View) -> None:
        """Adds one batch."""

    @abstractmethod
    def result(self) -> float | dict[str, float] | np.ndarray:
        """Returns the figure for all batches so far. An array becomes an artifact."""

    def each_example(self) -> EachExample:
        """Returns values and weights whose weighted mean is the result, for a paired comparison, if it can."""
        return None

    def signature(self) -> str | None:
        """Returns the settings that must be cited with the score, for a metric that has such."""
        return None


def require_weight(total: float) -> float:
    """Returns the total weight. Raises EvaluationError if it is 0."""
    if not total:
        raise EvaluationError("every position is masked, ignored or of weight 0, so there is nothing to average")
    return total


class Mean(Metric):
    """The weighted mean of what `measure` returns: a value for each example, or for each position in it."""

    def __init__(self, measure: Callable[[View], np.ndarray]) -> None:
        self._measure = measure
        self._sum = self._weight = 0.0
        self._count = 0
        self._parts: list[tuple[np.ndarray, np.ndarray]] = []

    def update(self, view: View) -> None:
        values = self._measure(view)
        if view.weights is None:
            positions = values.size // len(values)
            if values.ndim > 1:
                values = values.reshape(len(values), -1).mean(1, float)
            weights = np.full(len(values), float(positions))
        else:
            spread = view.weights_for(values.shape).reshape(len(values), -1)
            # What weighs nothing counts for nothing, even if it is infinite.
            sums = np.where(spread > 0, values.reshape(len(values), -1) * spread, 0).sum(1)
            weights = spread.sum(1)
            values = np.divide(sums, weights, out=np.zeros(len(sums)), where=weights > 0)
        self._add(values, weights)

    def _add(self, values: np.ndarray, weights: np.ndarray) -> None:
        self._sum += float(values @ weights)
        self._weight += float(weights.sum())
        self._count += len(values)
        if self._count <= limits.PAIRED_EXAMPLES:
            self._parts.append((values, weights))

    def result(self) -> float:
        return self._sum / require_weight(self._weight)

    def each_example(self) -> EachExample:
        if self._count > limits.PAIRED_EXAMPLES:
            return None
        values, weights = zip(*self._parts, strict=True)
        return np.concatenate(values), np.concatenate(weights)


class MeanOfExamples(Mean):
    """A weighted mean for which `measure` returns both each example's value and its weight."""

    def __init__(self, measure: Callable[[View], tuple[np.ndarray, np.ndarray]]) -> None:
        super().__init__(lambda view: measure(view)[0])
        self._measure_with_weights = measure

    def update(self, view: View) -> None:
        self._add(*self._measure_with_weights(view))
