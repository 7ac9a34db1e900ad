"""Takes the mean of checkpoints' tensors one checkpoint at a time, and refuses what has no meaningful mean."""

import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from orchestrator.core.errors import EvaluationError

# A counter has one value, and the state of a random generator two.
_LARGEST_COUNTER = 2
_FACTOR = re.compile(
    r"lora_(embedding_|kernel_|embeddings_)?(a|b|up|down)\b|hada_[wt]\d|lokr_[wt]\d|vera_lambda|oft_r", re.I
)
_MASK = re.compile(r"(^|[._/])mask$")


class Tensor(NamedTuple):
    """One of a checkpoint's tensors. One that is not a weight, such as an optimiser's, may differ in any way."""

    name: str
    value: np.ndarray
    is_weight: bool = True


def cannot_average(why: str) -> EvaluationError:
    return EvaluationError(f"these checkpoints cannot be averaged: {why}")


def _require_a_mean(name: str, value: np.ndarray) -> None:
    """Raises EvaluationError if the mean of a weight that differs between checkpoints would be no such weight."""
    if value.dtype.kind not in "fc" and value.size > _LARGEST_COUNTER:
        raise cannot_average(f"{name} holds whole numbers that differ between them, as quantised weights do")
    if _FACTOR.search(name):
        raise cannot_average(
            f"{name} is a factor of an adapter, and the mean of factors is not the mean of their products; "
            "merge each adapter into its base, and average those"
        )
    if _MASK.search(name) and np.isin(value, (0, 1)).all():
        raise cannot_average(f"{name} is a mask that differs between them")


class RunningMean:
    """The mean of the checkpoints so far, in at least 32 bits. What has no mean stays as in the first checkpoint."""

    def __init__(self, first: Iterable[Tensor]) -> None:
        self._count = 1
        self._means: dict[str, np.ndarray] = {}
        self._weights: set[str] = set()
        # The names of the tensors whose mean is not the first checkpoint's own value.
        self._changed: set[str] = set()
        for name, value, is_weight in first:
            self._means[name] = value.astype(
                np.promote_types(value.dtype, "f4") if value.dtype.kind == "f" else value.dtype
            )
            if is_weight:
                self._weights.add(name)

    def add(self, tensors: Iterable[Tensor]) -> None:
        """Adds a checkpoint. Raises EvaluationError unless its weights are like the first one's."""
        self._count += 1
        alike = set()
        for name, value, is_weight in tensors:
            mean = self._means.get(name)
            if mean is not None and (mean.shape, mean.dtype.kind) == (value.shape, value.dtype.kind):
                alike.add(name)
                self._add_tensor(name, mean, value)
            elif is_weight and value.ndim:
                raise cannot_average(f"they are of different architectures, which differ in {name}")
        for name in self._means.keys() - alike:
            if name in self._weights and self._means[name].ndim:
                raise cannot_average(f"they are of different architectures, which differ in {name}")
            del self._means[name]
            self._changed.discard(name)

    def _add_tensor(self, name: str, mean: np.ndarray, value: np.ndarray) -> None:
        # Equal values stay exactly as they are, which matters to frozen layers and to the infinities in masks.
        differs = mean != value
        if not differs.any():
            return
        if name in self._weights:
            _require_a_mean(name, value)
        # A lone number that is no weight may be a learning rate, or a callback's best score.
        if mean.dtype.kind not in "fc" or (not mean.ndim and name not in self._weights):
            return
        with np.errstate(all="ignore"):
            step = np.subtract(value, mean, out=np.zeros_like(mean), where=differs)
            step /= self._count
            mean += step
        if name in self._weights and mean.ndim and not np.isfinite(step).all():
            raise cannot_average(f"{name} is NaN or infinite in one of them; leave that one out")
        self._changed.add(name)

    def changed(self) -> dict[str, np.ndarray]:
        """Returns the means that must replace the first checkpoint's tensors. Raises EvaluationError if none must."""
        if not self._changed:
            raise cannot_average("no weights were found that differ between them")
        return {name: self._means[name] for name in self._changed}
