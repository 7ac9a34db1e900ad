"""What diagnostics can ask of a model, whatever its framework."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from orchestrator.runtime.dumps import Recorded

_NOT_OFFERED = "it is not offered for this framework"


class Unsupported(Exception):
    """This format or kind of job cannot give that. The text says why."""


def unique(names: Iterable[str]) -> list[str]:
    """Layers of nested models may share a name."""
    counts: dict[str, int] = {}
    result = []
    for name in names:
        counts[name] = counts.get(name, 0) + 1
        result.append(name if counts[name] == 1 else f"{name}#{counts[name]}")
    return result


def is_broken(array: np.ndarray) -> bool:
    return array.dtype.kind == "f" and not np.isfinite(array).all()


class Probe(ABC):
    """`batch` is None where the model brings its own input."""

    @abstractmethod
    def variables(self) -> list[tuple[str, np.ndarray, bool]]:
        """Each floating-point variable's name and value, and whether it is trainable."""

    def gradients(self, batch: Any) -> dict[str, np.ndarray]:
        raise Unsupported(_NOT_OFFERED)

    def activations(self, batch: Any) -> dict[str, np.ndarray]:
        raise Unsupported(_NOT_OFFERED)

    def record(self, batch: Any, is_wanted: Callable[[str], bool]) -> list[Recorded]:
        raise Unsupported(_NOT_OFFERED)

    def first_non_finite(self, batch: Any) -> tuple[str, np.ndarray] | None:
        raise Unsupported(_NOT_OFFERED)

    def graph_def(self, batch: Any) -> Any:
        raise Unsupported(_NOT_OFFERED)

    def add_own_summaries(self, summary: Any) -> None:  # noqa: B027
        """Only a `graph` job has any."""


class WeightsProbe(Probe):
    """For a framework of which we show no more."""

    def __init__(self, variables: list[tuple[str, np.ndarray, bool]]) -> None:
        self._variables = variables

    def variables(self) -> list[tuple[str, np.ndarray, bool]]:
        return [(name, values.astype(float), is_trainable) for name, values, is_trainable in self._variables]
