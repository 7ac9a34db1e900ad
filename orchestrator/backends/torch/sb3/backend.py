"""The back end for Stable-Baselines3. It builds only the policy, and plays its likeliest action."""

import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy

from orchestrator.backends.interface import Backend, Contents, Log, ModelLoader, SampleInputs
from orchestrator.backends.model import Model, Output, Prediction, Recurrence
from orchestrator.backends.shared.builder import Builder
from orchestrator.backends.torch import backend, internals, restoring
from orchestrator.backends.torch.files import load_saved
from orchestrator.backends.torch.sb3.stored import Agent, ObservationStatistics
from orchestrator.backends.torch.setup import bound_threads, seed_library
from orchestrator.checkpoints.formats.sb3 import NO_STATISTICS, statistics_names
from orchestrator.config.jobs import ModelJob, PredictingJob
from orchestrator.core.errors import EvaluationError, JobError
from orchestrator.core.paths import absolute
from orchestrator.protocol.messages import CheckpointCopy
from orchestrator.runtime.arrays import leaves

# Observations that differ by this many standard deviations are far apart.
_FAR = 10
# VecNormalize clips the observations that it returns at this size.
_CLIPPED_AT = 10
# Each policy makes an optimiser. The fork server does its import once, for all workers.
internals.import_what_optimisers_need()


def _possible_bounds(space: spaces.Box) -> Iterator[np.ndarray]:
    """Yields the space's lower and upper bounds, and what they would be if it is a stack of frames.

    VecFrameStack repeats each bound in place, though it puts whole frames one after another.
    """
    bounds = np.stack([space.low, space.high])
    yield bounds
    width = bounds.shape[-1]
    for frames in (count for count in range(2, width + 1) if width % count == 0):
        of_one_frame = bounds[..., ::frames]
        if np.array_equal(np.repeat(of_one_frame, frames, axis=-1), bounds):
            yield np.tile(of_one_frame, frames)


def _is_inside(observation: Any, space: spaces.Box) -> bool:
    bounds = _possible_bounds(space)
    return any(((observation >= low - 1e-4) & (observation <= high + 1e-4)).all() for low, high in bounds)


def _shows_normalising(seen: Any, original: Any, space: Any) -> bool:
    """Returns whether the observation that the agent saw is one that the environment cannot have given.

    An agent stores its last observation twice: as it saw it, and as the environment gave it.
    """
    if isinstance(space, spaces.Dict):
        return any(_shows_normalising(seen[key], original[key], each) for key, each in space.items())
    if not isinstance(space, spaces.Box) or seen.shape[1:] != space.shape:
        return False
    is_seen_inside = _is_inside(seen, space)
    is_original_inside = _is_inside(original, space)
    return seen.dtype != original.dtype or (is_original_inside and not is_seen_inside)


def _is_scaled_down(seen: Any, original: Any, starts: Any) -> bool:
    """Returns whether the observation that the agent saw looks like a normalised form of the original one.

    Without VecNormalize, the two are one step apart. With it, the original is like the environment's `starts`, and the
    other is near 0.
    """
    if isinstance(starts, dict):
        return any(_is_scaled_down(seen[key], original[key], each) for key, each in starts.items() if key in seen)
    if np.shape(seen)[1:] != np.shape(starts)[1:] or np.asarray(starts).dtype.kind != "f":
        return False
    spread = starts.std(0)
    is_usual = (spread > 0) & (abs(original - starts.mean(0)) < _FAR * spread)
    is_apart = (abs(seen - original) > _FAR * spread) & (abs(seen) < abs(original) / 2)
    return bool((is_usual & is_apart).all(0).any() and (abs(seen) <= _CLIPPED_AT).all())


def _was_normalised(agent: Agent) -> bool:
    """Returns whether the agent's own file shows that it trained on normalised observations."""
    original = agent.observation("_last_original_obs")
    if original is None:
        return False
    is_on_policy = "gae_lambda" in agent.data
    if is_on_policy:
        return True
    return _shows_normalising(agent.observation("_last_obs"), original, agent.space("observation_space"))


