"""Takes grouped and channels-first convolutions out of the XLA calls that Keras wraps them in.

The plain kernel is many times as quick.
"""

from typing import Any

import tensorflow as tf

from orchestrator.backends.tensorflow.graphs import protos
from orchestrator.backends.tensorflow.tuning.copying import copy_with

# These ops may surround the convolution in such a call. Each has one output, or none.
_AROUND_A_CONVOLUTION = {
    *("Const", "Identity", "NoOp", "ReadVariableOp", "ExpandDims", "Squeeze", "Transpose"),
    *("SpaceToBatchND", "BatchToSpaceND"),
}


def _is_wrapped_convolution(function: Any) -> bool:
    if "_XlaMustCompile" not in function.attr:
        return False
    main_ops = {node.op for node in function.node_def} - _AROUND_A_CONVOLUTION
    return main_ops in ({"Conv2D"}, {"Conv3D"})


class Unwrapping:
    """A `copying.Rule` that replaces each call of a wrapped convolution with the ops inside it."""

    def __init__(self, graph_def: Any) -> None:
        self.functions = {
            function.signature.name: function
            for function in graph_def.library.function
            if _is_wrapped_convolution(function)
        }

    def __call__(self, op: Any, inputs: list[Any]) -> list[Any]:
        function = self.functions.get(op.get_attr("f").name) if op.type in protos.CALLS else None
        if function is None:
            return copy_with(op, inputs)
        made = {argument.name: tensor for argument, tensor in zip(function.signature.input_arg, inputs, strict=True)}
        nodes = {node.name: node for node in function.node_def}

        def tensor_for(reference: str) -> Any:
            name = reference.partition(":")[0]
            if name not in made:
                node = nodes[name]
                node_inputs = [tensor_for(source) for source in node.input if not source.startswith("^")]
                if node.op == "Identity":
                    made[name] = node_inputs[0]
                else:
                    graph = tf.compat.v1.get_default_graph()
                    made[name] = graph.create_op(node.op, node_inputs, attrs=dict(node.attr)).outputs[0]
            return made[name]

        return [tensor_for(function.ret[result.name]) for result in function.signature.output_arg]
