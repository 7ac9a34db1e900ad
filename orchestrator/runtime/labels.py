"""Turns labels, as the data has them, into the numbers of classes."""

from dataclasses import dataclass, field

import numpy as np

from orchestrator.core.errors import JobError, did_you_mean, short_list
from orchestrator.protocol.task import Label
from orchestrator.runtime.arrays import is_text

# What PyTorch and Transformers pad labels with. It is never a class.
PADDING_LABEL = -100
# The bound on a class's number, where the model does not show how many classes it has.
_MOST_CLASSES = 2**24
_TRUTHS = {"true": 1.0, "false": 0.0}


def as_word(label: object) -> str:
    """Returns a label as text. A whole number has no decimal point."""
    if isinstance(label, bytes):
        return label.decode("utf-8", "replace")
    return str(int(label)) if isinstance(label, float) and label.is_integer() else str(label)


def _as_number(label: Label) -> float | None:
    """Returns the number that a label stands for, or None if it is a word other than "true" and "false"."""
    try:
        return float(label)
    except ValueError:
        return _TRUTHS.get(str(label).lower())


def _places(labels: np.ndarray, known: list[Label]) -> np.ndarray:
    """Returns the index of each label among the known ones, or -1 for one that is not among them."""
    as_key = as_word if is_text(labels) else _as_number
    place = {as_key(label): index for index, label in enumerate(known)}
    distinct, inverse = np.unique(labels, return_inverse=True)
    distinct_places = np.array([place.get(as_key(label), -1) for label in distinct.tolist()], int)
    return distinct_places[inverse].reshape(labels.shape)


@dataclass(frozen=True)
class Labelling:
    """How an output's labels are read: the label of each class in order, and the labels that do not count."""

    classes: list[Label] = field(default_factory=list)
    ignored: list[Label] = field(default_factory=list)

    def is_ignored(self, labels: np.ndarray) -> np.ndarray:
        """Returns a mask of the labels that do not count."""
        if is_text(labels):
            return _places(labels, self.ignored) >= 0
        numbers = [self._number_for(label) for label in self.ignored]
        return np.isin(labels, [number for number in numbers if number is not None])

    def ignores_rows(self, one_hot: np.ndarray) -> np.ndarray:
        """Returns a mask of the one-hot rows that do not count.

        A row is ignored for the class that it marks, or for holding an ignored value in place of 0 and 1.
        """
        count = one_hot.shape[-1]
        classes = self.classes if len(self.classes) == count else range(count)
        is_ignored_class = self.is_ignored(np.array(classes))
        is_filled = self.is_ignored(one_hot) & (one_hot != 0) & (one_hot != 1)
        return is_ignored_class[one_hot.argmax(-1)] | is_filled.any(-1)

    def marks(self, labels: np.ndarray, counted: np.ndarray | None, count: int) -> np.ndarray:
        """Returns the labels of a multi-label task as 0 and 1, with 0 where a position does not count.

        The classes of such a task name its columns. Raises JobError if a label that counts is anything else.
        """
        self._require_count(count)
        marks = labels if counted is None else np.where(counted, labels, 0)
        odd = marks.ravel() if is_text(marks) else marks[(marks != 0) & (marks != 1)]
        if odd.size:
            raise JobError(
                f"the labels have a column for each output, and {as_word(odd.tolist()[0])} is neither 0 nor 1; "
                "set `ignore_label` if it means unknown, or use mae, mse or r2 for a regression"
            )
        return marks.astype(np.int64)

    def _require_count(self, count: int | None) -> None:
        """Raises JobError if the model has another number of classes than `classes` lists."""
        if self.classes and count and len(self.classes) != count:
            raise JobError(
                f"the classes are {short_list(self.classes)}, which makes {len(self.classes)}, but the model has "
                f"{count}; set `classes` to one label for each of the model's, in the trainer's order"
            )

    def _number_for(self, label: Label) -> float | None:
        """Returns the number that stands for a label in numeric data, if any does.

        Where the classes are only names for labels that count from 0, a name stands for its index.
        """
        is_name = _as_number(label) is None and label in self.classes
        return self.classes.index(label) if is_name else _as_number(label)

    def translates(self, labels: np.ndarray) -> bool:
        """Returns whether these labels must be looked up in `classes` to get their numbers.

        Classes that are words, beside labels that are numbers, only name the classes.
        """
        return is_text(labels) or (bool(self.classes) and None not in map(_as_number, self.classes))

    def class_numbers(self, labels: np.ndarray, counted: np.ndarray | None, count: int | None) -> np.ndarray:
        """Returns the number of each label's class, with 0 where a position does not count.

        `count` is the model's number of classes, if that is known. Raises JobError if a label is no class.
        """
        self._require_count(count)
        if is_text(labels) and not self.classes:
            words = sorted({as_word(label) for label in labels.flat})
            raise JobError(
                f"the labels are text ({short_list(words)}), and the model does not say which output stands for "
                "which; set `classes` to them in the trainer's order"
            )
        translates = self.translates(labels)
        numbers = _places(labels, self.classes) if translates else labels
        if counted is not None:
            numbers = np.where(counted, numbers, 0)
        if translates:
            self._require_known(labels, numbers)
        counted_labels = labels if counted is None else labels[counted]
        _require_classes(numbers, counted_labels, count)
        return numbers.astype(np.int64)

    def _require_known(self, labels: np.ndarray, numbers: np.ndarray) -> None:
        """Raises JobError if a label was not found in `classes`, which its negative number shows."""
        unknown = labels[numbers < 0]
        if unknown.size:
            word = as_word(unknown.tolist()[0])
            hint = did_you_mean(word, map(as_word, self.classes), cutoff=0.8)
            raise JobError(
                f"the label {word!r} is not among `classes` ({short_list(self.classes)}); "
                f"correct either, or set `ignore_label` to leave it out{hint}"
            )


def _require_classes(numbers: np.ndarray, counted_labels: np.ndarray, count: int | None) -> None:
    """Raises JobError, with advice on the likely cause, unless each number is that of one of the model's classes."""
    if numbers.dtype.kind == "f":
        fractions = numbers[numbers != np.round(numbers)]
        if fractions.size:
            raise JobError(f"the label {fractions[0]} is not a class; use mae, mse or r2 for a regression")
    outside = numbers[(numbers < 0) | (numbers >= (count or _MOST_CLASSES))]
    if not outside.size:
        return
    label = int(outside[0])
    seen = np.unique(counted_labels).astype(int).tolist()
    known = f"the model's {count} classes (0 to {count - 1})" if count else "the classes, which count from 0"
    if label in (-1, 255) and seen != [-1, 1] and len(seen) > 2:
        raise JobError(f"the label {label} is outside {known}; if it marks padding, set ignore_label = {label}")
    if count and len(seen) == count:
        advice = f"if the outputs stand for the labels in order, set classes = {seen if count <= 12 else '[…]'}"
    elif count and label == count and seen[0] > 0:
        advice = "if the labels count from 1, set classes = [1, 2, …]"
    else:
        advice = "set `classes` to the label of each output"
    raise JobError(f"the label {label} is outside {known}; {advice}, or set ignore_label = {label} to leave it out")
