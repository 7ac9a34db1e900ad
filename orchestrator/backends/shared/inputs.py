"""A model's inputs, and how data is fitted to them."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from orchestrator.core.errors import EvaluationError, short_list
from orchestrator.runtime.arrays import Ragged, Sparse, dense, is_text, values_of

Layout = Literal["dense", "ragged", "sparse"]


class Port(NamedTuple):
    name: str
    shape: tuple[int | None, ...] | None
    dtype: str
    layout: Layout = "dense"

    def __str__(self) -> str:
        return f"{self.name} {self.dtype}{'' if self.shape is None else list(self.shape)}".replace("None", "?")


class ImageShape(NamedTuple):
    size: tuple[int, int] | None
    channels: int
    is_channels_first: bool = False
    is_integer: bool = False
    # As PyTorch's trainers shrink images, and TensorFlow's do not.
    is_antialiased: bool = False


class WrongShape(EvaluationError):
    def __init__(self, problem: str, advice: str = "reshape the data, or set `transform`") -> None:
        super().__init__(f"{problem}; {advice}")
        self.problem, self.advice = problem, advice


def port_of(name: str, tensor: Any) -> Port:
    shape = tensor.shape
    is_unknown = getattr(shape, "rank", 0) is None
    dtype = getattr(tensor.dtype, "name", None) or str(tensor.dtype)
    # Keras 3 has flags for them, and Keras 2 classes.
    kinds: tuple[Layout, ...] = ("ragged", "sparse")
    found = (kind for kind in kinds if getattr(tensor, kind, False) or kind in type(tensor).__name__.lower())
    return Port(name, None if is_unknown else tuple(shape), dtype, next(found, "dense"))


def layout_of(array: Any) -> Layout:
    return "ragged" if isinstance(array, Ragged) else "sparse" if isinstance(array, Sparse) else "dense"


def _fit_shape(array: Any, port: Port) -> Any:
    """Adds or drops axes of length 1, and nothing else."""
    if port.shape is None:
        return array
    have, want = array.shape[1:], port.shape[1:]
    options = [have, (*have, 1), (1, *have), *([have[:-1]] if have[-1:] == (1,) else [])]
    for option in options[: None if layout_of(array) == "dense" else 1] if port.shape else ():
        if len(option) == len(want) and all(size in (None, given) for size, given in zip(want, option, strict=True)):
            return array if option == have else array.reshape(len(array), *option)
    raise WrongShape(f"the data's examples have shape {have}, but the model's input is {port}")


def _fit_type(array: Any, port: Port) -> Any:
    if is_text(array) != (port.dtype == "string"):
        raise EvaluationError(f"the data has type {array.dtype}, but the model's input is {port}")
    if port.dtype == "string":
        return array.astype(object)
    with np.errstate(invalid="ignore"):
        fitted = array.astype(port.dtype, copy=False)
    is_narrowed = fitted.dtype.kind in "biu" and fitted.dtype != array.dtype
    if is_narrowed and not np.array_equal(values_of(fitted), values_of(array)):
        raise EvaluationError(f"the data has {array.dtype} values that the model's input {port} cannot hold")
    return fitted


def fit(array: Any, port: Port) -> Any:
    """Ragged and sparse data stay so for an input that takes them."""
    return _fit_type(_fit_shape(array if layout_of(array) == port.layout else dense(array), port), port)


def arrange(x: Any, ports: Sequence[Port], names: list[str] | dict[str, str], *, ordered: bool) -> list[Any]:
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
        return list(given.values())
    if all(name.removesuffix(":0") in given for name in wanted):
        return [given[name.removesuffix(":0")] for name in wanted]
    offered = short_list(x) if isinstance(x, dict) else f"{len(x) if isinstance(x, tuple) else 1} unnamed"
    is_in_order = isinstance(x, tuple) and len(x) == len(ports)
    advice = "their names in the order of the data" if is_in_order else "a table from the data's names to the inputs'"
    raise EvaluationError(
        f"the model's inputs are {short_list(ports, 12)}, but the data has {offered}; set `inputs` to {advice}"
    )
