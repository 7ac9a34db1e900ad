"""One batch of examples, checked, with what has been worked out from it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from orchestrator.analysis import paired
from orchestrator.backends.shared.preparing import Preparer
from orchestrator.core.errors import JobError
from orchestrator.evaluation.data.identity import example_digests
from orchestrator.runtime.arrays import Ragged, Sparse, dense, leaves, mapped, sliced, values_of

T = TypeVar("T")
# What diagnostics look at.
FIXED_BATCH_SIZE = 32
# Inputs are padded with 0, which is what Keras masks.
LABEL_PADDING = -1


def _from_objects(array: np.ndarray) -> Any:
    """As from pandas, when columns differ in type, a text has gaps, or each cell is a list."""
    is_word = np.array([isinstance(item, str | bytes) for item in array.flat]).reshape(array.shape)
    if is_word.any():
        is_gap = [item is None or item != item for item in array[~is_word]]
        if not all(is_gap):
            raise JobError("one array holds both text and numbers; give a dict with an array for each input")
        return np.where(is_word, array, "")
    return as_array(list(array)) if array.ndim == 1 and np.ndim(array[0]) else array.astype(float)


def as_array(value: Any) -> Any:
    """Takes the tensors and matrices of other libraries by what they have, so that none need be imported."""
    if isinstance(value, Ragged | Sparse):
        return value
    if hasattr(value, "row_splits"):
        ragged = Ragged(as_array(value.values), np.asarray(value.row_splits).astype(np.int64))
        return ragged if value.shape[1] is None or isinstance(ragged.values, Ragged) else ragged.dense()
    if hasattr(value, "dense_shape"):
        return Sparse.of(np.asarray(value.indices), np.asarray(value.values), np.asarray(value.dense_shape))
    if hasattr(value, "tocoo"):
        matrix = value.tocsr().tocoo()
        return Sparse.of(np.column_stack([matrix.row, matrix.col]), matrix.data, matrix.shape)
    if (
        isinstance(value, list)
        and value
        and all(isinstance(row, list | np.ndarray) for row in value)
        and len(set(map(len, value))) > 1
    ):
        return Ragged.of(value)
    array = np.asarray(value.detach() if hasattr(value, "detach") else value)
    return _from_objects(array) if array.dtype == object and array.size else array


def as_arrays(value: Any) -> Any:
    """An array, or a dict or tuple of them."""
    return mapped(as_array, value)


def is_several_arrays(value: Any, examples: int | None) -> bool:
    """Keras's own way to give several inputs or targets is a list of arrays. Any other list is of examples."""
    is_arrays = isinstance(value, list) and bool(value) and all(len(getattr(part, "shape", ())) for part in value)
    return is_arrays and len(value) != examples and len({part.shape[0] for part in value}) == 1


def as_labels(value: Any) -> Any:
    """Sparse labels are sequences, as for CTC, when they are a tensor, and marks of classes when a matrix."""

    def converted(given: Any) -> Any:
        array = as_array(given)
        return array.dense(0 if hasattr(given, "tocoo") else LABEL_PADDING) if isinstance(array, Sparse) else array

    return mapped(converted, value)


def require_equal_lengths(lengths: dict[str, int | None]) -> int:
    if None in lengths.values():
        raise JobError(
            f"{next(name for name, n in lengths.items() if n is None)} is a single value, not a batch of examples"
        )
    if len(set(lengths.values())) > 1:
        raise JobError(f"its parts differ in length: {', '.join(f'{name} has {n}' for name, n in lengths.items())}")
    return next(iter(lengths.values())) or 0


def common_length(x: Any, y: Any, weights: Any) -> int:
    parts = {"x": x, "y": y, "weight": weights}
    named = ((name + (f"[{i}]" if i else ""), a) for name, part in parts.items() for i, a in enumerate(leaves(part)))
    return require_equal_lengths({name: len(array) if array.ndim else None for name, array in named})


def _checked_weights(given: Any) -> np.ndarray:
    weights = dense(given)
    if weights.dtype.kind not in "biuf" or not (np.isfinite(weights) & (weights >= 0)).all():
        raise JobError("sample weights must be finite numbers, none below 0")
    return (weights[..., 0] if weights.ndim > 1 and weights.shape[-1] == 1 else weights).astype(float)


@dataclass(eq=False)
class Batch:
    x: Any
    y: Any
    weights: Any
    size: int
    # What else is known of each example, by name.
    columns: dict[str, np.ndarray] = field(default_factory=dict)
    # For one that a model's preparer made: the batch as the data gave it, and which of its rows these are.
    origin: tuple["Batch", slice] | None = None
    _memory: dict[str, tuple[object, Any]] = field(default_factory=dict)

    @classmethod
    def of(cls, x: Any, y: Any = None, weights: Any = None) -> "Batch":
        x, y, weights = as_arrays(x), as_labels(y), as_arrays(weights)
        size = common_length(x, y, weights)
        if any(labels.dtype.kind == "f" and not np.isfinite(values_of(labels)).all() for labels in leaves(y)):
            raise JobError("a label is NaN or infinite; remove that example")
        return cls(x, y, mapped(_checked_weights, weights), size)

    def head(self, count: int) -> "Batch":
        def first_rows() -> Batch:
            *parts, columns = sliced((self.x, self.y, self.weights, self.columns), slice(count))
            return Batch.of(*parts).with_columns(columns)

        return self if count >= self.size else self.remembered("head", count, first_rows)

    def with_columns(self, columns: dict[str, np.ndarray]) -> "Batch":
        require_equal_lengths({"x": self.size, **{name: len(values) for name, values in columns.items()}})
        self.columns = columns
        return self

    def prepared(self, preparer: Preparer) -> Iterator["Batch"]:
        """Its examples stay the same examples, whichever tokeniser cuts them up."""
        for rows, x, y in preparer(self.x, self.y):
            piece = Batch.of(x, y, sliced(self.weights, rows)).with_columns(sliced(self.columns, rows))
            piece.origin = self, rows
            yield piece

    def remembered(self, what: str, key: object, compute: Callable[[], T]) -> T:
        """Computes once, and again only when the key differs from the last."""
        if what not in self._memory or self._memory[what][0] != key:
            self._memory[what] = key, compute()
        return self._memory[what][1]

    @property
    def bytes_when_staged(self) -> int:
        return sum(array.nbytes + 4 * array.size for array in leaves((self.x, self.y, self.weights)))

    @cached_property
    def has_gaps(self) -> bool:
        return any(array.dtype.kind == "f" and np.isnan(values_of(array)).any() for array in leaves(self.x))

    @cached_property
    def fingerprint(self) -> str:
        """The labels and the first input: enough to tell other examples, or another order."""
        if self.origin:
            return "" if self.origin[1].start else self.origin[0].fingerprint
        arrays = *(dense(y, LABEL_PADDING) for y in leaves(self.y)), *map(dense, leaves(sliced(self.x, slice(1))))
        return "".join(map(paired.fingerprint, arrays))

    @cached_property
    def digests(self) -> np.ndarray:
        if self.origin:
            return self.origin[0].digests[self.origin[1]]
        return example_digests(self.x, self.y, self.weights, self.size)
