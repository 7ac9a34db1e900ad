"""Lets a recurrent Keras policy play many episodes at once, by passing each episode's state in and out."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol
from unittest.mock import patch

import keras
import numpy as np

from orchestrator.backends.keras import internals, layers
from orchestrator.backends.model import Output, Recurrence, choose
from orchestrator.backends.shared.inputs import Port, arrange, fit
from orchestrator.backends.shared.outputs import flat, index_of
from orchestrator.config.jobs import EpisodesJob
from orchestrator.core.errors import EvaluationError, short_list
from orchestrator.runtime.arrays import leaves

# This takes the arrays of the observations and then those of the state, and returns the output and the next state.
Step = Callable[[list[Any]], list[Any]]


class KerasPolicy(Protocol):
    """What a recurrence needs of a restored Keras model, whatever Keras runs on."""

    object: Any
    inputs: list[Port]
    outputs: list[Output]

    @property
    def has_ordered_inputs(self) -> bool:
        """Whether its inputs can be told apart by their order, and not only by name."""

    def call_flat(self, tensors: list[Any]) -> Any:
        """Calls the model with a tensor for each of its inputs."""

    def on_arrays(self, function: Step) -> Step:
        """Returns a fast form of a function of tensors, which takes and returns arrays."""


class _KerasRecurrence(Recurrence):
    def __init__(self, model: KerasPolicy, job: EpisodesJob, ports: list[Port], first_state: list[np.ndarray]) -> None:
        super().__init__(first_state, ports)
        self._model = model
        self._job = job
        self._run = model.on_arrays(self._forward)

    def _forward(self, tensors: list[Any]) -> list[Any]:
        raise NotImplementedError

    def _fitted(self, observations: Any) -> list[Any]:
        arrays = arrange(observations, self.inputs, self._job.inputs, ordered=self._model.has_ordered_inputs)
        return [fit(array, port) for array, port in zip(arrays, self.inputs, strict=True)]

    def step(self, observations: Any, state: list[np.ndarray]) -> tuple[np.ndarray, list[np.ndarray]]:
        output, *next_state = self._run([*self._fitted(observations), *state])
        return output, next_state


def stateful_layers(model: Any) -> list[Any]:
    """Returns the recurrent layers that keep their state from one call to the next."""
    return [
        layer
        for layer in layers.all_layers(model)
        if getattr(layer, "stateful", False) and hasattr(layer, "reset_states") and not hasattr(layer, "layers")
    ]


def rows_of_state(model: Any) -> int:
    """Returns the size of the batch for which a model's layers keep state, which is 1 until they are built."""
    for layer in stateful_layers(model):
        for state in keras.tree.flatten(list(getattr(layer, "states", None) or ())):
            if state is not None:
                return state.shape[0]
    return 1


@contextmanager
def _with_state_from(state: list[Any], layer: Any) -> Iterator[None]:
    """For the length of the block, the layer starts from this list of tensors, and leaves its next state in it."""
    own_call = layer.call
    returns_state = layer.return_state

    def call(*arguments: Any, **options: Any) -> Any:
        if options.get("initial_state") is None:
            options["initial_state"] = keras.tree.pack_sequence_as(list(layer.states), state)
        output, *next_state = own_call(*arguments, **options)
        state[:] = keras.tree.flatten(next_state)
        return (output, *next_state) if returns_state else output

    # Keras 2 would otherwise check for the batch size that the layer was built with.
    with patch.dict(vars(layer), call=call, stateful=False, _stateful=False, return_state=True, _input_spec=None):
        yield


class _StatefulLayers(_KerasRecurrence):
    """A model whose layers keep the state of one batch in variables. It is run with the state in tensors instead."""

    replaces_own_state = True

    def __init__(self, model: KerasPolicy, job: EpisodesJob, stateful: list[Any]) -> None:
        self._layers = stateful
        variables = [variable for layer in stateful for variable in keras.tree.flatten(list(layer.states))]
        super().__init__(model, job, model.inputs, [np.zeros(each.shape[1:], "float32") for each in variables])

    def _forward(self, tensors: list[Any]) -> list[Any]:
        remaining = iter(tensors[len(self.inputs) :])
        by_layer = [[next(remaining) for _ in keras.tree.flatten(list(layer.states))] for layer in self._layers]
        with ExitStack() as stack:
            for state, layer in zip(by_layer, self._layers, strict=True):
                stack.enter_context(_with_state_from(state, layer))
            returned = flat(self._model.call_flat(tensors[: len(self.inputs)]))
        output = returned[index_of(self._job.output, self._model.outputs, "output")]
        return [output, *(tensor for state in by_layer for tensor in state)]


