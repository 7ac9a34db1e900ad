"""Any model as a plain list of nodes, for drawing."""

import re
from typing import Any

import tensorflow as tf

from orchestrator.backends.keras import internals
from orchestrator.backends.shared.differences import TRAINING_STATE
from orchestrator.backends.shared.inputs import Port
from orchestrator.backends.tensorflow.graphs.endpoints import TRAINING_SCOPE
from orchestrator.backends.tensorflow.graphs.sessions import VARIABLE_OPS, upstream
from orchestrator.protocol.outline import Node

_UPKEEP = re.compile(r"Assign|Apply|Save|Restore|Summary$|^NoOp$|Initialize|ShardedFilename")


def shape_text(shape: Any) -> str:
    if shape is None or getattr(shape, "rank", 0) is None:
        return ""
    return "×".join("?" if size is None else str(size) for size in shape)


def outline_graph(graph: Any) -> list[Node]:
    ops = graph.get_operations()
    training = {op for op in ops if TRAINING_SCOPE.search(op.name) or _UPKEEP.search(op.type)}
    for op in ops:
        if op.type not in VARIABLE_OPS and any(tensor.op in training for tensor in op.inputs):
            training.add(op)
    # What serves only the above, as an initial value does, goes with it.
    roots = [
        op
        for op in ops
        if (op not in training and op.type in (*VARIABLE_OPS, "Placeholder", "IteratorGetNext")) or "Dequeue" in op.type
    ]
    flowing = set(roots)
    for op in ops:
        if op not in training and any(tensor.op in flowing for tensor in op.inputs):
            flowing.add(op)
    needed = upstream(op for op in flowing if op.type not in VARIABLE_OPS and not _is_read(op))

    def name(op: Any) -> str:
        return re.sub(r"(Stateful)?PartitionedCall(_\d+)?/", "", op.name)

    return [
        Node(
            name(op),
            op.type,
            [(name(tensor.op), shape_text(tensor.shape)) for tensor in op.inputs],
            for_training=op in training or op not in needed,
            is_minor=_is_read(op) or (op not in flowing and op.type != "PlaceholderWithDefault"),
        )
        for op in ops
    ]


def _is_read(op: Any) -> bool:
    return op.type in ("Identity", "ReadVariableOp") and op.inputs[0].op.type in VARIABLE_OPS


def _source(tensor: Any) -> Any:
    return internals.producer_of(tensor)


def outline_keras(model: Any, scope: str = "", fed_by: list[tuple[str, str]] | None = None) -> list[Node]:
    """A nested model becomes a scope, whose first nodes take over its inputs."""
    functional = internals.inner_functional(model) or model
    steps = internals.nodes_in_order(functional)
    nodes: dict[str, Node] = {}
    exits: dict[int, str] = {}
    for step in steps:
        operation = getattr(step, "operation", None) or step.layer
        name = scope + operation.name.replace("/", "_")
        tensors = [] if type(operation).__name__ == "InputLayer" else tf.nest.flatten(step.input_tensors)
        inputs = [
            (exits[id(_source(t))], shape_text(t.shape))
            for t in tensors
            if hasattr(t, "_keras_history") and id(_source(t)) in exits
        ]
        if is_functional(operation):
            inner = outline_keras(operation, f"{name}/", inputs)
            nodes |= {node.name: node for node in inner}
            exits[id(operation)] = inner[-1].name
            continue
        nodes.setdefault(name, Node(name, type(operation).__name__)).inputs.extend(inputs if tensors else fed_by or ())
        exits[id(operation)] = name
    return list(nodes.values())


def is_functional(model: Any) -> bool:
    return bool(getattr(internals.inner_functional(model) or model, "_nodes_by_depth", None))


def outline_variables(variables: list[Port]) -> list[Node]:
    """All that weights without an architecture can show."""
    return [
        Node(
            port.name,
            shape_text(port.shape) or "scalar",
            for_training=bool(TRAINING_STATE.search(port.name) or TRAINING_SCOPE.search(port.name)),
        )
        for port in variables
    ]
