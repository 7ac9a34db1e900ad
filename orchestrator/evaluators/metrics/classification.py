"""Classification metrics, each equal to scikit-learn's on the whole set."""

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy.special import log_softmax

from orchestrator.errors import EvaluationError
from orchestrator.evaluators.metrics.base import Mean, Metric, require_weight
from orchestrator.evaluators.metrics.view import View


def _is_right(view: View) -> np.ndarray:
    return view.true_classes == view.predicted_classes


def _is_in_top_five(view: View) -> np.ndarray:
    """Of equal scores the higher class ranks first, so a constant output does not score 1."""
    scores, classes = view.scores, view.true_classes[..., None]
    if scores.shape[-1] <= 5:
        return np.ones(classes.shape[:-1], bool)
    own = np.take_along_axis(scores, classes, -1)
    return ((scores > own) | ((scores == own) & (np.arange(scores.shape[-1]) > classes))).sum(-1) < 5


def _log_probabilities(view: View) -> np.ndarray:
    scores = view.scores.astype(float)
    is_single = scores.shape[-1] == 1
    if view.are_logits:
        return log_softmax(np.concatenate([np.zeros_like(scores), scores], -1) if is_single else scores, axis=-1)
    if scores.min() < -1e-6 or scores.max() > 1 + 1e-6:
        raise EvaluationError(
            "cross_entropy needs probabilities, but outputs leave the range 0 to 1; "
            "set logits = true if they are logits"
        )
    least = np.finfo(view.scores.dtype).eps
    return np.log(np.clip(np.concatenate([1 - scores, scores], -1) if is_single else scores, least, 1 - least))


def _cross_entropy(view: View) -> np.ndarray:
    classes, logs = view.true_classes, _log_probabilities(view)
    if view.labels.shape == logs.shape:  # They may be soft.
        return -np.where(view.labels > 0, view.labels * logs, 0).sum(-1)
    return -np.take_along_axis(logs, classes[..., None], -1)[..., 0]


class Confusion(Metric):
    def __init__(self, measure: str) -> None:
        self._measure = measure
        # For each class: the weight that is truly it, predicted as it, and both; and how often it occurs at all.
        self._totals = np.zeros((4, 2))
        self._class_count: int | None = None

    def update(self, view: View) -> None:
        true, predicted = view.true_classes.ravel(), view.predicted_classes.ravel()
        weights = view.weights_for(view.true_classes.shape).ravel()
        self._class_count = view.class_count
        length = max(self._totals.shape[1], true.max() + 1, predicted.max() + 1)
        self._totals = np.pad(self._totals, [(0, 0), (0, length - self._totals.shape[1])])
        counted = (
            (true, weights),
            (predicted, weights),
            (true, weights * (true == predicted)),
            (np.append(true, predicted), None),
        )
        self._totals += [np.bincount(classes, amounts, length) for classes, amounts in counted]

    def result(self) -> float:
        true, predicted, right, seen = self._totals
        require_weight(true.sum())
        whole = {"precision": predicted, "recall": true, "f1": (true + predicted) / 2}[self._measure]
        each = np.divide(right, whole, out=np.zeros(len(whole)), where=whole > 0)
        return float(each[1] if (self._class_count or len(each)) == 2 else each[seen > 0].mean())


class AreaUnderCurve(Metric):
    """Exact, so it holds every example's scores."""

    def __init__(self) -> None:
        self._parts: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []

    def update(self, view: View) -> None:
        classes, scores = view.true_classes, view.scores
        if scores.shape[-1] > 2:
            scores = view.probabilities
        elif scores.shape[-1] == 2:
            # Only the order counts, and a softmax would round distinct large logits to the same 1.
            scores = np.diff(scores.astype(float)) if view.are_logits else scores[..., 1:]
        self._parts.append((classes.ravel(), scores.reshape(classes.size, -1), view.weights_for(classes.shape).ravel()))

    def result(self) -> float:
        from sklearn.metrics import roc_auc_score

        classes, scores, weights = map(np.concatenate, zip(*self._parts, strict=True))
        require_weight(weights.sum())
        wanted = [1] if scores.shape[1] == 1 else range(scores.shape[1])
        if not set(np.unique(classes[weights > 0])) >= {0, *wanted} or not np.isfinite(scores).all():
            return float("nan")
        areas = [
            roc_auc_score(classes == label, column, sample_weight=weights)
            for label, column in zip(wanted, scores.T, strict=True)
        ]
        return float(np.mean(areas))


METRICS: dict[str, Callable[[], Metric]] = {
    "accuracy": partial(Mean, _is_right),
    "top5_accuracy": partial(Mean, _is_in_top_five),
    "cross_entropy": partial(Mean, _cross_entropy),
    "auc": AreaUnderCurve,
    **{name: partial(Confusion, name) for name in ("precision", "recall", "f1")},
}
