"""One evaluation's examples as columns, and how those are packed for storing."""

import io
import json
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from orchestrator.protocol.records import IMAGE_PATH, LABEL, POSITION, ROW, WEIGHT, RecordHeader


def pack(arrays: dict[str, np.ndarray], *, compress: bool) -> bytes:
    """A mark for compression, a line of names, and each array as an `.npy`."""
    output = io.BytesIO()
    output.write(json.dumps(list(arrays)).encode() + b"\n")
    for array in arrays.values():
        np.save(output, array, allow_pickle=False)
    return b"z" + zlib.compress(output.getvalue(), 1) if compress else b"-" + output.getvalue()


def unpack(packed: bytes) -> dict[str, np.ndarray]:
    content = io.BytesIO(zlib.decompress(packed[1:]) if packed[:1] == b"z" else packed[1:])
    return {name: np.load(content, allow_pickle=False) for name in json.loads(content.readline())}


def pack_column(values: np.ndarray) -> bytes:
    return pack({"": values}, compress=True)


def unpack_column(packed: bytes) -> np.ndarray:
    return unpack(packed)[""]


@dataclass(frozen=True)
class Examples:
    """In the order in which the evaluation met them, which is that of its predictions and its outcomes.

    `label`, `weight` and `prediction` have a second axis where an example has several positions or labels.
    """

    about: RecordHeader
    example_set: str
    answers: dict[str, np.ndarray]
    # A column of the example set, in the set's own order.
    stored_column: Callable[[str], np.ndarray | None]

    @property
    def count(self) -> int:
        return self.about.count

    @property
    def order(self) -> np.ndarray:
        """Each one's place in the example set. Only a function's examples may come in another order."""
        return self.answers["order"] if "order" in self.answers else np.arange(self.count)

    def column(self, name: str) -> np.ndarray | None:
        values = self.stored_column(name)
        return values if values is None or "order" not in self.answers else values[self.order]

    def ids(self, name: str | None) -> np.ndarray:
        """`name` is the job's `id`."""
        found = (self.column(each) for each in (name, f":{IMAGE_PATH}", ROW, POSITION) if each)
        return next((values for values in found if values is not None), np.arange(self.count))

    @property
    def label(self) -> np.ndarray | None:
        return self.column(LABEL)

    @property
    def prediction(self) -> np.ndarray | None:
        return self.answers.get("prediction")

    @property
    def weight(self) -> np.ndarray:
        """For each position; 0 where it does not count."""
        weights, label = self.column(WEIGHT), self.label
        return np.ones(self.count if label is None else label.shape) if weights is None else weights.astype(float)

    @property
    def counts(self) -> np.ndarray:
        """Whether anything of each example counts."""
        return self.weight.reshape(self.count, -1).max(1) > 0

    @property
    def classifies(self) -> bool:
        return self.about.kind in ("binary", "multiclass", "multilabel")

    @property
    def has_one_class_each(self) -> bool:
        return self.classifies and self.label is not None and self.label.ndim == 1

    @property
    def is_right(self) -> np.ndarray | None:
        """Whether all of an example is."""
        return (
            self.answers.get("is_right") if not self.has_one_class_each else np.asarray(self.label == self.prediction)
        )

    def named(self, values: np.ndarray) -> np.ndarray:
        """Class numbers as the labels that they stand for."""
        names = self.about.classes if self.about.kind in ("binary", "multiclass") else []
        return np.array(names)[values] if names else values.astype(np.int64) if self.classifies else values

    def aligned_with(self, other: "Examples") -> np.ndarray | None:
        """For each of the other's examples, its row here. None if they are not the same examples."""
        return np.argsort(self.order)[other.order] if self.example_set == other.example_set else None


def as_text(value: Any) -> str:
    """A slice's value as it reads in its name."""
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)
