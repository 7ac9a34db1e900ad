"""What evaluators need of a restored model, and how data is fitted to its inputs."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from orchestrator.errors import EvaluationError, short_list

Ending = Literal["probabilities", "linear"] | None


class Port(NamedTuple):
    name: str
    shape: tuple[int | None, ...] | None
    dtype: str

    def __str__(self) -> str:
        return f"{self.name} {self.dtype}{'' if self.shape is None else list(self.shape)}".replace("None", "?")


@dataclass
class Prediction:
    # None when the model has several outputs and only its loss is wanted.
    outputs: np.ndarray | None
    loss: float | None = None
    example_losses: np.ndarray | None = None


def port_of(name: str, tensor: Any) -> Port:
    shape = tensor.shape
    is_unknown = getattr(shape, "rank", 0) is None
    return Port(name, None if is_unknown else tuple(shape), getattr(tensor.dtype, "name", None) or str(tensor.dtype))


def choose(what: str, wanted: str | None, candidates: Sequence[str], key: str) -> str:
    if wanted is None and len(candidates) == 1:
        return candidates[0]
    if wanted is not None and wanted in candidates:
        return wanted
    problem = f"cannot tell which {what} is meant" if wanted is None else f"the model has no {what} {wanted!r}"
    raise EvaluationError(f"{problem}; set `{key}` to one of: {short_list(candidates, 12) or '(none were found)'}")


def _fit_shape(array: np.ndarray, port: Port) -> np.ndarray:
    """Adds or drops axes of length 1, and nothing else."""
    if port.shape is None:
        return array
    have, want = array.shape[1:], port.shape[1:]
    options = [have, (*have, 1), (1, *have), *([have[:-1]] if have[-1:] == (1,) else [])]
    for option in options if port.shape else ():
        if len(option) == len(want) and all(size in (None, given) for size, given in zip(want, option, strict=True)):
            return array.reshape(len(array), *option)
    raise EvaluationError(f"the data's examples have shape {have}, but the model's input is {port}; reshape the data")


def _fit_type(array: np.ndarray, port: Port) -> np.ndarray:
    if (array.dtype.kind in "OSU") != (port.dtype == "string"):
        raise EvaluationError(f"the data has type {array.dtype}, but the model's input is {port}")
    if port.dtype == "string":
        return array.astype(object)
    fitted = array.astype(port.dtype, copy=False)
    if fitted.dtype.kind in "biu" and fitted is not array and not np.array_equal(fitted, array):
        raise EvaluationError(f"the data has {array.dtype} values that the model's input {port} cannot hold")
    return fitted


def arrange(x: Any, ports: Sequence[Port], names: list[str] | dict[str, str], *, ordered: bool) -> list[np.ndarray]:
    """One array for each port. `names` is the job's `inputs`. Ports that go only by name are not `ordered`."""
    wanted = [port.name for port in ports]
    if isinstance(x, dict):
        given = {names.get(key, key) if isinstance(names, dict) else key: value for key, value in x.items()}
    else:
        values = list(x) if isinstance(x, tuple) else [x]
        order = list(names.values() if isinstance(names, dict) else names) or (
            wanted if ordered or len(wanted) == 1 else []
        )
        given = dict(zip(order, values, strict=True)) if len(order) == len(values) else {}
    given = {str(name).removesuffix(":0"): value for name, value in given.items()}
    if len(ports) == len(given) == 1 and not (names and not isinstance(x, dict)):
        arrays = list(given.values())
    elif all(name.removesuffix(":0") in given for name in wanted):
        arrays = [given[name.removesuffix(":0")] for name in wanted]
    else:
        offered = short_list(x) if isinstance(x, dict) else f"{len(x) if isinstance(x, tuple) else 1} unnamed"
        raise EvaluationError(
            f"the model's inputs are {short_list(ports, 12)}, but the data has {offered}; "
            "set `inputs` to their names in the order of the data, or to a table from data key to name"
        )
    return [_fit_type(_fit_shape(array, port), port) for array, port in zip(arrays, ports, strict=True)]


class Model(ABC):
    inputs: list[Port]

    @property
    @abstractmethod
    def is_pure(self) -> bool:
        """Whether batches may run at the same time, which needs a forward pass without state or randomness."""

    @abstractmethod
    def stage(self, x: Any) -> list[Any]:
        """The data as the model takes it. Models with equal `staging_key`s can share the result."""

    @property
    def staging_key(self) -> tuple:
        return type(self), tuple(self.inputs)

    @cached_property
    def identity(self) -> object:
        """Unlike `id`, never the same as that of a model which is gone."""
        return object()

    @abstractmethod
    def predict(self, staged: list[Any]) -> np.ndarray: ...

    def predict_with_loss(self, staged: list[Any], targets: Any, *, want_outputs: bool) -> Prediction:
        raise self._no_loss()

    def stage_targets(self, staged: list[Any], y: Any, weights: np.ndarray | None) -> Any:
        raise self._no_loss()

    @staticmethod
    def _no_loss() -> EvaluationError:
        return EvaluationError(
            "the metric `loss` needs a model that has one; compile the model in `model`, "
            "or use `cross_entropy` or `mse`"
        )

    def labels_for_output(self, y: Any) -> Any:
        if isinstance(y, dict | tuple):
            if len(y) > 1:
                raise EvaluationError("the data has several sets of labels; set `output` to the one to score")
            return next(iter(y.values() if isinstance(y, dict) else y))
        return y

    @cached_property
    def ending(self) -> Ending:
        """What the last op makes of the outputs. Known after the first prediction."""
        return self._find_ending()

    @abstractmethod
    def _find_ending(self) -> Ending: ...

    def loss_takes_logits(self) -> bool | None:
        return None

    def reset_state(self) -> None:  # noqa: B027
        """Forgets what earlier inputs left behind, as between episodes."""

    @property
    def remembers_inputs(self) -> bool:
        return False


def in_fixed_batches(run: Any, arrays: Iterable[Any], size: int) -> np.ndarray:
    """For a model whose batch size is part of its graph: the last batch is padded, and the padding dropped."""
    arrays = [np.asarray(array) for array in arrays]
    count, parts = len(arrays[0]), []
    for start in range(0, count, size):
        rows = np.minimum(np.arange(start, start + size), count - 1)
        parts.append(run([array[rows] for array in arrays]))
    return np.concatenate(parts)[:count]
