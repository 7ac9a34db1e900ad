"""Regression metrics, averages of the outputs, and the model's own loss."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from orchestrator.backends.model import TokenCounts
from orchestrator.core import limits
from orchestrator.core.errors import EvaluationError
from orchestrator.evaluation.metrics.base import EachExample, Mean, Metric, require_weight
from orchestrator.evaluation.metrics.view import View


def _squared_errors(view: View) -> np.ndarray:
    return view.errors**2


class RootMeanSquare(Mean):
    """The root of the mean squared error."""

    def __init__(self) -> None:
        super().__init__(_squared_errors)

    def result(self) -> float:
        return math.sqrt(super().result())

    def each_example(self) -> EachExample:
        """Maps the squares onto the root's tangent at their mean, so a t interval is the delta method."""
        by_example = super().each_example()
        root = self.result()
        if by_example is None or not root:
            return by_example
        squares, weights = by_example
        return (squares / root + root) / 2, weights


class Determination(Metric):
    """R² for each output, averaged. Batches merge by Chan's formula, which large means do not spoil."""

    def __init__(self) -> None:
        self._count = 0
        self._weight = self._mean = self._spread = self._residual = np.zeros(1)

    def update(self, view: View) -> None:
        columns = view.outputs.shape[-1] if view.outputs.ndim > 1 else 1
        weights = view.weights_for(view.outputs.shape).reshape(-1, columns)
        targets, errors = (np.where(weights > 0, part.reshape(-1, columns), 0) for part in (view.targets, view.errors))
        self._count += len(targets)
        weight = weights.sum(0)
        if not weight.any():
            return
        # Counted from one of its own values, the mean of a constant column is exact.
        origin = targets[(weights > 0).argmax(0), np.arange(columns)]
        mean = origin + (weights * (targets - origin)).sum(0) / np.where(weight > 0, weight, 1)
        gap = mean - self._mean
        total = self._weight + weight
        share = weight / np.where(total > 0, total, 1)
        self._spread = self._spread + (weights * (targets - mean) ** 2).sum(0) + gap**2 * self._weight * share
        self._mean = self._mean + gap * share
        self._weight = total
        self._residual = self._residual + (weights * errors**2).sum(0)

    def result(self) -> float:
        require_weight(self._weight.sum())
        by_output = np.where(self._spread > 0, 1 - self._residual / self._spread, self._residual == 0)
        return float(by_output[self._weight > 0].mean()) if self._count > 1 else math.nan


class MeanTensor(Metric):
    """The weighted mean of the outputs over the examples, as an array."""

    def __init__(self) -> None:
        self._sums: np.ndarray | None = None

    def update(self, view: View) -> None:
        weights = view.weights_for(view.outputs.shape)
        sums = np.array([view.in_outputs_order(part).sum(0) for part in (view.outputs * weights, weights)])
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
    """The model's own loss. Each batch counts by its number of examples, as in `model.evaluate`."""

    def __init__(self) -> None:
        self._sum = 0.0
        self._count = 0
        self._parts: list[np.ndarray | None] = []
        self._by_tokens: list[tuple[np.ndarray, ...]] = []
        self._weighs_batches_alike = False

    def update(self, view: View) -> None:
        raise TypeError("the loss comes from the model, through `add`")

    def add(self, loss: float, example_losses: np.ndarray | None, size: int) -> None:
        """Adds the mean loss of a batch of `size` examples, and each example's loss if that is known."""
        self._sum += loss * size
        self._count += size
        self._parts.append(example_losses if self._count <= limits.PAIRED_EXAMPLES else None)

    def add_by_tokens(self, example_losses: np.ndarray, tokens: TokenCounts, own_batch: int | None) -> None:
        """Adds examples whose loss is a mean over tokens. `own_batch` numbers their batch, if the data has made it."""
        kept = tokens.counts > 0 if tokens.drops_empty else np.ones(len(example_losses), bool)
        if own_batch is None:
            batches = (self._count + np.cumsum(kept) - kept) // tokens.batch_size
        else:
            batches = np.full(len(kept), own_batch)
        self._count += int(kept.sum())
        self._weighs_batches_alike = tokens.weighs_batches_alike
        self._by_tokens.append((example_losses, tokens.counts, kept, batches))

    def _weighted_by_tokens(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns each example's loss and its weight: its share of its batch's tokens times the batch's weight."""
        losses, counts, kept, batches = map(np.concatenate, zip(*self._by_tokens, strict=True))
        tokens_in_batch = np.bincount(batches, counts)[batches]
        weight_of_batch = 1 if self._weighs_batches_alike else np.bincount(batches, kept)[batches]
        return losses, counts * weight_of_batch / np.maximum(tokens_in_batch, 1)

    def result(self) -> float:
        if self._by_tokens:
            losses, weights = self._weighted_by_tokens()
            return float(losses @ weights / require_weight(weights.sum()))
        return self._sum / self._count

    def each_example(self) -> EachExample:
        if self._by_tokens:
            return self._weighted_by_tokens() if self._count <= limits.PAIRED_EXAMPLES else None
        parts = [part for part in self._parts if part is not None]
        if len(parts) < len(self._parts):
            return None
        return np.concatenate(parts), np.ones(self._count)


METRICS: dict[str, Callable[..., Metric]] = {
    "mae": partial(Mean, lambda view: np.abs(view.errors)),
    "mse": partial(Mean, _squared_errors),
    "rmse": RootMeanSquare,
    "r2": Determination,
    "mean": partial(Mean, lambda view: view.outputs),
    "mean_tensor": MeanTensor,
    "loss": Loss,
}
