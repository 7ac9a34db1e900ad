"""Regression metrics, averages of the outputs, and the model's own loss."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from orchestrator import limits
from orchestrator.errors import EvaluationError
from orchestrator.evaluators.metrics.base import EachExample, Mean, Metric, require_weight
from orchestrator.evaluators.metrics.view import View


def _squared_errors(view: View) -> np.ndarray:
    return view.errors**2


class RootMeanSquare(Mean):
    def __init__(self) -> None:
        super().__init__(_squared_errors)

    def result(self) -> float:
        return math.sqrt(super().result())

    def each_example(self) -> EachExample:
        """The root's tangent at the mean, on which a paired t interval is the delta method."""
        squares, root = super().each_example(), self.result()
        return squares and ((squares[0] / root + root) / 2 if root else squares[0], squares[1])


class Determination(Metric):
    """R² for each output, averaged. Batches merge by Chan's formula, which large means do not spoil."""

    def __init__(self) -> None:
        self._weight, self._count = 0.0, 0
        self._mean = self._spread = self._residual = np.zeros(1)

    def update(self, view: View) -> None:
        columns = view.outputs.shape[-1] if view.outputs.ndim > 1 else 1
        targets, errors = view.targets.reshape(-1, columns), view.errors.reshape(-1, columns)
        weights = view.weights_for(view.outputs.shape[: max(1, view.outputs.ndim - 1)]).ravel()
        self._count += len(targets)
        if not (weight := weights.sum()):
            return
        mean = targets[0] + weights @ (targets - targets[0]) / weight
        gap, total = mean - self._mean, self._weight + weight
        self._spread = self._spread + weights @ (targets - mean) ** 2 + gap**2 * self._weight * weight / total
        self._mean, self._weight = self._mean + gap * (weight / total), total
        self._residual = self._residual + weights @ errors**2

    def result(self) -> float:
        require_weight(self._weight)
        each = np.where(self._spread > 0, 1 - self._residual / self._spread, self._residual == 0)
        return float(each.mean()) if self._count > 1 else math.nan


class MeanTensor(Metric):
    def __init__(self) -> None:
        self._sums: np.ndarray | None = None

    def update(self, view: View) -> None:
        weights = view.weights_for(view.outputs.shape)
        sums = np.array([(view.outputs * weights).sum(0), weights.sum(0)])
        if self._sums is not None and sums.shape != self._sums.shape:
            raise EvaluationError(
                f"mean_tensor needs outputs of one shape, not {self._sums.shape[1:]} and {sums.shape[1:]}"
            )
        self._sums = sums if self._sums is None else self._sums + sums

    def result(self) -> np.ndarray:
        assert self._sums is not None
        require_weight(self._sums[1].sum())
        return np.asarray(self._sums[0] / self._sums[1])


class Loss(Metric):
    """Each batch's loss counts by its number of examples, as in `model.evaluate`."""

    def __init__(self) -> None:
        self._sum, self._count = 0.0, 0
        self._parts: list[np.ndarray | None] = []

    def update(self, view: View) -> None:
        assert view.prediction.loss is not None
        self._sum += view.prediction.loss * view.batch.size
        self._count += view.batch.size
        self._parts.append(view.prediction.example_losses if self._count <= limits.PAIRED_EXAMPLES else None)

    def result(self) -> float:
        return self._sum / self._count

    def each_example(self) -> EachExample:
        parts = [part for part in self._parts if part is not None]
        return (np.concatenate(parts), np.ones(self._count)) if len(parts) == len(self._parts) else None


METRICS: dict[str, Callable[[], Metric]] = {
    "mae": partial(Mean, lambda view: np.abs(view.errors)),
    "mse": partial(Mean, _squared_errors),
    "rmse": RootMeanSquare,
    "r2": Determination,
    "mean": partial(Mean, lambda view: view.outputs),
    "mean_tensor": MeanTensor,
    "loss": Loss,
}
