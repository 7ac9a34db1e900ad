"""Packs what an evaluation scored on each example, and compares two evaluations example by example."""

import numpy as np
import xxhash

from orchestrator.analysis.intervals import Interval, Sample, difference_interval
from orchestrator.protocol.messages import Outcomes


def content_of(array: np.ndarray) -> bytes:
    return repr(array.tolist()).encode() if array.dtype == object else array.tobytes()


def fingerprint(array: np.ndarray) -> str:
    """Returns a hash of the array's values."""
    return xxhash.xxh3_64_hexdigest(content_of(array))


def pack(examples: str, values: np.ndarray, weights: np.ndarray | None = None) -> Outcomes:
    """Packs each example's value: in a bit if all are 0 or 1, and otherwise in four bytes.

    The weights are stored only if they differ from each other.
    """
    is_binary = bool(((values == 0) | (values == 1)).all())
    with np.errstate(over="ignore"):
        packed = np.packbits(values.astype(bool)) if is_binary else values.astype("<f4")
    packed_weights = None
    if weights is not None and not (weights == weights[0]).all():
        packed_weights = weights.astype("<f4").tobytes()
    return Outcomes(examples, len(values), packed.tobytes(), packed_weights)


def _is_binary(outcomes: Outcomes) -> bool:
    return len(outcomes.values) < 4 * outcomes.count


def values_of(outcomes: Outcomes) -> np.ndarray:
    """Unpacks each example's value."""
    if _is_binary(outcomes):
        return np.unpackbits(np.frombuffer(outcomes.values, np.uint8), count=outcomes.count).astype(float)
    return np.frombuffer(outcomes.values, "<f4").astype(float)


def weights_of(outcomes: Outcomes) -> np.ndarray:
    """Unpacks each example's weight, which is 1 if no weights are stored."""
    if outcomes.weights is None:
        return np.ones(outcomes.count)
    return np.frombuffer(outcomes.weights, "<f4").astype(float)


def difference(first: Outcomes, second: Outcomes) -> Interval | None:
    """Returns first minus second, with its interval.

    Returns None if they saw different examples or too few, or if they hold NaN or infinity.
    """
    if (first.examples, first.count, first.weights) != (second.examples, second.count, second.weights):
        return None
    weights = weights_of(first)
    with np.errstate(invalid="ignore"):
        return difference_interval(
            Sample.of_mean(values_of(first), weights), Sample.of_mean(values_of(second), weights)
        )
