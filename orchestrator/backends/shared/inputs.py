"""A model's inputs, and how data is fitted to them."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from orchestrator.core.errors import EvaluationError, short_list
from orchestrator.runtime.arrays import Ragged, Sparse, dense, is_text, values_of

Layout = Literal["dense", "ragged", "sparse"]


class Port(NamedTuple):
    """The name, shape and type of one of a model's inputs, outputs or variables. None stands for an unknown size."""

    name: str
    shape: tuple[int | None, ...] | None
    dtype: str
    layout: Layout = "dense"

    def __str__(self) -> str:
        shape = "" if self.shape is None else list(self.shape)
        return f"{self.name} {self.dtype}{shape}".replace("None", "?")


class ImageShape(NamedTuple):
    """The form in which a model takes its images."""

    size: tuple[int, int] | None
    channels: int
    is_channels_first: bool = False
    is_integer: bool = False
    # PyTorch's trainers shrink images with antialiasing, and TensorFlow's do not.
    is_antialiased: bool = False


class WrongShape(EvaluationError):
    """The data's examples have a shape that the model's input does not take."""

    def __init__(self, problem: str, advice: str = "reshape the data, or set `transform`") -> None:
        super().__init__(f"{problem}; {advice}")
        self.problem = problem
        self.advice = advice


def _declared_layout(tensor: Any) -> Layout:
    """Returns the layout of a symbolic tensor. Keras 3 marks it with a flag, and Keras 2 with a class."""
    layouts: tuple[Layout, ...] = ("ragged", "sparse")
    for layout in layouts:
        if getattr(tensor, layout, False) or layout in type(tensor).__name__.lower():
            return layout
    return "dense"


def port_of(name: str, tensor: Any) -> Port:
    """Returns the Port that describes a framework's tensor."""
    has_unknown_rank = getattr(tensor.shape, "rank", 0) is None
    shape = None if has_unknown_rank else tuple(tensor.shape)
    dtype = getattr(tensor.dtype, "name", None) or str(tensor.dtype)
    return Port(name, shape, dtype, _declared_layout(tensor))


def layout_of(array: Any) -> Layout:
    if isinstance(array, Ragged):
        return "ragged"
    if isinstance(array, Sparse):
        return "sparse"
    return "dense"


def _possible_shapes(array: Any) -> list[tuple]:
    """Returns the shapes that the array's examples may be given, starting with their own."""
    shape = array.shape[1:]
    if layout_of(array) != "dense":
        return [shape]
    shapes = [shape, (*shape, 1), (1, *shape)]
    if shape[-1:] == (1,):
        shapes.append(shape[:-1])
    return shapes


def _matches(shape: tuple, wanted: tuple) -> bool:
    if len(shape) != len(wanted):
        return False
    return all(wanted_size in (None, size) for wanted_size, size in zip(wanted, shape, strict=True))


def _fit_shape(array: Any, port: Port) -> Any:
    """Adds or drops an axis of length 1 where the port needs that. Raises WrongShape if that is not enough."""
    if port.shape is None:
        return array
    have = array.shape[1:]
    if port.shape:
        for shape in _possible_shapes(array):
            if _matches(shape, port.shape[1:]):
                return array if shape == have else array.reshape(len(array), *shape)
    raise WrongShape(f"the data's examples have shape {have}, but the model's input is {port}")


def _fit_type(array: Any, port: Port) -> Any:
    """Converts the array to the port's type. Raises EvaluationError if that type cannot hold its values."""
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
    """Returns the array in the port's shape and type. Ragged and sparse data stay so for a port that takes them."""
    if layout_of(array) != port.layout:
        array = dense(array)
    return _fit_type(_fit_shape(array, port), port)


def _name_arrays(x: Any, port_names: list[str], names: list[str] | dict[str, str], *, ordered: bool) -> dict[Any, Any]:
    """Returns the data's arrays under the names of the ports that they are meant for, or none if that is unknown."""
    if isinstance(x, dict):
        renames = names if isinstance(names, dict) else {}
        return {renames.get(key, key): value for key, value in x.items()}
    values = list(x) if isinstance(x, tuple) else [x]
    order = list(names.values() if isinstance(names, dict) else names)
    if not order and (ordered or len(port_names) == 1):
        order = port_names
    if len(order) != len(values):
        return {}
    return dict(zip(order, values, strict=True))


def arrange(x: Any, ports: Sequence[Port], names: list[str] | dict[str, str], *, ordered: bool) -> list[Any]:
    """Returns one array for each port. Raises EvaluationError if it is unclear which is for which.

    `names` is the job's `inputs`. `ordered` is false for ports that can be told apart only by name.
    """
    wanted = [port.name for port in ports]
    named = _name_arrays(x, wanted, names, ordered=ordered)
    given = {str(name).removesuffix(":0"): value for name, value in named.items()}
    if len(ports) == len(given) == 1 and (isinstance(x, dict) or not names):
        return list(given.values())
    if all(name.removesuffix(":0") in given for name in wanted):
        return [given[name.removesuffix(":0")] for name in wanted]
    if isinstance(x, dict):
        offered = short_list(x)
    else:
        count = len(x) if isinstance(x, tuple) else 1
        offered = f"{count} unnamed"
    is_in_order = isinstance(x, tuple) and len(x) == len(ports)
    advice = "their names in the order of the data" if is_in_order else "a table from the data's names to the inputs'"
    raise EvaluationError(
        f"the model's inputs are {short_list(ports, 12)}, but the data has {offered}; set `inputs` to {advice}"
    )
