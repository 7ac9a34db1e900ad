"""Keras compiles each grouped or channels-first convolution with XLA, where the plain kernel is many times as quick."""

from typing import Any

import tensorflow as tf

from orchestrator.backends.tensorflow.graphs import protos
from orchestrator.backends.tensorflow.tuning.copying import copy_with

# Each has one output, or none.
_AROUND_A_CONVOLUTION = {
    *("Const", "Identity", "NoOp", "ReadVariableOp", "ExpandDims", "Squeeze", "Transpose"),
    *("SpaceToBatchND", "BatchToSpaceND"),
}


class Unwrapping:
    """A rule, which puts the ops of such a call in its place."""

    def __init__(self, graph_def: Any) -> None:
        self.functions = {
            function.signature.name: function
            for function in graph_def.library.function
            if "_XlaMustCompile" in function.attr
            and {node.op for node in function.node_def} - _AROUND_A_CONVOLUTION in ({"Conv2D"}, {"Conv3D"})
        }

    def __call__(self, op: Any, inputs: list[Any]) -> list[Any]:
        function = self.functions.get(op.get_attr("f").name) if op.type in protos.CALLS else None
        if function is None:
            return copy_with(op, inputs)
        made = {argument.name: tensor for argument, tensor in zip(function.signature.input_arg, inputs, strict=True)}
        nodes = {node.name: node for node in function.node_def}

        def tensor_for(reference: str) -> Any:
            if (name := reference.partition(":")[0]) not in made:
                node = nodes[name]
                own_inputs = [tensor_for(each) for each in node.input if not each.startswith("^")]
                graph = tf.compat.v1.get_default_graph()
                made[name] = (
                    own_inputs[0]
                    if node.op == "Identity"
                    else graph.create_op(node.op, own_inputs, attrs=dict(node.attr)).outputs[0]
                )
            return made[name]

        return [tensor_for(function.ret[result.name]) for result in function.signature.output_arg]
