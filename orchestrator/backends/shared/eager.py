"""A model that is a plain callable and declares neither inputs nor outputs, as in PyTorch and Flax."""

import inspect
from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from orchestrator.backends.model import Model, Output, Prediction
from orchestrator.backends.shared.inputs import Port
from orchestrator.backends.shared.outputs import flat, index_of, outputs_in
from orchestrator.config.jobs import PredictingJob
from orchestrator.core.errors import EvaluationError, short_list
from orchestrator.runtime.arrays import dense, is_text, mapped

# These parameters of `forward` choose between training and inference. Each has its value for inference here.
_MODE_SWITCHES = {"train": False, "training": False, "is_training": False, "deterministic": True}


class EagerModel(Model):
    """Learns its inputs from the signature of `forward`, and its outputs from what that returns."""

    has_usual_class_axis = False

    def __init__(self, forward: Callable[..., Any], job: PredictingJob) -> None:
        parameters = inspect.signature(forward).parameters.values()
        named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        self.switches = {each.name: _MODE_SWITCHES[each.name] for each in named if each.name in _MODE_SWITCHES}
        self._parameter_names = [each.name for each in named]
        self._required_names = [
            each.name for each in named if each.default is each.empty and each.name not in self.switches
        ]
        self._takes_any_name = any(each.kind is each.VAR_KEYWORD for each in parameters)
        self.job = job
        # The name of the only output that is not None, as in `(logits, loss)` when there are no labels.
        self._only_output: str | None = None
        # Several inputs can be found by name in a table or an archive.
        inputs = [Port(name, None, "") for name in self._required_names] if len(self._required_names) > 1 else []
        super().__init__(inputs, [])

    @abstractmethod
    def as_tensor(self, array: np.ndarray) -> Any:
        """Converts an array to the framework's tensor."""

    @abstractmethod
    def as_array(self, tensor: Any) -> np.ndarray | None:
        """Converts the framework's tensor to an array. Returns None for anything that is not a tensor."""

    def _arguments_for(self, x: Any) -> tuple[tuple, dict[str, Any]]:
        """Returns the positional and the keyword arguments with which `forward` gets these inputs."""
        if isinstance(x, tuple):
            return self._arguments_for_tuple(x)
        if isinstance(x, dict):
            return self._arguments_for_dict(x)
        return (x,), {}

    def _arguments_for_tuple(self, x: tuple) -> tuple[tuple, dict[str, Any]]:
        inputs = self.job.inputs
        names = list(inputs.values() if isinstance(inputs, dict) else inputs)
        if len(names) == len(x):
            return (), dict(zip(names, x, strict=True))
        if len(self._parameter_names) == 1 and len(x) > 1:
            return (x,), {}
        return x, {}

    def _arguments_for_dict(self, x: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        inputs = self.job.inputs
        parameters = set(self._parameter_names)
        if isinstance(inputs, dict):
            renamed = {inputs[key]: value for key, value in x.items() if key in inputs}
            x = renamed or x
        elif inputs and set(inputs) <= x.keys():
            x = {key: x[key] for key in inputs}
            if not x.keys() <= parameters and len(parameters) >= len(x):
                return tuple(x.values()), {}
        if set(self._required_names) <= x.keys() and (self._takes_any_name or x.keys() <= parameters):
            return (), x
        if len(self._required_names) <= 1:
            argument = next(iter(x.values())) if len(x) == 1 else x
            return (argument,), {}
        raise EvaluationError(
            f"the model takes {short_list(self._parameter_names, 12)}, but the data has {short_list(x, 12)}; "
            "set `inputs` to a table from the data's names to the model's"
        )

    def _stage_array(self, array: Any) -> Any:
        if is_text(array):
            raise EvaluationError("the data has text, and the model takes numbers; encode it in a function in `data`")
        return self.as_tensor(dense(array))

    def stage(self, x: Any) -> list[Any]:
        return list(mapped(self._stage_array, self._arguments_for(x)))

    def _index(self, key: str) -> int:
        """Returns the position of the output that a key of the job's `scored_outputs` stands for."""
        wanted = key or self.job.output or self._only_output
        if not wanted and any(output.names[0] == "logits" for output in self.outputs):
            wanted = "logits"
        return index_of(wanted or None, self.outputs, "metrics" if key else "output")

    def scored(self, key: str) -> Output:
        return self.outputs[self._index(key)]

    def named_outputs(self, returned: Any) -> list[Output]:
        """Returns the names of the outputs in what `forward` returned."""
        return outputs_in(returned, [])

    def selected(self, returned: Any) -> dict[str, Any]:
        """Returns the tensors that the job scores, out of what `forward` returned. It also fills in `outputs`."""
        if hasattr(returned, "_fields"):
            returned = returned._asdict()
        if isinstance(returned, Mapping):
            returned = dict(returned)
        self.outputs = self.named_outputs(returned)
        values = flat(returned)
        present = [output for output, value in zip(self.outputs, values, strict=True) if value is not None]
        has_only_one = len(present) == 1 and len(self.outputs) > 1
        self._only_output = present[0].names[0] if has_only_one else None
        return {key: values[self._index(key)] for key in self.job.scored_outputs}

    def prediction(self, returned: Any) -> Prediction:
        """Converts what `forward` returned to a Prediction of the scored outputs."""
        outputs = {}
        for key, tensor in self.selected(returned).items():
            if (array := self.as_array(tensor)) is None:
                raise EvaluationError(
                    f"the model's output is a {type(tensor).__name__}, not a tensor; have `model` return one that is"
                )
            outputs[key] = array
        return Prediction(outputs)
