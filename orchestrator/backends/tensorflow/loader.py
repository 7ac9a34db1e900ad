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
    def __init__(self, job: ModelJob, base: Path) -> None:
        self._graph_keys = job
        self._builder = Builder(job, base)
        self._warm: dict[str, Any] = {}

    def _cached(self, key: str, create: Callable[[], Any]) -> Any:
        entry = self._warm.pop(key, None) or create()
        self._warm[key] = entry
        if len(self._warm) > _WARM_ARCHITECTURES:
            del self._warm[next(iter(self._warm))]
        return entry

    def graph(self, checkpoint: CheckpointCopy, seed: int) -> StoredGraph:
        if self._builder and checkpoint.format != formats.SAVED_MODEL:
            key, builder = self._builder.key(checkpoint), self._builder.function_for(checkpoint)
            return self._cached(f"graph {seed} {key}", lambda: StoredGraph.build(builder, self._graph_keys, seed))
        digest = xxhash.xxh3_128_hexdigest(protos.graph_file(checkpoint).read_bytes())
        return self._cached(f"{digest} {seed}", lambda: StoredGraph.read(checkpoint, self._graph_keys, seed))


class TensorFlowLoader(GraphLoader):
    def __init__(self, job: PredictingJob, base: Path) -> None:
        super().__init__(job, base)
        self._job, self._custom = job, whole_models.custom_objects(self._builder.modules)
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
        """Weights that fit say nothing of activations or vocabularies, but a whole-model file does.

        Every checkpoint is compared, since an untrained model gives much the same outputs whatever its layers.
        """
        with open_keras_file(checkpoint) as stored:
            if stored.config is None:
                return
            built.stored_loss = stored.compiled.get("loss")
            if (key := whole_models.architecture_key(stored)) in self._incomparable:
                return
            try:
                theirs, x = self._from_keras_file(stored, sample, lambda *_, **__: None), sample(built)
                outputs = []
                for model in (theirs, built):
                    model.begin(seed)
                    outputs.append(model.all_outputs(model.stage(x)))
            except Exception:  # It is often because the stored model cannot be loaded that a job has `model`.
                self._incomparable.add(key)
                self._warm.pop(key, None)
                return
        is_rough = theirs.has_half_precision or built.has_half_precision
        # Under a softmax of many classes, the outputs' spread is tiny beside their size.
        tolerance, share_of_size = (5e-2, 0.4) if is_rough else (1e-2, 1e-3)
        pairs = [(first, second) for first, second in zip(*outputs, strict=False) if first.dtype.kind == "f"]
        is_same = all(agree(first, second, tolerance, share_of_size) for first, second in pairs)
        if theirs.is_pure and built.is_pure and not is_same:
            raise EvaluationError(
                f"the architecture in the file gives other outputs than {self._job.builder} with "
                "the same weights; remove `model` to use the file's own"
            )

    def _from_keras_file(self, stored: KerasFile, sample: SampleInputs, log: Log) -> CallableModel:
        if stored.config is None:
            raise EvaluationError(NO_ARCHITECTURE)
        job, key = self._job, whole_models.architecture_key(stored)
        if key in self._warm:
            model, restorer = self._cached(key, tuple)
            # Keras 2 converts some old layouts as it loads them, which only a whole load repeats.
            with suppress(DoesNotFit):
                if restorer.restore_keras(stored):
                    model.recompile()
                return model
            del self._warm[key]
        loaded = whole_models.load_whole(stored, self._custom, trust=job.trust)
        if job.wants_loss:
            whole_models.compile_loss(loaded, stored, self._custom, trust=job.trust)
        elif "gradients" in job.summaries:
            with suppress(Exception):  # A diagnostic must not cost a score.
                whole_models.compile_loss(loaded, stored, self._custom, trust=job.trust)
        model = CallableModel(loaded, job, sample, log)
        model.stored_loss = stored.compiled.get("loss")
        model.compile_as_stored = partial(
            whole_models.compile_metrics, loaded, stored.compiled, self._custom, job.trust
        )
        weights = len(loaded.weights)
        model.build(sample)
        restorer = Restorer(loaded, job, check_names=False)
        # Keras itself is strict about the old layout, unless the model has only now got its variables.
        if stored.legacy_group is None or job.weights or len(loaded.weights) != weights or not weights:
            restorer.restore_keras(stored)
        else:
            # It goes by order alone, though, and a layer that was frozen has its weights listed last.
            with suppress(DoesNotFit):
                restorer.restore_keras(stored)
        return self._cached(key, lambda: (model, restorer))[0]

    def _from_graph(self, checkpoint: CheckpointCopy, sample: SampleInputs, seed: int, log: Log) -> Model:
        job, is_saved_model = self._job, checkpoint.format == formats.SAVED_MODEL
        if is_saved_model and job.wants_loss and (checkpoint.path / "keras_metadata.pb").exists():
            safety.require_loadable(checkpoint, job)
            return self._whole(
                whole_models.load_keras_saved_model(checkpoint.path, self._custom, trust=job.trust), sample, log
            )
        stored = self.graph(checkpoint, seed)
        if is_saved_model and stored.meta.HasField("object_graph_def") and not signatures(stored):
            safety.require_loadable(checkpoint, job)
            loaded = tf.saved_model.load(str(checkpoint.path))
            if not callable(loaded):
                raise EvaluationError(
                    "the SavedModel has neither a signature nor a `__call__`; export it with `signatures`"
                )
            return self._whole(loaded, sample, log)
        if stored.model is None:
            stored.model = GraphModel(stored, job)
            if stored.model.ops & set(protos.RANDOM_OPS):
                log("the graph may draw random numbers; if that is dropout, switch it off with `feed`")
        stored.model.restore(checkpoint)
        if switches.may_use_batch_statistics(stored.model.ops):
            is_chosen = any(value is True for value in job.feed.values())
            switches.refuse_batch_statistics(stored.model, sample(stored.model), log, is_chosen=is_chosen)
            if not stored.model.is_pure:
                stored.model.restore(checkpoint)
        return stored.model

    def _whole(self, loaded: Any, sample: SampleInputs, log: Log) -> CallableModel:
        if self._job.weights:
            raise EvaluationError(NO_AVERAGES)
        return CallableModel(loaded, self._job, sample, log)
