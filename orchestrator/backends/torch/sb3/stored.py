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
from orchestrator.core.usercode import located

_LIBRARIES = ("stable_baselines3.", "sb3_contrib.", "torch.nn.modules.")
_OF_TRAINING = ("optimizer_class", "optimizer_kwargs", "sde_net_arch", "device")


def _space(stored: Inert) -> spaces.Space:
    """Gym's or Gymnasium's."""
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
            return spaces.Dict([(name, _space(each)) for name, each in known["spaces"].items()])
    raise EvaluationError(f"the agent has a space of the kind {stored.name}, which cannot be read")


def _as_observation(stored: Any) -> Any:
    if isinstance(stored, Inert | None):
        return as_numbers(stored)
    return {name: as_numbers(each) for name, each in stored.items()}


class Agent:
    def __init__(self, path: Path, modules: list[ModuleType], *, trust: bool) -> None:
        with zipfile.ZipFile(path) as archive:
            self.data = json.loads(archive.read("data"))
        self._modules, self._trust = modules, trust

    def _pickle(self, key: str) -> bytes | None:
        entry = self.data.get(key)
        return base64.b64decode(entry[":serialized:"]) if isinstance(entry, dict) and ":serialized:" in entry else None

    def _inert(self, key: str) -> Any:
        content = self._pickle(key)
        return self.data.get(key) if content is None else read_inert(content)

    def space(self, key: str) -> spaces.Space:
        return _space(self._inert(key))

    def observation(self, key: str) -> Any:
        return _as_observation(self._inert(key))

    def _class(self, stored: type[Inert]) -> Any:
        """Only a network's, and only from the libraries or the job's `imports`."""
        homes = [import_module(stored.module)] if stored.module.startswith(_LIBRARIES) else self._modules
        found = next(filter(None, (vars(home).get(stored.name) for home in homes)), None)
        if not isinstance(found, type) or not hasattr(found, "state_dict"):
            raise LookupError(f"uses {stored.module}.{stored.name}; name its file in `imports`, or")
        return found

    def _revived(self, value: Any) -> Any:
        if isinstance(value := as_numbers(value), Inert):
            raise LookupError(
                "holds code, such as a class that the training script defined; move that to `imports`, or"
            )
        if isinstance(value, dict):
            return {key: self._revived(each) for key, each in value.items() if key not in _OF_TRAINING}
        if isinstance(value, list | tuple):
            return type(value)(map(self._revived, value))
        return self._class(value) if isinstance(value, type) and issubclass(value, Inert) else value

    def setting(self, key: str) -> Any:
        try:
            return self._revived(self._inert(key))
        except LookupError as problem:
            if not self._trust:
                raise EvaluationError(f"the agent's {key} {problem.args[0]} {TRUST_ADVICE}") from None
        try:
            return cloudpickle.loads(self._pickle(key))
        except Exception as error:
            raise EvaluationError(f"cannot unpickle the agent's {key}: {located(error)}") from error


@dataclass(frozen=True)
class ObservationStatistics:
    # The mean and the variance, by the observation's part. The empty name stands for all of it.
    moments: dict[str, tuple[np.ndarray, np.ndarray]]
    limit: float
    epsilon: float
    # Of the observations that they describe.
    count: float
    # The last one that they were given, as the environment gave it.
    last_observation: Any

    @classmethod
    def read(cls, path: Path) -> "ObservationStatistics":
        try:
            saved = read_inert(path.read_bytes()).attributes
            running = saved["obs_rms"] if saved["norm_obs"] else {}
            parts = {"": running} if isinstance(running, Inert) else running
            moments = {
                key: (as_numbers(each.state["mean"]), as_numbers(each.state["var"])) for key, each in parts.items()
            }
            count = max((as_numbers(each.state["count"]) for each in parts.values()), default=0)
            limit, epsilon = float(as_numbers(saved["clip_obs"])), float(as_numbers(saved["epsilon"]))
            last = _as_observation(saved.get("old_obs"))
            return cls(moments, limit, epsilon, count, last if np.size(last) else None)
        except (ValueError, LookupError, AttributeError, TypeError):
            raise EvaluationError(f"{path.name} is damaged, or not what VecNormalize.save writes") from None

    def normalised(self, observations: Any, part: str = "") -> Any:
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
