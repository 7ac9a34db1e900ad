"""Works out the metrics that follow from how much of each class is true, is predicted, and is both.

`totals` has those three on its third axis from the end, then the problems, then the classes. A multi-label task is
one problem of two classes for each label, and any other is one problem. Further axes are worked through side by side.
"""

import numpy as np

NAMES = ("precision", "recall", "f1", "dice", "mean_iou", "balanced_accuracy", "mcc")


def share(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """Returns `part / whole`, with 0 where the whole is not positive."""
    return np.divide(part, whole, out=np.zeros(np.shape(whole)), where=whole > 0)


def _spread(totals: np.ndarray) -> np.ndarray:
    """Returns one side's factor in the denominator of Matthews' coefficient. It is 0 unless several classes occur."""
    has_several_classes = np.count_nonzero(totals, -1) > 1
    return np.where(has_several_classes, totals.sum(-1) ** 2 - (totals**2).sum(-1), 0)


def _matthews(true: np.ndarray, predicted: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Returns Matthews' correlation coefficient, averaged over the problems."""
    covariance = right.sum(-1) * true.sum(-1) - (true * predicted).sum(-1)
    return share(covariance, np.sqrt(_spread(true) * _spread(predicted))).mean(-1)


def _balanced_accuracy(true: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Returns the mean recall of the classes that have examples, averaged over the problems that have any."""
    has_examples = true > 0
    recalls = share(share(right, true).sum(-1), has_examples.sum(-1))
    return share(recalls.sum(-1), has_examples.any(-1).sum(-1))


def measure(
    name: str, average: str | None, totals: np.ndarray, occurs: np.ndarray, *, is_multilabel: bool
) -> np.ndarray:
    """Returns the metric of that name, which is one of `NAMES`.

    `occurs` says of each class whether a mean over classes includes it.
    """
    true, predicted, right = np.moveaxis(totals, -3, 0)
    if name == "mcc":
        return _matthews(true, predicted, right)
    if name == "balanced_accuracy":
        return _balanced_accuracy(true, right)
    # The rest look at each label's positive class, or at all the classes of the one problem.
    scored = np.s_[..., 1] if is_multilabel else np.s_[..., 0, :]
    true = true[scored]
    predicted = predicted[scored]
    right = right[scored]
    wholes = {"precision": predicted, "recall": true, "mean_iou": true + predicted - right}
    whole = wholes.get(name, (true + predicted) / 2)
    by_class = share(right, whole)
    if average == "micro":
        return share(right.sum(-1), whole.sum(-1))
    if average == "weighted":
        return share((by_class * true).sum(-1), true.sum(-1))
    if is_multilabel:
        return by_class.mean(-1)
    is_positive_class = average is None and name != "mean_iou" and by_class.shape[-1] == 2
    if is_positive_class:
        return by_class[..., 1]
    return by_class[..., occurs].mean(-1)
