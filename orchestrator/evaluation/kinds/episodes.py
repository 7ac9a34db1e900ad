"""Plays Gymnasium episodes in lockstep, with one batched model call for each step of them all."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from orchestrator.backends import load_backend
from orchestrator.backends.interface import Backend
from orchestrator.backends.model import Model
from orchestrator.config.jobs import EpisodesJob
from orchestrator.core import limits
from orchestrator.core.attempt import Attempt, seed_everything
from orchestrator.core.errors import EvaluationError, JobError, describe
from orchestrator.core.messages import Episode
from orchestrator.core.usercode import is_reference, load_callable
from orchestrator.evaluation.data.batch import FIXED_BATCH_SIZE, Batch
from orchestrator.evaluation.kinds import Evaluator, environments
from orchestrator.evaluation.kinds.policies import make_policy, stack_observations
from orchestrator.evaluation.returned import summarise_episodes

_TRIAL_STEPS = 1000
_FEWEST_STARTS = 8


@dataclass(slots=True)
class _Game:
    index: int
    env: Any
    observation: Any
    began_at_turn: int
    began_at_share: float
    reward: float = 0.0


def _maker(job: EpisodesJob, base: Path) -> Callable[[], Any]:
    name = job.env
    # `package:Name-v0` is Gymnasium's own way to name an environment in a package.
    if is_reference(name):
        return load_callable(name, base)
    try:
        with gym.make(name) as env:
            spec = env.spec
    except gym.error.Error as error:
        raise JobError(f"cannot make the environment {name!r}: {describe(error)}") from None
    return lambda: gym.make(spec or name, disable_env_checker=True)


class _Player:
    def __init__(self, job: EpisodesJob, base: Path, backend: Backend) -> None:
        # First, since `imports` may register the environment.
        self._loader = backend.loader(job, base)
        self._job, make = job, _maker(job, base)
        self._make = lambda: environments.adapted(make(), job)
        first, second = self._make(), self._make()
        if not all(hasattr(first, name) for name in ("reset", "step", "action_space", "observation_space")):
            raise JobError(f"{job.env} returned {first!r:.60}, not a Gymnasium environment")
        self._is_shared = first.unwrapped is second.unwrapped if hasattr(first, "unwrapped") else first is second
        self._space, self._actions = first.observation_space, first.action_space
        self._has_width_one = self._is_shared or getattr(getattr(first, "unwrapped", None), "num_envs", 1) > 1
        count = min(job.episodes, FIXED_BATCH_SIZE)
        starts = [environments.reset(first, job.seed + index) for index in range(max(count, _FEWEST_STARTS))]
        self._starts, self._sample = stack_observations(starts), stack_observations(starts[:count])
        self._policy = self._own_policy = make_policy(job, base, first.action_space)
        if isinstance(self._actions, gym.spaces.Discrete) and not (job.policy or job.actions):
            self._own_policy = make_policy(job, base, gym.spaces.Discrete(self._actions.n))
        if not self._has_width_one and min(job.episodes, job.lockstep) > 1:
            self._has_width_one = environments.disturb_each_other(first, second)
        for env in () if self._is_shared else (first, second):
            env.close()

    def __call__(self, attempt: Attempt) -> None:
        with attempt.phase("restore"):
            model = self._loader.load(attempt.request.checkpoint, self._inputs, attempt.request.seed, attempt.log)
            attempt.result.weights = model.weights_digest()
        if not (self._job.policy or self._job.actions):
            model.require_actions(self._actions)
        model.require_observations(self._starts)
        seed_everything(attempt.request.seed)
        attempt.model, attempt.fixed_batches = (model, {"default": Batch.of(self._inputs(model))})
        attempt.result.episodes = self._play(model, attempt)
        summarise_episodes(attempt.result)

    def _inputs(self, model: Model | None) -> Any:
        return self._encoded(model, self._sample) if model else self._sample

    def _encoded(self, model: Model, observations: Any) -> Any:
        """A network over a discrete observation usually takes it one-hot."""
        space, shape = self._space, model.inputs[0].shape if model.inputs else None
        if isinstance(space, gym.spaces.Discrete) and shape is not None and shape[1:] == (space.n,) and space.n > 1:
            return np.eye(space.n, dtype="float32")[observations - space.start]
        return observations

    def _play(self, model: Model, attempt: Attempt) -> list[Episode]:
        """Every episode is played to its own end with its own seed, so short ones are not favoured."""
        job, request = self._job, attempt.request
        count = 1 if request.trial else job.episodes
        max_steps = job.max_steps or (_TRIAL_STEPS if request.trial else limits.STEPS_PER_EPISODE + 1)
        policy = self._own_policy if model.gives_actions else self._policy
        width = 1 if self._has_width_one or model.remembers_inputs else job.lockstep
        finished: dict[int, Episode] = {}
        games: list[_Game] = []
        # Each turn's time is shared among the episodes that took part in it.
        turn, share, clock = 0, 0.0, time.perf_counter()
        while len(finished) < count:
            while len(games) < width and (index := len(finished) + len(games)) < count:
                # A new environment each time, since a reset need not clear a wrapper's statistics.
                env = self._make()
                games.append(_Game(index, env, environments.reset(env, request.seed + index), turn, share))
                model.reset_state()
            observations = self._encoded(model, stack_observations([game.observation for game in games]))
            if model.takes_action_masks:
                model.action_masks = np.stack([environments.action_mask(game.env) for game in games])
            actions = policy(model.predict(model.stage(observations)), len(games))
            turn, ended = turn + 1, []
            for game, action in zip(games, actions, strict=True):
                if len(stepped := game.env.step(action)) != 5:
                    raise JobError(environments.OLD_INTERFACE)
                game.observation, reward, terminated, truncated, _ = stepped
                game.reward += float(reward)
                if terminated or truncated or turn - game.began_at_turn >= max_steps:
                    ended.append((game, bool(terminated), bool(truncated or not terminated)))
            share, clock = share + ((now := time.perf_counter()) - clock) / len(games), now
            for game, terminated, truncated in ended:
                if (length := turn - game.began_at_turn) > (job.max_steps or limits.STEPS_PER_EPISODE):
                    raise EvaluationError(
                        f"an episode did not end within {limits.STEPS_PER_EPISODE} steps; set `max_steps`"
                    )
                seed, seconds = request.seed + game.index, share - game.began_at_share
                totals = game.env.totals() if isinstance(game.env, environments.Monitored) else None
                reward, length = totals or (game.reward, length)
                finished[game.index] = Episode(reward, length, seed, seconds, terminated, truncated)
                if not self._is_shared:
                    game.env.close()
            games = [game for game in games if game.index not in finished] if ended else games
            attempt.progress(len(finished), count)
        return [finished[index] for index in range(count)]


def factory(job: EpisodesJob, base: Path, backend: str) -> Evaluator:
    return _Player(job, base, load_backend(backend))
