"""Reads what a checkpoint of TensorFlow or Keras holds, for `inspect`, `init` and `graph`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tensorflow as tf

from orchestrator.backends.interface import Contents
from orchestrator.backends.keras import whole_models
from orchestrator.backends.keras.files import open_keras_file
from orchestrator.backends.shared import formats
from orchestrator.backends.shared.inputs import Port, port_of
from orchestrator.backends.tensorflow import internals
from orchestrator.backends.tensorflow.diagnostics import outlines
from orchestrator.backends.tensorflow.graphs import endpoints, safety
from orchestrator.backends.tensorflow.graphs.sessions import StoredGraph
from orchestrator.backends.tensorflow.loader import GraphLoader
from orchestrator.backends.tensorflow.stored_variables import open_variables
from orchestrator.config.jobs import ModelJob, PredictingJob
from orchestrator.core.errors import OrchestratorError
from orchestrator.core.usercode import import_module, load_callable, module_of
from orchestrator.protocol.messages import CheckpointCopy
from orchestrator.protocol.outline import Node

_FORMAT_NAMES = {
    formats.KERAS_SHARDS: "Keras weights in shards",
    formats.KERAS_ORBAX: "Keras (Orbax)",
    formats.OBJECT_CHECKPOINT: "tf.train.Checkpoint",
    formats.SAVER_V1: "Saver V1",
    formats.SAVER_V2: "Saver V2",
    formats.SAVED_MODEL: "SavedModel 1",
}


@dataclass(kw_only=True)
class _Contents(Contents):
    """A checkpoint's contents, with the Keras model or the graph that could be loaded from it."""

    checkpoint: CheckpointCopy
    job: ModelJob
    keras_model: Any = None
    graph: StoredGraph | None = None

    def explain_unclear_endpoints(self) -> str | None:
        if self.graph is None:
            return super().explain_unclear_endpoints()
        try:
            endpoints.find_endpoints(self.graph, PredictingJob(kind="dataset", watch=["."]))
        except OrchestratorError as error:
            return str(error)
        return None

    def outline(self) -> list[Node]:
        if self.problem:
            raise OrchestratorError(self.problem)
        if outlines.is_functional(self.keras_model):
            return outlines.outline_keras(self.keras_model)
        if self.format == "SavedModel 2" and self.signatures:
            # Its nodes are hidden inside functions, which freezing inlines.
            safety.require_loadable(self.checkpoint, self.job)
            loaded = tf.saved_model.load(str(self.checkpoint.path))
            name = self.job.signature if self.job.signature in self.signatures else self.signatures[0]
            return outlines.outline_graph(internals.frozen_graph(loaded.signatures[name]))
        if self.graph and self.format != "SavedModel 2":
            return outlines.outline_graph(self.graph.graph)
        return outlines.outline_variables(self.variables)


def _read_keras_contents(checkpoint: CheckpointCopy, job: ModelJob, base: Path) -> _Contents:
    """Lists the variables of a Keras file, and loads its model if it stores one."""
    with open_keras_file(checkpoint) as stored:
        arrays = stored.tree.weights if stored.tree else stored.arrays(training=True)
        variables = [
            Port(path.removeprefix("model_weights/"), array.shape, array.dtype.name) for path, array in arrays.items()
        ]
        container = ".keras" if checkpoint.format == formats.KERAS_ARCHIVE else "HDF5"
        words = ["Keras", stored.version, "model" if stored.config else "weights", f"({container})"]
        format_name = _FORMAT_NAMES.get(checkpoint.format, " ".join(filter(None, words)))
        contents = _Contents(format_name, sorted(variables), checkpoint=checkpoint, job=job)
        contents.has_architecture = stored.config is not None
        contents.has_loss = bool(stored.compiled.get("loss"))
        if stored.config:
            try:
                custom = whole_models.custom_objects([import_module(module_of(name), base) for name in job.imports])
                contents.keras_model = whole_models.load_whole(stored, custom, trust=job.trust)
            except OrchestratorError as error:
                contents.problem = str(error)
    return contents


def _add_graph(contents: _Contents, stored: StoredGraph, job: ModelJob) -> None:
    """Adds a graph to the contents, with its signatures, inputs and outputs."""
    contents.graph = stored
    signatures = endpoints.signatures(stored)
    contents.signatures = sorted(signatures)
    has_objects = stored.meta is not None and stored.meta.HasField("object_graph_def")
    if has_objects and contents.format.startswith("SavedModel"):
        contents.format = "SavedModel 2"
    if signatures:
        signature = signatures.get(job.signature) or signatures[contents.signatures[0]]
        # Both are found before either is set, since finding one may fail.
        inputs = _signature_ports(stored, signature.inputs)
        outputs = _signature_ports(stored, signature.outputs)
        contents.inputs = inputs
        contents.outputs = outputs
    else:
        placeholders = endpoints.placeholders(stored.graph.get_operations())
        contents.inputs = [port_of(tensor.name, tensor) for tensor in placeholders]
        candidates, _ = endpoints.output_candidates(stored.graph, [])
        contents.outputs = [port_of(tensor.name, tensor) for tensor in candidates]


def _signature_ports(stored: StoredGraph, side: Any) -> list[Port]:
    """Returns a port for each of a signature's inputs, or for each of its outputs."""
    return [port_of(key, tensor) for key, tensor in endpoints.signature_tensors(stored, side).items()]


def _read_tensorflow_contents(checkpoint: CheckpointCopy, job: ModelJob, base: Path, *, lacks_graph: bool) -> _Contents:
    """Lists the variables of one of TensorFlow's own formats, and adds the graph if one is stored or can be built."""
    has_graph = checkpoint.format in formats.GRAPHS and not lacks_graph
    format_name = _FORMAT_NAMES[checkpoint.format]
    contents = _Contents(format_name, [], has_architecture=has_graph, checkpoint=checkpoint, job=job)
    if checkpoint.format != formats.SAVED_MODEL or any((checkpoint.path / "variables").glob("*.index")):
        with open_variables(checkpoint) as stored:
            contents.variables = sorted(
                Port(key.removesuffix("/.ATTRIBUTES/VARIABLE_VALUE"), tuple(shape), stored.dtypes[key].name)
                for key, shape in stored.shapes.items()
            )
    if has_graph or (job.builder and (job.kind == "graph" or checkpoint.format != formats.OBJECT_CHECKPOINT)):
        try:
            _add_graph(contents, GraphLoader(job, base).graph(checkpoint, job.seed), job)
        except OrchestratorError as error:
            contents.problem = str(error)
    return contents


def read_contents(checkpoint: CheckpointCopy, job: ModelJob, base: Path, *, lacks_graph: bool) -> _Contents:
    """Returns a checkpoint's variables and, where its architecture is known, its inputs and outputs."""
    if checkpoint.format in formats.KERAS_FILES:
        contents = _read_keras_contents(checkpoint, job, base)
    else:
        contents = _read_tensorflow_contents(checkpoint, job, base, lacks_graph=lacks_graph)
    if job.model and contents.graph is None:
        contents.keras_model = load_callable(job.model, base)()
    model = contents.keras_model
    if outlines.is_functional(model):
        contents.inputs = [port_of(tensor.name, tensor) for tensor in model.inputs]
        output_names = getattr(model, "output_names", None) or [model.layers[-1].name]
        contents.outputs = [port_of(name, tensor) for name, tensor in zip(output_names, model.outputs, strict=False)]
    return contents
