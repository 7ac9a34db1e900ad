"""95% intervals for a score, or for the difference of two, from each example's part in it."""

import math
from dataclasses import dataclass, replace

import numpy as np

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


@dataclass(frozen=True)
class Sample:
    """A score as a sum: its error is the sum of the `terms`, which add up to 0 and are independent."""

    value: float
    terms: np.ndarray
    weights: np.ndarray
    # A share of examples that are right or wrong.
    is_proportion: bool = False
    is_grouped: bool = False

    @classmethod
    def of_mean(cls, values: np.ndarray, weights: np.ndarray) -> "Sample":
        shares = weights / weights.sum()
        values = np.where(weights > 0, values, 0)
        mean = float(shares @ values)
        return cls(mean, shares * (values - mean), weights, bool(((values == 0) | (values == 1)).all()))

    def reordered(self, rows: np.ndarray) -> "Sample":
        return replace(self, terms=self.terms[rows], weights=self.weights[rows])

    def grouped(self, groups: np.ndarray | None) -> "Sample":
        """Examples that belong together err together, so each group becomes one term. Groups are numbered from 0."""
        if groups is None:
            return self
        return replace(
            self, terms=np.bincount(groups, self.terms), weights=np.bincount(groups, self.weights), is_grouped=True
        )

    @property
    def size(self) -> float:
        """How many terms of equal weight it is worth."""
        return float(self.weights.sum() ** 2 / (self.weights @ self.weights))

    @property
    def least_variance_of_a_difference(self) -> float:
        """One imagined disagreement each way keeps an interval honest when real ones are few."""
        return 2 / (self.size + 2) ** 2 if self.is_proportion and not self.is_grouped else 0.0


def _t(size: float) -> float:
    from scipy.special import stdtrit  # `scipy.stats` would cost the daemon 60 MB.

    return float(stdtrit(size - 1, _UPPER_QUANTILE))


def _variance(terms: np.ndarray, size: float) -> float:
    return float(terms @ terms) * size / (size - 1)


def _wilson(share: float, size: float, quantile: float) -> tuple[float, float]:
    spread = quantile**2 / size
    centre, margin = share + spread / 2, math.sqrt(spread * (share * (1 - share) + spread / 4))
    return max(0.0, min(share, (centre - margin) / (1 + spread))), min(
        1.0, max(share, (centre + margin) / (1 + spread))
    )


def around(sample: Sample) -> tuple[float, float] | None:
    """None for too few examples, or where they all say the same and so show nothing of their spread."""
    if not np.isfinite(sample.terms).all() or not math.isfinite(sample.value):
        return None
    size, share = sample.size, sample.value
    if sample.is_proportion and not sample.is_grouped:
        return _wilson(share, size, _t(math.inf))
    if size < 1.5:
        return None
    variance = _variance(sample.terms, size)
    if sample.is_proportion:
        return _wilson(share, share * (1 - share) / variance if variance > 1e-20 else size, _t(size))
    margin = _t(size) * math.sqrt(variance)
    return (share - margin, share + margin) if 0 < margin < math.inf else None


def _bonett_price(gap: float, terms: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    """Returns the interval for a difference of two shares, from each example's part in that difference."""
    gaps = gap + np.divide(terms * weights.sum(), weights, out=np.zeros(len(terms)), where=weights > 0)
    # One imagined disagreement each way keeps the interval honest when real ones are few.
    typical_weight = weights @ weights / weights.sum()
    padded = Sample.of_mean(np.append(gaps, [1, -1]), np.append(weights, [typical_weight] * 2))
    margin = _t(math.inf) * math.sqrt(padded.terms @ padded.terms)
    return max(padded.value - margin, -1.0), min(padded.value + margin, 1.0)


def between(first: Sample, second: Sample) -> Interval | None:
    """Returns first minus second, for samples whose terms are of the same examples."""
    terms, gap, count = first.terms - second.terms, first.value - second.value, int(np.count_nonzero(first.weights))
    if count < 2 or not np.isfinite(terms).all():
        return None
    if first.is_proportion and second.is_proportion and not first.is_grouped:
        return Interval(gap, *_bonett_price(gap, terms, first.weights), count, "Bonett-Price")
    if first.size < 1.5:
        return None
    margin = _t(first.size) * math.sqrt(_variance(terms, first.size))
    return Interval(gap, gap - margin, gap + margin, count, "paired t over groups" if first.is_grouped else "paired t")
