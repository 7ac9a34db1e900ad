"""Multiplies half-precision matrices in float32, as the CPU does anyway, but converts each number only once."""

from typing import Any

import tensorflow as tf

from orchestrator.backends.tensorflow.tuning.copying import copy_with

HALVES = (tf.float16, tf.bfloat16)
_SLOW_IN_HALVES = ("MatMul", "BatchMatMulV2", "Einsum", "Softmax")


def _is_slow(op: Any) -> bool:
    return op.type in _SLOW_IN_HALVES and op.outputs[0].dtype in HALVES


def is_called_for(ops: list[Any]) -> bool:
    """Returns whether any of these ops is slow because it works in half precision."""
    return any(map(_is_slow, ops))


def in_float32(op: Any, inputs: list[Any]) -> list[Any]:
    """Runs a slow op in float32, and rounds its result to the model's own precision. This is a `copying.Rule`."""
    if not _is_slow(op):
        return copy_with(op, inputs)
    wide = [tf.cast(tensor, tf.float32) for tensor in inputs]
    [result] = copy_with(op, wide, [tf.float32], T=tf.compat.v1.AttrValue(type=tf.float32.as_datatype_enum))
    return [tf.cast(result, op.outputs[0].dtype)]
