"""Is a difference real? Two evaluations of the same examples are compared example by example."""

import numpy as np
import xxhash

from orchestrator.analysis.intervals import Interval, Sample, between
from orchestrator.protocol.messages import Outcomes


def fingerprint(array: np.ndarray) -> str:
    content = repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
    return xxhash.xxh3_64_hexdigest(content)


def pack(examples: str, values: np.ndarray, weights: np.ndarray | None = None) -> Outcomes:
    """Right-or-wrong takes a bit for each example, anything else four bytes."""
    is_binary = bool(((values == 0) | (values == 1)).all())
    with np.errstate(over="ignore"):
        packed = np.packbits(values.astype(bool)) if is_binary else values.astype("<f4")
    is_even = weights is None or (weights == weights[0]).all()
    return Outcomes(
        examples, len(values), packed.tobytes(), None if weights is None or is_even else weights.astype("<f4").tobytes()
    )


def _is_binary(outcomes: Outcomes) -> bool:
    return len(outcomes.values) < 4 * outcomes.count


def values_of(outcomes: Outcomes) -> np.ndarray:
    if _is_binary(outcomes):
        return np.unpackbits(np.frombuffer(outcomes.values, np.uint8), count=outcomes.count).astype(float)
    return np.frombuffer(outcomes.values, "<f4").astype(float)


def weights_of(outcomes: Outcomes) -> np.ndarray:
    return np.ones(outcomes.count) if outcomes.weights is None else np.frombuffer(outcomes.weights, "<f4").astype(float)


def difference(first: Outcomes, second: Outcomes) -> Interval | None:
    """Returns first minus second. That is None when they saw other examples, too few, or hold NaN or infinity."""
    if (first.examples, first.count, first.weights) != (second.examples, second.count, second.weights):
        return None
    weights = weights_of(first)
    with np.errstate(invalid="ignore"):
        return between(Sample.of_mean(values_of(first), weights), Sample.of_mean(values_of(second), weights))
