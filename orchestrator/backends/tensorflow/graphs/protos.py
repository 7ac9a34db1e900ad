"""Reads and tidies stored graphs before TensorFlow imports them."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf
from google.protobuf import text_format
from google.protobuf.message import DecodeError

from orchestrator.backends.shared import formats
from orchestrator.backends.tensorflow import internals
from orchestrator.core.errors import EvaluationError
from orchestrator.protocol.messages import CheckpointCopy

RANDOM_OPS = (
    "RandomUniform",
    "RandomUniformInt",
    "RandomStandardNormal",
    "TruncatedNormal",
    "Multinomial",
    "RandomShuffle",
    "RandomGamma",
    "RandomPoissonV2",
    "ParameterizedTruncatedNormal",
)
_STATE_CHANGING = ("Assign", "ResourceScatter", "Scatter", "Queue", "Iterator", "Rng", "Stateful")
CALLS = ("StatefulPartitionedCall", "PartitionedCall")


def graph_file(checkpoint: CheckpointCopy) -> Path:
    """Returns the file that holds a checkpoint's graph. Raises EvaluationError if a Saver's is missing."""
    if checkpoint.format == formats.SAVED_MODEL:
        binary = checkpoint.path / "saved_model.pb"
        return binary if binary.exists() else binary.with_suffix(".pbtxt")
    path = Path(f"{checkpoint.path}.meta")
    if not path.exists():
        raise EvaluationError(f"{path.name} is missing, so there is no graph; give the job `model` or `build`")
    return path


def read_meta_graph(checkpoint: CheckpointCopy) -> Any:
    """Parses a checkpoint's MetaGraphDef, from binary or text. Raises EvaluationError if it is damaged."""
    path = graph_file(checkpoint)
    content = path.read_bytes()
    message = internals.SavedModel() if checkpoint.format == formats.SAVED_MODEL else internals.MetaGraphDef()
    try:
        if path.suffix == ".pbtxt" or content.startswith(b"meta_info_def {"):
            text_format.Parse(content.decode(), message, allow_unknown_field=True)
        else:
            message.ParseFromString(content)
    except (DecodeError, text_format.ParseError, UnicodeError) as error:
        raise EvaluationError(f"{path.name} is damaged: {error}") from None
    if checkpoint.format != formats.SAVED_MODEL:
        return message
    return min(message.meta_graphs, key=_serving_order)


def _serving_order(meta: Any) -> tuple[bool, int]:
    """Sorts the graphs for serving first, and among those the one that asks for no special hardware."""
    tags = meta.meta_info_def.tags
    return "serve" not in tags, len(tags)


def all_nodes(graph_def: Any) -> Iterator[Any]:
    """Yields the nodes of a graph and of all its functions."""
    yield from graph_def.node
    for function in graph_def.library.function:
        yield from function.node_def


def make_portable(meta: Any, seed: int) -> None:
    """Edits a stored graph in place so that it imports here, and seeds its unseeded random ops."""
    # The importer parses this, and fails on the likes of "0.12.head" and "__VERSION__".
    version = re.match(r"\d+\.\d+", meta.meta_info_def.tensorflow_version)
    meta.meta_info_def.tensorflow_version = f"{version[0] if version else '0.0'}.0"
    for index, node in enumerate(all_nodes(meta.graph_def)):
        node.device = ""
        # Old shape inference disagrees with today's, and colocation can name a GPU's nodes.
        for stale in ("_output_shapes", "_class"):
            if stale in node.attr:
                del node.attr[stale]
        if node.op in RANDOM_OPS and not (node.attr["seed"].i or node.attr["seed2"].i):
            node.attr["seed"].i = seed + 1
            node.attr["seed2"].i = index


def is_channels_first(graph_def: Any) -> bool:
    """Returns whether any node takes its images with the channels first."""
    return any(
        "data_format" in node.attr and node.attr["data_format"].s.startswith(b"NC") for node in all_nodes(graph_def)
    )


def called_functions(graph_def: Any, nodes: Iterable[Any]) -> list[Any]:
    """Returns the functions that these nodes call, directly or through others."""
    functions = {function.signature.name: function for function in graph_def.library.function}
    called = []
    waiting = list(nodes)
    while waiting:
        node = waiting.pop()
        # A node calls a function by its op's name, or names it in an attribute.
        references = [each for attribute in node.attr.values() for each in (attribute.func, *attribute.list.func)]
        for name in (node.op, *(reference.name for reference in references)):
            if name in functions:
                function = functions.pop(name)
                called.append(function)
                waiting += function.node_def
    return called


def reachable_ops(graph_def: Any, nodes: list[Any]) -> set[str]:
    """Returns the op types of these nodes, and of the nodes in the functions that they call."""
    called = called_functions(graph_def, nodes)
    inner = (node for function in called for node in function.node_def)
    return {node.op for node in (*nodes, *inner)} - {function.signature.name for function in called}


def is_pure(ops: set[str]) -> bool:
    """Returns whether none of these op types draws random numbers, runs Python or changes state."""
    return not any(op in RANDOM_OPS or "PyFunc" in op or op.startswith(_STATE_CHANGING) for op in ops - {*CALLS})


def compared_values(graph_def: Any) -> frozenset[float]:
    """Returns the constants that tensors are tested to differ from, which is how masks are made."""
    values = set()
    for nodes in (graph_def.node, *(function.node_def for function in graph_def.library.function)):
        by_name = {node.name: node for node in nodes}
        operands = [name for node in nodes if node.op == "NotEqual" for name in node.input]
        for name in operands:
            node = by_name.get(name.split(":")[0])
            if node and node.op == "Cast":
                node = by_name.get(node.input[0].split(":")[0])
            if node and node.op == "Const" and tf.as_dtype(node.attr["dtype"].type).is_numeric:
                values.update(tf.make_ndarray(node.attr["value"].tensor).ravel()[:1].tolist())
    return frozenset(values)
