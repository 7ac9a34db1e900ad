"""What an agent's zip and its statistics say, read without running their pickles."""

import base64
import json
import zipfile
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle
import numpy as np
from gymnasium import spaces

from orchestrator.backends.torch.files import TRUST_ADVICE
from orchestrator.checkpoints.parsers.pickles import Inert, as_dtype, as_numbers, read_inert
from orchestrator.core.errors import EvaluationError
from orchestrator.core.usercode import describe_with_location

_LIBRARIES = ("stable_baselines3.", "sb3_contrib.", "torch.nn.modules.")
_OF_TRAINING = ("optimizer_class", "optimizer_kwargs", "sde_net_arch", "device")


def _rebuild_space(stored: Inert) -> spaces.Space:
    """Returns the Gymnasium space for the stand-in of a pickled space, which may be Gym's or Gymnasium's."""
    known = {name.lstrip("_"): as_numbers(value) for name, value in stored.attributes.items()}
    match stored.name:
        case "Box":
            return spaces.Box(known["low"], known["high"], dtype=as_dtype(known["dtype"]).type)
        case "Discrete":
            return spaces.Discrete(known["n"], start=known.get("start", 0))
        case "MultiDiscrete":
            return spaces.MultiDiscrete(known["nvec"])
        case "MultiBinary":
            return spaces.MultiBinary(known["n"])
        case "Dict":
            return spaces.Dict([(name, _rebuild_space(each)) for name, each in known["spaces"].items()])
    raise EvaluationError(f"the agent has a space of the kind {stored.name}, which cannot be read")


def _as_observation(stored: Any) -> Any:
    """Converts the stand-in of an observation to an array, or to a dict of arrays."""
    if isinstance(stored, Inert | None):
        return as_numbers(stored)
    return {name: as_numbers(each) for name, each in stored.items()}


class Agent:
    """The settings in an agent's zip. `data` holds them as they are stored, some as JSON and some as pickles."""

    def __init__(self, path: Path, modules: list[ModuleType], *, trust: bool) -> None:
        with zipfile.ZipFile(path) as archive:
            self.data = json.loads(archive.read("data"))
        self._modules = modules
        self._trust = trust

    def _pickled_bytes(self, key: str) -> bytes | None:
        """Returns the pickle that is stored under that key, or None if the entry is not pickled."""
        entry = self.data.get(key)
        if isinstance(entry, dict) and ":serialized:" in entry:
            return base64.b64decode(entry[":serialized:"])
        return None

    def _read_entry(self, key: str) -> Any:
        """Returns the entry under that key, with stand-ins for any pickled objects."""
        content = self._pickled_bytes(key)
        return self.data.get(key) if content is None else read_inert(content)

    def space(self, key: str) -> spaces.Space:
        return _rebuild_space(self._read_entry(key))

    def observation(self, key: str) -> Any:
        return _as_observation(self._read_entry(key))

    def _find_class(self, stored: type[Inert]) -> Any:
        """Returns the real class for a stand-in.

        Raises LookupError unless it is the class of a network, from the libraries or from the job's `imports`.
        """
        modules = [import_module(stored.module)] if stored.module.startswith(_LIBRARIES) else self._modules
        candidates = (vars(module).get(stored.name) for module in modules)
        found = next(filter(None, candidates), None)
        if not isinstance(found, type) or not hasattr(found, "state_dict"):
            raise LookupError(f"uses {stored.module}.{stored.name}; name its file in `imports`, or")
        return found

    def _revive(self, value: Any) -> Any:
        """Returns the value with real classes in place of stand-ins. Raises LookupError if it holds other code."""
        value = as_numbers(value)
        if isinstance(value, Inert):
            raise LookupError(
                "holds code, such as a class that the training script defined; move that to `imports`, or"
            )
        if isinstance(value, dict):
            return {key: self._revive(each) for key, each in value.items() if key not in _OF_TRAINING}
        if isinstance(value, list | tuple):
            return type(value)(map(self._revive, value))
        if isinstance(value, type) and issubclass(value, Inert):
            return self._find_class(value)
        return value

    def setting(self, key: str) -> Any:
        """Returns the setting under that key. One that holds code is unpickled only with `trust`."""
        try:
            return self._revive(self._read_entry(key))
        except LookupError as problem:
            if not self._trust:
                raise EvaluationError(f"the agent's {key} {problem.args[0]} {TRUST_ADVICE}") from None
        try:
            return cloudpickle.loads(self._pickled_bytes(key))
        except Exception as error:
            raise EvaluationError(f"cannot unpickle the agent's {key}: {describe_with_location(error)}") from error


@dataclass(frozen=True)
class ObservationStatistics:
    """The running statistics with which VecNormalize normalises observations."""

    # The mean and the variance, by the observation's part. The empty name stands for all of it.
    moments: dict[str, tuple[np.ndarray, np.ndarray]]
    limit: float
    epsilon: float
    # The number of observations that they describe.
    count: float
    # The last observation that they were given, as the environment gave it.
    last_observation: Any

    @classmethod
    def read(cls, path: Path) -> "ObservationStatistics":
        """Reads a file of `VecNormalize.save`. Raises EvaluationError if it is damaged or something else."""
        try:
            saved = read_inert(path.read_bytes()).attributes
            running = saved["obs_rms"] if saved["norm_obs"] else {}
            parts = {"": running} if isinstance(running, Inert) else running
            moments = {
                key: (as_numbers(each.state["mean"]), as_numbers(each.state["var"])) for key, each in parts.items()
            }
            count = max((as_numbers(each.state["count"]) for each in parts.values()), default=0)
            limit = float(as_numbers(saved["clip_obs"]))
            epsilon = float(as_numbers(saved["epsilon"]))
            last = _as_observation(saved.get("old_obs"))
            return cls(moments, limit, epsilon, count, last if np.size(last) else None)
        except (ValueError, LookupError, AttributeError, TypeError):
            raise EvaluationError(f"{path.name} is damaged, or not what VecNormalize.save writes") from None

    def normalised(self, observations: Any, part: str = "") -> Any:
        """Returns the observations as VecNormalize would give them to the agent."""
        if isinstance(observations, dict):
            return {key: self.normalised(each, key) for key, each in observations.items()}
        if part not in self.moments:
            return observations
        mean, variance = self.moments[part]
        if np.shape(mean) != observations.shape[1:]:
            raise EvaluationError(
                f"the statistics are of observations of shape {np.shape(mean)}, not {observations.shape[1:]}; "
                "if frames are stacked after they are normalised, play the agent in a `python` job"
            )
        scaled = (observations - mean) / np.sqrt(variance + self.epsilon)
        return np.clip(scaled, -self.limit, self.limit).astype(np.float32)
