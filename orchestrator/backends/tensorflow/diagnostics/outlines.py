"""Turns a graph, a Keras model or bare variables into a plain list of nodes, for drawing."""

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
    """Returns a shape as text, with "?" for an unknown size. It is empty if even the rank is unknown."""
    if shape is None or getattr(shape, "rank", 0) is None:
        return ""
    return "×".join("?" if size is None else str(size) for size in shape)


def _training_ops(ops: list[Any]) -> set[Any]:
    """Returns the ops that train, save, initialise or summarise, and those that depend on them."""
    training = {op for op in ops if TRAINING_SCOPE.search(op.name) or _UPKEEP.search(op.type)}
    for op in ops:
        if op.type not in VARIABLE_OPS and any(tensor.op in training for tensor in op.inputs):
            training.add(op)
    return training


def _flowing_ops(ops: list[Any], training: set[Any]) -> set[Any]:
    """Returns the variables and the sources of data, and the ops outside training that their values flow through."""
    sources = (*VARIABLE_OPS, "Placeholder", "IteratorGetNext")
    flowing = {op for op in ops if (op not in training and op.type in sources) or "Dequeue" in op.type}
    for op in ops:
        if op not in training and any(tensor.op in flowing for tensor in op.inputs):
            flowing.add(op)
    return flowing


def outline_graph(graph: Any) -> list[Node]:
    """Returns a node for each op, and marks those that only training needs and those that are minor."""
    ops = graph.get_operations()
    training = _training_ops(ops)
    flowing = _flowing_ops(ops, training)
    # What serves only training, as an initial value does, is marked as training too.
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
    """Returns whether an op only reads a variable."""
    return op.type in ("Identity", "ReadVariableOp") and op.inputs[0].op.type in VARIABLE_OPS


def outline_keras(model: Any, scope: str = "", fed_by: list[tuple[str, str]] | None = None) -> list[Node]:
    """Returns a node for each layer of a functional model.

    A nested model becomes a scope, whose first nodes take over its inputs, which `fed_by` lists.
    """
    functional = internals.inner_functional(model) or model
    steps = internals.nodes_in_order(functional)
    nodes: dict[str, Node] = {}
    # This names the node that gives each operation's output, by the operation's id.
    exits: dict[int, str] = {}
    for step in steps:
        operation = getattr(step, "operation", None) or step.layer
        name = scope + operation.name.replace("/", "_")
        tensors = [] if type(operation).__name__ == "InputLayer" else tf.nest.flatten(step.input_tensors)
        inputs = []
        for tensor in tensors:
            if hasattr(tensor, "_keras_history"):
                producer_id = id(internals.producer_of(tensor))
                if producer_id in exits:
                    inputs.append((exits[producer_id], shape_text(tensor.shape)))
        if is_functional(operation):
            inner = outline_keras(operation, f"{name}/", inputs)
            nodes |= {node.name: node for node in inner}
            exits[id(operation)] = inner[-1].name
            continue
        node = nodes.setdefault(name, Node(name, type(operation).__name__))
        if tensors:
            node.inputs.extend(inputs)
        elif fed_by:
            node.inputs.extend(fed_by)
        exits[id(operation)] = name
    return list(nodes.values())


def is_functional(model: Any) -> bool:
    """Returns whether this is a Keras model that knows how its layers are connected."""
    return bool(getattr(internals.inner_functional(model) or model, "_nodes_by_depth", None))


def outline_variables(variables: list[Port]) -> list[Node]:
    """Returns a node for each variable, which is all that weights without an architecture can show."""
    return [
        Node(
            port.name,
            shape_text(port.shape) or "scalar",
            for_training=bool(TRAINING_STATE.search(port.name) or TRAINING_SCOPE.search(port.name)),
        )
        for port in variables
    ]
