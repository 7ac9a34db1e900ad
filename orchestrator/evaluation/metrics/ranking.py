"""Classification metrics of how well scores rank. They are exact, so they hold every position's scores."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from orchestrator.evaluation.metrics.base import Metric, require_weight
from orchestrator.evaluation.metrics.view import View


def _area_under_roc(is_positive: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> float:
    from sklearn.metrics import roc_auc_score

    has_both = is_positive.any() and not is_positive.all()
    return roc_auc_score(is_positive, scores, sample_weight=weights) if has_both else math.nan


def _average_precision(is_positive: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> float:
    from sklearn.metrics import average_precision_score

    return average_precision_score(is_positive, scores, sample_weight=weights) if is_positive.any() else 0.0


def ranking_scores(view: View, average: str | None) -> np.ndarray:
    """Returns the scores by which positions are ranked, with a column for each class that is judged.

    Logits are kept where they give the same order, since a sigmoid would round distinct large ones to the same 1.
    """
    scores = view.scores
    if view.is_multilabel or (scores.shape[-1] == 1 and average is None):
        return scores
    if average or scores.shape[-1] > 2:
        return view.probabilities if scores.shape[-1] > 1 else view.distributions
    is_softmax = view.form in ("logits", "log-probabilities") and not view.description.is_sigmoid
    return np.diff(scores.astype(float)) if is_softmax else scores[..., 1:]


class RankingMetric(Metric):
    """Applies `measure` to each class's scores over the whole set, and averages over the classes."""

    def __init__(self, measure: Callable[..., float], average: str | None = None) -> None:
        self._measure = measure
        self._average = average
        self._parts: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []

    def update(self, view: View) -> None:
        view.reading.require("averaging")
        classes = view.true_classes
        scores = ranking_scores(view, self._average)
        count = scores.shape[-1]
        weights = view.weights_for(classes.shape)
        if view.is_multilabel:
            is_positive = classes == 1
        else:
            judged_classes = [1] if count == 1 else np.arange(count)
            is_positive = classes[..., None] == judged_classes
            weights = weights[..., None]
        self._parts.append(
            (is_positive.reshape(-1, count), scores.reshape(-1, count), weights.reshape(-1, weights.shape[-1]))
        )

    def _measure_column(self, is_positive: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> float:
        counts = weights > 0
        return self._measure(is_positive[counts], scores[counts], weights[counts])

    def result(self) -> float:
        is_positive, scores, weights = map(np.concatenate, zip(*self._parts, strict=True))
        require_weight(weights.sum())
        weights = np.broadcast_to(weights, scores.shape)
        if not np.isfinite(scores[weights > 0]).all():
            return math.nan
        columns = [
            part.reshape(1, -1) if self._average == "micro" else part.T for part in (is_positive, scores, weights)
        ]
        values = np.array([self._measure_column(*column) for column in zip(*columns, strict=True)])
        if self._average != "weighted":
            return float(values.mean())
        support = (weights * is_positive).sum(0)
        return float(values[support > 0] @ support[support > 0] / support.sum())


METRICS: dict[str, Callable[..., Metric]] = {
    "auc": partial(RankingMetric, _area_under_roc),
    "average_precision": partial(RankingMetric, _average_precision),
}
