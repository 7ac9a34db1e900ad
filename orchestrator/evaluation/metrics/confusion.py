"""Classification metrics that follow from how often each class is true, is predicted, and is both."""

from collections.abc import Callable
from functools import partial

import numpy as np

from orchestrator.analysis import counts
from orchestrator.evaluation.metrics.base import Metric, require_weight
from orchestrator.evaluation.metrics.view import View


class Counting(Metric):
    """Keeps each class's totals, from which `analysis.counts` works out the metric of this name."""

    def __init__(self, name: str, average: str | None = None) -> None:
        self._name = name
        self._average = average
        # For each class: the weight that is truly it, predicted as it, and both; and how often it occurs at all.
        # A multi-label task has these for each label's absence, and then for each label's presence.
        self._totals = np.zeros((4, 2))
        self._class_count: int | None = None
        self._is_multilabel = False

    def update(self, view: View) -> None:
        true = view.true_classes
        predicted = view.predicted_classes
        weights = view.weights_for(true.shape).ravel()
        self._class_count = view.reading.require("averaging").class_count
        self._is_multilabel = view.is_multilabel
        least = self._class_count or 0
        if view.is_multilabel:
            # Each label becomes two classes: its absence and its presence.
            labels = np.arange(true.shape[-1])
            least = 2 * len(labels)
            true = true * len(labels) + labels
            predicted = predicted * len(labels) + labels
        true = true.ravel()
        predicted = predicted.ravel()
        length = max(self._totals.shape[1], least, true.max() + 1, predicted.max() + 1)
        self._totals = np.pad(self._totals, [(0, 0), (0, length - self._totals.shape[1])])
        occurs = np.ones(len(true)) if view.counted is None else (weights > 0).astype(float)
        counted = (
            (true, weights),
            (predicted, weights),
            (true, weights * (true == predicted)),
            (np.append(true, predicted), np.append(occurs, occurs)),
        )
        self._totals += [np.bincount(classes, amounts, length) for classes, amounts in counted]

    def result(self) -> float:
        require_weight(self._totals[0].sum())
        totals = self._totals[:, None]
        if self._is_multilabel:
            totals = self._totals.reshape(4, 2, -1).transpose(0, 2, 1)
        occurs = self._totals[3] > 0
        return float(counts.measure(self._name, self._average, totals[:3], occurs, is_multilabel=self._is_multilabel))


METRICS: dict[str, Callable[..., Metric]] = {name: partial(Counting, name) for name in counts.NAMES}
