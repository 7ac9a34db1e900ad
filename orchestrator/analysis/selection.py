"""Judges the best of many scores: which others may be as good, and how much the winner's score flatters it.

Both rest on the scores' joint error, which is normal with the covariance that the examples show. Higher is better here.
"""

from collections.abc import Sequence

import numpy as np

from orchestrator.analysis.intervals import Sample

_DRAWS = 2000
_DRAWS_FOR_OPTIMISM = 200
_LEVEL = 0.95
# Adding terms up in bundles keeps their covariance, and bounds the work.
_MOST_TERMS = 10_000
_MOST_RIVALS = 20_000


def bundled(terms: np.ndarray) -> np.ndarray:
    """Returns the terms, added up in bundles if there are too many."""
    if len(terms) <= _MOST_TERMS:
        return terms
    return np.bincount(np.arange(len(terms)) % _MOST_TERMS, terms)


class Contest:
    """Compares scores on the same examples. Its draws are seeded, so the same scores always give the same answer."""

    def __init__(self, merits: Sequence[float], terms: np.ndarray, like: Sample) -> None:
        """Draws the scores' joint error.

        `terms` has a row for each score. `like` is the sample of any one of them, for the size that they share.
        """
        self._merits = np.array(merits)
        self._random = np.random.default_rng(0)
        size = like.size
        # Only differences count, and they are far smaller than what the scores have in common.
        terms = terms - terms.mean(0)
        self._scale = float(np.abs(terms).max()) or 1.0
        scaled = (terms / self._scale).astype(np.float32)
        covariance = (scaled @ scaled.T).astype(float) * size / (size - 1)
        # These are the variance and the standard error of each pair's difference.
        diagonal = np.diag(covariance)
        variances = np.maximum(diagonal[:, None] + diagonal - 2 * covariance, 0)
        least_variance = like.least_variance_of_a_difference / self._scale**2
        self._errors = np.sqrt(variances + least_variance + 1e-12) * self._scale
        self._bare_errors = np.sqrt(variances) * self._scale
        eigenvalues, eigenvectors = np.linalg.eigh(covariance)
        root = eigenvectors * np.sqrt(np.maximum(eigenvalues, 0)) * self._scale
        self._draws = self._random.standard_normal((_DRAWS, len(merits))) @ root.T
        # With few examples, each pair's error is itself uncertain.
        self._doubt = np.sqrt(self._random.chisquare(size - 1, self._draws.shape) / (size - 1))

    def _widest_gap_by_chance(self, members: np.ndarray) -> float:
        """Returns how many standard errors chance can put between the best of these and any other, if all are equal."""
        draws = self._draws[:, members]
        winners = draws.argmax(1)
        errors = self._bare_errors[np.ix_(members, members)][winners] * self._doubt[:, members]
        gaps = draws.max(1, keepdims=True) - draws
        standardised = np.divide(gaps, errors, out=np.zeros_like(gaps), where=errors > 0)
        return float(np.quantile(standardised.max(1), _LEVEL))

    def tied_with_the_first(self) -> np.ndarray:
        """Returns for each score whether it may be as good as the best.

        It drops those that lie further behind than chance allows among the rest, until there are none.
        """
        first = int(self._merits.argmax())
        behind = (self._merits[first] - self._merits) / self._errors[first]
        is_tied = np.ones(len(behind), bool)
        while True:
            widest_gap = self._widest_gap_by_chance(np.flatnonzero(is_tied))
            is_out = is_tied & (behind > widest_gap)
            if not is_out.any():
                return is_tied
            is_tied &= ~is_out

    def optimism(self, members: Sequence[int], others: np.ndarray) -> float:
        """Returns by how much the best score of these members is likely to flatter its checkpoint.

        `others` are the merits of further rivals, whose examples were not read.

        Adding a draw of the error to the scores, and taking the same draw off, gives two sets that are independent. One
        picks a winner, and the other says without bias how good that is.
        """
        members = list(members)
        if len(members) < 2:
            return 0.0
        # An unread rival matters only near the top, where checkpoints differ on far fewer examples than further down.
        best_first = sorted(members, key=lambda member: -self._merits[member])
        leading = best_first[: max(2, len(members) // 4)]
        gaps = self._bare_errors[np.ix_(leading, leading)][np.triu_indices(len(leading), 1)]
        others = np.sort(others)[-_MOST_RIVALS:]
        draws = self._draws[:_DRAWS_FOR_OPTIMISM]
        further = self._random.standard_normal((len(draws), len(others))) * np.median(gaps) / 2**0.5
        draws = np.hstack([draws[:, members] - draws[:, leading].mean(1, keepdims=True), further])
        merits = np.append(self._merits[members], others)
        draws = np.vstack([draws, -draws])
        winners = (merits + draws).argmax(1)
        unbiased = merits[winners] - draws[np.arange(len(draws)), winners]
        return max(0.0, float(merits.max() - unbiased.mean()))
