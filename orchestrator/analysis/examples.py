"""Holds one evaluation's examples as columns, and packs those for storing."""

import io
import json
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from orchestrator.protocol.records import IMAGE_PATH, LABEL, OWN_NUMBER, OWN_TEXT, POSITION, ROW, WEIGHT, RecordHeader


def pack(arrays: dict[str, np.ndarray], *, compress: bool) -> bytes:
    """Returns the arrays as bytes: a mark for compression, a line of their names, and then each as an `.npy`.

    An array of objects holds texts, and is stored as one value with their JSON, so that none takes the longest's room.
    """
    output = io.BytesIO()
    output.write(json.dumps(list(arrays)).encode() + b"\n")
    for array in arrays.values():
        if array.dtype == object:
            array = np.array(json.dumps(array.tolist(), ensure_ascii=False).encode())
        np.save(output, array, allow_pickle=False)
    if compress:
        return b"z" + zlib.compress(output.getvalue(), 1)
    return b"-" + output.getvalue()


def unpack(packed: bytes) -> dict[str, np.ndarray]:
    """Returns the arrays that `pack` has packed."""
    is_compressed = packed[:1] == b"z"
    content = io.BytesIO(zlib.decompress(packed[1:]) if is_compressed else packed[1:])
    names = json.loads(content.readline())
    arrays = {name: np.load(content, allow_pickle=False) for name in names}
    return {name: each if each.ndim else np.array(json.loads(each.item()), object) for name, each in arrays.items()}


def pack_column(values: np.ndarray) -> bytes:
    return pack({"": values}, compress=True)


def unpack_column(packed: bytes) -> np.ndarray:
    return unpack(packed)[""]


@dataclass(frozen=True)
class Examples:
    """The examples of one dataset, with the answers that one evaluation gave.

    They are in the order in which the evaluation met them, which is that of its predictions and its outcomes. `label`,
    `weight` and `prediction` have a second axis where an example has several positions or labels.
    """

    about: RecordHeader
    example_set: str
    answers: dict[str, np.ndarray]
    # This returns a column of the example set by its name, in the set's own order.
    stored_column: Callable[[str], np.ndarray | None]

    @property
    def count(self) -> int:
        return self.about.count

    @property
    def order(self) -> np.ndarray:
        """Each example's place in the example set. Only a function's examples may come in another order."""
        return self.answers["order"] if "order" in self.answers else np.arange(self.count)

    def column(self, name: str) -> np.ndarray | None:
        """Returns that column in the evaluation's order, or None if it is not stored."""
        values = self.stored_column(name)
        if values is None or "order" not in self.answers:
            return values
        return values[self.order]

    def ids(self, name: str | None) -> np.ndarray:
        """Returns what identifies each example: the column `name`, which is the job's `id`, or else the next best."""
        for column in (name, f":{IMAGE_PATH}", ROW, POSITION):
            values = self.column(column) if column else None
            if values is not None:
                return values
        return np.arange(self.count)

    @property
    def label(self) -> np.ndarray | None:
        return self.column(LABEL)

    @property
    def prediction(self) -> np.ndarray | None:
        return self.answers.get("prediction")

    @property
    def weight(self) -> np.ndarray:
        """The weight of each position, which is 0 where it does not count."""
        weights = self.column(WEIGHT)
        label = self.label
        if weights is not None:
            return weights.astype(float)
        return np.ones(self.count if label is None else label.shape)

    @property
    def counts(self) -> np.ndarray:
        """For each example, whether any of its positions counts."""
        return self.weight.reshape(self.count, -1).max(1) > 0

    @property
    def classifies(self) -> bool:
        return self.about.kind in ("binary", "multiclass", "multilabel")

    @property
    def has_one_class_each(self) -> bool:
        return self.classifies and self.label is not None and self.label.ndim == 1

    @property
    def is_right(self) -> np.ndarray | None:
        """For each example, whether all of its prediction is right. It is None where that is not known."""
        if self.has_one_class_each:
            return np.asarray(self.label == self.prediction)
        return self.answers.get("is_right")

    def _answers_starting(self, start: str) -> dict[str, np.ndarray]:
        return {name.removeprefix(start): each for name, each in self.answers.items() if name.startswith(start)}

    @property
    def own_numbers(self) -> dict[str, np.ndarray]:
        """The numbers that the job gave to `ctx.example`, by name. An example that lacks one has NaN."""
        return self._answers_starting(OWN_NUMBER)

    @property
    def own_texts(self) -> dict[str, np.ndarray]:
        """The texts that the job gave to `ctx.example`, by name. An example that lacks one has None."""
        return self._answers_starting(OWN_TEXT)

    @property
    def are_written(self) -> bool:
        """Whether the predictions are answers that a model has written."""
        return "is_cut" in self.answers

    def judged_by(self, name: str, *, is_lower_better: bool) -> "Examples":
        """Returns the examples with one of their own numbers as the measure of how bad each is."""
        values = self.own_numbers.get(name, np.full(self.count, np.nan))
        return replace(self, answers=self.answers | {"badness": values if is_lower_better else -values})

    def named(self, values: np.ndarray) -> np.ndarray:
        """Returns class numbers as the labels that they stand for, and other values as they are."""
        if self.about.kind in ("binary", "multiclass") and self.about.classes:
            return np.array(self.about.classes)[values]
        if self.classifies:
            return values.astype(np.int64)
        return values

    def aligned_with(self, other: "Examples") -> np.ndarray | None:
        """Returns the row here of each of the other's examples, or None if they are not the same examples."""
        if self.example_set != other.example_set:
            return None
        return np.argsort(self.order)[other.order]


def as_text(value: Any) -> str:
    """Returns a column's value as it reads in a slice's name, where a whole number has no decimals."""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value)
