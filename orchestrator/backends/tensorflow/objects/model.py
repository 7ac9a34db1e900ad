"""A model that is a Python object: Keras 3, Keras 2, a `tf.Module`, or a SavedModel's own `__call__`."""

import inspect
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from orchestrator.backends.interface import SampleInputs
from orchestrator.backends.keras import evaluate, internals, layers
from orchestrator.backends.keras.loss_hints import hint_of, loss_for
from orchestrator.backends.model import (
    Ending,
    LossHint,
    Model,
    Output,
    OwnFigure,
    Padding,
    Prediction,
    in_fixed_batches,
)
from orchestrator.backends.shared import onednn
from orchestrator.backends.shared.inputs import Port, WrongShape, arrange, fit, layout_of, port_of
from orchestrator.backends.shared.outputs import flat, index_of, outputs_in
from orchestrator.backends.tensorflow.graphs import protos
from orchestrator.backends.tensorflow.graphs.endings import ending_of
from orchestrator.backends.tensorflow.objects import keras_loss
from orchestrator.backends.tensorflow.objects.compiling import Compiled, call_users_code
from orchestrator.backends.tensorflow.objects.keras_targets import Targets, make_targets
from orchestrator.backends.tensorflow.randomness import generators_in, reset_generators, reset_global_generators
from orchestrator.backends.tensorflow.tensors import (
    as_tensor,
    dense_with_mask,
    digest_of_weights,
    example_shape,
    first_rows,
)
from orchestrator.config.jobs import PredictingJob
from orchestrator.core.errors import EvaluationError, OrchestratorError, describe, short_list
from orchestrator.runtime.arrays import is_text, leaves, sliced

_SCALING_LAYERS = ("Rescaling", "Normalization", "Embedding", "Lambda", "TrueDivide")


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
    arrays = leaves(x)
    names = sorted(x) if isinstance(x, dict) else [f"input_{index}" for index in range(len(arrays))]
    types = ["string" if is_text(a) else "float32" if a.dtype == np.float64 else a.dtype.name for a in arrays]
    structure = dict.fromkeys(x, 0) if isinstance(x, dict) else (0,) * len(x) if isinstance(x, tuple) else 0
    return structure, [Port(name, None, dtype) for name, dtype in zip(names, types, strict=True)]


def _inference_options(model: Any) -> dict[str, bool]:
    if layers.family(model):
        return {"training": False}
    with suppress(TypeError, ValueError):
        parameters = inspect.signature(model.__call__).parameters
        return {name: False for name in ("training", "is_training", "train") if name in parameters}
    return {}


def _as_arrays(tensors: dict[str, Any]) -> dict[str, np.ndarray]:
    return {key: tensor.numpy() for key, tensor in tensors.items()}


