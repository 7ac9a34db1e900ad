"""Looks inside Keras models and modules, by running them eagerly in inference mode."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import tensorflow as tf

from orchestrator.backends.keras import internals, layers
from orchestrator.backends.shared.probe import Probe, Unsupported, is_broken, unique
from orchestrator.backends.tensorflow.diagnostics.values import as_array, stand_in_loss
from orchestrator.backends.tensorflow.objects import keras_loss
from orchestrator.backends.tensorflow.objects.model import CallableModel
from orchestrator.backends.tensorflow.tensors import spec_like
from orchestrator.runtime.attempt import Attempt
from orchestrator.runtime.dumps import NAN_COUNT, Recorded


def _operations(model: Any) -> list[Any]:
    """Returns a model's inner layers, and the bare ops such as `keras.ops.log` between them, each once."""
    candidates = [op for layer in layers.all_layers(model) for op in (layer, *internals.operations_within(layer))]
    by_id = {}
    for op in candidates:
        if op is not model and op is not internals.inner_functional(model) and type(op).__name__ != "InputLayer":
            by_id[id(op)] = op
    return list(by_id.values())


@contextmanager
def _reporting_outputs(operations: dict[str, Any], report: Callable[[str, Any], None]) -> Iterator[None]:
    """Wraps each operation's `call` for a while, so that it reports its name and outputs when it runs eagerly."""

    def wrap(name: str, call: Callable[..., Any]) -> Callable[..., Any]:
        def call_and_report(*arguments: Any, **options: Any) -> Any:
            outputs = call(*arguments, **options)
            if tf.executing_eagerly():
                report(name, outputs)
            return outputs

        return call_and_report

    instance_calls = {name: vars(operation).get("call") for name, operation in operations.items()}
    for name, operation in operations.items():
        vars(operation)["call"] = wrap(name, operation.call)
    try:
        yield
    finally:
        for name, operation in operations.items():
            del vars(operation)["call"]
            if instance_calls[name]:
                vars(operation)["call"] = instance_calls[name]


class ObjectProbe(Probe):
    """Looks inside a Keras model or a `tf.Module`. Of one that a python job restored, it shows only the variables."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._object = attempt.model.object if isinstance(attempt.model, CallableModel) else attempt.model

    @property
    def _model(self) -> CallableModel:
        if not isinstance(self._attempt.model, CallableModel):
            raise Unsupported("a python job runs its model itself, so there is no batch to look at")
        return self._attempt.model

    def _named_weights(self) -> dict[str, Any]:
        """Returns the floating-point weights under unique names. Raises Unsupported if there are none."""
        weights = [weight for weight in layers.weights_of(self._object) if "float" in str(weight.dtype)]
        if not weights:
            raise Unsupported("the model shows no variables")
        return dict(zip(unique(map(layers.variable_name, weights)), weights, strict=True))

    def variables(self) -> list[tuple[str, np.ndarray, bool]]:
        return [(name, as_array(weight), bool(weight.trainable)) for name, weight in self._named_weights().items()]

    def gradients(self, batch: Any) -> dict[str, np.ndarray]:
        model = self._model
        weights = {name: weight for name, weight in self._named_weights().items() if weight.trainable}
        staged = model.stage(batch.x)
        has_loss = (
            keras_loss.has_loss(self._object) and not keras_loss.has_own_test_step(self._object) and batch.y is not None
        )
        targets = model.stage_targets(staged, batch.y, batch.weights) if has_loss else None
        with tf.GradientTape() as tape:
            outputs = model.call(staged)
            if targets:
                targets.mask_outputs(model.by_output(outputs))
                loss = keras_loss.total_loss(self._object, model.packed(staged), targets.y, outputs, targets.weights)
            else:
                first = model.select(outputs, model.first_scored)
                loss = stand_in_loss(self._attempt, batch, tf.cast(first, "float32"))
        gradients = zip(weights, tape.gradient(loss, list(weights.values())), strict=True)
        return {name: as_array(gradient) for name, gradient in gradients if gradient is not None}

    def _run_and_report(self, batch: Any, is_wanted: Callable[[str], bool], report: Callable[[Recorded], None]) -> None:
        """Runs the model eagerly on a batch, and reports each tensor of the wanted inputs and operations."""
        model = self._model
        operations = _operations(self._object)
        if not operations:
            raise Unsupported("the model has no Keras layers to look at")
        names = unique(op.name for op in operations)
        named = {name: op for name, op in zip(names, operations, strict=True) if is_wanted(name)}

        def report_tensors(name: str, outputs: Any) -> None:
            for slot, tensor in enumerate(tf.nest.flatten(outputs)):
                if isinstance(tensor, tf.Tensor):
                    report(Recorded(name, slot, as_array(tensor)))

        staged = model.stage(batch.x)
        for port, tensor in zip(model.inputs, staged, strict=True):
            if is_wanted(port.name):
                report_tensors(port.name, tensor)
        with _reporting_outputs(named, report_tensors):
            model.call(staged)

    def activations(self, batch: Any) -> dict[str, np.ndarray]:
        activations: dict[str, np.ndarray] = {}
        inputs = {port.name for port in self._model.inputs}

        def keep_first_output(run: Recorded) -> None:
            if run.slot == 0:
                activations[run.node] = run.value

        self._run_and_report(batch, lambda name: name not in inputs, keep_first_output)
        return activations

    def record(self, batch: Any, is_wanted: Callable[[str], bool]) -> list[Recorded]:
        runs: list[Recorded] = []
        self._run_and_report(batch, is_wanted, runs.append)
        floats = (run for run in runs if run.value.dtype.kind == "f")
        return runs + [Recorded(run.node, run.slot, np.array([np.isnan(run.value).sum()]), NAN_COUNT) for run in floats]

    def first_non_finite(self, batch: Any) -> tuple[str, np.ndarray] | None:
        broken: list[Recorded] = []

        def keep_first_broken(run: Recorded) -> None:
            if not broken and is_broken(run.value):
                broken.append(run)

        self._run_and_report(batch, lambda _: True, keep_first_broken)
        if broken:
            return broken[0].node, broken[0].value
        outputs = self._model.predict(self._model.stage(batch.x))
        return ("the model's own `call`", outputs) if is_broken(outputs) else None

    def graph_def(self, batch: Any) -> Any:
        staged = self._model.stage(batch.x)
        specs = [spec_like(tensor, [None, *tensor.shape[1:]]) for tensor in staged]
        function = tf.function(lambda *inputs: self._model.call(list(inputs)))
        return function.get_concrete_function(*specs).graph.as_graph_def()
