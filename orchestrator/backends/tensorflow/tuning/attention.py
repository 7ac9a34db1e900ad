"""Runs attention's products as plain batched ones. `einsum` takes several times as long over its own transposes."""

from typing import Any, NamedTuple

import tensorflow as tf

from orchestrator.backends.tensorflow.tuning.copying import copy_with


class _Plan(NamedTuple):
    """How to run an `einsum` as a matrix product."""

    is_swapped: bool
    # These are the orders into which the operands and the result are transposed.
    left: list[int]
    right: list[int]
    result: list[int]


def _plan(op: Any) -> _Plan | None:
    """Returns the plan for an `einsum` that sums over one axis, and whose operands each have one axis of their own.

    Returns None for any other op.
    """
    if op.type != "Einsum" or not op.outputs[0].dtype.is_floating:
        return None
    terms = op.get_attr("equation").decode().replace("->", ",").split(",")
    rank = len(terms[0])
    if len(terms) != 3 or rank <= 2:
        return None
    if not all(term.isalpha() and len(set(term)) == len(term) == rank for term in terms):
        return None
    # The result's last axis must come from the right operand, to stay last.
    is_swapped = terms[2][-1] in terms[0]
    left, right, result = (terms[1], terms[0], terms[2]) if is_swapped else terms
    batch = [axis for axis in result if axis in left and axis in right]
    rows = set(left) - set(right)
    columns = set(right) - set(left)
    summed = set(left) - set(result)
    if len(batch) != len(result) - 2 or set(result) != {*batch, *rows, *columns} or len(summed) != 1:
        return None
    return _Plan(
        is_swapped,
        [left.index(axis) for axis in (*batch, *rows, *summed)],
        [right.index(axis) for axis in (*batch, *summed, *columns)],
        [[*batch, *rows, *columns].index(axis) for axis in result],
    )


def is_called_for(ops: list[Any]) -> bool:
    """Returns whether any of these ops is an `einsum` that `as_matrix_product` would replace."""
    return any(map(_plan, ops))


def as_matrix_product(op: Any, inputs: list[Any]) -> list[Any]:
    """Replaces a suitable `einsum` with transposes and a matrix product. This is a `copying.Rule`."""
    if (plan := _plan(op)) is None:
        return copy_with(op, inputs)
    is_swapped, left, right, result = plan
    if is_swapped:
        inputs = inputs[::-1]
    first = tf.transpose(inputs[0], left)
    # A transpose that leaves the last axis where it is moves whole rows, which is quick.
    if right[-2] == len(right) - 1:
        swapped = [*right[:-2], right[-1], right[-2]]
        product = tf.matmul(first, tf.transpose(inputs[1], swapped), transpose_b=True)
    else:
        product = tf.matmul(first, tf.transpose(inputs[1], right))
    return [tf.transpose(product, result)]
