"""Counts the confusion matrix and each class's totals, over any number of positions."""

from collections import Counter, defaultdict

import numpy as np

from orchestrator.core import limits
from orchestrator.evaluation.record.answers import Answers
from orchestrator.protocol.records import Record, RecordHeader
from orchestrator.protocol.task import Label

# Up to this many possible pairs, counting them in place is quicker than sorting.
_DENSE_PAIRS = 100_000


def _int_if_whole(amount: float) -> float:
    return int(amount) if amount == int(amount) else amount


class Tally:
    """Adds up one output's weight for each pair of a true and a predicted class, or for each label."""

    def __init__(self, header: RecordHeader) -> None:
        self._header = header
        self._pairs: defaultdict[tuple[int, int], float] = defaultdict(float)
        # For a multi-label task: each label's weight where it is true, is predicted, and is both.
        self._labels = np.zeros((3, header.class_count or 0))

    def add(self, answers: Answers) -> None:
        label = answers.arrays["label"]
        prediction = answers.arrays["prediction"]
        weight = answers.arrays["weight"]
        if self._header.kind == "multilabel":
            count = self._labels.shape[1]
            self._labels += [
                (weight * marks).reshape(-1, count).sum(0) for marks in (label, prediction, label * prediction)
            ]
            return
        is_counted = (weight > 0) & (prediction >= 0)
        width = int(max(label.max(), prediction.max())) + 1
        # Each pair of classes is coded as one number.
        codes = (label * width + prediction)[is_counted]
        if width**2 <= _DENSE_PAIRS:
            possible = np.arange(width**2)
            places = codes
        else:
            possible, places = np.unique(codes, return_inverse=True)
        amounts = np.bincount(places, weight[is_counted])
        occurring = np.flatnonzero(amounts)
        for code, amount in zip(possible[occurring].tolist(), amounts[occurring].tolist(), strict=True):
            self._pairs[divmod(code, width)] += amount

    def add_to(self, record: Record, prefix: str) -> None:
        """Adds each class's totals and the commonest pairs to the record, with `prefix` before the classes' names."""

        def name(number: int) -> Label:
            label = self._header.classes[number] if number < len(self._header.classes) else number
            return f"{prefix}{label}" if prefix else label

        totals = dict(enumerate(self._labels.T.tolist())) if self._header.kind == "multilabel" else {}
        for (true, predicted), amount in self._pairs.items():
            totals.setdefault(true, [0.0, 0.0, 0.0])[0] += amount
            totals.setdefault(predicted, [0.0, 0.0, 0.0])[1] += amount
            if true == predicted:
                totals[true][2] += amount
        record.classes += [
            (name(number), _int_if_whole(true), _int_if_whole(predicted), _int_if_whole(right))
            for number, (true, predicted, right) in sorted(totals.items())
        ]
        commonest = sorted(Counter(self._pairs).most_common(limits.CONFUSED_PAIRS))
        record.confusion += [
            (name(true), name(predicted), _int_if_whole(amount)) for (true, predicted), amount in commonest
        ]