def _has_normalised(statistics: ObservationStatistics, agent: Agent) -> bool:
    """Returns whether they turn a last raw observation into the one that the agent saw, which proves them its own."""
    seen = leaves(agent.observation("_last_obs"))
    for raw in (agent.observation("_last_original_obs"), statistics.last_observation):
        made = leaves(statistics.normalised(raw)) if raw is not None else []
        is_alike = bool(seen) and [each.shape for each in made] == [each.shape for each in seen]
        if is_alike and all(np.allclose(first, second, atol=1e-4) for first, second in zip(made, seen, strict=True)):
            return True
    return False


def _require_own_statistics(statistics: ObservationStatistics, path: Path, agent: Agent) -> None:
    """Raises EvaluationError if the statistics seem to be from another step of training than the agent."""
    steps = agent.data.get("num_timesteps") or 0
    environments = agent.data.get("n_envs") or 1
    is_of_this_step = abs(statistics.count - steps) <= steps / 10 + 2 * environments
    is_paired_by_name = "_steps" in path.name
    if statistics.count and not (is_of_this_step or is_paired_by_name or _has_normalised(statistics, agent)):
        raise EvaluationError(
            f"{path.name} is from about step {statistics.count:.0f}, and the agent from {steps}; save each "
            "agent's own statistics beside it, or name that file in `normalize` to score the two together"
        )


def _is_same_space(stored: Any, given: Any) -> bool:
    if isinstance(stored, spaces.Box) and isinstance(given, spaces.Box):
        return stored.shape == given.shape and np.allclose([stored.low, stored.high], [given.low, given.high])
    return bool(stored == given)


class _Policy(Model):
    """An agent's policy, with the statistics that normalise its observations if it trained with any."""

    gives_actions = True

    def __init__(
        self, policy: Any, statistics: ObservationStatistics | None, last_observations: tuple[Any, Any] | None
    ) -> None:
        """`last_observations` are given where nothing else says whether it trained on normalised ones."""
        super().__init__([], [Output(("action",))])
        self.policy = policy
        self._statistics = statistics
        self._last_observations = last_observations
        self.takes_action_masks = "action_masks" in inspect.signature(policy.predict).parameters

    def require_observations(self, starts: Any) -> None:
        if self._last_observations and _is_scaled_down(*self._last_observations, starts):
            raise EvaluationError(NO_STATISTICS)

    def require_actions(self, space: Any) -> None:
        if not _is_same_space(self.policy.action_space, space):
            raise EvaluationError(
                f"the agent's actions are {self.policy.action_space}, but the environment's are {space}; "
                "set `env` to a function that wraps it as the trainer did"
            )

    @property
    def staging_key(self) -> tuple:
        return (self.identity,)

    def stage(self, x: Any) -> list[Any]:
        return [self._statistics.normalised(x) if self._statistics else x]

    def recurrence(self, observations: Any) -> Recurrence | None:
        return _Lstm(self) if hasattr(self.policy, "lstm_hidden_state_shape") else None

    def run(self, staged: list[Any]) -> Prediction:
        return Prediction({"": self.act(staged[0])[0]})

    def act(self, observations: Any, state: tuple[np.ndarray, ...] | None = None) -> tuple[np.ndarray, Any]:
        """Returns the likeliest actions, and a recurrent policy's next state."""
        masks = {"action_masks": self.action_masks} if self.takes_action_masks else {}
        try:
            return self.policy.predict(observations, state=state, deterministic=True, **masks)
        except ValueError as error:
            if "observation shape" not in str(error):
                raise
            raise EvaluationError(
                f"the agent observes {self.policy.observation_space}, which is not what the environment gives; "
                "set `env` to a function that wraps it as the trainer did"
            ) from error

    def weights_digest(self) -> str | None:
        return restoring.digest_of_weights(self.policy)


