"""What is in a checkpoint."""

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

_NAMES = {
    formats.KERAS_SHARDS: "Keras weights in shards",
    formats.KERAS_ORBAX: "Keras (Orbax)",
    formats.OBJECT_CHECKPOINT: "tf.train.Checkpoint",
    formats.SAVER_V1: "Saver V1",
    formats.SAVER_V2: "Saver V2",
    formats.SAVED_MODEL: "SavedModel 1",
}


@dataclass(kw_only=True)
class _Contents(Contents):
    checkpoint: CheckpointCopy
    job: ModelJob
    keras_model: Any = None
    graph: StoredGraph | None = None

    def unclear_ends(self) -> str | None:
        if self.graph is None:
            return super().unclear_ends()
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
            # Freezing inlines the functions in which it hides its nodes.
            safety.require_loadable(self.checkpoint, self.job)
            loaded = tf.saved_model.load(str(self.checkpoint.path))
            name = self.job.signature if self.job.signature in self.signatures else self.signatures[0]
            return outlines.outline_graph(internals.frozen_graph(loaded.signatures[name]))
        if self.graph and self.format != "SavedModel 2":
            return outlines.outline_graph(self.graph.graph)
        return outlines.outline_variables(self.variables)


def _keras_contents(checkpoint: CheckpointCopy, job: ModelJob, base: Path) -> _Contents:
    with open_keras_file(checkpoint) as stored:
        variables = [
            Port(path.removeprefix("model_weights/"), array.shape, array.dtype.name)
            for path, array in (stored.tree.weights if stored.tree else stored.arrays(training=True)).items()
        ]
        container = ".keras" if checkpoint.format == formats.KERAS_ARCHIVE else "HDF5"
        name = " ".join(
            filter(None, ["Keras", stored.version, "model" if stored.config else "weights", f"({container})"])
        )
        contents = _Contents(_NAMES.get(checkpoint.format, name), sorted(variables), checkpoint=checkpoint, job=job)
        contents.has_architecture, contents.has_loss = (stored.config is not None, bool(stored.compiled.get("loss")))
        if stored.config:
            try:
                custom = whole_models.custom_objects([import_module(module_of(name), base) for name in job.imports])
                contents.keras_model = whole_models.load_whole(stored, custom, trust=job.trust)
            except OrchestratorError as error:
                contents.problem = str(error)
    return contents


def _add_graph(contents: _Contents, stored: StoredGraph, job: ModelJob) -> None:
    contents.graph, available = stored, endpoints.signatures(stored)
    contents.signatures = sorted(available)
    if (
        stored.meta is not None
        and stored.meta.HasField("object_graph_def")
        and contents.format.startswith("SavedModel")
    ):
        contents.format = "SavedModel 2"
    if available:
        signature = available.get(job.signature) or available[contents.signatures[0]]
        contents.inputs, contents.outputs = (
            [port_of(key, stored.element(side[key].name, "signature")) for key in sorted(side)]
            for side in (signature.inputs, signature.outputs)
        )
    else:
        contents.inputs = [
            port_of(tensor.name, tensor) for tensor in endpoints.placeholders(stored.graph.get_operations())
        ]
        contents.outputs = [port_of(tensor.name, tensor) for tensor in endpoints.output_candidates(stored.graph, [])[0]]


def read_contents(checkpoint: CheckpointCopy, job: ModelJob, base: Path, *, lacks_graph: bool) -> _Contents:
    has_graph = checkpoint.format in formats.GRAPHS and not lacks_graph
    if checkpoint.format in formats.KERAS_FILES:
        contents = _keras_contents(checkpoint, job, base)
    else:
        contents = _Contents(_NAMES[checkpoint.format], [], has_architecture=has_graph, checkpoint=checkpoint, job=job)
        if checkpoint.format != formats.SAVED_MODEL or any((checkpoint.path / "variables").glob("*.index")):
            with open_variables(checkpoint) as stored:
                names = {key: key.removesuffix("/.ATTRIBUTES/VARIABLE_VALUE") for key in stored.shapes}
                contents.variables = sorted(
                    Port(name, tuple(stored.shapes[key]), stored.dtypes[key].name) for key, name in names.items()
                )
        if has_graph or (job.builder and (job.kind == "graph" or checkpoint.format != formats.OBJECT_CHECKPOINT)):
            try:
                _add_graph(contents, GraphLoader(job, base).graph(checkpoint, job.seed), job)
            except OrchestratorError as error:
                contents.problem = str(error)
    if job.model and contents.graph is None:
        contents.keras_model = load_callable(job.model, base)()
    if outlines.is_functional(model := contents.keras_model):
        contents.inputs = [port_of(tensor.name, tensor) for tensor in model.inputs]
        exits = getattr(model, "output_names", None) or [model.layers[-1].name]
        contents.outputs = [port_of(name, tensor) for name, tensor in zip(exits, model.outputs, strict=False)]
    return contents