class _StateAsInputs(_KerasRecurrence):
    """A model that takes its state as inputs, and returns the next among its outputs."""

    def __init__(self, model: KerasPolicy, job: EpisodesJob, pairs: dict[int, int]) -> None:
        """`pairs` has the position of each input that is state, with that of the output which feeds it."""
        self._pairs = pairs
        self._observed = [place for place in range(len(model.inputs)) if place not in pairs]
        others = [place for place in range(len(model.outputs)) if place not in pairs.values()]
        if job.output is None:
            names = [model.outputs[place].names[0] for place in others]
            self._action = others[names.index(choose("output", None, names, "output"))]
        else:
            self._action = index_of(job.output, model.outputs, "output")
        first_state = [_zeros(model.inputs[place]) for place in pairs]
        super().__init__(model, job, [model.inputs[place] for place in self._observed], first_state)

    def _in_order(self, values: list[Any]) -> list[Any]:
        """Puts the observations and the state into the order of the model's inputs."""
        by_place = dict(zip([*self._observed, *self._pairs], values, strict=True))
        return [by_place[place] for place in sorted(by_place)]

    def _forward(self, tensors: list[Any]) -> list[Any]:
        returned = flat(self._model.call_flat(self._in_order(tensors)))
        return [returned[place] for place in (self._action, *self._pairs.values())]

    def first_inputs(self, observations: Any) -> Any:
        arrays = self._fitted(observations)
        state = [np.repeat(each[None], len(arrays[0]), 0) for each in self.first_state]
        return dict(zip((port.name for port in self._model.inputs), self._in_order(arrays + state), strict=True))


def _zeros(port: Port) -> np.ndarray:
    """Returns one episode's first value of an input that is state."""
    shape = (port.shape or (None, None))[1:]
    sizes = [size for size in shape if size is not None]
    if len(sizes) < len(shape):
        raise EvaluationError(f"the state {port} has no fixed size; play this policy in a `python` job")
    return np.zeros(sizes, port.dtype)


def _named_pairs(model: KerasPolicy, named: dict[str, str]) -> dict[int, int]:
    """Returns the pairs that the job's `state` names."""
    names = [port.name for port in model.inputs]
    return {
        names.index(choose("input", name, names, "state")): index_of(output, model.outputs, "state")
        for name, output in named.items()
    }


def _wired_pairs(model: Any) -> dict[int, int]:
    """Returns the pairs that a recurrent layer joins: it starts from the input, and ends with the output."""
    inputs = [id(tensor) for tensor in keras.tree.flatten(model.input)]
    pairs = {}
    # A layer's first output is its first state too, but counts only where that state is not returned as such.
    origins = {place: internals.origin_of(tensor) for place, tensor in enumerate(flat(model.output))}
    for place, (layer, arguments, position) in sorted(origins.items(), key=lambda item: item[1].position):
        is_recurrent = hasattr(layer, "cell") or hasattr(layer, "state_size")
        if not is_recurrent or (position == 0 and getattr(layer, "return_sequences", False)):
            continue
        started_from = arguments[max(position, 1) :][:1]
        if started_from and id(started_from[0]) in inputs:
            pairs[inputs.index(id(started_from[0]))] = place
    return pairs


def _holds(port: Port, observation: np.ndarray) -> bool:
    """Returns whether the input has as many values as the observation."""
    return math.prod(size or 1 for size in (port.shape or ())[1:]) == observation[0].size


def _find_pairs(model: KerasPolicy, observations: Any) -> dict[int, int]:
    """Pairs the inputs that no observation fills with their outputs. Raises EvaluationError where that is a guess."""
    pairs = _wired_pairs(model.object)
    observed = leaves(observations)
    shapes = [tuple(tensor.shape)[1:] for tensor in flat(model.object.output)]
    unpaired = {place: port for place, port in enumerate(model.inputs) if place not in pairs}
    for place, port in unpaired.items():
        shape = (port.shape or ())[1:]
        alike = [each for each in unpaired.values() if (each.shape or ())[1:] == shape]
        feeding = [index for index, each in enumerate(shapes) if each == shape and index not in pairs.values()]
        is_observation = any(_holds(port, each) for each in observed)
        if len(alike) == len(feeding) == 1 and not is_observation and len(unpaired) > len(observed):
            pairs[place] = feeding[0]
    if len(model.inputs) - len(pairs) > len(observed):
        outputs = short_list([output.names[0] for output in model.outputs], 12)
        raise EvaluationError(
            f"the model has more inputs than the observation fills: {short_list(model.inputs, 12)}; if some are its "
            f'state, set state = {{ INPUT = "OUTPUT" }} for each, where the outputs are {outputs}'
        )
    return pairs


def recurrence_of(model: KerasPolicy, job: EpisodesJob, observations: Any) -> Recurrence | None:
    """Returns how the policy carries its state from step to step, or None if it has none that we can pass in."""
    stateful = stateful_layers(model.object)
    if job.state:
        pairs = _named_pairs(model, job.state)
    elif len(model.inputs) > len(leaves(observations)) and len(model.outputs) > 1:
        pairs = _find_pairs(model, observations)
    else:
        pairs = {}
    if pairs and stateful:
        raise EvaluationError("the model is stateful and also takes state as an input; play it in a `python` job")
    if pairs:
        return _StateAsInputs(model, job, pairs)
    if stateful and all(hasattr(layer, "return_state") for layer in stateful):
        return _StatefulLayers(model, job, stateful)
    return None
