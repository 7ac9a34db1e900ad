"""Refuses to run a part of a stored graph that could write files, reach the network or run stored code."""

import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import tensorflow as tf

from orchestrator.backends.tensorflow.graphs import protos
from orchestrator.config.jobs import RestoringJob
from orchestrator.core.errors import EvaluationError
from orchestrator.protocol.messages import CheckpointCopy

_WRITES = "can write files"
_CONNECTS = "can reach the network"
_RUNS_CODE = "runs stored code"
_UNSAFE_OPS = {
    _WRITES: re.compile(
        r"Write(File|\w*Summary)|Save\w*|MergeV2Checkpoints|CreateSummary\w+|ImportEvent|\w*SetSummaryWriter"
        r"|\w*(DatasetToTFRecord|Snapshot\w*|DistributedSave|LMDB\w+|SqlDataset)|DebugIdentityV[2-9]|Dump\w+"
        r"|FileSystemSetConfiguration"
    ),
    _CONNECTS: re.compile(
        r"\w*Rpc\w*|RemoteCall|_?(Host)?(Send|Recv)|Collective\w+|Nccl\w+|\w*DataService\w*|RegisterDataset\w*"
        r"|\w*(BigQuery|Bigtable|Kafka|Kinesis|Ignite|Gcs)\w*|IO>\w+"
    ),
    _RUNS_CODE: re.compile(r"\w*PyFunc\w*|DatasetFromGraph|LoadDataset|XlaCustomCall\w*"),
}
# These read whatever path they are given, and TensorFlow takes a URL for a path.
_READS = re.compile(
    r"ReadFile|\w*MatchingFiles\w*|\w*Reader(V2)?|\w*(TFRecord|TextLine|FixedLengthRecord|CSV)Dataset\w*"
    r"|\w*FromTextFile\w*|Restore\w*|RecordInput|ImmutableConst|LoadAndRemapMatrix|GenerateVocabRemapping"
)
_REMOTE = re.compile(rb"(?!file:|ram:)[a-z][a-z0-9+]*:/(/|\Z)(\w|\Z)", re.IGNORECASE)
_CONSOLES = (b"stderr", b"stdout", b"log(")


def _attribute_strings(node: Any) -> Iterator[bytes]:
    for attribute in node.attr.values():
        yield from (attribute.s, *attribute.list.s, *attribute.tensor.string_val)


def _has_file_name(node: Any, siblings: dict[str, Any]) -> bool:
    """Returns whether a dataset's cache may have a file name. Without one, it is kept in memory."""
    name = siblings.get(node.input[1].partition(":")[0])
    return name is None or name.op != "Const" or bool(tf.make_ndarray(name.attr["value"].tensor).item())


def _danger(node: Any, siblings: dict[str, Any]) -> str | None:
    """Returns what harm a node could do, in words for the message, or None if it is harmless."""
    if node.op.startswith("CacheDataset"):
        return _WRITES if _has_file_name(node, siblings) else None
    if node.op == "PrintV2" and "output_stream" in node.attr:
        return None if node.attr["output_stream"].s.startswith(_CONSOLES) else _WRITES
    if "debug_urls" in node.attr and node.attr["debug_urls"].list.s:
        return _WRITES
    return next((danger for danger, names in _UNSAFE_OPS.items() if names.fullmatch(node.op)), None)


def _refusal(op: str, danger: str) -> EvaluationError:
    return EvaluationError(
        f"the stored graph holds the op {op}, which {danger}; set trust = true if you trust whoever wrote it"
    )


def _require_harmless(scopes: Iterable[Collection[Any]]) -> None:
    """Raises EvaluationError if a node is unsafe, or if one reads files while one holds a URL.

    Each scope has the nodes of the graph itself, or of one function.
    """
    reader = None
    has_address = False
    for nodes in scopes:
        siblings = {node.name: node for node in nodes}
        for node in nodes:
            if danger := _danger(node, siblings):
                raise _refusal(node.op, danger)
            if _READS.fullmatch(node.op):
                reader = node.op
            has_address = has_address or any(map(_REMOTE.match, _attribute_strings(node)))
    if reader and has_address:
        raise _refusal(f"{reader} beside a URL", _CONNECTS)


def require_harmless_nodes(graph_def: Any, nodes: Collection[Any]) -> None:
    """Raises EvaluationError unless these nodes, and all functions that they call, may run without `trust`."""
    _require_harmless([nodes, *(function.node_def for function in protos.called_functions(graph_def, nodes))])


def require_loadable(checkpoint: CheckpointCopy, job: RestoringJob) -> None:
    """Raises EvaluationError unless the job has `trust` or the SavedModel is safe to load as objects.

    Once TensorFlow has loaded the objects, any of their functions may run.
    """
    if job.trust:
        return
    meta = protos.read_meta_graph(checkpoint)
    objects = meta.object_graph_def
    if not objects.nodes:
        # TensorFlow then starts it by ops that the graph itself names.
        require_harmless_nodes(meta.graph_def, meta.graph_def.node)
    for node in objects.nodes:
        for name in (*node.function.concrete_functions, node.bare_concrete_function.concrete_function_name):
            called = protos.called_functions(meta.graph_def, [tf.compat.v1.NodeDef(op=name)])
            _require_harmless(function.node_def for function in called)
