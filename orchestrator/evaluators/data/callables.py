"""Data that a user's function returns: arrays, a `tf.data.Dataset`, or any iterable of batches."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from orchestrator.config.schema import Job
from orchestrator.errors import JobError
from orchestrator.evaluators.data.batch import (
    LABEL_PADDING,
    Parts,
    Source,
    arrays_in,
    as_arrays,
    batch_size,
    common_length,
    sliced,
)
from orchestrator.job import seed_everything
from orchestrator.usercode import load_callable


def _parts(value: Any) -> Parts:
    if isinstance(value, dict) and "x" in value and value.keys() <= {"x", "y", "weight"}:
        value = value["x"], value.get("y"), value.get("weight")
    x, *rest = value if isinstance(value, tuple) else (value,)
    if len(rest) > 2 or x is None:
        raise JobError(f"it gave {value!r:.60}; it must give (x, y), (x, y, weight) or a batched tf.data.Dataset")
    y, weights = (*rest, None, None)[:2]
    # Keras's own way to give several inputs or targets is a list of arrays.
    count = len(arrays_in(y)[0]) if y is not None and not isinstance(y, list) and np.ndim(arrays_in(y)[0]) else None
    if (
        isinstance(x, list)
        and x
        and all(np.ndim(part) for part in x)
        and len(x) != count
        and not isinstance(x[0], list)
    ):
        x = tuple(x)
    x = as_arrays(x)
    if isinstance(y, list) and y and all(np.ndim(part) for part in y) and len(y) != len(arrays_in(x)[0]):
        y = tuple(y)
    return x, as_arrays(y, LABEL_PADDING), as_arrays(weights)


def _in_memory(parts: Parts, job: Job) -> Source:
    count = common_length(*parts)
    step = batch_size(job, sum(math.prod(array.shape[1:]) for array in arrays_in(parts[0])))
    return Source(lambda: (sliced(parts, slice(start, start + step)) for start in range(0, count, step)), count)


def open_source(reference: str, job: Job, base: Path) -> Source:
    function = load_callable(reference, base)

    def call() -> Any:
        # The same shuffle and the same augmentation for every checkpoint.
        seed_everything(job.seed)
        tf.random.set_seed(job.seed)
        return function()

    unread = [call()]
    first = unread[0]
    if isinstance(first, list) and len(first) in (2, 3) and not isinstance(first[0], tuple):
        first = tuple(first)
    is_batches = isinstance(first, Iterable) or hasattr(first, "__getitem__")
    if isinstance(first, tuple | dict | str) or hasattr(first, "shape") or not is_batches:
        return _in_memory(_parts(first), job)
    if (
        isinstance(first, tf.data.Dataset)
        and first.cardinality() == tf.data.INFINITE_CARDINALITY
        and not job.max_examples
    ):
        raise JobError("the dataset repeats without end; drop its repeat(), or set `max_examples`")

    def read() -> Iterator[Parts]:
        batches = unread.pop() if unread else call()
        # Keras's PyDataset does not end by itself.
        is_indexed = hasattr(batches, "__getitem__") and hasattr(batches, "__len__")
        return map(_parts, (batches[index] for index in range(len(batches))) if is_indexed else batches)

    return Source(read)
