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
from orchestrator.backends.keras.recurrence import Step, recurrence_of, rows_of_state, stateful_layers
from orchestrator.backends.model import (
    Ending,
    LossHint,
    Model,
    Output,
    OwnFigure,
    Padding,
    Prediction,
    Recurrence,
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
from orchestrator.config.jobs import EpisodesJob, PredictingJob
from orchestrator.core.errors import EvaluationError, OrchestratorError, describe, short_list
from orchestrator.runtime.arrays import is_text, leaves, sliced

_SCALING_LAYERS = ("Rescaling", "Normalization", "Embedding", "Lambda", "TrueDivide")


def _find_declared_inputs(model: Any) -> tuple[Any, list[Port]] | None:
    """Returns the structure and the ports of a Keras model's inputs, or None if it declares none."""
    with suppress(AttributeError, ValueError, TypeError):
        if layers.family(model) and model.inputs:
            structure = model.inputs[0] if len(model.inputs) == 1 else model.inputs
            with suppress(AttributeError, ValueError):
                structure = model.input
            tensors = tf.nest.flatten(structure)
            names = sorted(structure) if isinstance(structure, dict) else [tensor.name for tensor in tensors]
            return structure, [port_of(name, tensor) for name, tensor in zip(names, tensors, strict=True)]
    return None


def _input_dtype(array: Any) -> str:
    if is_text(array):
        return "string"
    return "float32" if array.dtype == np.float64 else array.dtype.name


def _infer_inputs(x: Any, renames: list[str] | dict[str, str]) -> tuple[Any, list[Port]]:
    """Returns the structure and the ports that a sample of the data has, for a model that declares no inputs."""
    if isinstance(x, dict):
        new_names = renames if isinstance(renames, dict) else {}
        x = {new_names.get(key, key): value for key, value in x.items()}
    arrays = leaves(x)
    structure: Any
    if isinstance(x, dict):
        names = sorted(x)
        structure = dict.fromkeys(x, 0)
    else:
        names = [f"input_{index}" for index in range(len(arrays))]
        structure = (0,) * len(x) if isinstance(x, tuple) else 0
    dtypes = [_input_dtype(array) for array in arrays]
    return structure, [Port(name, None, dtype) for name, dtype in zip(names, dtypes, strict=True)]


def _inference_options(model: Any) -> dict[str, bool]:
    """Returns the keyword arguments that switch a model's training mode off."""
    if layers.family(model):
        return {"training": False}
    with suppress(TypeError, ValueError):
        parameters = inspect.signature(model.__call__).parameters
        return {name: False for name in ("training", "is_training", "train") if name in parameters}
    return {}


def _as_arrays(tensors: dict[str, Any]) -> dict[str, np.ndarray]:
    return {key: tensor.numpy() for key, tensor in tensors.items()}


class CallableModel(Model):
    """Runs a model that can be called, through compiled functions that are kept from checkpoint to checkpoint."""

    def __init__(self, model: Any, job: PredictingJob, sample: SampleInputs, log: Callable[[str], None]) -> None:
        if not callable(model):
            raise EvaluationError(f"the model is a {type(model).__name__}, which cannot be called")
        self.object = model
        self._job = job
        self.log = log
        self._structure, inputs = _find_declared_inputs(model) or _infer_inputs(sample(None), job.inputs)
        super().__init__(inputs, [])
        self._options = _inference_options(model)
        self.has_own_step = bool(layers.family(model)) and keras_loss.has_own_test_step(model)
        # The loader sets these two from what the checkpoint says of how the model was compiled.
        self.stored_loss: Any = None
        self.compile_as_stored: Callable[[], None] | None = None
        with suppress(AttributeError, ValueError, TypeError):
            self.outputs = outputs_in(model.output, self._layer_names)
        self._fixed_batch = self.inputs[0].shape[0] if self.inputs[0].shape else None
        # One eager call gives these two: the shapes of its outputs, and those of its inputs' examples.
        self._output_shapes: list[tuple] | None = None
        self._probed_shapes: list[tuple] = []
        self._has_tried_layouts = False
        self._was_padded = False
        self._seed = job.seed
        self._lock = threading.RLock()
        self.recompile()

    @property
    def _layer_names(self) -> list[str]:
        return list(getattr(self.object, "output_names", None) or ())

    def build(self, sample: SampleInputs) -> None:
        """Calls a model that declares no inputs once, so that it creates its variables.

        A model that is not built would pass every check, and then run on random weights.
        """
        if not _find_declared_inputs(self.object):
            # A stateful policy's first call fixes the size of its batch.
            is_stateful_policy = self._stateful and isinstance(self._job, EpisodesJob)
            rows = np.zeros(self.rows_of_state, int) if is_stateful_policy else slice(2)
            try:
                self.call(self.stage(sliced(sample(None), rows)))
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
        """Drops the compiled functions, so that the model is traced again when it next runs."""
        all_layers = layers.all_layers(self.object)
        self._has_only_keras_layers = bool(layers.family(self.object)) and all(
            type(layer).__module__.startswith(("keras.", "tf_keras.")) for layer in all_layers
        )
        self._forward = self._compiled(lambda *tensors: self._scored_tensors(self.call(list(tensors))))
        # This is whichever compiled function ran last.
        self._in_use = self._forward
        self._with_loss: dict[str, Compiled] = {}
        self._every_output = self._compiled(self._flat_outputs)
        self._generators = generators_in(self.object)
        self._stateful = stateful_layers(self.object)
        self._recurrence: Recurrence | None = None
        self._steps: list[Compiled] = []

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
        """Calls a function of the model, through AutoGraph if the model may hold code of the user's."""
        if self._has_only_keras_layers:
            return function(*arguments, **options)
        return call_users_code(function, *arguments, **options)

    def begin(self, seed: int) -> None:
        if seed != self._seed and self.ops & set(protos.RANDOM_OPS):
            self.recompile()  # A trace holds the seed that it was made with.
        self._seed = seed
        for compiled in (self._forward, self._every_output, *self._with_loss.values(), *self._steps):
            compiled.begin()
        if not self.is_pure:
            reset_generators(self._generators, seed)
            reset_global_generators(seed)
        if self._in_use.first is None or self._in_use.ops & set(protos.RANDOM_OPS):
            tf.random.set_seed(seed)
        self.reset_state()

    def _refuse_odd_batch(self, is_odd: bool) -> None:
        """Raises EvaluationError if a stateful model gets a batch that it cannot take."""
        if is_odd and self._stateful:
            raise EvaluationError(
                f"the model keeps state for batches of {self._fixed_batch}; "
                f"set batch_size = {self._fixed_batch}, with `max_examples` a multiple of it"
            )

    @property
    def has_ordered_inputs(self) -> bool:
        return not isinstance(self._structure, dict)

    def recurrence(self, observations: Any) -> Recurrence | None:
        if self._recurrence is None and isinstance(self._job, EpisodesJob):
            self._recurrence = recurrence_of(self, self._job, observations)
        return self._recurrence

    def on_arrays(self, function: Step) -> Step:
        compiled = self._compiled(lambda *tensors: function(list(tensors)))
        self._steps.append(compiled)

        def run(arrays: list[Any]) -> list[Any]:
            self._in_use = compiled
            return [tensor.numpy() for tensor in compiled(list(map(as_tensor, arrays)))]

        return run

    def reset_state(self) -> None:
        self._was_padded = False
        for layer in self._stateful:
            layer.reset_states()

    @property
    def rows_of_state(self) -> int:
        return rows_of_state(self.object)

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
                layer
                for layer in layers.all_layers(self.object)
                if getattr(layer, "mask_zero", False) or hasattr(layer, "mask_value")
            )
            return Padding(frozenset(getattr(layer, "mask_value", 0) for layer in masking), is_mask_known=True)
        if "NotEqual" not in self.ops:
            return Padding()
        return Padding(protos.compared_values(self._in_use.first.graph.as_graph_def()))

    @property
    def scales_its_inputs(self) -> bool:
        return any(type(layer).__name__ in _SCALING_LAYERS for layer in layers.all_layers(self.object))

    @property
    def has_half_precision(self) -> bool:
        return any("16" in str(layer.compute_dtype) for layer in layers.all_layers(self.object))

    def stage(self, x: Any) -> list[Any]:
        names = self._job.inputs if self.inputs[0].shape is not None or isinstance(x, dict) else []
        arrays = arrange(x, self.inputs, names, ordered=self.has_ordered_inputs)
        if any(layout_of(array) != "dense" for array in arrays) and not self._has_tried_layouts:
            self._has_tried_layouts = True
            self._take_layouts(arrays)
        try:
            return self._to_tensors(arrays, self.inputs)
        except WrongShape:
            if not self._take_other_lengths(arrays):
                raise
            return self._to_tensors(arrays, self.inputs)

    @staticmethod
    def _to_tensors(arrays: list[Any], ports: list[Port]) -> list[Any]:
        return [as_tensor(fit(array, port)) for array, port in zip(arrays, ports, strict=True)]

    def _try_inputs(self, ports: list[Port], arrays: list[Any]) -> bool:
        """Takes these ports as the model's inputs if it runs with them, and returns whether it did."""
        try:
            self.call(self._to_tensors([array[:2] for array in arrays], ports))
        except Exception:
            return False
        self.inputs = ports
        return True

    def _take_layouts(self, arrays: list[Any]) -> None:
        """Switches to the data's ragged or sparse layouts if the model runs with them, which it need not declare.

        Sparse data for an input that is declared dense is made dense, since that loses nothing.
        """
        ports = []
        for array, port in zip(arrays, self.inputs, strict=True):
            may_switch = port.layout == "dense" and (port.shape is None or layout_of(array) == "ragged")
            if may_switch and not getattr(array, "may_be_padded", False):
                port = port._replace(layout=layout_of(array))
            ports.append(port)
        if ports != self.inputs:
            self._try_inputs(ports, arrays)

    def _take_other_lengths(self, arrays: list[Any]) -> bool:
        """Lets a Sequential take inputs of any size if it runs on these, and returns whether it does.

        A Sequential without an Input records the shape of its first batch, but may take others.
        """
        recorded = self.inputs[0]
        if type(self.object).__name__ != "Sequential" or len(recorded.shape or ()) != arrays[0].ndim or self._stateful:
            return False
        if not self._try_inputs([recorded._replace(shape=(None,) * arrays[0].ndim)], arrays):
            return False
        self._fixed_batch = None
        self.log(f"the model recorded its input as {recorded}, and takes the data's shape {arrays[0].shape[1:]} too")
        return True

    def packed(self, tensors: list[Any]) -> Any:
        """Puts a flat list of tensors into the structure that the model takes."""
        return tf.nest.pack_sequence_as(self._structure, tensors)

    def call(self, tensors: list[Any]) -> Any:
        """Calls the model in inference mode, and notes which outputs it has."""
        with self._lock:
            returned = self._invoke(self.object, self.packed(tensors), **self._options)
            self.outputs = outputs_in(returned, self._layer_names)
        return returned

    call_flat = call

    def by_output(self, returned: Any) -> dict[Output, Any]:
        """Pairs each output with its tensor in what the model returned."""
        return dict(zip(self.outputs, flat(returned), strict=True))

    def _index(self, key: str) -> int:
        """Returns the position of the output behind one of the job's `scored_outputs`."""
        return index_of(key or self._job.output, self.outputs, "metrics" if key else "output")

    def scored(self, key: str) -> Output:
        return self.outputs[self._index(key)]

    def select(self, returned: Any, key: str) -> Any:
        """Returns the tensor for one of the job's `scored_outputs` from what the model returned."""
        chosen = flat(returned)[self._index(key)]
        if not tf.is_tensor(chosen):
            raise EvaluationError(f"the model's output is a {type(chosen).__name__}, not a tensor")
        return chosen

    def _scored_tensors(self, returned: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """Returns the scored outputs as dense tensors, with half precision widened, and the masks that they have."""
        outputs = {}
        masks = {}
        for key in self._job.scored_outputs:
            tensor, mask = dense_with_mask(self.select(returned, key))
            outputs[key] = tf.cast(tensor, "float32") if tensor.dtype in (tf.float16, tf.bfloat16) else tensor
            if tf.is_tensor(mask):
                masks[key] = tf.cast(mask, tf.bool)
        return outputs, masks

    def _flat_outputs(self, *tensors: Any) -> list[Any]:
        """Calls the model and returns all its tensors, dense and with floats as float32."""
        returned = tf.nest.flatten(self.call(list(tensors)))
        dense = [dense_with_mask(tensor)[0] for tensor in returned if tf.is_tensor(tensor)]
        return [tf.cast(tensor, "float32") if tensor.dtype.is_floating else tensor for tensor in dense]

    def all_outputs(self, staged: list[Any]) -> list[np.ndarray]:
        """Returns the scored outputs, or every output if the job wants only the loss."""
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
                    lambda arrays: self.run([tf.constant(array) for array in arrays]), staged, self._fixed_batch
                )
            finally:
                self._was_padded = count % self._fixed_batch != 0
        outputs, masks = self._forward(staged)
        return Prediction(_as_arrays(outputs), _as_arrays(masks))

    def stage_targets(self, staged: list[Any], y: Any, weights: Any) -> Targets:
        """Returns a batch's labels and weights as the model's loss takes them.

        The first call with labels runs the model eagerly, to learn the shapes of its outputs.
        """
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
        """Computes outputs and losses from the inputs' tensors, followed by those of targets that are like `layout`.

        Returns the scored outputs, their masks, the losses, a list that holds the examples' losses if they are
        known, and the shapes of the outputs that must line up with their labels.
        """
        input_count = len(self.inputs)
        inputs = list(tensors[:input_count])
        targets = layout.with_tensors(tensors[input_count:])
        returned = self.call(inputs)
        outputs, masks = self._scored_tensors(returned) if self._job.wants_outputs else ({}, {})
        tensors_by_output = self.by_output(returned)
        targets.mask_outputs(tensors_by_output)
        y = targets.y
        losses = {}
        for key in filter(None, self._job.outputs_with_loss):
            output = self.scored(key)
            labels = self.part_for(output, y)
            weights = self.part_for(output, targets.weights, "weights")
            losses[key] = keras_loss.loss_of_one_output(self.object, output, labels, tensors_by_output[output], weights)
        example_losses = []
        if not losses:
            total = self._invoke(keras_loss.total_loss, self.object, self.packed(inputs), y, returned, targets.weights)
            losses[""] = total
            shares = keras_loss.example_losses(self.object, self.outputs[0], y, returned, targets.weights, total)
            if shares is not None:
                example_losses.append(shares)
        shapes = [tf.shape(tensors_by_output[output]) for output in targets.to_compare]
        return outputs, masks, losses, example_losses, shapes

    def run_with_loss(self, staged: list[Any], targets: Targets) -> Prediction:
        self._refuse_odd_batch(self._fixed_batch not in (None, staged[0].shape[0]))
        if keras_loss.has_own_test_step(self.object):
            return self._run_test_step(staged, targets)
        with self._lock:
            if targets.layout not in self._with_loss:
                self._with_loss[targets.layout] = self._compiled(partial(self._forward_with_loss, targets))
        compiled = self._with_loss[targets.layout]
        outputs, masks, losses, example_losses, shapes = compiled([*staged, *targets.tensors])
        self._in_use = compiled
        targets.require_shapes(self.object, [tuple(shape.numpy().tolist()) for shape in shapes])
        values = {key: float(loss) for key, loss in losses.items()}
        shares = example_losses[0].numpy() if example_losses else None
        return Prediction(_as_arrays(outputs), _as_arrays(masks), values, shares)

    def _run_test_step(self, staged: list[Any], targets: Targets) -> Prediction:
        """Runs a batch, and takes its losses from the model's own `test_step`."""
        prediction = self.run(staged) if self._job.wants_outputs else Prediction()
        self.object.reset_metrics()
        x = self.packed(staged)
        if targets.y is None:
            data = x
        elif targets.weights is None:
            data = (x, targets.y)
        else:
            data = (x, targets.y, targets.weights)
        logs = self.object.test_step(data)
        for key in self._job.outputs_with_loss:
            name = f"{key}_loss" if key else "loss"
            if name not in logs:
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
        if not internals.is_compiled(self.object) or onednn.would_be_slow(self.ops, staged[0].shape[0]):
            return {}
        targets = self.stage_targets(staged, y, weights)
        self.begin(self._seed)
        if self._job.wants_outputs:
            scored = {key: self.scored(key) for key in self._job.scored_outputs}
        else:
            scored = {"": Output(())}
        batch = (self.packed(staged), targets.y, targets.weights)
        # A dataset from a generator makes TensorFlow retune `malloc`, which halves this worker's speed for good.
        figures = evaluate.own_figures(self.object, scored, self.outputs, batch, tf.data.Dataset.from_tensors)
        if targets.counted:
            # Keras's own loss cannot be told to leave ignored labels out.
            return {key: figure for key, figure in figures.items() if key[1] != "loss"}
        return figures
