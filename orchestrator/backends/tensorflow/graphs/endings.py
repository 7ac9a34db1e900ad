"""Finds what a graph's last ops make of an output, by following the range of its values back through them."""

import math
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import tensorflow as tf

from orchestrator.backends.model import Ending
from orchestrator.backends.tensorflow.graphs.protos import CALLS

# These ops only move values.
_MOVING = ("Identity", "Reshape", "Squeeze", "ExpandDims", "Cast", "EnsureShape", "StopGradient", "Transpose")
# These ops pick or average values.
_PICKING = (
    *("StridedSlice", "Slice", "GatherV2", "Unpack", "Tile", "ReverseV2", "Mean", "Max", "Min"),
    *("MaxPool", "AvgPool", "ResizeBilinear", "ResizeNearestNeighbor", "BatchToSpaceND", "DepthToSpace"),
)
_LEARNED = ("BiasAdd", "MatMul", "BatchMatMul", "Einsum", "Conv", "DepthwiseConv", "FusedBatchNorm")
_OPEN_ACTIVATIONS = ("LeakyRelu", "Elu", "Selu")
_MAX_DEPTH = 60
_SLACK = 1e-5


@dataclass(frozen=True)
class _Range:
    """The bounds of a tensor's values, and its ending if that is known."""

    low: float = -math.inf
    high: float = math.inf
    ending: Ending = None


_LINEAR = _Range(ending="linear")
_FIXED = {
    "Softmax": _Range(0, 1, "softmax"),
    "Sigmoid": _Range(0, 1, "sigmoid"),
    "LogSoftmax": _Range(-math.inf, 0, "logarithm"),
    "Tanh": _Range(-1, 1),
}


def _spanning(values: list[float], *parts: _Range) -> _Range:
    """Returns the range that covers these values. It is linear if it is unbounded and one of `parts` is linear."""
    values = [0 if math.isnan(value) else value for value in values]  # Infinity times 0 gives NaN.
    is_open = math.isinf(min(values)) or math.isinf(max(values))
    is_linear = is_open and any(part.ending == "linear" for part in parts)
    return _Range(min(values), max(values), "linear" if is_linear else None)


def _sum(a: _Range, b: _Range) -> _Range:
    return _spanning([a.low + b.low, a.high + b.high], a, b)


def _product(a: _Range, b: _Range) -> _Range:
    return _spanning([x * y for x in (a.low, a.high) for y in (b.low, b.high)], a, b)


def _negative(a: _Range) -> _Range:
    return _spanning([-a.low, -a.high], a)


def _either(a: _Range, b: _Range) -> _Range:
    """Returns the range of a tensor that joins two others. Two softmaxes side by side are not a softmax."""
    if a == b and a.ending != "softmax":
        return a
    return _spanning([a.low, a.high, b.low, b.high], a, b)


def _larger(a: _Range, b: _Range) -> _Range:
    return _spanning([max(a.low, b.low), max(a.high, b.high)], a, b)


def _smaller(a: _Range, b: _Range) -> _Range:
    return _negative(_larger(_negative(a), _negative(b)))


def _quotient(a: _Range, b: _Range) -> _Range:
    if b.low > 0:
        return _product(a, _Range(1 / b.high, 1 / b.low))
    return _Range()


_COMBINING = {
    **dict.fromkeys(("Add", "AddV2", "AddN"), _sum),
    "Sub": lambda a, b: _sum(a, _negative(b)),
    "Mul": _product,
    "RealDiv": _quotient,
    "Maximum": _larger,
    "Minimum": _smaller,
    "Pack": _either,
}


class _Scope:
    """The nodes of a graph or of one function. For a function, `arguments` gives each argument's scope and tensor."""

    def __init__(self, nodes: Any, functions: dict[str, Any], arguments: dict[str, tuple["_Scope", str]]) -> None:
        self._nodes = {node.name: node for node in nodes}
        self._functions = functions
        self._arguments = arguments
        self._known: dict[str, _Range] = {}

    def range_of(self, tensor: str, depth: int) -> _Range:
        """Returns the range of the named tensor, looking back through at most `depth` nodes."""
        if tensor not in self._known:
            name = tensor.split(":")[0]
            if name in self._arguments:
                caller, passed = self._arguments[name]
                self._known[tensor] = caller.range_of(passed, depth)
            elif depth and name in self._nodes:
                self._known[tensor] = self._range_of_node(self._nodes[name], tensor, depth - 1)
        return self._known.get(tensor, _Range())

    def _range_of_call(self, function: Any, inputs: list[str], tensor: str, depth: int) -> _Range:
        """Returns the range of one result of a call, by following it into the function."""
        names = [argument.name for argument in function.signature.input_arg]
        arguments = {name: (self, passed) for name, passed in zip(names, inputs, strict=False)}
        slot = int(tensor.rpartition(":")[2]) if ":" in tensor else 0
        returned = function.ret[function.signature.output_arg[slot].name]
        return _Scope(function.node_def, self._functions, arguments).range_of(returned, depth)

    def _range_of_node(self, node: Any, tensor: str, depth: int) -> _Range:
        """Returns the range of a node's output, from its op and the ranges of its inputs."""
        op = node.op
        inputs = [name for name in node.input if not name.startswith("^")]

        def input_range(index: int) -> _Range:
            return self.range_of(inputs[index], depth)

        function_name = node.attr["f"].func.name if op in CALLS else op
        if function := self._functions.get(function_name):
            return self._range_of_call(function, inputs, tensor, depth)
        if op in _FIXED:
            return _FIXED[op]
        if op in _MOVING:
            return input_range(0)
        if op in _PICKING:
            if input_range(0).ending == "softmax" and op != "Mean":
                return replace(input_range(0), ending=None)
            return input_range(0)
        if op in _COMBINING:
            return reduce(_COMBINING[op], map(input_range, range(len(inputs))))
        if op == "ConcatV2":
            return reduce(_either, map(input_range, range(len(inputs) - 1)))
        if op.startswith(_LEARNED):
            # Without a bias, a product of probabilities may well be a mixture of them.
            if "MatMul" in op and "softmax" in (input_range(0).ending, input_range(1).ending):
                return _Range()
            return _LINEAR
        if op in _OPEN_ACTIVATIONS and input_range(0).ending == "linear":
            return _LINEAR
        if op == "Log" and input_range(0).low >= 0 and input_range(0).high <= 1 + _SLACK:
            return _FIXED["LogSoftmax"]
        if op == "Neg":
            return _negative(input_range(0))
        if op in ("Relu", "Relu6"):
            ceiling = _Range(6, 6) if op == "Relu6" else _Range(math.inf)
            return _smaller(_larger(input_range(0), _Range(0, 0)), ceiling)
        if op == "ClipByValue":
            return _smaller(_larger(input_range(0), input_range(1)), input_range(2))
        if op == "Const" and tf.as_dtype(node.attr["dtype"].type).is_numeric:
            values = tf.make_ndarray(node.attr["value"].tensor)
            return _Range(float(values.min()), float(values.max())) if values.size else _Range()
        return _Range()


def ending_of(graph_def: Any, tensor: str) -> Ending:
    """Returns what the last ops before the named tensor are, such as a softmax, or None if that cannot be told."""
    functions = {function.signature.name: function for function in graph_def.library.function}
    values = _Scope(graph_def.node, functions, {}).range_of(tensor, _MAX_DEPTH)
    if values.ending:
        return values.ending
    is_bounded = values.low >= -_SLACK and values.high <= 1 + _SLACK
    return "bounded" if is_bounded else None
