"""Classification metrics that are means over positions. Each equals scikit-learn's on the whole set."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from orchestrator.core.errors import JobError
from orchestrator.evaluation.metrics.base import EachExample, Mean, Metric, require_weight
from orchestrator.evaluation.metrics.view import View


def _is_right(view: View) -> np.ndarray:
    return view.true_classes == view.predicted_classes


def _is_in_top_five(view: View) -> np.ndarray:
    """Returns where the true class is among the five with the highest scores."""
    scores = view.scores
    classes = view.true_classes[..., None]
    if view.is_multilabel:
        raise JobError("top5_accuracy needs one class for each example, and the task is multi-label; remove it")
    if scores.shape[-1] <= 5:
        return np.ones(classes.shape[:-1], bool)
    true_score = np.take_along_axis(scores, classes, -1)
    # Of equal scores the higher class ranks first, so that a constant output does not score 1.
    wins_tie = (scores == true_score) & (np.arange(scores.shape[-1]) > classes)
    return ((scores > true_score) | wins_tie).sum(-1) < 5


def _of_true_class(values: np.ndarray, view: View) -> np.ndarray:
    """Picks each position's value for its true class."""
    return np.take_along_axis(values, view.true_classes[..., None], -1)[..., 0]


def _cross_entropy(view: View) -> np.ndarray:
    if (soft := view.soft_labels) is not None:
        return -np.where(soft > 0, soft * view.log_distributions, 0).sum(-1)
    return -_of_true_class(view.log_distributions, view)


def _brier(view: View) -> np.ndarray:
    """Returns the squared error summed over the classes, or with two classes that of one of them."""
    distributions = view.distributions
    total = (distributions**2).sum(-1) - 2 * _of_true_class(distributions, view) + 1
    return total / 2 if distributions.shape[-1] == 2 else total


def exact_match(view: View) -> tuple[np.ndarray, np.ndarray]:
    """Returns whether all of each example is right, and its weight, which is 0 if nothing in it counts."""
    is_right = _is_right(view).reshape(view.size, -1)
    weights = view.weights_for(view.true_classes.shape).reshape(view.size, -1)
    return (is_right | (weights == 0)).all(1), weights.max(1)


class Perplexity(Mean):
    """The exponential of the mean cross-entropy."""

    def __init__(self) -> None:
        super().__init__(_cross_entropy)

    def result(self) -> float:
        return float(np.exp(super().result()))

    def each_example(self) -> EachExample:
        """Maps the entropies onto the exponential's tangent at their mean, so a t interval is the delta method."""
        by_example = super().each_example()
        perplexity = self.result()
        if by_example is None:
            return None
        entropies, weights = by_example
        return perplexity * (1 + entropies - math.log(perplexity)), weights


class CalibrationError(Metric):
    """How far the confidence in the likeliest class is from its accuracy, over bins of equal width."""

    def __init__(self, bins: int = 15) -> None:
        self._gaps = np.zeros(bins)
        self._weight = 0.0

    def update(self, view: View) -> None:
        confidence = view.distributions.max(-1).ravel()
        bins = len(self._gaps)
        is_right = (view.distributions.argmax(-1) == view.true_classes).ravel()
        weights = view.weights_for(view.true_classes.shape).ravel()
        # Each bin includes its upper edge.
        places = np.clip(np.ceil(confidence * bins).astype(int) - 1, 0, bins - 1)
        self._gaps += np.bincount(places, weights * (is_right - confidence), bins)
        self._weight += weights.sum()

    def result(self) -> float:
        return float(np.abs(self._gaps).sum() / require_weight(self._weight))


METRICS: dict[str, Callable[..., Metric]] = {
    "accuracy": partial(Mean, _is_right),
    "top5_accuracy": partial(Mean, _is_in_top_five),
    "cross_entropy": partial(Mean, _cross_entropy),
    "brier": partial(Mean, _brier),
    "perplexity": Perplexity,
    "ece": CalibrationError,
}
