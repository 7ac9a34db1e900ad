"""Folds batch normalisation into the convolution before it, which then runs as one kernel with its activation.

The folded weights are variables, so a new checkpoint costs one pass over its weights, and no new graph.
"""

from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import tensorflow as tf

from orchestrator.backends.tensorflow.tuning import copying

_CONVOLUTIONS = ("Conv2D", "Conv3D", "DepthwiseConv2dNative")


@dataclass
class _Chain:
    """A convolution, and the ops after it that only scale and shift each channel."""

    convolution: Any
    steps: list[Any]

    def __post_init__(self) -> None:
        kernel = self.convolution.inputs[1]
        self.kernel = tf.Variable(tf.zeros(kernel.shape, kernel.dtype))
        self.bias = tf.Variable(tf.zeros(self.convolution.outputs[0].shape[-1], kernel.dtype))

    @property
    def weights(self) -> list[Any]:
        """Returns the kernel, and the tensors that the steps scale and shift by."""
        chain = {self.convolution, *self.steps}
        step_weights = [tensor for step in self.steps for tensor in step.inputs if tensor.op not in chain]
        return [self.convolution.inputs[1], *step_weights]

    @property
    def links(self) -> list[tuple[Any, Any]]:
        """Returns each step as a pair of the op before it and the step itself."""
        return list(pairwise([self.convolution, *self.steps]))

    def fold(self, copies: dict[str, Any]) -> None:
        """Assigns the kernel and the bias that do the whole chain's work, from the copies of its weights."""
        scale = tf.ones_like(self.bias)
        shift = tf.zeros_like(self.bias)
        for before, step in self.links:
            values = [tf.reshape(copies[tensor.name], [-1]) for tensor in step.inputs if tensor.op is not before]
            if step.type == "Mul":
                scale = scale * values[0]
                shift = shift * values[0]
            elif step.type == "FusedBatchNormV3":
                gamma, beta, mean, variance = values
                factor = gamma * tf.math.rsqrt(variance + step.get_attr("epsilon"))
                scale = scale * factor
                shift = (shift - mean) * factor + beta
            else:
                shift += values[0]
        kernel = copies[self.convolution.inputs[1].name]
        if self.convolution.type == "DepthwiseConv2dNative":
            scale = tf.reshape(scale, kernel.shape[-2:])
        self.kernel.assign(kernel * scale)
        self.bias.assign(shift)


def _is_channels_last(op: Any) -> bool:
    return not op.node_def.attr["data_format"].s.startswith(b"NC")


def _is_by_channel(weight: Any, tensor: Any) -> bool:
    """Returns whether a weight is a single value, or has one value for each of the tensor's channels."""
    shape = weight.shape
    if not shape.is_fully_defined() or shape.rank > tensor.shape.rank:
        return False
    return shape.num_elements() == 1 or shape.num_elements() == shape[-1] == tensor.shape[-1]


class Folding:
    """A `copying.Rule` that replaces each chain with one convolution and a bias.

    `refresh` computes the folded weights, and must be called after the model's weights change.
    """

    def __init__(self, trace: Any, ops: list[Any]) -> None:
        # These ops depend on the batch.
        self._varying = copying.downstream(trace, (tensor.op for tensor in copying.arguments_of(trace)))
        self._consumers: dict[str, list[Any]] = defaultdict(list)
        for op in ops:
            for tensor in op.inputs:
                self._consumers[tensor.name].append(op)
        self.chains: list[_Chain] = []
        for op in filter(self._is_convolution, ops):
            steps = self._steps_after(op)
            # TensorFlow fuses a lone bias by itself.
            if [step.type for step in steps] not in ([], ["BiasAdd"]):
                self.chains.append(_Chain(op, steps))
        self._starts = {chain.convolution: chain for chain in self.chains}
        self._before = {step: before for chain in self.chains for before, step in chain.links}

        def fold(_: dict[str, Any]) -> None:
            weights = (weight for chain in self.chains for weight in chain.weights)
            copies = copying.copy_ops(trace, copying.needed_for(trace, weights), {})
            for chain in self.chains:
                chain.fold(copies)

        self.refresh = copying.function_of(trace, [], fold) if self.chains else lambda: None

    def _is_convolution(self, op: Any) -> bool:
        """Returns whether an op is a channels-last float32 convolution of the batch with a fixed kernel."""
        if op.type not in _CONVOLUTIONS or op.outputs[0].dtype != tf.float32 or not _is_channels_last(op):
            return False
        kernel = op.inputs[1]
        return op in self._varying and kernel.op not in self._varying and kernel.shape.is_fully_defined()

    def _steps_after(self, op: Any) -> list[Any]:
        """Returns the run of ops after this one that can be folded, each the only consumer of the one before."""
        tensor = op.outputs[0]
        consumers = self._consumers[tensor.name]
        if len(consumers) != 1 or not self._is_step(consumers[0], tensor):
            return []
        return [consumers[0], *self._steps_after(consumers[0])]

    def _is_step(self, op: Any, tensor: Any) -> bool:
        """Returns whether an op only scales and shifts each channel of the tensor, by fixed weights."""
        if op.type == "FusedBatchNormV3":
            if op.get_attr("is_training") or any(self._consumers[other.name] for other in op.outputs[1:]):
                return False
        elif op.type not in ("Mul", "AddV2", "BiasAdd"):
            return False
        weights = [other for other in op.inputs if other.name != tensor.name]
        if not _is_channels_last(op):
            return False
        return all(weight.op not in self._varying and _is_by_channel(weight, tensor) for weight in weights)

    def __call__(self, op: Any, inputs: list[Any]) -> list[Any]:
        if chain := self._starts.get(op):
            [convolved] = copying.copy_with(op, [inputs[0], chain.kernel.read_value()])
            return [tf.nn.bias_add(convolved, chain.bias)]
        if before := self._before.get(op):
            return [copy for tensor, copy in zip(op.inputs, inputs, strict=True) if tensor.op is before]
        return copying.copy_with(op, inputs)
