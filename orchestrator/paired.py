"""Is a difference real? Two evaluations of the same examples are compared example by example."""

import math
from dataclasses import dataclass

import numpy as np
import xxhash

from orchestrator.protocol import Outcomes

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


def _values(outcomes: Outcomes) -> np.ndarray:
    if _is_binary(outcomes):
        return np.unpackbits(np.frombuffer(outcomes.values, np.uint8), count=outcomes.count).astype(float)
    return np.frombuffer(outcomes.values, "<f4").astype(float)


def difference(first: Outcomes, second: Outcomes) -> Interval | None:
    """First minus second. None when they saw other examples, too few, or hold NaN or infinity."""
    from scipy.special import ndtri, stdtrit  # `scipy.stats` would cost the daemon 60 MB.

    if (first.examples, first.count, first.weights) != (second.examples, second.count, second.weights):
        return None
    with np.errstate(invalid="ignore"):
        gaps = _values(first) - _values(second)
    weights = np.ones(first.count) if first.weights is None else np.frombuffer(first.weights, "<f4").astype(float)
    count = int(np.count_nonzero(weights))
    if count < 2 or not np.isfinite(gaps).all():
        return None
    shares = weights / weights.sum()
    mean, effective = float(shares @ gaps), 1 / float(shares @ shares)
    if _is_binary(first) and _is_binary(second):
        # One imagined disagreement each way keeps the interval honest when real ones are few.
        wins, losses = ((float(shares[gaps == sign].sum()) * effective + 1) / (effective + 2) for sign in (1, -1))
        margin = float(ndtri(_UPPER_QUANTILE)) * math.sqrt((wins + losses - (wins - losses) ** 2) / (effective + 2))
        low, high = max(wins - losses - margin, -1.0), min(wins - losses + margin, 1.0)
        return Interval(mean, low, high, count, "Bonett-Price")
    if effective <= 1:
        return None
    variance = float(np.sum((shares * (gaps - mean)) ** 2)) * effective / (effective - 1)
    margin = float(stdtrit(effective - 1, _UPPER_QUANTILE)) * math.sqrt(variance)
    return Interval(mean, mean - margin, mean + margin, count, "paired t")
