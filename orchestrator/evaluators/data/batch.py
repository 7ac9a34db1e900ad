"""One batch of examples, checked, with what has been worked out from it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from orchestrator import paired
from orchestrator.config.schema import Job
from orchestrator.errors import JobError

T = TypeVar("T")
Parts = tuple[Any, Any, Any]
# What diagnostics look at.
FIXED_BATCH_SIZE = 32
# Inputs are padded with 0, which is what Keras masks.
LABEL_PADDING = -1
_DEFAULT_BATCH_SIZE = 512
_DEFAULT_BATCH_VALUES = 4_000_000


@dataclass(frozen=True)
class Source:
    read: Callable[[], Iterator[Parts]]
    size: int | None = None


def batch_size(job: Job, values_per_example: int) -> int:
    """The default follows from the data alone, never from timing, so that every run batches alike."""
    size = _DEFAULT_BATCH_SIZE
    while size > 1 and size * values_per_example > _DEFAULT_BATCH_VALUES:
        size //= 2
    return job.batch_size or size


def arrays_in(structure: Any) -> list[Any]:
    return [array for array in tf.nest.flatten(structure) if array is not None]


def as_arrays(value: Any, padding: int = 0) -> Any:
    """An array, or a dict or tuple of them. A list is examples, unless it holds arrays for several inputs."""
    if value is None or isinstance(value, np.ndarray):
        return value
    if isinstance(value, dict):
        return {key: as_arrays(item, padding) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(as_arrays(item, padding) for item in value)
    if isinstance(value, tf.SparseTensor):
        value = tf.sparse.to_dense(value, default_value=padding if value.dtype.is_integer else None)
    if isinstance(value, tf.RaggedTensor):
        value = value.to_tensor(default_value=padding if value.dtype.is_integer else None)
    array = np.asarray(value)
    # As from pandas, when columns differ in type.
    is_numeric = array.dtype == object and array.size and not isinstance(array.flat[0], str | bytes)
    return array.astype(float) if is_numeric else array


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
    named = ((name + (f"[{i}]" if i else ""), a) for name, part in parts.items() for i, a in enumerate(arrays_in(part)))
    return require_equal_lengths({name: len(array) if array.ndim else None for name, array in named})


def sliced(structure: Any, rows: slice | np.ndarray) -> Any:
    return tf.nest.map_structure(lambda array: array if array is None else array[rows], structure)


@dataclass(eq=False)
class Batch:
    x: Any
    y: Any
    weights: np.ndarray | None
    size: int
    _memory: dict[str, tuple[object, Any]] = field(default_factory=dict)

    @classmethod
    def of(cls, x: Any, y: Any = None, weights: Any = None) -> "Batch":
        x, y, weights = as_arrays(x), as_arrays(y, LABEL_PADDING), as_arrays(weights)
        size = common_length(x, y, weights)
        if any(labels.dtype.kind == "f" and not np.isfinite(labels).all() for labels in arrays_in(y)):
            raise JobError("a label is NaN or infinite; remove that example")
        if weights is not None:
            if (
                not isinstance(weights, np.ndarray)
                or weights.dtype.kind not in "biuf"
                or not (np.isfinite(weights) & (weights >= 0)).all()
            ):
                raise JobError("sample weights must be one array of finite numbers, none below 0")
            weights = (weights[..., 0] if weights.ndim > 1 and weights.shape[-1] == 1 else weights).astype(float)
        return cls(x, y, weights, size)

    def head(self, count: int) -> "Batch":
        return (
            self
            if count >= self.size
            else self.remembered("head", count, lambda: Batch.of(*sliced((self.x, self.y, self.weights), slice(count))))
        )

    def remembered(self, what: str, key: object, compute: Callable[[], T]) -> T:
        """Computes once, and again only when the key differs from the last."""
        if what not in self._memory or self._memory[what][0] != key:
            self._memory[what] = key, compute()
        return self._memory[what][1]

    @property
    def bytes_when_staged(self) -> int:
        return sum(array.nbytes + 4 * array.size for array in arrays_in((self.x, self.y, self.weights)))

    @cached_property
    def fingerprint(self) -> str:
        """The labels and the first input: enough to tell other examples, or another order."""
        return "".join(map(paired.fingerprint, (*arrays_in(self.y), *arrays_in(sliced(self.x, slice(1))))))
