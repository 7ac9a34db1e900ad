"""The back end for Keras models whose layers need Keras to run on PyTorch or JAX. They run eagerly."""

import sys
from collections.abc import Callable, Iterable
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np

from orchestrator.backends.interface import Backend, Log, ModelLoader, Restorer, SampleInputs
from orchestrator.backends.keras import averaging, evaluate, internals, layers, whole_models
from orchestrator.backends.keras.files import KerasFile, open_keras_file
from orchestrator.backends.keras.loss_hints import hint_of, loss_for
from orchestrator.backends.keras.recurrence import Step, recurrence_of, rows_of_state, stateful_layers
from orchestrator.backends.keras.weights import KerasWeights
from orchestrator.backends.model import Ending, LossHint, Model, Output, OwnFigure, Prediction, Recurrence, digest_of
from orchestrator.backends.shared import formats
from orchestrator.backends.shared.builder import NO_ARCHITECTURE, Builder
from orchestrator.backends.shared.inputs import Port, arrange, fit, port_of
from orchestrator.backends.shared.outputs import flat, index_of, outputs_in
from orchestrator.backends.shared.probe import Probe, WeightsProbe
from orchestrator.config.jobs import EpisodesJob, PredictingJob, RestoringJob
from orchestrator.core.errors import EvaluationError
from orchestrator.protocol.messages import CheckpointCopy
from orchestrator.runtime.arrays import dense, mapped
from orchestrator.runtime.attempt import Attempt

_ENDINGS: dict[str, Ending] = {
    "softmax": "softmax",
    "sigmoid": "sigmoid",
    "log_softmax": "logarithm",
    "linear": "linear",
}


def _without_gradients() -> Any:
    return sys.modules["torch"].no_grad() if keras.backend.backend() == "torch" else nullcontext()


def _as_array(tensor: Any) -> np.ndarray:
    is_half = "float16" in keras.backend.standardize_dtype(tensor.dtype)
    return keras.ops.convert_to_numpy(keras.ops.cast(tensor, "float32") if is_half else tensor)


def _as_tensor(array: Any) -> Any:
    array = dense(array)
    return keras.ops.convert_to_tensor(array.astype("float32") if array.dtype == np.float64 else array)


def _arrays_of(model: Any) -> list[tuple[str, np.ndarray, bool]]:
    """Returns each weight's path and value, and whether it is trainable."""
    return [(weight.path, _as_array(weight.value), weight.trainable) for weight in model.weights]


def _restore(model: Any, stored: KerasFile, job: RestoringJob, *, check_names: bool = True) -> None:
    """Restores the weights, and then lets the layers that derive state from their weights update it."""
    KerasWeights(model, ema=job.weights == "ema", check_names=check_names).restore(stored)
    for layer in filter(layers.has_own_finaliser, layers.all_layers(model)):
        layer.finalize_state()


