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
# Diagnostics look at this many examples.
FIXED_BATCH_SIZE = 32
# Inputs are padded with 0, which is what Keras masks.
LABEL_PADDING = -1


def _from_objects(array: np.ndarray) -> Any:
    """Converts an array of objects, as pandas gives for mixed columns, text with gaps, or cells that are lists."""
    is_word = np.array([isinstance(item, str | bytes) for item in array.flat]).reshape(array.shape)
    if is_word.any():
        is_gap = [item is None or item != item for item in array[~is_word]]
        if not all(is_gap):
            raise JobError("one array holds both text and numbers; give a dict with an array for each input")
        return np.where(is_word, array, "")
    if array.ndim == 1 and np.ndim(array[0]):
        return as_array(list(array))
    return array.astype(float)


def _has_uneven_rows(value: Any) -> bool:
    is_rows = isinstance(value, list) and all(isinstance(row, list | np.ndarray) for row in value)
    return is_rows and len(set(map(len, value))) > 1


def as_array(value: Any) -> Any:
    """Returns a value as a dense, ragged or sparse array.

    Other libraries' tensors and matrices are told by their attributes, so that none need be imported.
    """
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
    if _has_uneven_rows(value):
        return Ragged.of(value)
    array = np.asarray(value.detach() if hasattr(value, "detach") else value)
    return _from_objects(array) if array.dtype == object and array.size else array


def as_arrays(value: Any) -> Any:
    """Converts an array, or each array in a dict or a tuple."""
    return mapped(as_array, value)


def is_several_arrays(value: Any, examples: int | None) -> bool:
    """Returns whether a list holds several inputs or targets, as Keras has them, and not examples."""
    is_arrays = isinstance(value, list) and bool(value) and all(len(getattr(part, "shape", ())) for part in value)
    return is_arrays and len(value) != examples and len({part.shape[0] for part in value}) == 1


def as_labels(value: Any) -> Any:
    """Converts labels, and makes sparse ones dense.

    A sparse tensor holds sequences, as for CTC, and a sparse matrix holds marks of classes.
    """

    def converted(given: Any) -> Any:
        array = as_array(given)
        if not isinstance(array, Sparse):
            return array
        return array.dense(0 if hasattr(given, "tocoo") else LABEL_PADDING)

    return mapped(converted, value)


def require_equal_lengths(lengths: dict[str, int | None]) -> int:
    """Returns the length that the named parts share. Raises JobError if they differ, or one has none."""
    for name, length in lengths.items():
        if length is None:
            raise JobError(f"{name} is a single value, not a batch of examples")
    if len(set(lengths.values())) > 1:
        listed = ", ".join(f"{name} has {length}" for name, length in lengths.items())
        raise JobError(f"its parts differ in length: {listed}")
    return next(iter(lengths.values())) or 0


def common_length(x: Any, y: Any, weights: Any) -> int:
    """Returns the number of examples. Raises JobError unless every array has that many."""
    lengths = {}
    for name, part in (("x", x), ("y", y), ("weight", weights)):
        for index, array in enumerate(leaves(part)):
            title = f"{name}[{index}]" if index else name
            lengths[title] = len(array) if array.ndim else None
    return require_equal_lengths(lengths)


def _checked_weights(given: Any) -> np.ndarray:
    """Returns sample weights as floats. Raises JobError unless they are finite and not negative."""
    weights = dense(given)
    if weights.dtype.kind not in "biuf" or not (np.isfinite(weights) & (weights >= 0)).all():
        raise JobError("sample weights must be finite numbers, none below 0")
    if weights.ndim > 1 and weights.shape[-1] == 1:
        weights = weights[..., 0]
    return weights.astype(float)


@dataclass(eq=False)
class Batch:
    """The inputs, labels and weights of some examples. Each is an array, or a dict or a tuple of arrays."""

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
        """Converts and checks the parts of a batch. Raises JobError if they are not valid."""
        x = as_arrays(x)
        y = as_labels(y)
        weights = as_arrays(weights)
        size = common_length(x, y, weights)
        if any(labels.dtype.kind == "f" and not np.isfinite(values_of(labels)).all() for labels in leaves(y)):
            raise JobError("a label is NaN or infinite; remove that example")
        return cls(x, y, mapped(_checked_weights, weights), size)

    def head(self, count: int) -> "Batch":
        """Returns a batch of at most the first `count` examples."""

        def first_rows() -> Batch:
            *parts, columns = sliced((self.x, self.y, self.weights, self.columns), slice(count))
            return Batch.of(*parts).with_columns(columns)

        return self if count >= self.size else self.remembered("head", count, first_rows)

    def in_pieces(self, most_rows: int | None) -> Iterator["Batch"]:
        """Yields this batch, or its pieces if it has more examples than that."""
        if most_rows is None or self.size <= most_rows:
            yield self
            return
        for start in range(0, self.size, most_rows):
            *parts, columns = sliced((self.x, self.y, self.weights, self.columns), slice(start, start + most_rows))
            yield Batch.of(*parts).with_columns(columns)

    def with_columns(self, columns: dict[str, np.ndarray]) -> "Batch":
        """Sets this batch's columns and returns it. Raises JobError if one has another length."""
        require_equal_lengths({"x": self.size, **{name: len(values) for name, values in columns.items()}})
        self.columns = columns
        return self

    def prepared(self, preparer: Preparer) -> Iterator["Batch"]:
        """Yields the batches that a preparer makes of this one. Their examples keep their identity."""
        for rows, x, y in preparer(self.x, self.y):
            piece = Batch.of(x, y, sliced(self.weights, rows)).with_columns(sliced(self.columns, rows))
            piece.origin = self, rows
            yield piece

    def remembered(self, what: str, key: object, compute: Callable[[], T]) -> T:
        """Returns what `compute` returns, and calls it again only when the key differs from the last for `what`."""
        if what not in self._memory or self._memory[what][0] != key:
            self._memory[what] = key, compute()
        return self._memory[what][1]

    @property
    def bytes_when_staged(self) -> int:
        """Estimates the memory that the arrays take together with a copy in single precision."""
        return sum(array.nbytes + 4 * array.size for array in leaves((self.x, self.y, self.weights)))

    @cached_property
    def has_gaps(self) -> bool:
        return any(array.dtype.kind == "f" and np.isnan(values_of(array)).any() for array in leaves(self.x))

    @cached_property
    def fingerprint(self) -> str:
        """Returns a hash of the labels and the first example, enough to tell other examples or another order.

        Of the pieces that a preparer has made, the first has the whole batch's fingerprint and the others have none.
        """
        if self.origin:
            whole, rows = self.origin
            return "" if rows.start else whole.fingerprint
        labels = [dense(y, LABEL_PADDING) for y in leaves(self.y)]
        first_example = [dense(x) for x in leaves(sliced(self.x, slice(1)))]
        return "".join(map(paired.fingerprint, labels + first_example))

    @cached_property
    def digests(self) -> np.ndarray:
        """Returns a hash of each example, as the data gave it."""
        if self.origin:
            whole, rows = self.origin
            return whole.digests[rows]
        return example_digests(self.x, self.y, self.weights, self.size)
