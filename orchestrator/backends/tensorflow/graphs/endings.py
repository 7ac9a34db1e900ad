"""What a graph's last ops make of an output, found by following the range of its values back through them."""

import math
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import tensorflow as tf

from orchestrator.backends.model import Ending
from orchestrator.backends.tensorflow.graphs.protos import CALLS

# These only move values, and these pick or average them.
_MOVING = ("Identity", "Reshape", "Squeeze", "ExpandDims", "Cast", "EnsureShape", "StopGradient", "Transpose")
_PICKING = (
    *("StridedSlice", "Slice", "GatherV2", "Unpack", "Tile", "ReverseV2", "Mean", "Max", "Min"),
    *("MaxPool", "AvgPool", "ResizeBilinear", "ResizeNearestNeighbor", "BatchToSpaceND", "DepthToSpace"),
)
_LEARNED = ("BiasAdd", "MatMul", "BatchMatMul", "Einsum", "Conv", "DepthwiseConv", "FusedBatchNorm")
_OPEN_ACTIVATIONS = ("LeakyRelu", "Elu", "Selu")
_DEPTH = 60
_SLACK = 1e-5


@dataclass(frozen=True)
class _Range:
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
    values = [0 if math.isnan(value) else value for value in values]  # Infinity times 0.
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
    return a if a == b and a.ending != "softmax" else _spanning([a.low, a.high, b.low, b.high], a, b)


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
    """A graph, or a function with the scope and the tensors of its call."""

    def __init__(self, nodes: Any, functions: dict[str, Any], arguments: dict[str, tuple["_Scope", str]]) -> None:
        self._nodes, self._functions, self._arguments = {node.name: node for node in nodes}, functions, arguments
        self._known: dict[str, _Range] = {}

    def range_of(self, tensor: str, depth: int) -> _Range:
        if tensor not in self._known:
            name = tensor.split(":")[0]
            if name in self._arguments:
                caller, given = self._arguments[name]
                self._known[tensor] = caller.range_of(given, depth)
            elif depth and name in self._nodes:
                self._known[tensor] = self._of_node(self._nodes[name], tensor, depth - 1)
        return self._known.get(tensor, _Range())

    def _of_node(self, node: Any, tensor: str, depth: int) -> _Range:
        op, inputs = node.op, [name for name in node.input if not name.startswith("^")]

        def given(index: int) -> _Range:
            return self.range_of(inputs[index], depth)

        if function := self._functions.get(node.attr["f"].func.name if op in CALLS else op):
            names = [argument.name for argument in function.signature.input_arg]
            arguments = {name: (self, passed) for name, passed in zip(names, inputs, strict=False)}
            slot = int(tensor.rpartition(":")[2]) if ":" in tensor else 0
            returned = function.ret[function.signature.output_arg[slot].name]
            return _Scope(function.node_def, self._functions, arguments).range_of(returned, depth)
        if op in _FIXED:
            return _FIXED[op]
        if op in _MOVING:
            return given(0)
        if op in _PICKING:
            return replace(given(0), ending=None) if given(0).ending == "softmax" and op != "Mean" else given(0)
        if op in _COMBINING:
            return reduce(_COMBINING[op], map(given, range(len(inputs))))
        if op == "ConcatV2":
            return reduce(_either, map(given, range(len(inputs) - 1)))
        if op.startswith(_LEARNED):
            # Without a bias, a product of probabilities may well be a mixture of them.
            return _Range() if "MatMul" in op and "softmax" in (given(0).ending, given(1).ending) else _LINEAR
        if op in _OPEN_ACTIVATIONS and given(0).ending == "linear":
            return _LINEAR
        if op == "Log" and given(0).low >= 0 and given(0).high <= 1 + _SLACK:
            return _FIXED["LogSoftmax"]
        if op == "Neg":
            return _negative(given(0))
        if op in ("Relu", "Relu6"):
            return _smaller(_larger(given(0), _Range(0, 0)), _Range(6, 6) if op == "Relu6" else _Range(math.inf))
        if op == "ClipByValue":
            return _smaller(_larger(given(0), given(1)), given(2))
        if op == "Const" and tf.as_dtype(node.attr["dtype"].type).is_numeric:
            values = tf.make_ndarray(node.attr["value"].tensor)
            return _Range(float(values.min()), float(values.max())) if values.size else _Range()
        return _Range()


def ending_of(graph_def: Any, tensor: str) -> Ending:
    functions = {function.signature.name: function for function in graph_def.library.function}
    found = _Scope(graph_def.node, functions, {}).range_of(tensor, _DEPTH)
    is_bounded = found.low >= -_SLACK and found.high <= 1 + _SLACK
    return found.ending or ("bounded" if is_bounded else None)
