"""What diagnostics can ask of a model, whatever its framework."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from orchestrator.runtime.dumps import Recorded

_NOT_OFFERED = "it is not offered for this framework"


class Unsupported(Exception):
    """This format or kind of job cannot give the diagnostic that was asked for. The message says why."""


def unique(names: Iterable[str]) -> list[str]:
    """Returns the names with "#2", "#3" and so on after each repeat. Layers of nested models may share a name."""
    counts: dict[str, int] = {}
    result = []
    for name in names:
        counts[name] = counts.get(name, 0) + 1
        result.append(name if counts[name] == 1 else f"{name}#{counts[name]}")
    return result


def is_broken(array: np.ndarray) -> bool:
    """Returns whether the array holds a NaN or an infinity."""
    return array.dtype.kind == "f" and not np.isfinite(array).all()


class Probe(ABC):
    """Looks inside a model. A method raises Unsupported where the framework cannot answer.

    `batch` is None where the model brings its own input.
    """

    @abstractmethod
    def variables(self) -> list[tuple[str, np.ndarray, bool]]:
        """Returns each floating-point variable's name and value, and whether it is trainable."""

    def gradients(self, batch: Any) -> dict[str, np.ndarray]:
        """Returns the gradients of the loss on this batch, by variable."""
        raise Unsupported(_NOT_OFFERED)

    def activations(self, batch: Any) -> dict[str, np.ndarray]:
        """Returns the layers' outputs on this batch, by layer."""
        raise Unsupported(_NOT_OFFERED)

    def record(self, batch: Any, is_wanted: Callable[[str], bool]) -> list[Recorded]:
        """Returns the values, on this batch, of the tensors whose names are wanted."""
        raise Unsupported(_NOT_OFFERED)

    def first_non_finite(self, batch: Any) -> tuple[str, np.ndarray] | None:
        """Returns the name and value of the first tensor with a NaN or an infinity, or None if there is none."""
        raise Unsupported(_NOT_OFFERED)

    def graph_def(self, batch: Any) -> Any:
        """Returns the model's TensorFlow graph."""
        raise Unsupported(_NOT_OFFERED)

    def add_own_summaries(self, summary: Any) -> None:  # noqa: B027
        """Adds the summaries that the model itself defines. Only the model of a `graph` job has any."""


class WeightsProbe(Probe):
    """A probe that shows only the variables, for a framework that has no fuller one."""

    def __init__(self, variables: list[tuple[str, np.ndarray, bool]]) -> None:
        self._variables = variables

    def variables(self) -> list[tuple[str, np.ndarray, bool]]:
        return [(name, values.astype(float), is_trainable) for name, values, is_trainable in self._variables]
