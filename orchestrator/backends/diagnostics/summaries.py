"""Adds arrays to TensorBoard's summaries, as statistics, histograms and images."""

from typing import Any

import numpy as np

from orchestrator.protocol.histograms import fill_histogram
from orchestrator.protocol.pictures import as_images, small_png
from orchestrator.runtime.arrays import leaves

_MOST_IMAGES = 10


def add_statistics(summary: Any, prefix: str, values: np.ndarray) -> None:
    """Adds the mean, standard deviation, extremes, norm and histogram of an array, unless it is empty."""
    flat = np.asarray(values, np.float64).ravel()
    if flat.size:
        statistics = {
            "mean": flat.mean(),
            "std": flat.std(),
            "min": flat.min(),
            "max": flat.max(),
            "norm": np.linalg.norm(flat),
        }
        for name, value in statistics.items():
            summary.value.add(tag=f"{prefix}/{name}", simple_value=value)
        fill_histogram(summary.value.add(tag=f"{prefix}/histogram").histo, flat)


def add_activation(summary: Any, name: str, values: np.ndarray) -> None:
    """Adds the share of zeros and the histogram of a layer's output, if that holds numbers."""
    if values.size and values.dtype.kind in "fiub":
        summary.value.add(tag=f"activations/{name}/zero_fraction", simple_value=float(np.mean(values == 0)))
        fill_histogram(summary.value.add(tag=f"activations/{name}/histogram").histo, values)


def add_images(summary: Any, x: Any) -> bool:
    """Adds the first few images of the first input that holds any, and returns whether there is such an input."""
    candidates = [as_images(array[:_MOST_IMAGES]) for array in leaves(x) if isinstance(array, np.ndarray)]
    images = next((candidate for candidate in candidates if candidate is not None), None)
    if images is None:
        return False
    for index, image in enumerate(images):
        proto = summary.value.add(tag=f"inputs/image/{index}").image
        proto.height, proto.width, proto.colorspace = image.shape
        if png := small_png(image, max(image.shape)):
            proto.encoded_image_string = png[0]
    return True
