"""The back end for Stable-Baselines3. It builds only the policy, and plays its likeliest action."""

import inspect
from pathlib import Path
from typing import Any

import numpy as np
import torch._dynamo  # noqa: F401  Each policy makes an optimiser, which would import this in every worker.
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy

from orchestrator.backends.interface import Contents, Log, ModelLoader, SampleInputs
from orchestrator.backends.model import Model, Output, Prediction
from orchestrator.backends.shared.builder import Builder
from orchestrator.backends.torch import backend, restoring
from orchestrator.backends.torch.files import load_saved
from orchestrator.backends.torch.sb3.stored import Agent, ObservationStatistics
from orchestrator.backends.torch.setup import bound_threads, seed_library
from orchestrator.checkpoints.formats.sb3 import NO_STATISTICS, statistics_names
from orchestrator.config.jobs import ModelJob, PredictingJob
from orchestrator.core.errors import EvaluationError, JobError
from orchestrator.core.paths import absolute
from orchestrator.protocol.messages import CheckpointCopy
from orchestrator.runtime.arrays import leaves

# In standard deviations. VecNormalize clips what it gives at as many.
_FAR = _CLIPPED_AT = 10


def _shows_normalising(seen: Any, original: Any, space: Any) -> bool:
    """An agent stores its last observation twice. As the agent saw it, it may be one that no environment gives."""
    if isinstance(space, spaces.Dict):
        return any(_shows_normalising(seen[key], original[key], each) for key, each in space.items())
    if not isinstance(space, spaces.Box) or seen.shape[1:] != space.shape:
        return False
    is_inside = [bool(((each >= space.low - 1e-4) & (each <= space.high + 1e-4)).all()) for each in (seen, original)]
    return seen.dtype != original.dtype or is_inside == [False, True]


def _is_scaled_down(seen: Any, original: Any, starts: Any) -> bool:
    """Without VecNormalize the two are one step apart. With it, one is like the environment's and the other near 0."""
    if isinstance(starts, dict):
        return any(_is_scaled_down(seen[key], original[key], each) for key, each in starts.items() if key in seen)
    if np.shape(seen)[1:] != np.shape(starts)[1:] or np.asarray(starts).dtype.kind != "f":
        return False
    spread = starts.std(0)
    is_usual = (spread > 0) & (abs(original - starts.mean(0)) < _FAR * spread)
    is_apart = (abs(seen - original) > _FAR * spread) & (abs(seen) < abs(original) / 2)
    return bool((is_usual & is_apart).all(0).any() and (abs(seen) <= _CLIPPED_AT).all())


def _was_normalised(agent: Agent) -> bool:
    if (original := agent.observation("_last_original_obs")) is None:
        return False
    is_on_policy = "gae_lambda" in agent.data
    return is_on_policy or _shows_normalising(
        agent.observation("_last_obs"), original, agent.space("observation_space")
    )


def _has_normalised(statistics: ObservationStatistics, agent: Agent) -> bool:
    """Returns whether they turn a last raw observation into the one that the agent saw, which proves them its own."""
    seen = leaves(agent.observation("_last_obs"))
    for raw in (agent.observation("_last_original_obs"), statistics.last_observation):
        made = leaves(statistics.normalised(raw)) if raw is not None else []
        is_alike = bool(seen) and [each.shape for each in made] == [each.shape for each in seen]
        if is_alike and all(np.allclose(first, second, atol=1e-4) for first, second in zip(made, seen, strict=True)):
            return True
    return False


def _is_same(stored: Any, given: Any) -> bool:
    if isinstance(stored, spaces.Box) and isinstance(given, spaces.Box):
        return stored.shape == given.shape and np.allclose([stored.low, stored.high], [given.low, given.high])
    return bool(stored == given)