class _KerasModel(Model):
    """A Keras model that is called eagerly, on PyTorch or JAX."""

    def __init__(self, model: Any, job: PredictingJob, stored_loss: Any) -> None:
        super().__init__([], [])
        self.object = model
        self._job = job
        self._stored_loss = stored_loss
        self._structure: Any = None
        self.compile_as_stored: Callable[[], None] | None = None
        # A subclassed model declares neither inputs nor outputs.
        with suppress(AttributeError, ValueError):
            self._structure = model.inputs[0] if len(model.inputs) == 1 else model.input
            tensors = keras.tree.flatten(self._structure)
            names = sorted(self._structure) if isinstance(self._structure, dict) else [each.name for each in tensors]
            self.inputs: list[Port] = list(map(port_of, names, tensors))
            self.outputs = outputs_in(model.output, self._layer_names)

    @property
    def _layer_names(self) -> list[str]:
        return list(getattr(self.object, "output_names", None) or ())

    @property
    def _wanted_keys(self) -> list[str]:
        """The keys of the outputs that the job needs. It needs none if it wants only the loss."""
        return list(self._job.scored_outputs) if self._job.wants_outputs else []

    def stage(self, x: Any) -> list[Any]:
        if not self.inputs:
            return [mapped(_as_tensor, x)]
        arrays = arrange(x, self.inputs, self._job.inputs, ordered=self.has_ordered_inputs)
        tensors = [_as_tensor(fit(array, port)) for array, port in zip(arrays, self.inputs, strict=True)]
        return [keras.tree.pack_sequence_as(self._structure, tensors)]

    def _index(self, key: str) -> int:
        return index_of(key or self._job.output, self.outputs, "metrics" if key else "output")

    def scored(self, key: str) -> Output:
        return self.outputs[self._index(key)]

    def call(self, staged: list[Any]) -> Any:
        """Calls the model in inference mode, fills in `outputs`, and returns what the model returned."""
        with _without_gradients():
            returned = self.object(staged[0], training=False)
        self.outputs = outputs_in(returned, self._layer_names)
        return returned

    def call_flat(self, tensors: list[Any]) -> Any:
        return self.call([keras.tree.pack_sequence_as(self._structure, tensors)])

    @property
    def has_ordered_inputs(self) -> bool:
        return not isinstance(self._structure, dict)

    def recurrence(self, observations: Any) -> Recurrence | None:
        if not self.inputs or not isinstance(self._job, EpisodesJob):
            return None
        return recurrence_of(self, self._job, observations)

    def on_arrays(self, function: Step) -> Step:
        return lambda arrays: list(map(_as_array, function(list(map(_as_tensor, arrays)))))

    def reset_state(self) -> None:
        for layer in stateful_layers(self.object):
            layer.reset_states()

    @property
    def rows_of_state(self) -> int:
        return rows_of_state(self.object)

    @property
    def remembers_inputs(self) -> bool:
        return bool(stateful_layers(self.object))

    def _prediction(self, returned: Any) -> Prediction:
        chosen = {key: flat(returned)[self._index(key)] for key in self._wanted_keys}
        masks = {}
        for key, tensor in chosen.items():
            mask = internals.mask_of(tensor)
            if mask is not None:
                masks[key] = mask
        return Prediction(mapped(_as_array, chosen), mapped(_as_array, masks))

    def run(self, staged: list[Any]) -> Prediction:
        return self._prediction(self.call(staged))

    def stage_targets(self, staged: list[Any], y: Any, weights: Any) -> Any:
        if not internals.is_compiled(self.object):
            raise self._no_loss()
        if any(self._job.outputs_with_loss) or any(getattr(self._job, key) for key in ("classes", "ignore_label")):
            raise EvaluationError(
                f"on {keras.backend.backend()}, `loss` is the model's total on the labels as they are; "
                "use `cross_entropy` or `mse`"
            )
        return mapped(_as_tensor, (y, weights))

    def run_with_loss(self, staged: list[Any], targets: Any) -> Prediction:
        returned = self.call(staged)
        y, weights = targets
        prediction = self._prediction(returned)
        prediction.losses[""] = float(internals.inference_loss(self.object, staged[0], y, returned, weights))
        return prediction

    def ending(self, key: str) -> Ending:
        with suppress(AttributeError, ValueError, LookupError):
            output = flat(self.object.outputs)[self.scored(key).position or 0]
            last_layer = internals.producer_of(output)
            return _ENDINGS.get(last_layer.activation.__name__)
        return None

    def loss_hint(self, output: Output) -> LossHint:
        losses = getattr(self.object, "loss", None) or self._stored_loss
        return hint_of(loss_for(losses, output))

    def own_figures(self, x: Any, y: Any, weights: Any) -> dict[tuple[str, str], OwnFigure]:
        if self.compile_as_stored and self._stored_loss:
            self.compile_as_stored()
        if not internals.is_compiled(self.object):
            return {}
        staged = self.stage(x)
        batch = staged[0], *self.stage_targets(staged, y, weights)
        scored = {key: self.scored(key) for key in self._wanted_keys}
        return evaluate.own_figures(self.object, scored or {"": Output(())}, self.outputs, batch)

    def begin(self, seed: int) -> None:
        keras.utils.set_random_seed(seed)

    def weights_digest(self) -> str | None:
        return digest_of(array for _, array, _ in _arrays_of(self.object))


class _Loader:
    """Builds a new model for each checkpoint, from the job's `model` or else from the stored architecture."""

    def __init__(self, job: PredictingJob, base: Path) -> None:
        self._job = job
        self._builder = Builder(job, base)
        self._custom = whole_models.custom_objects(self._builder.modules)

    def _build(self, checkpoint: CheckpointCopy, stored: KerasFile) -> Any:
        if self._builder:
            return self._builder.build(checkpoint, keras.Layer, "a Keras model")
        if stored.config is None:
            raise EvaluationError(NO_ARCHITECTURE)
        loaded = whole_models.load_whole(stored, self._custom, trust=self._job.trust)
        if self._job.wants_loss:
            whole_models.compile_loss(loaded, stored, self._custom, trust=self._job.trust)
        return loaded

    def load(self, checkpoint: CheckpointCopy, sample: SampleInputs, seed: int, log: Log) -> Model:
        if checkpoint.format not in formats.KERAS_FILES:
            raise EvaluationError(f"Keras on {keras.backend.backend()} cannot read a {checkpoint.format} checkpoint")
        with open_keras_file(checkpoint) as stored:
            model = _KerasModel(self._build(checkpoint, stored), self._job, stored.compiled.get("loss"))
            if not model.inputs:
                model.call(model.stage(sample(None)))  # It has no variables until it has run.
            _restore(model.object, stored, self._job, check_names=bool(self._builder))
            if not self._builder:
                model.compile_as_stored = partial(
                    whole_models.compile_metrics, model.object, stored.compiled, self._custom, self._job.trust
                )
        return model


class _Keras(Backend):
    """The back end for Keras's files, when Keras runs on PyTorch or JAX."""

    def loader(self, job: PredictingJob, base: Path) -> ModelLoader:
        return _Loader(job, base)

    def restorer(self, target: Any, job: RestoringJob) -> Restorer:
        def restore(checkpoint: CheckpointCopy, _seed: int) -> str | None:
            with open_keras_file(checkpoint) as stored:
                _restore(target, stored, job)
            return digest_of(array for _, array, _ in _arrays_of(target))

        return restore

    def average(self, target: CheckpointCopy, others: Iterable[CheckpointCopy], *, trust: bool) -> None:
        averaging.average(target, others)

    def probe(self, attempt: Attempt) -> Probe:
        model = attempt.model.object if isinstance(attempt.model, _KerasModel) else attempt.model
        return WeightsProbe(_arrays_of(model))


BACKEND = _Keras()
