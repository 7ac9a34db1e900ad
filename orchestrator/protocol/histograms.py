"""TensorBoard's histograms, for the daemon and the workers alike."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

_BUCKETS = 30
# Values are clipped to this, so that their squares do not overflow.
_LARGEST = 1e150


def fill_histogram(histogram: Any, values: ArrayLike) -> None:
    """Fills a HistogramProto with the finite ones among the values."""
    finite = np.asarray(values, np.float64).ravel()
    finite = finite[np.isfinite(finite)].clip(-_LARGEST, _LARGEST)
    if not finite.size:
        return
    low = finite.min()
    high = finite.max()
    edges = np.unique(np.linspace(low, high, _BUCKETS + 1))
    counts = np.histogram(finite, edges)[0] if len(edges) > 1 else [finite.size]
    histogram.min = low
    histogram.max = high
    histogram.num = finite.size
    histogram.sum = finite.sum()
    histogram.sum_squares = finite @ finite
    histogram.bucket_limit.extend(edges[-len(counts) :])
    histogram.bucket.extend(counts)
