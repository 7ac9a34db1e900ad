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

_MODE_SWITCHES = {"train": False, "training": False, "is_training": False, "deterministic": True}


class EagerModel(Model):
    has_usual_class_axis = False

    def __init__(self, forward: Callable[..., Any], job: PredictingJob) -> None:
        parameters = inspect.signature(forward).parameters.values()
        named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        self.switches = {each.name: _MODE_SWITCHES[each.name] for each in named if each.name in _MODE_SWITCHES}
        self._names = [each.name for each in named]
        self._required = [each.name for each in named if each.default is each.empty and each.name not in self.switches]
        self._takes_any_name = any(each.kind is each.VAR_KEYWORD for each in parameters)
        self.job = job
        # As of `(logits, loss)`, whose loss is None without labels.
        self._only_output: str | None = None
        # Several inputs can be found by name in a table or an archive.
        super().__init__([Port(name, None, "") for name in self._required] if len(self._required) > 1 else [], [])

    @abstractmethod
    def as_tensor(self, array: np.ndarray) -> Any: ...

    @abstractmethod
    def as_array(self, tensor: Any) -> np.ndarray | None:
        """None for what is no tensor."""

    def _arguments(self, x: Any) -> tuple[tuple, dict[str, Any]]:
        inputs = self.job.inputs
        if isinstance(x, tuple):
            names = list(inputs.values() if isinstance(inputs, dict) else inputs)
            if len(names) == len(x):
                return (), dict(zip(names, x, strict=True))
            return (x,) if len(self._names) == 1 < len(x) else x, {}
        if not isinstance(x, dict):
            return (x,), {}
        if isinstance(inputs, dict):
            x = {inputs[key]: value for key, value in x.items() if key in inputs} or x
        elif inputs and set(inputs) <= x.keys():
            x = {key: x[key] for key in inputs}
            if not x.keys() <= set(self._names) and len(self._names) >= len(x):
                return tuple(x.values()), {}
        if set(self._required) <= x.keys() and (self._takes_any_name or x.keys() <= set(self._names)):
            return (), x
        if len(self._required) <= 1:
            return (next(iter(x.values())) if len(x) == 1 else x,), {}
        raise EvaluationError(
            f"the model takes {short_list(self._names, 12)}, but the data has {short_list(x, 12)}; "
            "set `inputs` to a table from the data's names to the model's"
        )

    def _tensor(self, array: Any) -> Any:
        if is_text(array):
            raise EvaluationError("the data has text, and the model takes numbers; encode it in a function in `data`")
        return self.as_tensor(dense(array))

    def stage(self, x: Any) -> list[Any]:
        return list(mapped(self._tensor, self._arguments(x)))

    def _index(self, key: str) -> int:
        wanted = key or self.job.output or self._only_output
        has_logits = any(output.names[0] == "logits" for output in self.outputs)
        return index_of(wanted or ("logits" if has_logits else None), self.outputs, "metrics" if key else "output")

    def scored(self, key: str) -> Output:
        return self.outputs[self._index(key)]

    def named_outputs(self, returned: Any) -> list[Output]:
        return outputs_in(returned, [])

    def selected(self, returned: Any) -> dict[str, Any]:
        returned = returned._asdict() if hasattr(returned, "_fields") else returned
        returned = dict(returned) if isinstance(returned, Mapping) else returned
        self.outputs = self.named_outputs(returned)
        given = [each for each, value in zip(self.outputs, flat(returned), strict=True) if value is not None]
        self._only_output = given[0].names[0] if len(given) == 1 < len(self.outputs) else None
        return {key: flat(returned)[self._index(key)] for key in self.job.scored_outputs}

    def prediction(self, returned: Any) -> Prediction:
        outputs = {}
        for key, tensor in self.selected(returned).items():
            if (array := self.as_array(tensor)) is None:
                raise EvaluationError(
                    f"the model's output is a {type(tensor).__name__}, not a tensor; have `model` return one that is"
                )
            outputs[key] = array
        return Prediction(outputs)
