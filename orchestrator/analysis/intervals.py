"""Works out 95% intervals for a score, or for the difference of two, from each example's part in it."""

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
        """Whether the interval includes 0, so that the difference may be chance."""
        return self.low <= 0 <= self.high


@dataclass(frozen=True)
class Sample:
    """A score with each example's part in its error.

    The error is the sum of the `terms`, which are independent and add up to 0 on the examples at hand.
    """

    value: float
    terms: np.ndarray
    weights: np.ndarray
    # Whether the score is the share of examples that are right, each being right or wrong.
    is_proportion: bool = False
    is_grouped: bool = False

    @classmethod
    def of_mean(cls, values: np.ndarray, weights: np.ndarray) -> "Sample":
        """Returns the sample of a weighted mean."""
        shares = weights / weights.sum()
        values = np.where(weights > 0, values, 0)
        mean = float(shares @ values)
        is_proportion = bool(((values == 0) | (values == 1)).all())
        return cls(mean, shares * (values - mean), weights, is_proportion)

    def reordered(self, rows: np.ndarray) -> "Sample":
        return replace(self, terms=self.terms[rows], weights=self.weights[rows])

    def grouped(self, groups: np.ndarray | None) -> "Sample":
        """Returns the sample with one term for each group, since examples that belong together err together.

        `groups` has each example's group, numbered from 0.
        """
        if groups is None:
            return self
        terms = np.bincount(groups, self.terms)
        weights = np.bincount(groups, self.weights)
        return replace(self, terms=terms, weights=weights, is_grouped=True)

    @property
    def size(self) -> float:
        """The effective sample size, which is the number of equally weighted terms that it is worth."""
        return float(self.weights.sum() ** 2 / (self.weights @ self.weights))

    @property
    def least_variance_of_a_difference(self) -> float:
        """The variance of one imagined disagreement each way, which keeps an interval honest when real ones are few."""
        if self.is_proportion and not self.is_grouped:
            return 2 / (self.size + 2) ** 2
        return 0.0


def _t_quantile(size: float) -> float:
    """Returns the quantile of Student's t for a 95% interval from a sample of that size."""
    from scipy.special import stdtrit  # `scipy.stats` would cost the daemon 60 MB.

    return float(stdtrit(size - 1, _UPPER_QUANTILE))


def _variance(terms: np.ndarray, size: float) -> float:
    """Returns the variance of the terms' sum, with Bessel's correction."""
    return float(terms @ terms) * size / (size - 1)


def _wilson(share: float, size: float, quantile: float) -> tuple[float, float]:
    """Returns Wilson's interval for a proportion."""
    spread = quantile**2 / size
    centre = share + spread / 2
    margin = math.sqrt(spread * (share * (1 - share) + spread / 4))
    low = (centre - margin) / (1 + spread)
    high = (centre + margin) / (1 + spread)
    # Rounding must not leave the share outside its interval, or the interval outside 0 to 1.
    return max(0.0, min(share, low)), min(1.0, max(share, high))


def score_interval(sample: Sample) -> tuple[float, float] | None:
    """Returns the interval around the sample's score.

    Returns None for too few examples, or where they all say the same and so show nothing of their spread.
    """
    if not np.isfinite(sample.terms).all() or not math.isfinite(sample.value):
        return None
    size = sample.size
    value = sample.value
    if sample.is_proportion and not sample.is_grouped:
        return _wilson(value, size, _t_quantile(math.inf))
    if size < 1.5:
        return None
    variance = _variance(sample.terms, size)
    if sample.is_proportion:
        # This many independent examples would have the variance that the groups show.
        effective_size = value * (1 - value) / variance if variance > 1e-20 else size
        return _wilson(value, effective_size, _t_quantile(size))
    margin = _t_quantile(size) * math.sqrt(variance)
    if 0 < margin < math.inf:
        return value - margin, value + margin
    return None


def _bonett_price(gap: float, terms: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    """Returns the interval for a difference of two shares, from each example's part in that difference."""
    gaps = gap + np.divide(terms * weights.sum(), weights, out=np.zeros(len(terms)), where=weights > 0)
    # One imagined disagreement each way keeps the interval honest when real ones are few.
    typical_weight = weights @ weights / weights.sum()
    padded = Sample.of_mean(np.append(gaps, [1, -1]), np.append(weights, [typical_weight] * 2))
    margin = _t_quantile(math.inf) * math.sqrt(padded.terms @ padded.terms)
    return max(padded.value - margin, -1.0), min(padded.value + margin, 1.0)


def difference_interval(first: Sample, second: Sample) -> Interval | None:
    """Returns first minus second with its interval, for samples whose terms are of the same examples.

    Returns None if there are too few examples, or if a term is not finite.
    """
    terms = first.terms - second.terms
    gap = first.value - second.value
    count = int(np.count_nonzero(first.weights))
    if count < 2 or not np.isfinite(terms).all():
        return None
    count_alike = np.array_equal(first.weights, second.weights)
    if first.is_proportion and second.is_proportion and count_alike and not first.is_grouped:
        low, high = _bonett_price(gap, terms, first.weights)
        return Interval(gap, low, high, count, "Bonett-Price")
    if first.size < 1.5:
        return None
    margin = _t_quantile(first.size) * math.sqrt(_variance(terms, first.size))
    method = "paired t over groups" if first.is_grouped else "paired t"
    return Interval(gap, gap - margin, gap + margin, count, method)
