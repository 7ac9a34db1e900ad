"""Runs a channels-first model channels-last, the only layout for which the CPU has quick kernels."""

from typing import Any

import tensorflow as tf

from orchestrator.backends.tensorflow.tuning.copying import copy_with

_WITH_LAYOUT = {
    *("Conv2D", "Conv3D", "DepthwiseConv2dNative", "BiasAdd", "FusedBatchNormV3"),
    *("MaxPool", "MaxPool3D", "AvgPool", "AvgPool3D"),
}
_BY_ELEMENT = {
    *("Identity", "Cast", "Relu", "Relu6", "LeakyRelu", "Elu", "Selu", "Sigmoid", "Tanh", "Softplus", "Erf", "Neg"),
    *("AddV2", "AddN", "Sub", "Mul", "RealDiv", "Maximum", "Minimum"),
}
_BY_AXIS = ("strides", "ksize", "dilations")


def _to_last(rank: int) -> list[int]:
    """Returns the order of axes that moves the channels from first to last."""
    return [0, *range(2, rank), 1]


def _to_first(rank: int) -> list[int]:
    """Returns the order of axes that moves the channels from last to first."""
    return [0, rank - 1, *range(1, rank - 1)]


def _transpose_order(op: Any) -> list[int] | None:
    """Returns the constant order of a transpose of four axes or more, or None for any other op."""
    order = tf.get_static_value(op.inputs[1]) if op.type == "Transpose" else None
    return None if order is None or len(order) < 4 else order.tolist()


def _is_channels_first(op: Any) -> bool:
    if op.type not in _WITH_LAYOUT or (op.outputs[0].shape.rank or 0) < 4:
        return False
    return op.get_attr("data_format").startswith(b"NC") and op.node_def.attr["padding"].s != b"EXPLICIT"


def _gives_channels_first(op: Any) -> bool:
    """Returns whether an op transposes a channels-last result back to channels-first.

    Keras 3 transposes there and back around each convolution and each pooling.
    """
    order = _transpose_order(op)
    return order is not None and order == _to_first(len(order)) and op.inputs[0].op.type in _WITH_LAYOUT


def is_called_for(ops: list[Any]) -> bool:
    """Returns whether any of these ops works on, or returns to, the channels-first layout."""
    return any(_is_channels_first(op) or _gives_channels_first(op) for op in ops)


class ChannelsLast:
    """A `copying.Rule` that gives each channels-first tensor a channels-last twin, and computes with the twins.

    Each tensor exists in both layouts, and whatever nothing then uses is never run.
    """

    def __init__(self) -> None:
        self._twins: dict[str, Any] = {}

    def __call__(self, op: Any, inputs: list[Any]) -> list[Any]:
        rank = op.outputs[0].shape.rank if op.outputs else None
        has_twin = any(tensor.name in self._twins for tensor in op.inputs)
        if rank and has_twin and _transpose_order(op) == _to_last(rank):
            return [self._twins[op.inputs[0].name]]
        if _gives_channels_first(op):
            twin = inputs[0]
            others: list[Any] = []
        elif _is_channels_first(op):
            images = self._twin(op.inputs[0], inputs[0], rank)
            twin, *others = copy_with(op, [images, *inputs[1:]], **_channels_last_attributes(op))
        elif rank and has_twin and op.type in _BY_ELEMENT:
            twins = [self._twin(original, copy, rank) for original, copy in zip(op.inputs, inputs, strict=True)]
            twin, *others = copy_with(op, twins)
        else:
            return copy_with(op, inputs)
        self._twins[op.outputs[0].name] = twin
        return [tf.transpose(twin, _to_first(twin.shape.rank)), *others]

    def _twin(self, original: Any, copy: Any, rank: Any) -> Any:
        """Returns an input in the channels-last layout, with `rank` axes unless it is a scalar."""
        if original.shape.rank == 0:
            return copy
        if original.shape.rank == rank and original.name in self._twins:
            return self._twins[original.name]
        for _ in range(rank - original.shape.rank):
            copy = tf.expand_dims(copy, 0)
        return tf.transpose(copy, _to_last(rank))


def _channels_last_attributes(op: Any) -> dict[str, Any]:
    """Returns the attributes that must change for a channels-first op to run channels-last."""
    attr_value = tf.compat.v1.AttrValue
    old = op.node_def.attr
    attributes = {"data_format": attr_value(s=b"N" + old["data_format"].s[2:] + b"C")}
    for name in _BY_AXIS:
        if name in old:
            sizes = old[name].list.i
            reordered = [sizes[axis] for axis in _to_last(len(sizes))]
            attributes[name] = attr_value(list=attr_value.ListValue(i=reordered))
    return attributes