class _Policy(Model):
    gives_actions = True

    def __init__(
        self, policy: Any, statistics: ObservationStatistics | None, last_observations: tuple[Any, Any] | None
    ) -> None:
        """`last_observations` are given where nothing else says whether it trained on normalised ones."""
        super().__init__([], [Output(("action",))])
        self.policy, self._statistics = policy, statistics
        self._last_observations = last_observations
        self.takes_action_masks = "action_masks" in inspect.signature(policy.predict).parameters

    def require_observations(self, starts: Any) -> None:
        if self._last_observations and _is_scaled_down(*self._last_observations, starts):
            raise EvaluationError(NO_STATISTICS)

    def require_actions(self, space: Any) -> None:
        if not _is_same(self.policy.action_space, space):
            raise EvaluationError(
                f"the agent's actions are {self.policy.action_space}, but the environment's are {space}; "
                "set `env` to a function that wraps it as the trainer did"
            )

    @property
    def staging_key(self) -> tuple:
        return (self.identity,)

    def stage(self, x: Any) -> list[Any]:
        return [self._statistics.normalised(x) if self._statistics else x]

    def run(self, staged: list[Any]) -> Prediction:
        masks = {"action_masks": self.action_masks} if self.takes_action_masks else {}
        try:
            return Prediction({"": self.policy.predict(staged[0], deterministic=True, **masks)[0]})
        except ValueError as error:
            if "observation shape" not in str(error):
                raise
            raise EvaluationError(
                f"the agent observes {self.policy.observation_space}, which is not what the environment gives; "
                "set `env` to a function that wraps it as the trainer did"
            ) from error

    def weights_digest(self) -> str | None:
        return restoring.digest_of_weights(self.policy)


class _Loader:
    def __init__(self, job: PredictingJob, base: Path) -> None:
        self._job, self._modules = job, Builder(job, base).modules
        self._normalize = getattr(job, "normalize", None)
        self._named = absolute(self._normalize, base) if self._normalize else None
        if self._named and not self._named.is_file():
            raise JobError(f"{self._named} does not exist; correct `normalize`")

    def _statistics(self, checkpoint: CheckpointCopy, agent: Agent, log: Log) -> ObservationStatistics | None:
        if self._normalize is not None:
            return ObservationStatistics.read(self._named) if self._named else None
        if agent.data.get("_last_obs") is not None and agent.data.get("_last_original_obs", True) is None:
            return None  # It trained without VecNormalize, so any statistics beside it are another agent's.
        for path in filter(Path.exists, map(checkpoint.path.with_name, statistics_names(checkpoint.path.name))):
            statistics, steps = ObservationStatistics.read(path), agent.data.get("num_timesteps") or 0
            log(f"observations are normalised by {path.name}")
            is_of_this_step = abs(statistics.count - steps) <= steps / 10 + 2 * (agent.data.get("n_envs") or 1)
            is_paired_by_name = "_steps" in path.name
            if statistics.count and not (is_of_this_step or is_paired_by_name or _has_normalised(statistics, agent)):
                raise EvaluationError(
                    f"{path.name} is from about step {statistics.count:.0f}, and the agent from {steps}; save each "
                    "agent's own statistics beside it, or name that file in `normalize` to score the two together"
                )
            return statistics
        if _was_normalised(agent):
            raise EvaluationError(NO_STATISTICS)
        return None

    def load(self, checkpoint: CheckpointCopy, sample: SampleInputs, seed: int, log: Log) -> Model:
        bound_threads()
        seed_library(seed)
        agent = Agent(checkpoint.path, self._modules, trust=self._job.trust)
        kind, options = agent.setting("policy_class"), dict(agent.setting("policy_kwargs") or {})
        if "Recurrent" in kind.__name__:
            raise EvaluationError("a recurrent policy keeps state between steps; play it in a `python` job")
        if issubclass(kind, ActorCriticPolicy):
            options["use_sde"] = bool(agent.data.get("use_sde"))
        policy = kind(agent.space("observation_space"), agent.space("action_space"), lambda _: 0.0, **options)
        restoring.restore(policy, load_saved(checkpoint.path, trust=self._job.trust), self._job)
        # The likeliest of several NaNs would pass for a choice.
        if broken := [name for name, weight in policy.named_parameters() if weight.isnan().any()]:
            raise EvaluationError(f"{broken[0]} is NaN, so the agent chooses no action")
        statistics, original = self._statistics(checkpoint, agent, log), agent.observation("_last_original_obs")
        is_in_doubt = statistics is None and self._normalize is None and original is not None
        return _Policy(policy, statistics, (agent.observation("_last_obs"), original) if is_in_doubt else None)


class _StableBaselines(backend.Torch):
    def loader(self, job: PredictingJob, base: Path) -> ModelLoader:
        return _Loader(job, base)

    def contents(self, checkpoint: CheckpointCopy, job: ModelJob, base: Path, *, lacks_graph: bool) -> Contents:
        variables = super().contents(checkpoint, job, base, lacks_graph=lacks_graph).variables
        return Contents("Stable-Baselines3", variables, has_architecture=True, usual_keys={"kind": "episodes"})


BACKEND = _StableBaselines()