class _Lstm(Recurrence):
    """The memory of RecurrentPPO's policy, whose two arrays have their layers first and their episodes second."""

    def __init__(self, model: _Policy) -> None:
        layers, _, size = model.policy.lstm_hidden_state_shape
        super().__init__([np.zeros((layers, size), "float32")] * 2, [])
        self._model = model

    def step(self, observations: Any, state: list[np.ndarray]) -> tuple[np.ndarray, list[np.ndarray]]:
        (staged,) = self._model.stage(observations)
        actions, next_state = self._model.act(
            staged, tuple(np.ascontiguousarray(each.swapaxes(0, 1)) for each in state)
        )
        return actions, [each.swapaxes(0, 1) for each in next_state]


class _Loader:
    """Builds a new policy for each checkpoint, from the settings that the agent stores."""

    def __init__(self, job: PredictingJob, base: Path) -> None:
        self._job = job
        self._modules = Builder(job, base).modules
        self._normalize = getattr(job, "normalize", None)
        self._statistics_file = absolute(self._normalize, base) if self._normalize else None
        if self._statistics_file and not self._statistics_file.is_file():
            raise JobError(f"{self._statistics_file} does not exist; correct `normalize`")

    def _find_statistics(self, checkpoint: CheckpointCopy, agent: Agent, log: Log) -> ObservationStatistics | None:
        """Returns the statistics that the job names, or those beside the agent, or None if it needs none.

        Raises EvaluationError if it needs some, and its own are not there.
        """
        if self._normalize is not None:
            return ObservationStatistics.read(self._statistics_file) if self._statistics_file else None
        if agent.data.get("_last_obs") is not None and agent.data.get("_last_original_obs", True) is None:
            return None  # It trained without VecNormalize, so any statistics beside it are another agent's.
        for name in statistics_names(checkpoint.path.name):
            path = checkpoint.path.with_name(name)
            if path.exists():
                statistics = ObservationStatistics.read(path)
                log(f"observations are normalised by {path.name}")
                _require_own_statistics(statistics, path, agent)
                return statistics
        if _was_normalised(agent):
            raise EvaluationError(NO_STATISTICS)
        return None

    def _build_policy(self, agent: Agent) -> Any:
        policy_class = agent.setting("policy_class")
        options = dict(agent.setting("policy_kwargs") or {})
        if issubclass(policy_class, ActorCriticPolicy):
            options["use_sde"] = bool(agent.data.get("use_sde"))
        # The third argument is the schedule of the learning rate.
        return policy_class(agent.space("observation_space"), agent.space("action_space"), lambda _: 0.0, **options)

    def load(self, checkpoint: CheckpointCopy, sample: SampleInputs, seed: int, log: Log) -> Model:
        bound_threads()
        seed_library(seed)
        agent = Agent(checkpoint.path, self._modules, trust=self._job.trust)
        policy = self._build_policy(agent)
        restoring.restore(policy, load_saved(checkpoint.path, trust=self._job.trust), self._job)
        # The likeliest of several NaNs would pass for a choice.
        if broken := [name for name, weight in policy.named_parameters() if weight.isnan().any()]:
            raise EvaluationError(f"{broken[0]} is NaN, so the agent chooses no action")
        statistics = self._find_statistics(checkpoint, agent, log)
        original = agent.observation("_last_original_obs")
        is_in_doubt = statistics is None and self._normalize is None and original is not None
        last_observations = (agent.observation("_last_obs"), original) if is_in_doubt else None
        return _Policy(policy, statistics, last_observations)


class _StableBaselines(backend.Torch):
    """The back end for the zip files of Stable-Baselines3."""

    def loader(self, job: PredictingJob, base: Path) -> ModelLoader:
        return _Loader(job, base)

    average = Backend.average

    def contents(self, checkpoint: CheckpointCopy, job: ModelJob, base: Path, *, lacks_graph: bool) -> Contents:
        variables = super().contents(checkpoint, job, base, lacks_graph=lacks_graph).variables
        return Contents("Stable-Baselines3", variables, has_architecture=True, usual_keys={"kind": "episodes"})


BACKEND = _StableBaselines()
