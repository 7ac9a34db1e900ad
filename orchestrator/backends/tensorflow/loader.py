"""Turns each checkpoint into a restored model, and keeps models warm while their architecture stays the same."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import tensorflow as tf
import xxhash

from orchestrator.backends.interface import Log, SampleInputs
from orchestrator.backends.keras import layers, whole_models
from orchestrator.backends.keras.files import KerasFile, open_keras_file
from orchestrator.backends.model import Model
from orchestrator.backends.shared import formats
from orchestrator.backends.shared.builder import NO_ARCHITECTURE, Builder
from orchestrator.backends.shared.differences import NO_AVERAGES, DoesNotFit
from orchestrator.backends.tensorflow.graphs import protos, safety, switches
from orchestrator.backends.tensorflow.graphs.endpoints import signatures
from orchestrator.backends.tensorflow.graphs.model import GraphModel
from orchestrator.backends.tensorflow.graphs.sessions import StoredGraph
from orchestrator.backends.tensorflow.objects.model import CallableModel
from orchestrator.backends.tensorflow.objects.restoring import Restorer
from orchestrator.config.jobs import ModelJob, PredictingJob
from orchestrator.core.errors import EvaluationError, JobError
from orchestrator.protocol.messages import CheckpointCopy
from orchestrator.runtime.arrays import agree

_WARM_ARCHITECTURES = 4


class GraphLoader:
    """Reads or builds the graph for each checkpoint, and keeps the last few warm."""

    def __init__(self, job: ModelJob, base: Path) -> None:
        self._model_job = job
        self._builder = Builder(job, base)
        self._warm: dict[str, Any] = {}

    def _cached(self, key: str, create: Callable[[], Any]) -> Any:
        """Returns the warm entry for a key, which is created if need be. Drops the least recently used one."""
        entry = self._warm.pop(key, None) or create()
        self._warm[key] = entry
        if len(self._warm) > _WARM_ARCHITECTURES:
            del self._warm[next(iter(self._warm))]
        return entry

    def graph(self, checkpoint: CheckpointCopy, seed: int) -> StoredGraph:
        """Returns the graph that the job's builder makes, or else the one that is stored with the checkpoint."""
        if self._builder and checkpoint.format != formats.SAVED_MODEL:
            key = self._builder.key(checkpoint)
            builder = self._builder.function_for(checkpoint)
            return self._cached(f"graph {seed} {key}", lambda: StoredGraph.build(builder, self._model_job, seed))
        digest = xxhash.xxh3_128_hexdigest(protos.graph_file(checkpoint).read_bytes())
        return self._cached(f"{digest} {seed}", lambda: StoredGraph.read(checkpoint, self._model_job, seed))


