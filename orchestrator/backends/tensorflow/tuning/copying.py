"""Copies a traced function's ops into a new one, so that some can be replaced on the way."""

from collections.abc import Callable, Collection, Iterable
from typing import Any

import tensorflow as tf

# A rule takes an op and the copies of its inputs, and returns the tensors that stand for its outputs.
Rule = Callable[[Any, list[Any]], list[Any]]


def arguments_of(trace: Any) -> list[Any]:
    """Returns the tensors that a trace is called with, without those that it has captured."""
    return trace.inputs[: len(trace.inputs) - len(trace.captured_inputs)]


def checks_in(trace: Any) -> list[Any]:
    """Returns the ops that must run although no output may need them, such as assertions."""
    return [op for op in trace.graph.get_operations() if op.op_def.is_stateful and op.type != "ReadVariableOp"]


def needed_for(
    trace: Any, tensors: Iterable[Any], checks: Iterable[Any] = (), given: Collection[str] = ()
) -> list[Any]:
    """Returns the ops that these tensors and checks need, in the graph's order.

    `given` names the tensors that need not be computed.
    """
    needed = set()
    waiting = [tensor.op for tensor in tensors if tensor.name not in given]
    waiting += checks
    while waiting:
        op = waiting.pop()
        if op not in needed:
            needed.add(op)
            waiting += [tensor.op for tensor in op.inputs if tensor.name not in given]
    return [op for op in trace.graph.get_operations() if op in needed and op.type != "Placeholder"]


def live_ops(trace: Any) -> list[Any]:
    """Returns the ops that run when the trace is called."""
    return needed_for(trace, trace.outputs, checks_in(trace))


def downstream(trace: Any, sources: Iterable[Any]) -> set[Any]:
    """Returns these ops and all that depend on them."""
    reached = set(sources)
    for op in trace.graph.get_operations():
        if any(tensor.op in reached for tensor in op.inputs):
            reached.add(op)
    return reached


def copy_with(op: Any, inputs: list[Any], types: list[Any] | None = None, **changes: Any) -> list[Any]:
    """Copies an op into the graph that is being traced, with new inputs, and returns the copy's outputs.

    `types` replaces the outputs' types, and `changes` replaces attributes.
    """
    # Colocation names ops of the old graph.
    attributes = {name: value for name, value in op.node_def.attr.items() if name != "_class"} | changes
    types = types or [tensor.dtype for tensor in op.outputs]
    return list(tf.compat.v1.get_default_graph().create_op(op.type, inputs, types, attrs=attributes).outputs)


def copy_ops(trace: Any, ops: Iterable[Any], given: dict[str, Any], rule: Rule = copy_with) -> dict[str, Any]:
    """Copies ops through a rule into the function that is being traced.

    Returns the copied tensors by the names of the originals. `given` holds those that exist already.
    """
    inner = trace.inputs[len(arguments_of(trace)) :]
    copies = {tensor.name: outer for tensor, outer in zip(inner, trace.captured_inputs, strict=True)} | given
    for op in ops:
        outputs = rule(op, [copies[tensor.name] for tensor in op.inputs])
        for original, copy in zip(op.outputs, outputs, strict=False):
            copy.set_shape(original.shape)
            copies[original.name] = copy
    return copies


def function_of(trace: Any, arguments: list[Any], body: Callable[[dict[str, Any]], Any]) -> Any:
    """Traces `body` as a function that takes values for these tensors of the trace, which it gets by name."""
    library = tf.compat.v1.GraphDef(library=trace.graph.as_graph_def().library)

    def run(*values: Any) -> Any:
        tf.graph_util.import_graph_def(library)  # This holds the bodies of its loops and branches.
        return body({tensor.name: value for tensor, value in zip(arguments, values, strict=True)})

    specs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in arguments]
    return tf.function(run, autograph=False).get_concrete_function(*specs)


def part_of(trace: Any, arguments: list[Any], ops: list[Any], results: list[Any], rule: Rule = copy_with) -> Any:
    """Returns a function that runs these ops, from some tensors of the trace to a flat list of others."""

    def body(given: dict[str, Any]) -> list[Any]:
        copies = copy_ops(trace, ops, given, rule)
        return [copies[tensor.name] for tensor in results]

    return function_of(trace, arguments, body)
