"""Finds what `check` warns of: data that will score, but probably not as its owner meant."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from orchestrator.backends.model import Model
from orchestrator.evaluation.data.batch import Batch
from orchestrator.runtime.arrays import leaves

_FEWEST_PIXELS = 64


def _is_numeric(array: Any) -> bool:
    return isinstance(array, np.ndarray) and array.dtype.kind in "uif"


def likely_mistakes(batch: Batch, model: Model) -> Iterator[str]:
    """Yields a warning for each thing in the batch that looks like a mistake in the data."""
    for x in leaves(batch.x):
        if not _is_numeric(x):
            continue
        if not np.isfinite(x).all():
            if not model.fills_gaps:
                yield "the inputs hold NaN or infinity"
        elif may_be_unscaled(x, model):
            yield (
                f"the inputs look like unscaled pixels (0 to {x.max():.0f} of 255), and the model has no layer that "
                "rescales them; if it was trained on values from 0 to 1, divide them by 255"
            )
    if isinstance(batch.y, np.ndarray) and batch.size >= _FEWEST_PIXELS and (batch.y == batch.y[0]).all():
        yield "every label in the first batch is the same; check `label`, unless the data is sorted or of one class"


def may_be_unscaled(x: Any, model: Model) -> bool:
    """Returns whether `x` looks like pixels from 0 to 255, for a model that takes floats and does not rescale them."""
    takes_floats = all("float" in port.dtype or not port.dtype for port in model.inputs)
    if not _is_numeric(x) or not takes_floats or model.scales_its_inputs:
        return False
    is_large_enough = x[0].size >= _FEWEST_PIXELS or x.ndim > 2
    return bool(is_large_enough and x.min() >= 0 and 100 <= x.max() <= 255)
