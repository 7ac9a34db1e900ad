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
    if checkpoint.format == formats.SAVED_MODEL:
        binary = checkpoint.path / "saved_model.pb"
        return binary if binary.exists() else binary.with_suffix(".pbtxt")
    path = Path(f"{checkpoint.path}.meta")
    if not path.exists():
        raise EvaluationError(f"{path.name} is missing, so there is no graph; give the job `model` or `build`")
    return path


def read_meta_graph(checkpoint: CheckpointCopy) -> Any:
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
    # The one for serving, and of those the one that asks for no special hardware.
    return min(message.meta_graphs, key=lambda g: ("serve" not in g.meta_info_def.tags, len(g.meta_info_def.tags)))


def all_nodes(graph_def: Any) -> Iterator[Any]:
    yield from graph_def.node
    for function in graph_def.library.function:
        yield from function.node_def


def make_portable(meta: Any, seed: int) -> None:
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
            node.attr["seed"].i, node.attr["seed2"].i = seed + 1, index


def is_channels_first(graph_def: Any) -> bool:
    return any(
        "data_format" in node.attr and node.attr["data_format"].s.startswith(b"NC") for node in all_nodes(graph_def)
    )


def called_functions(graph_def: Any, nodes: Iterable[Any]) -> list[Any]:
    """The functions that these nodes call, directly or through others."""
    functions = {function.signature.name: function for function in graph_def.library.function}
    called, waiting = [], list(nodes)
    while waiting:
        node = waiting.pop()
        for name in (node.op, *(f.name for a in node.attr.values() for f in (a.func, *a.list.func))):
            if name in functions:
                called.append(functions.pop(name))
                waiting += called[-1].node_def
    return called


def reachable_ops(graph_def: Any, nodes: list[Any]) -> set[str]:
    """The types of these nodes, and of all that lie in the functions that they call."""
    called = called_functions(graph_def, nodes)
    inner = (node for function in called for node in function.node_def)
    return {node.op for node in (*nodes, *inner)} - {function.signature.name for function in called}


def is_pure(ops: set[str]) -> bool:
    return not any(op in RANDOM_OPS or "PyFunc" in op or op.startswith(_STATE_CHANGING) for op in ops - {*CALLS})


def compared_values(graph_def: Any) -> frozenset[float]:
    """The constants that tensors are tested to differ from, which is how masks are made."""
    values = set()
    for nodes in (graph_def.node, *(function.node_def for function in graph_def.library.function)):
        by_name = {node.name: node for node in nodes}
        for name in (name for node in nodes if node.op == "NotEqual" for name in node.input):
            node = by_name.get(name.split(":")[0])
            node = by_name.get(node.input[0].split(":")[0]) if node and node.op == "Cast" else node
            if node and node.op == "Const" and tf.as_dtype(node.attr["dtype"].type).is_numeric:
                values.update(tf.make_ndarray(node.attr["value"].tensor).ravel()[:1].tolist())
    return frozenset(values)
