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
    """Layers, and bare ops such as `keras.ops.log` between them."""
    found = [op for layer in layers.all_layers(model) for op in (layer, *internals.operations_within(layer))]
    is_inner = (
        op is not model and op is not internals.inner_functional(model) and type(op).__name__ != "InputLayer"
        for op in found
    )
    return list({id(op): op for op, keep in zip(found, is_inner, strict=True) if keep}.values())


@contextmanager
def _listening(operations: dict[str, Any], hear: Callable[[str, Any], None]) -> Iterator[None]:
    def wrap(name: str, call: Callable[..., Any]) -> Callable[..., Any]:
        def heard(*arguments: Any, **options: Any) -> Any:
            outputs = call(*arguments, **options)
            if tf.executing_eagerly():
                hear(name, outputs)
            return outputs

        return heard

    own_calls = {name: vars(operation).get("call") for name, operation in operations.items()}
    for name, operation in operations.items():
        vars(operation)["call"] = wrap(name, operation.call)
    try:
        yield
    finally:
        for name, operation in operations.items():
            del vars(operation)["call"]
            vars(operation).update({"call": own_calls[name]} if own_calls[name] else {})


class ObjectProbe(Probe):
    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._object = attempt.model.object if isinstance(attempt.model, CallableModel) else attempt.model

    @property
    def _model(self) -> CallableModel:
        if not isinstance(self._attempt.model, CallableModel):
            raise Unsupported("a python job runs its model itself, so there is no batch to look at")
        return self._attempt.model

    def _named_weights(self) -> dict[str, Any]:
        weights = [weight for weight in layers.weights_of(self._object) if "float" in str(weight.dtype)]
        if not weights:
            raise Unsupported("the model shows no variables")
        return dict(zip(unique(map(layers.variable_name, weights)), weights, strict=True))

    def variables(self) -> list[tuple[str, np.ndarray, bool]]:
        return [(name, as_array(weight), bool(weight.trainable)) for name, weight in self._named_weights().items()]

    def gradients(self, batch: Any) -> dict[str, np.ndarray]:
        model, weights = (
            self._model,
            {name: weight for name, weight in self._named_weights().items() if weight.trainable},
        )
        staged = model.stage(batch.x)
        has_loss = (
            keras_loss.has_loss(self._object) and not keras_loss.has_own_test_step(self._object) and batch.y is not None
        )
        targets = model.stage_targets(staged, batch.y, batch.weights) if has_loss else None
        with tf.GradientTape() as tape:
            outputs = model.call(staged)
            if targets:
                y = targets.beside(model.by_output(outputs))
                loss = keras_loss.total_loss(self._object, model.packed(staged), y, outputs, targets.weights)
            else:
                first = model.select(outputs, model.first_scored)
                loss = stand_in_loss(self._attempt, batch, tf.cast(first, "float32"))
        found = tape.gradient(loss, list(weights.values()))
        return {name: as_array(gradient) for name, gradient in zip(weights, found, strict=True) if gradient is not None}

    def _run(self, batch: Any, is_wanted: Callable[[str], bool], hear: Callable[[Recorded], None]) -> None:
        model, every = self._model, _operations(self._object)
        if not every:
            raise Unsupported("the model has no Keras layers to look at")
        named = {name: op for name, op in zip(unique(op.name for op in every), every, strict=True) if is_wanted(name)}

        def hear_each(name: str, outputs: Any) -> None:
            for slot, tensor in enumerate(tf.nest.flatten(outputs)):
                if isinstance(tensor, tf.Tensor):
                    hear(Recorded(name, slot, as_array(tensor)))

        staged = model.stage(batch.x)
        for port, tensor in zip(model.inputs, staged, strict=True):
            if is_wanted(port.name):
                hear_each(port.name, tensor)
        with _listening(named, hear_each):
            model.call(staged)

    def activations(self, batch: Any) -> dict[str, np.ndarray]:
        found: dict[str, np.ndarray] = {}
        inputs = {port.name for port in self._model.inputs}
        self._run(
            batch, lambda name: name not in inputs, lambda run: found.update({} if run.slot else {run.node: run.value})
        )
        return found

    def record(self, batch: Any, is_wanted: Callable[[str], bool]) -> list[Recorded]:
        runs: list[Recorded] = []
        self._run(batch, is_wanted, runs.append)
        floats = (run for run in runs if run.value.dtype.kind == "f")
        return runs + [Recorded(run.node, run.slot, np.array([np.isnan(run.value).sum()]), NAN_COUNT) for run in floats]

    def first_non_finite(self, batch: Any) -> tuple[str, np.ndarray] | None:
        broken: list[Recorded] = []
        self._run(
            batch, lambda _: True, lambda run: broken.extend([run] if not broken and is_broken(run.value) else [])
        )
        if broken:
            return broken[0].node, broken[0].value
        outputs = self._model.predict(self._model.stage(batch.x))
        return ("the model's own `call`", outputs) if is_broken(outputs) else None

    def graph_def(self, batch: Any) -> Any:
        staged = self._model.stage(batch.x)
        specs = [spec_like(tensor, [None, *tensor.shape[1:]]) for tensor in staged]
        return (
            tf.function(lambda *inputs: self._model.call(list(inputs)))
            .get_concrete_function(*specs)
            .graph.as_graph_def()
        )