class CallableModel(Model):
    def __init__(self, model: Any, job: PredictingJob, sample: SampleInputs, log: Callable[[str], None]) -> None:
        if not callable(model):
            raise EvaluationError(f"the model is a {type(model).__name__}, which cannot be called")
        self.object, self._job, self.log = model, job, log
        self._structure, inputs = _declared_inputs(model) or _inputs_like(sample(None), job.inputs)
        super().__init__(inputs, [])
        self._options = _inference_options(model)
        self.has_own_step = bool(layers.family(model)) and keras_loss.has_own_test_step(model)
        # What the checkpoint says of how the model was compiled.
        self.stored_loss: Any = None
        self.compile_as_stored: Callable[[], None] | None = None
        with suppress(AttributeError, ValueError, TypeError):
            self.outputs = outputs_in(model.output, self._layer_names)
        self._fixed_batch = self.inputs[0].shape[0] if self.inputs[0].shape else None
        # From one eager call: the shapes of its outputs, and of its inputs' examples.
        self._output_shapes: list[tuple] | None = None
        self._probed_shapes: list[tuple] = []
        self._has_tried_as_given, self._was_padded, self._seed = False, False, job.seed
        self._lock = threading.RLock()
        self.recompile()

    @property
    def _layer_names(self) -> list[str]:
        return list(getattr(self.object, "output_names", None) or ())

    def build(self, sample: SampleInputs) -> None:
        """A model that is not built passes every check, and then runs on random weights."""
        if not _declared_inputs(self.object):
            try:
                self.call(self.stage(sliced(sample(None), slice(2))))
            except OrchestratorError:
                raise
            except Exception as error:
                layers.require_vocabularies(self.object)
                raise EvaluationError(
                    f"the model declares no inputs, and fails on the data's, which are {short_list(self.inputs)}; "
                    f"if it takes a dict, list the keys in `inputs`: {describe(error, 300)}"
                ) from error
        self.recompile()

    def recompile(self) -> None:
        every = layers.all_layers(self.object)
        self._is_stock = bool(layers.family(self.object)) and all(
            type(layer).__module__.startswith(("keras.", "tf_keras.")) for layer in every
        )
        self._in_use = self._forward = self._compiled(lambda *tensors: self._select(self.call(list(tensors))))
        self._with_loss: dict[str, Compiled] = {}
        self._every_output = self._compiled(self._flat_outputs)
        self._generators = generators_in(self.object)
        self._stateful = [
            layer
            for layer in every
            if getattr(layer, "stateful", False) and hasattr(layer, "reset_states") and not hasattr(layer, "layers")
        ]

    def _compiled(self, function: Callable[..., Any]) -> Compiled:
        return Compiled(
            function,
            self._lock,
            inputs=len(self.inputs),
            xla=self._job.wants_xla,
            is_plain=lambda: self.is_plain,
            log=lambda text: self.log(text),
        )

    def _invoke(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        return function(*arguments, **options) if self._is_stock else call_users_code(function, *arguments, **options)

    def begin(self, seed: int) -> None:
        if seed != self._seed and self._in_use.ops & set(protos.RANDOM_OPS):
            self.recompile()  # A trace holds the seed that it was made with.
        self._seed = seed
        for compiled in (self._forward, self._every_output, *self._with_loss.values()):
            compiled.begin()
        if not self.is_pure:
            reset_generators(self._generators, seed)
            reset_global_generators(seed)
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
        return self._in_use.is_pure and not (self._job.wants_loss and keras_loss.has_own_test_step(self.object))

    @property
    def ops(self) -> set[str]:
        return self._in_use.ops

    @property
    def padding(self) -> Padding:
        if layers.family(self.object):
            masking = (
                each
                for each in layers.all_layers(self.object)
                if getattr(each, "mask_zero", False) or hasattr(each, "mask_value")
            )
            return Padding(frozenset(getattr(each, "mask_value", 0) for each in masking), is_mask_known=True)
        trace = self._in_use.first
        return Padding(protos.compared_values(trace.graph.as_graph_def()) if "NotEqual" in self.ops else frozenset())

    @property
    def scales_its_inputs(self) -> bool:
        return any(type(layer).__name__ in _SCALING_LAYERS for layer in layers.all_layers(self.object))

    @property
    def has_half_precision(self) -> bool:
        return any("16" in str(layer.compute_dtype) for layer in layers.all_layers(self.object))

    def stage(self, x: Any) -> list[Any]:
        names = self._job.inputs if self.inputs[0].shape is not None or isinstance(x, dict) else []
        arrays = arrange(x, self.inputs, names, ordered=not isinstance(self._structure, dict))
        if any(layout_of(array) != "dense" for array in arrays) and not self._has_tried_as_given:
            self._has_tried_as_given = True
            self._take_layouts(arrays)
        try:
            return self._tensors(arrays, self.inputs)
        except WrongShape:
            if not self._take_other_lengths(arrays):
                raise
            return self._tensors(arrays, self.inputs)

    @staticmethod
    def _tensors(arrays: list[Any], ports: list[Port]) -> list[Any]:
        return [as_tensor(fit(array, port)) for array, port in zip(arrays, ports, strict=True)]

    def _switch_to(self, ports: list[Port], arrays: list[Any]) -> bool:
        """Takes these as the model's inputs if it runs with them."""
        try:
            self.call(self._tensors([array[:2] for array in arrays], ports))
        except Exception:
            return False
        self.inputs = ports
        return True

    def _take_layouts(self, arrays: list[Any]) -> None:
        """A model need not declare that it takes ragged or sparse input. Declared dense, sparse loses nothing."""
        ports = [
            port._replace(layout=layout_of(array))
            if port.layout == "dense"
            and (port.shape is None or layout_of(array) == "ragged")
            and not getattr(array, "may_be_padded", False)
            else port
            for array, port in zip(arrays, self.inputs, strict=True)
        ]
        if ports != self.inputs:
            self._switch_to(ports, arrays)

    def _take_other_lengths(self, arrays: list[Any]) -> bool:
        """A Sequential without an Input records the shape of its first batch, but may take others."""
        recorded = self.inputs[0]
        if type(self.object).__name__ != "Sequential" or len(recorded.shape or ()) != arrays[0].ndim or self._stateful:
            return False
        if not self._switch_to([recorded._replace(shape=(None,) * arrays[0].ndim)], arrays):
            return False
        self._fixed_batch = None
        self.log(f"the model recorded its input as {recorded}, and takes the data's shape {arrays[0].shape[1:]} too")
        return True

    def packed(self, tensors: list[Any]) -> Any:
        return tf.nest.pack_sequence_as(self._structure, tensors)

    def call(self, tensors: list[Any]) -> Any:
        with self._lock:
            returned = self._invoke(self.object, self.packed(tensors), **self._options)
            self.outputs = outputs_in(returned, self._layer_names)
        return returned

    def by_output(self, returned: Any) -> dict[Output, Any]:
        return dict(zip(self.outputs, flat(returned), strict=True))

    def _index(self, key: str) -> int:
        return index_of(key or self._job.output, self.outputs, "metrics" if key else "output")

    def scored(self, key: str) -> Output:
        return self.outputs[self._index(key)]

    def select(self, returned: Any, key: str) -> Any:
        chosen = flat(returned)[self._index(key)]
        if not tf.is_tensor(chosen):
            raise EvaluationError(f"the model's output is a {type(chosen).__name__}, not a tensor")
        return chosen

    def _select(self, returned: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        outputs, masks = {}, dict[str, Any]()
        for key in self._job.scored_outputs:
            tensor, mask = dense_with_mask(self.select(returned, key))
            outputs[key] = tf.cast(tensor, "float32") if tensor.dtype in (tf.float16, tf.bfloat16) else tensor
            masks |= {key: tf.cast(mask, tf.bool)} if tf.is_tensor(mask) else {}
        return outputs, masks

    def _flat_outputs(self, *tensors: Any) -> list[Any]:
        returned = tf.nest.flatten(self.call(list(tensors)))
        found = [dense_with_mask(tensor)[0] for tensor in returned if tf.is_tensor(tensor)]
        return [tf.cast(tensor, "float32") if tensor.dtype.is_floating else tensor for tensor in found]

    def all_outputs(self, staged: list[Any]) -> list[np.ndarray]:
        """Those that are scored, or all where the job wants only the loss."""
        if self._job.wants_outputs:
            return super().all_outputs(staged)
        self._in_use = self._every_output
        return [tensor.numpy() for tensor in self._every_output(staged)]

    @property
    def first_scored(self) -> str:
        return self._job.scored_outputs[0]

    def run(self, staged: list[Any]) -> Prediction:
        self._in_use = self._forward
        count = staged[0].shape[0]
        if self._fixed_batch and self._fixed_batch != count:
            # Padding moves a stateful layer on, so only the last batch may need any.
            self._refuse_odd_batch(self._was_padded)
            self._was_padded = False
            try:
                return in_fixed_batches(
                    lambda arrays: self.run([tf.constant(a) for a in arrays]), staged, self._fixed_batch
                )
            finally:
                self._was_padded = count % self._fixed_batch != 0
        outputs, masks = self._forward(staged)
        return Prediction(_as_arrays(outputs), _as_arrays(masks))

    def stage_targets(self, staged: list[Any], y: Any, weights: Any) -> Targets:
        if not keras_loss.has_loss(self.object):
            raise self._no_loss()
        if self._output_shapes is None and y is not None and not keras_loss.has_own_test_step(self.object):
            returned = self.call([first_rows(tensor, self._fixed_batch or 1) for tensor in staged])
            self._output_shapes = [tuple(getattr(each, "shape", ())) for each in flat(returned)]
            self._probed_shapes = list(map(example_shape, staged))
            self.begin(self._seed)
        is_same_input = self._probed_shapes == list(map(example_shape, staged))
        return make_targets(self, self.object, self._output_shapes, y, weights, is_same_input=is_same_input)

    def _forward_with_loss(self, layout: Targets, *tensors: Any) -> Any:
        inputs, targets = list(tensors[: len(self.inputs)]), layout.with_tensors(tensors[len(self.inputs) :])
        returned = self.call(inputs)
        outputs, masks = self._select(returned) if self._job.wants_outputs else ({}, {})
        tensors_by_output = self.by_output(returned)
        y = targets.beside(tensors_by_output)
        losses, each = {}, []
        for key in filter(None, self._job.outputs_with_loss):
            output = self.scored(key)
            labels, weights = self.part_for(output, y), self.part_for(output, targets.weights, "weights")
            losses[key] = keras_loss.loss_of_one_output(self.object, output, labels, tensors_by_output[output], weights)
        if not losses:
            losses[""] = self._invoke(
                keras_loss.total_loss, self.object, self.packed(inputs), y, returned, targets.weights
            )
            each = [keras_loss.example_losses(self.object, self.outputs[0], y, returned, targets.weights, losses[""])]
        shapes = [tf.shape(tensors_by_output[output]) for output in targets.to_compare]
        return outputs, masks, losses, [part for part in each if part is not None], shapes

    def run_with_loss(self, staged: list[Any], targets: Targets) -> Prediction:
        self._refuse_odd_batch(self._fixed_batch not in (None, staged[0].shape[0]))
        if keras_loss.has_own_test_step(self.object):
            return self._by_test_step(staged, targets)
        with self._lock:
            if targets.layout not in self._with_loss:
                self._with_loss[targets.layout] = self._compiled(partial(self._forward_with_loss, targets))
        compiled = self._with_loss[targets.layout]
        outputs, masks, losses, each, shapes = compiled([*staged, *targets.tensors])
        self._in_use = compiled
        targets.require_shapes(self.object, [tuple(shape.numpy().tolist()) for shape in shapes])
        values = {key: float(loss) for key, loss in losses.items()}
        return Prediction(_as_arrays(outputs), _as_arrays(masks), values, each[0].numpy() if each else None)

    def _by_test_step(self, staged: list[Any], targets: Targets) -> Prediction:
        prediction = self.run(staged) if self._job.wants_outputs else Prediction()
        self.object.reset_metrics()
        x, y, weights = self.packed(staged), targets.y, targets.weights
        logs = self.object.test_step(x if y is None else (x, y) if weights is None else (x, y, weights))
        for key in self._job.outputs_with_loss:
            if (name := f"{key}_loss" if key else "loss") not in logs:
                raise EvaluationError(f"the model's test_step reports no `{name}`, only {', '.join(logs)}")
            prediction.losses[key] = float(logs[name])
        return prediction

    def ending(self, key: str) -> Ending:
        if (trace := self._in_use.first) is None:
            return None
        # A trace lists the scored outputs first, in the order of their keys.
        tensor = trace.outputs[sorted(self._job.scored_outputs).index(key)]
        return ending_of(trace.graph.as_graph_def(), tensor.name)

    def loss_hint(self, output: Output) -> LossHint:
        return hint_of(loss_for(getattr(self.object, "loss", None) or self.stored_loss, output))

    def weights_digest(self) -> str | None:
        return digest_of_weights(self.object)

    def own_figures(self, x: Any, y: Any, weights: Any) -> dict[tuple[str, str], OwnFigure]:
        if self.compile_as_stored and self.stored_loss:
            self.compile_as_stored()
        staged = self.stage(x)
        if not internals.is_compiled(self.object) or onednn.would_crawl(self.ops, staged[0].shape[0]):
            return {}
        targets = self.stage_targets(staged, y, weights)
        self.begin(self._seed)
        scored = (
            {key: self.scored(key) for key in self._job.scored_outputs} if self._job.wants_outputs else {"": Output(())}
        )
        return evaluate.own_figures(
            self.object, scored, self.outputs, (self.packed(staged), targets.y, targets.weights)
        )
