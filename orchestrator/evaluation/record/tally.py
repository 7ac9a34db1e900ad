"""The confusion matrix and each class's totals, over any number of positions."""

from collections import Counter, defaultdict

import numpy as np

from orchestrator.core import limits
from orchestrator.evaluation.record.answers import Answers
from orchestrator.protocol.records import Record, RecordHeader
from orchestrator.protocol.task import Label

# Up to this many possible pairs, counting them in place is quicker than sorting.
_DENSE_PAIRS = 100_000


def _plain(amount: float) -> float:
    return int(amount) if amount == int(amount) else amount


class Tally:
    def __init__(self, about: RecordHeader) -> None:
        self._about = about
        self._pairs: defaultdict[tuple[int, int], float] = defaultdict(float)
        self._labels = np.zeros((3, about.class_count or 0))

    def add(self, answers: Answers) -> None:
        label, prediction, weight = (answers.arrays[name] for name in ("label", "prediction", "weight"))
        if self._about.kind == "multilabel":
            count = self._labels.shape[1]
            self._labels += [
                (weight * each).reshape(-1, count).sum(0) for each in (label, prediction, label * prediction)
            ]
            return
        counts = (weight > 0) & (prediction >= 0)
        width = int(max(label.max(), prediction.max())) + 1
        codes, weight = (label * width + prediction)[counts], weight[counts]
        possible, codes = (
            (np.arange(width**2), codes) if width**2 <= _DENSE_PAIRS else np.unique(codes, return_inverse=True)
        )
        amounts = np.bincount(codes, weight)
        for code, amount in zip(possible[np.flatnonzero(amounts)].tolist(), amounts[amounts > 0].tolist(), strict=True):
            self._pairs[divmod(code, width)] += amount

    def add_to(self, record: Record, prefix: str) -> None:
        def name(number: int) -> Label:
            label = self._about.classes[number] if number < len(self._about.classes) else number
            return f"{prefix}{label}" if prefix else label

        totals = dict(enumerate(self._labels.T.tolist())) if self._about.kind == "multilabel" else {}
        for (true, predicted), amount in self._pairs.items():
            for number, place in ((true, 0), (predicted, 1), *([(true, 2)] if true == predicted else [])):
                totals.setdefault(number, [0.0, 0.0, 0.0])[place] += amount
        record.classes += [
            (name(number), _plain(true), _plain(predicted), _plain(right))
            for number, (true, predicted, right) in sorted(totals.items())
        ]
        commonest = sorted(Counter(self._pairs).most_common(limits.CONFUSED_PAIRS))
        record.confusion += [(name(true), name(predicted), _plain(amount)) for (true, predicted), amount in commonest]