class TensorFlowLoader(GraphLoader):
    """Loads a job's checkpoints as graphs, into the model that the job builds, or as whole Keras models."""

    def __init__(self, job: PredictingJob, base: Path) -> None:
        super().__init__(job, base)
        self._job = job
        self._custom_objects = whole_models.custom_objects(self._builder.modules)
        # The keys of the stored architectures that could not be compared with the job's own model.
        self._incomparable: set[str] = set()

    def load(self, checkpoint: CheckpointCopy, sample: SampleInputs, seed: int, log: Log) -> Model:
        if checkpoint.format in formats.GRAPHS:
            model = self._from_graph(checkpoint, sample, seed, log)
        elif self._builder:
            key = f"built {self._builder.key(checkpoint)}"
            model, restorer = self._cached(key, lambda: self._build(checkpoint, sample, log))
            if restorer.restore(checkpoint):
                model.recompile()
            layers.require_vocabularies(model.object)
            if checkpoint.format in formats.KERAS_FILES and ".weights." not in checkpoint.path.name:
                self._compare_with_stored(model, checkpoint, sample, seed)
        elif checkpoint.format in formats.KERAS_FILES:
            with open_keras_file(checkpoint) as stored:
                model = self._from_keras_file(stored, sample, log)
        else:
            raise EvaluationError(NO_ARCHITECTURE)
        if isinstance(model, CallableModel):
            model.log = log
        model.begin(seed)
        return model

    def _build(self, checkpoint: CheckpointCopy, sample: SampleInputs, log: Log) -> tuple[CallableModel, Restorer]:
        """Calls the job's builder, and returns the model with the restorer for its weights."""
        built = self._builder.call(checkpoint)
        if not callable(built):
            raise JobError(f"{self._job.builder} returned {built!r:.60}; it must return the model")
        model = CallableModel(built, self._job, sample, log)
        model.build(sample)
        if lookups := [layer.name for layer in layers.all_layers(built) if hasattr(layer, "get_vocabulary")]:
            log(f"Keras 3 stores no vocabulary beside weights alone, so that of {lookups[0]} must be the trainer's")
        return model, Restorer(built, self._job)

    def _compare_with_stored(
        self, built: CallableModel, checkpoint: CheckpointCopy, sample: SampleInputs, seed: int
    ) -> None:
        """Raises EvaluationError if the job's model gives other outputs than the model in the file.

        Weights that fit say nothing of activations or vocabularies, but a whole-model file does. Every checkpoint is
        compared, since an untrained model gives much the same outputs whatever its layers.
        """
        with open_keras_file(checkpoint) as stored:
            if stored.config is None:
                return
            built.stored_loss = stored.compiled.get("loss")
            key = whole_models.architecture_key(stored)
            if key in self._incomparable:
                return
            try:
                from_file = self._from_keras_file(stored, sample, lambda *_, **__: None)
                x = sample(built)
                outputs = []
                for model in (from_file, built):
                    model.begin(seed)
                    outputs.append(model.all_outputs(model.stage(x)))
            except Exception:  # It is often because the stored model cannot be loaded that a job has `model`.
                self._incomparable.add(key)
                self._warm.pop(key, None)
                return
        is_rough = from_file.has_half_precision or built.has_half_precision
        # Under a softmax of many classes, the outputs' spread is tiny beside their size.
        tolerance, share_of_size = (5e-2, 0.4) if is_rough else (1e-2, 1e-3)
        is_same = all(
            # Rounding may tip a whole number, such as a class, so only the shapes of those must match.
            agree(first, second, tolerance, share_of_size) if first.dtype.kind == "f" else first.shape == second.shape
            for first, second in zip(*outputs, strict=False)
        )
        if from_file.is_pure and built.is_pure and not is_same:
            raise EvaluationError(
                f"the architecture in the file gives other outputs than {self._job.builder} with "
                "the same weights; remove `model` to use the file's own"
            )

    def _from_keras_file(self, stored: KerasFile, sample: SampleInputs, log: Log) -> CallableModel:
        """Returns the model that a Keras file stores. A warm one of the same architecture only gets new weights."""
        if stored.config is None:
            raise EvaluationError(NO_ARCHITECTURE)
        key = whole_models.architecture_key(stored)
        if key in self._warm:
            model, restorer = self._cached(key, tuple)  # This marks it as the most recently used.
            # Keras 2 converts some old layouts as it loads them, which only a whole load repeats.
            with suppress(DoesNotFit):
                if restorer.restore_keras(stored):
                    model.recompile()
                return model
            del self._warm[key]
        model, restorer = self._load_whole_model(stored, sample, log)
        self._cached(key, lambda: (model, restorer))
        return model

    def _load_whole_model(self, stored: KerasFile, sample: SampleInputs, log: Log) -> tuple[CallableModel, Restorer]:
        """Loads a Keras file's architecture and weights, and returns the model with a restorer for later files."""
        job = self._job
        loaded = whole_models.load_whole(stored, self._custom_objects, trust=job.trust)
        if job.wants_loss:
            whole_models.compile_loss(loaded, stored, self._custom_objects, trust=job.trust)
        elif "gradients" in job.summaries:
            with suppress(Exception):  # A diagnostic must not cost a score.
                whole_models.compile_loss(loaded, stored, self._custom_objects, trust=job.trust)
        model = CallableModel(loaded, job, sample, log)
        model.stored_loss = stored.compiled.get("loss")
        model.compile_as_stored = partial(
            whole_models.compile_metrics, loaded, stored.compiled, self._custom_objects, job.trust
        )
        weight_count = len(loaded.weights)
        model.build(sample)
        restorer = Restorer(loaded, job, check_names=False)
        # Keras itself is strict about the old layout, unless the model got its variables only from `build`.
        if stored.legacy_group is None or job.weights or len(loaded.weights) != weight_count or not weight_count:
            restorer.restore_keras(stored)
        else:
            # Keras matches by order alone, though, and a layer that was frozen has its weights listed last.
            with suppress(DoesNotFit):
                restorer.restore_keras(stored)
        return model, restorer

    def _from_graph(self, checkpoint: CheckpointCopy, sample: SampleInputs, seed: int, log: Log) -> Model:
        """Returns the model of a Saver checkpoint or a SavedModel.

        It runs in a session, unless it is a SavedModel that has no signature or whose Keras loss the job wants.
        """
        job = self._job
        is_saved_model = checkpoint.format == formats.SAVED_MODEL
        if is_saved_model and job.wants_loss and (checkpoint.path / "keras_metadata.pb").exists():
            safety.require_loadable(checkpoint, job)
            loaded = whole_models.load_keras_saved_model(checkpoint.path, self._custom_objects, trust=job.trust)
            return self._wrap_saved_model(loaded, sample, log)
        stored = self.graph(checkpoint, seed)
        if is_saved_model and stored.meta.HasField("object_graph_def") and not signatures(stored):
            safety.require_loadable(checkpoint, job)
            loaded = tf.saved_model.load(str(checkpoint.path))
            if not callable(loaded):
                raise EvaluationError(
                    "the SavedModel has neither a signature nor a `__call__`; export it with `signatures`"
                )
            return self._wrap_saved_model(loaded, sample, log)
        return self._restore_in_session(stored, checkpoint, sample, log)

    def _restore_in_session(
        self, stored: StoredGraph, checkpoint: CheckpointCopy, sample: SampleInputs, log: Log
    ) -> Model:
        """Restores the checkpoint into the graph's model, and checks that the graph is not in training mode."""
        job = self._job
        if stored.model is None:
            stored.model = GraphModel(stored, job)
            if stored.model.ops & set(protos.RANDOM_OPS):
                log("the graph may draw random numbers; if that is dropout, switch it off with `feed`")
        stored.model.restore(checkpoint)
        if switches.may_use_batch_statistics(stored.model.ops):
            is_chosen = any(value is True for value in job.feed.values())
            switches.refuse_batch_statistics(stored.model, sample(stored.model), log, is_chosen=is_chosen)
            if not stored.model.is_pure:  # The check may have changed its state.
                stored.model.restore(checkpoint)
        return stored.model

    def _wrap_saved_model(self, loaded: Any, sample: SampleInputs, log: Log) -> CallableModel:
        """Wraps a SavedModel that was loaded as objects. Raises EvaluationError if the job wants averages."""
        if self._job.weights:
            raise EvaluationError(NO_AVERAGES)
        return CallableModel(loaded, self._job, sample, log)
