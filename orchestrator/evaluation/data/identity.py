"""Tells examples by their content, whatever their order and whichever batch they fall into."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import xxhash

from orchestrator.runtime.arrays import Sparse, dense, is_text, leaves


def _contents(array: Any, *, is_input: bool) -> Iterator[bytes]:
    """Yields each example's bytes, without the padding that the longest of its batch gave it."""
    if isinstance(array, Sparse):
        starts = np.searchsorted(array.indices[:, 0], np.arange(len(array) + 1))
        return (array.indices[a:b, 1:].tobytes() + array.values[a:b].tobytes() for a, b in pairwise(starts))
    array = dense(array)
    if is_text(array):
        return (repr([word for word in np.ravel(row).tolist() if word]).encode() for row in array)
    is_sequence = array.ndim > 1 and array.dtype.kind == "i"
    if is_sequence and is_input:
        return (row.tobytes().strip(b"\0") for row in array)
    if is_sequence:
        # Labels are padded with negative numbers.
        array = np.maximum(array, 0)
    return (row.tobytes().rstrip(b"\0") for row in array)


def example_digests(x: Any, y: Any, weights: Any, count: int) -> np.ndarray:
    """Returns a 64-bit hash of each example's inputs, labels and weights."""
    digests = np.zeros(count, np.uint64)
    for part in (x, y, weights):
        for array in leaves(part):
            pairs = zip(_contents(array, is_input=part is x), digests.tolist(), strict=True)
            digests = np.array([xxhash.xxh3_64_intdigest(content, seed) for content, seed in pairs], np.uint64)
    return digests


def identity_of(batches: list[np.ndarray]) -> str:
    """Returns one hash for the digests of all batches, whatever their order."""
    return xxhash.xxh3_64_hexdigest(np.sort(np.concatenate(batches)).tobytes())
