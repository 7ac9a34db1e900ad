"""A model that is a Python object: Keras 3, Keras 2, a `tf.Module`, or a SavedModel's own `__call__`."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from orchestrator.config.schema import Job
from orchestrator.errors import EvaluationError
from orchestrator.models import keras_loss, layers, protos
from orchestrator.models.base import Ending, Model, Port, Prediction, arrange, choose, in_fixed_batches, port_of
from orchestrator.models.compiling import Compiled


def _declared_inputs(model: Any) -> tuple[Any, list[Port]] | None:
    with suppress(AttributeError, ValueError, TypeError):
        if layers.family(model) and model.inputs:
            structure = model.inputs[0] if len(model.inputs) == 1 else model.inputs
            with suppress(AttributeError, ValueError):
                structure = model.input
            tensors = tf.nest.flatten(structure)
            names = sorted(structure) if isinstance(structure, dict) else [tensor.name for tensor in tensors]
            return structure, [port_of(name, tensor) for name, tensor in zip(names, tensors, strict=True)]
    return None


def _inputs_like(x: Any, renames: list[str] | dict[str, str]) -> tuple[Any, list[Port]]:
    if isinstance(x, dict):
        x = {renames.get(key, key) if isinstance(renames, dict) else key: value for key, value in x.items()}
    arrays = tf.nest.flatten(x)
    names = sorted(x) if isinstance(x, dict) else [f"input_{index}" for index in range(len(arrays))]
    types = [
        "string" if a.dtype.kind in "OSU" else "float32" if a.dtype == np.float64 else a.dtype.name for a in arrays
    ]
    structure = dict.fromkeys(x, 0) if isinstance(x, dict) else (0,) * len(x) if isinstance(x, tuple) else 0
    return structure, [Port(name, None, dtype) for name, dtype in zip(names, types, strict=True)]


def _inference_options(model: Any) -> dict[str, bool]:
    if layers.family(model):
        return {"training": False}
    with suppress(TypeError, ValueError):
        parameters = inspect.signature(model.__call__).parameters
        return {name: False for name in ("training", "is_training", "train") if name in parameters}
    return {}


class CallableModel(Model):
    def __init__(self, model: Any, job: Job, sample: Any, log: Callable[[str], None]) -> None:
        if not callable(model):
            raise EvaluationError(f"the model is a {type(model).__name__}, which cannot be called")
        self.object, self._job, self.log = model, job, log
        self._structure, self.inputs = _declared_inputs(model) or _inputs_like(sample, job.inputs)
        self._options = _inference_options(model)
        self.loss_config: Any = getattr(model, "loss", None)
        self._output_shapes: dict[tuple, Any] = {}
        self._fixed_batch = self.inputs[0].shape[0] if self.inputs[0].shape else None
        self._target_layout: Any = None
        self._want_outputs, self._was_padded = True, False
        self.recompile()

    def build(self, sample: Any) -> None:
        """A model that is not built passes every check, and then runs on random weights."""
        if not _declared_inputs(self.object) and sample is not None:
            self.call(self.stage(tf.nest.map_structure(lambda array: array[:2], sample)))
        self.recompile()

    def recompile(self) -> None:
        every = layers.all_layers(self.object)
        is_stock = bool(layers.family(self.object)) and all(
            type(x).__module__.startswith(("keras.", "tf_keras.")) for x in every
        )
        options: dict[str, Any] = {
            "autograph": not is_stock,
            "xla": bool(self._job.xla),
            "log": lambda text: self.log(text),
        }
        self._forward = Compiled(lambda *tensors: self.select(self.call(list(tensors))), **options)
        self._with_loss = Compiled(self._forward_with_loss, **options)
        self._in_use = self._forward
        self._seeds = [g.state for x in every if layers.family(x) is keras for g in x._seed_generators]
        self._stateful = [
            x
            for x in every
            if getattr(x, "stateful", False) and hasattr(x, "reset_states") and not hasattr(x, "layers")
        ]

    def begin(self, seed: int) -> None:
        """Makes a model that samples, or that keeps state, start each evaluation alike."""
        for index, state in enumerate(self._seeds):
            state.assign(np.array([(seed + index * 7919) % 2**31, 0], state.dtype))
        if self._in_use.first is None or self._in_use.ops & set(protos.RANDOM_OPS):
            tf.random.set_seed(seed)
        self.reset_state()

    def _refuse_odd_batch(self, is_odd: bool) -> None:
        if is_odd and self._stateful:
            raise EvaluationError(
                f"the model keeps state for batches of {self._fixed_batch}; "
                f"set batch_size = {self._fixed_batch}, with `max_examples` a multiple of it"
            )

    def reset_state(self) -> None:
        self._was_padded = False
        for layer in self._stateful:
            layer.reset_states()

    @property
    def remembers_inputs(self) -> bool:
        return bool(self._stateful)

    @property
    def is_pure(self) -> bool:
        return self._in_use.is_pure

    def stage(self, x: Any) -> list[Any]:
        names = self._job.inputs if self.inputs[0].shape is not None or isinstance(x, dict) else []
        return [
            tf.convert_to_tensor(array)
            for array in arrange(x, self.inputs, names, ordered=not isinstance(self._structure, dict))
        ]

    def packed(self, tensors: list[Any]) -> Any:
        return tf.nest.pack_sequence_as(self._structure, tensors)

    def call(self, tensors: list[Any]) -> Any:
        return self.object(self.packed(tensors), **self._options)

    def _by_name(self, outputs: Any) -> dict[str, Any]:
        if isinstance(outputs, dict):
            return dict(outputs)
        flat, names = (
            list(outputs) if isinstance(outputs, list | tuple) else [outputs],
            getattr(self.object, "output_names", None),
        )
        return dict(zip(names if names and len(names) == len(flat) else map(str, range(len(flat))), flat, strict=True))

    def select(self, outputs: Any) -> Any:
        named, wanted = self._by_name(outputs), self._job.output
        if wanted is not None and wanted.isdecimal() and wanted not in named and int(wanted) < len(named):
            wanted = list(named)[int(wanted)]
        chosen = named[choose("output", wanted, list(named), "output")]
        if not tf.is_tensor(chosen):
            raise EvaluationError(f"the model's output is a {type(chosen).__name__}, not a tensor")
        return tf.cast(chosen, "float32") if chosen.dtype in (tf.float16, tf.bfloat16) else chosen

    def predict(self, staged: list[Any]) -> np.ndarray:
        self._in_use = self._forward
        if self._fixed_batch and self._fixed_batch != len(staged[0]):
            # Padding moves a stateful layer on, so only the last batch may need any.
            self._refuse_odd_batch(self._was_padded)
            self._was_padded = False
            try:
                return in_fixed_batches(
                    lambda arrays: self.predict([tf.constant(a) for a in arrays]), staged, self._fixed_batch
                )
            finally:
                self._was_padded = len(staged[0]) % self._fixed_batch != 0
        return self._forward(staged).numpy()

    def stage_targets(self, staged: list[Any], y: Any, weights: np.ndarray | None) -> Any:
        if not keras_loss.has_loss(self.object):
            raise self._no_loss()
        if isinstance(y, np.ndarray) and not keras_loss.has_own_test_step(self.object):
            key = tuple(tuple(tensor.shape[1:]) for tensor in staged)
            if key not in self._output_shapes:
                self._output_shapes[key] = self.call([tensor[: self._fixed_batch or 1] for tensor in staged])
                self.begin(self._job.seed)
            if len(outputs := tf.nest.flatten(self._output_shapes[key])) > 1:
                raise EvaluationError("the model's loss covers several outputs, so the data must give labels for each")
            y = keras_loss.fit_labels(self.object, y, (len(y), *outputs[0].shape[1:]))

        def as_tensor(array: np.ndarray | None) -> Any:
            return (
                array
                if array is None
                else tf.convert_to_tensor(array.astype("float32") if array.dtype == np.float64 else array)
            )

        return tf.nest.map_structure(as_tensor, (y, weights))

    def _forward_with_loss(self, *tensors: Any) -> Any:
        inputs, given = list(tensors[: len(self.inputs)]), iter(tensors[len(self.inputs) :])
        y, weights = tf.nest.map_structure(lambda present: next(given) if present else None, self._target_layout)
        outputs = self.call(inputs)
        total = keras_loss.total_loss(self.object, self.packed(inputs), y, outputs, weights)
        each = keras_loss.example_losses(self.object, y, outputs, weights, total)
        return self.select(outputs) if self._want_outputs else None, total, each

    def predict_with_loss(self, staged: list[Any], targets: Any, *, want_outputs: bool) -> Prediction:
        y, weights = targets
        self._refuse_odd_batch(self._fixed_batch not in (None, len(staged[0])))
        if keras_loss.has_own_test_step(self.object):
            return self._by_test_step(staged, y, weights, want_outputs)
        layout = tf.nest.map_structure(lambda tensor: tensor is not None, targets)
        if self._target_layout not in (None, layout):
            self.recompile()
        self._target_layout, self._want_outputs, self._in_use = layout, want_outputs, self._with_loss
        outputs, total, each = self._with_loss([*staged, *(t for t in tf.nest.flatten(targets) if t is not None)])
        return Prediction(
            outputs if outputs is None else outputs.numpy(), float(total), each if each is None else each.numpy()
        )

    def _by_test_step(self, staged: list[Any], y: Any, weights: Any, want_outputs: bool) -> Prediction:
        outputs = self.predict(staged) if want_outputs else None
        self._in_use = self._with_loss  # Never traced here, so batches run one at a time.
        self.object.reset_metrics()
        x = self.packed(staged)
        logs = self.object.test_step(x if y is None else (x, y) if weights is None else (x, y, weights))
        if "loss" not in logs:
            raise EvaluationError(f"the model's test_step reports no `loss`, only {', '.join(logs)}")
        return Prediction(outputs, float(logs["loss"]))

    def labels_for_output(self, y: Any) -> Any:
        """Of labels for several outputs, those for the one that is scored."""
        names, wanted = list(getattr(self.object, "output_names", None) or ()), self._job.output or ""
        if isinstance(y, dict) and wanted not in y and wanted.isdecimal() and int(wanted) < len(names):
            wanted = names[int(wanted)]
        if isinstance(y, dict) and wanted in y:
            return y[wanted]
        if isinstance(y, tuple) and (wanted in names or wanted.isdecimal()):
            return y[names.index(wanted) if wanted in names else int(wanted)]
        return super().labels_for_output(y)

    def _find_ending(self) -> Ending:
        trace = self._in_use.first or self._forward.first
        return trace and protos.ending(trace.graph.as_graph_def(), trace.outputs[0].name)

    def loss_takes_logits(self) -> bool | None:
        is_several = isinstance(self.loss_config, list | tuple) or (
            isinstance(self.loss_config, dict) and "class_name" not in self.loss_config
        )
        return None if is_several or not self.loss_config else keras_loss.takes_logits(self.loss_config)
