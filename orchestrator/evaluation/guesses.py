"""Refuses a score where the model's answers show that we guessed wrongly how its trainer read the data."""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress

import numpy as np
from scipy.optimize import linear_sum_assignment

from orchestrator.core.errors import EvaluationError, OrchestratorError, short_list
from orchestrator.evaluation.data.batch import Batch
from orchestrator.evaluation.metrics.view import View

_MOST_CLASSES = 2000
# Another reading fits far better if it gains this many times the root of the examples' count.
_BEYOND_CHANCE = 4
# It must also leave at most this share of the mistakes that guessing makes, since an untrained model has some order.
_MOST_MISTAKES = 0.3
# A second run over a whole set would double its time, so it is made only if these few batches come this close to that.
_BATCHES_TO_TRY = 4
_MARGIN_OF_A_TRY = 0.25


def _true_and_predicted(view: View) -> tuple[np.ndarray, np.ndarray] | None:
    """Returns each example's true and predicted class, or None unless each has exactly one of both."""
    if view.description.kind in ("binary", "multiclass") and view.seen.labels is not None:
        with suppress(OrchestratorError):
            true, predicted = view.true_classes, view.predicted_classes
            if true.shape == predicted.shape == (view.size,):
                return true, predicted
    return None


class ClassCounts:
    """Counts which class a model predicts for which true class, over one whole set."""

    def __init__(self) -> None:
        self.confusion: np.ndarray | None = None
        self._names: list = []

    def add(self, view: View) -> None:
        """Counts one batch, unless it has no single class for each example or there are too many classes."""
        count = view.description.class_count or 0
        if not 1 < count <= _MOST_CLASSES:
            return
        classes = _true_and_predicted(view)
        if classes is None:
            return
        if self.confusion is None:
            self.confusion = np.zeros((count, count), int)
            self._names = view.description.classes
        true, predicted = classes
        has_weight = view.weights_for((view.size,)) > 0
        np.add.at(self.confusion, (true[has_weight].astype(int), predicted[has_weight].astype(int)), 1)

    def _is_far_better(self, hits: float) -> bool:
        """Returns whether a reading with this many right answers fits far better than ours."""
        assert self.confusion is not None
        count = self.confusion.sum()
        by_class = self.confusion.sum(1)
        is_beyond_chance = hits - self.confusion.trace() > _BEYOND_CHANCE * math.sqrt(count)
        return is_beyond_chance and count - hits <= _MOST_MISTAKES * (count - by_class.max())

    def require_order(self, source: str) -> None:
        """Raises EvaluationError if another order of the classes fits the model's answers far better."""
        if self.confusion is None or len(self._names) != len(self.confusion):
            return
        outputs, labels = linear_sum_assignment(self.confusion.T, maximize=True)
        # A model that gives one answer to a set of one class shows no order.
        if (self.confusion.sum(1) > 0).sum() > 1 and self._is_far_better(self.confusion[labels, outputs].sum()):
            better = short_list((self._names[label] for label in labels), 12)
            raise EvaluationError(
                f"nothing says in which order the trainer had the classes of {source}, and the model's answers fit "
                f"another far better: {better}; set `classes` to the trainer's order"
            )

    def _may_be_far_better(self, batches: Iterable[Batch], scaled: Callable[[Batch], View]) -> bool:
        """Returns whether the scaled pixels do well enough on a few batches, which are spread over the set."""
        assert self.confusion is not None
        count = self.confusion.sum()
        tried = ClassCounts()
        passed = 0
        next_try = 0.0
        for batch in batches:
            if passed >= next_try:
                tried.add(scaled(batch))
                next_try += count / _BATCHES_TO_TRY
            passed += batch.size
        if tried.confusion is None or not tried.confusion.any():
            return True
        share_of_mistakes = 1 - tried.confusion.trace() / tried.confusion.sum()
        allowed = _MOST_MISTAKES * (1 - self.confusion.sum(1).max() / count)
        return share_of_mistakes <= allowed + _MARGIN_OF_A_TRY

    def require_scale(
        self, source: str, batches: Callable[[], Iterable[Batch]], scaled: Callable[[Batch], View]
    ) -> None:
        """Raises EvaluationError if the model does far better on pixels from 0 to 1 than on those from 0 to 255.

        `scaled` runs the model on a batch whose pixels are divided by 255.
        """
        if self.confusion is None or not self._is_far_better(self.confusion.sum()):
            return
        if not self._may_be_far_better(batches(), scaled):
            return
        other = ClassCounts()
        for batch in batches():
            other.add(scaled(batch))
        if other.confusion is not None and self._is_far_better(other.confusion.trace()):
            raise EvaluationError(
                f"the pixels of {source} run from 0 to 255, and the model does far better on those from 0 to 1; "
                "set `transform` to a function that scales them as the trainer did"
            )
