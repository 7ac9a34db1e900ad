"""Runs a batch in pieces whose activations stay in the CPU's cache.

Only what concerns each example alone is split. The loss, and whatever else sums over the batch, gets the joined
results, so it sees the batch as the data gave it.
"""

import math
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from orchestrator.backends.tensorflow.tuning import copying

_CACHED_VALUES = 2_000_000
# Each piece reads all the weights again, so it must make several times as many activations.
_ACTIVATIONS_PER_WEIGHT = 12
_REDUCTIONS = ("Sum", "Mean", "Prod", "Max", "Min", "Any", "All", "ArgMax", "ArgMin")
# They give positions in the batch, which a few examples may not show.
_SEARCHES = ("Where", "Unique", "UniqueV2", "UniqueWithCounts")
# Along the batch they count its examples, as up to an expert's capacity, which a few do not reach.
_RUNNING_TOTALS = ("Cumsum", "Cumprod", "CumulativeLogsumexp")
# An unknown size that these give is the batch's own, or follows from it.
_SHAPERS = ("Reshape", "Transpose", "ExpandDims", "Fill", "Tile", "BroadcastTo", "TensorListStack")
_WEIGHTED = ("Conv2D", "Conv3D", "DepthwiseConv2dNative", "Conv2DBackpropInput", "MatMul", "BatchMatMulV2", "Einsum")


def _has_rows(tensor: Any) -> bool:
    """Returns whether a tensor's first axis has an unknown size, as the batch's axis has."""
    return bool(tensor.shape.rank) and tensor.shape[0] is None and tensor.dtype not in (tf.variant, tf.resource)


def _has_unknown_size(tensor: Any) -> bool:
    """Returns whether a tensor has an unknown size other than that of its first axis."""
    return tensor.dtype not in (tf.variant, tf.resource) and (tensor.shape.rank is None or None in tensor.shape[1:])


def _is_over_the_batch(op: Any) -> bool:
    """Returns whether an op's result may depend on which examples share a batch."""
    if op.type in _REDUCTIONS:
        return _has_rows(op.inputs[0]) and not _has_rows(op.outputs[0])
    if op.type in _RUNNING_TOTALS:
        axis = tf.get_static_value(op.inputs[1])
        return _has_rows(op.inputs[0]) and (axis is None or axis % op.inputs[0].shape.rank == 0)
    # Texts and ragged rows are padded to the longest in the batch.
    takes_text = any(tensor.dtype == tf.string and _has_rows(tensor) for tensor in op.inputs)
    is_sized_by_data = any(map(_has_unknown_size, op.outputs)) and not any(map(_has_unknown_size, op.inputs))
    return takes_text or op.type in _SEARCHES or (is_sized_by_data and op.type not in (*_SHAPERS, "Placeholder"))


def _values_per_example(ops: Iterable[Any]) -> list[int]:
    """Returns how many values one example has in each output of these ops, where that is known."""
    sizes = (tensor.shape[1:].num_elements() for op in ops for tensor in op.outputs if _has_rows(tensor))
    return [size for size in sizes if size]


def piece_size(ops: list[Any]) -> float:
    """Returns how many examples a piece should hold, or infinity if the batch is not to be split.

    It follows from the graph's shapes alone, so it is the same in every run.
    """
    activations = _values_per_example(ops)
    if not activations:
        return math.inf
    weighted = [op for op in ops if op.type in _WEIGHTED]
    weights = sum(tensor.shape.num_elements() or 0 for op in weighted for tensor in op.inputs)
    made_per_example = sum(_values_per_example(weighted)) or sum(activations)
    fitting_in_cache = _CACHED_VALUES / max(activations)
    worth_reading_weights = _ACTIVATIONS_PER_WEIGHT * weights / made_per_example
    return 2 ** math.ceil(math.log2(max(2, fitting_in_cache, worth_reading_weights)))


class Split:
    """A trace in two parts: one runs on each piece of a batch, and the other on the joined results.

    The first `inputs` of the trace's arguments are the model's, and the others are labels and weights.
    """

    def __init__(self, trace: Any, inputs: int) -> None:
        arguments = copying.arguments_of(trace)
        checks = copying.checks_in(trace)
        over_the_batch = filter(_is_over_the_batch, trace.graph.get_operations())
        of_the_batch = copying.downstream(trace, [*(tensor.op for tensor in arguments[inputs:]), *over_the_batch])
        of_examples = copying.downstream(trace, (tensor.op for tensor in arguments[:inputs])) - of_the_batch
        example_tensors = (tensor for op in of_examples if op.inputs for tensor in op.outputs)
        joinable = {tensor.name for tensor in example_tensors if _has_rows(tensor)}
        late_ops = copying.needed_for(trace, trace.outputs, (op for op in checks if op not in of_examples), joinable)
        late_inputs = [tensor for op in late_ops for tensor in op.inputs]
        used = {tensor.name: tensor for tensor in (*trace.outputs, *late_inputs)}
        # The joints are the tensors that pass from the first part to the second.
        joints = [tensor for name, tensor in used.items() if name in joinable]
        early_ops = copying.needed_for(trace, joints, (op for op in checks if op in of_examples))

        self._inputs = inputs
        self._for_a_piece = copying.part_of(trace, arguments[:inputs], early_ops, joints)
        self._for_the_batch = copying.part_of(trace, [*arguments, *joints], late_ops, trace.outputs)

    def __call__(self, tensors: list[Any], size: float) -> list[Any]:
        """Runs a batch in nearly equal pieces of about `size` examples, and returns the trace's flat outputs."""
        inputs = tensors[: self._inputs]
        count = tensors[0].shape[0]
        pieces = min(math.ceil(count / size), count // 2)
        if count == 1:  # `shared/onednn.py` says why two are quicker.
            twice = self._for_a_piece(*(tf.concat([tensor, tensor], 0) for tensor in inputs))
            joined = [tensor[: tensor.shape[0] // 2] for tensor in twice]
        elif pieces <= 1:
            joined = self._for_a_piece(*inputs)
        else:
            smallest, left_over = divmod(count, pieces)
            sizes = [smallest + 1] * left_over + [smallest] * (pieces - left_over)
            results = map(self._for_a_piece, *(tf.split(tensor, sizes) for tensor in inputs))
            joined = [tf.concat(parts, 0) for parts in zip(*results, strict=True)]
        return self._for_the_batch(*tensors, *joined)
