"""Is a difference real? Two evaluations of the same examples are compared example by example."""

import math
from dataclasses import dataclass

import numpy as np
import xxhash

from orchestrator.protocol.messages import Outcomes

_UPPER_QUANTILE = 0.975


@dataclass(frozen=True)
class Interval:
    """A difference with its 95% confidence interval."""

    difference: float
    low: float
    high: float
    count: int
    method: str

    @property
    def tied(self) -> bool:
        return self.low <= 0 <= self.high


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


def _variance_terms(gaps: np.ndarray, weights: np.ndarray) -> tuple[float, np.ndarray]:
    """The weighted mean, and each example's part in its variance. Heavy examples are often the ones that differ."""
    shares = weights / weights.sum()
    mean = float(shares @ gaps)
    return mean, (shares * (gaps - mean)) ** 2


def difference(first: Outcomes, second: Outcomes) -> Interval | None:
    """First minus second. None when they saw other examples, too few, or hold NaN or infinity."""
    from scipy.special import ndtri, stdtrit  # `scipy.stats` would cost the daemon 60 MB.

    if (first.examples, first.count, first.weights) != (second.examples, second.count, second.weights):
        return None
    with np.errstate(invalid="ignore"):
        gaps = values_of(first) - values_of(second)
    weights = weights_of(first)
    count = int(np.count_nonzero(weights))
    if count < 2 or not np.isfinite(gaps).all():
        return None
    mean = float(weights @ gaps / weights.sum())
    if _is_binary(first) and _is_binary(second):
        # One imagined disagreement each way keeps the interval honest when real ones are few.
        typical_weight = weights @ weights / weights.sum()
        centre, terms = _variance_terms(np.append(gaps, [1, -1]), np.append(weights, [typical_weight] * 2))
        margin = float(ndtri(_UPPER_QUANTILE)) * math.sqrt(terms.sum())
        return Interval(mean, max(centre - margin, -1.0), min(centre + margin, 1.0), count, "Bonett-Price")
    effective = float(weights.sum() ** 2 / (weights @ weights))
    if effective <= 1:
        return None
    variance = float(_variance_terms(gaps, weights)[1].sum()) * effective / (effective - 1)
    margin = float(stdtrit(effective - 1, _UPPER_QUANTILE)) * math.sqrt(variance)
    return Interval(mean, mean - margin, mean + margin, count, "paired t")
