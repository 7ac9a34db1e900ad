"""TensorBoard's histograms, for the daemon and the workers alike."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

_BUCKETS = 30
# Its square must not overflow.
_LARGEST = 1e150


def fill_histogram(histogram: Any, values: ArrayLike) -> None:
    """Fills a HistogramProto with the finite ones among the values."""
    finite = np.asarray(values, np.float64).ravel()
    finite = finite[np.isfinite(finite)].clip(-_LARGEST, _LARGEST)
    if not finite.size:
        return
    low, high = finite.min(), finite.max()
    edges = np.unique(np.linspace(low, high, _BUCKETS + 1))
    counts = np.histogram(finite, edges)[0] if len(edges) > 1 else [finite.size]
    histogram.min, histogram.max, histogram.num = low, high, finite.size
    histogram.sum, histogram.sum_squares = finite.sum(), finite @ finite
    histogram.bucket_limit.extend(edges[-len(counts) :])
    histogram.bucket.extend(counts)
