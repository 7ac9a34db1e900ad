"""Plays Gymnasium episodes in lockstep, with one batched model call for each step of them all."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from orchestrator.backends.interface import Backend
from orchestrator.backends.model import Model
from orchestrator.backends.registry import load_backend
from orchestrator.config.jobs import EpisodesJob
from orchestrator.core import limits
from orchestrator.core.errors import EvaluationError, JobError, describe
from orchestrator.core.usercode import is_reference, load_callable
from orchestrator.evaluation.data.batch import FIXED_BATCH_SIZE, Batch
from orchestrator.evaluation.kinds import Evaluator, environments
from orchestrator.evaluation.kinds.policies import make_policy, stack_observations
from orchestrator.evaluation.returned import summarise_episodes
from orchestrator.evaluation.second_opinion import lockstep
from orchestrator.protocol.messages import Episode
from orchestrator.protocol.task import Route, Settled
from orchestrator.runtime.attempt import Attempt, seed_everything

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

    def _restore(self, attempt: Attempt) -> Model:
        with attempt.phase("restore"):
            model = self._loader.load(attempt.request.checkpoint, self._inputs, attempt.request.seed, attempt.log)
            attempt.result.weights = model.weights_digest()
        attempt.model = model
        return model

    def __call__(self, attempt: Attempt) -> None:
        request, job = attempt.request, self._job
        model = self._restore(attempt)
        if not (job.policy or job.actions):
            model.require_actions(self._actions)
        model.require_observations(self._starts)
        attempt.fixed_batches = {"default": Batch.of(self._inputs(model))}
        indices = range(1 if request.trial else job.episodes)
        route = request.earlier.route
        # The last of the first games has others before it in the batch.
        trails = {} if route else {min(len(indices), job.lockstep) - 1: lockstep.Trail()}
        episodes = self._play(model, attempt, indices, route or "fast", trails)
        if route is None:
            route = self._second_opinion(model, attempt, *trails.popitem())
            attempt.result.settled = Settled(route=route)
            if route == "plain":
                attempt.log("an episode goes otherwise among others than alone, so they are played one at a time")
                episodes = self._play(self._restore(attempt), attempt, indices, route, {})
        attempt.result.episodes = episodes
        summarise_episodes(attempt.result)

    def _second_opinion(self, model: Model, attempt: Attempt, index: int, among_others: lockstep.Trail) -> Route:
        def alone(seed_offset: int) -> lockstep.Trail:
            trail = lockstep.Trail()
            self._play(model, attempt, [index], "plain", {index: trail}, lockstep.STEPS_TO_COMPARE, seed_offset)
            return trail

        if index == 0 or self._has_width_one or model.remembers_inputs:
            return "fast"
        first = alone(0)
        if among_others.follows(first):
            return "fast"
        # One that goes otherwise with other random numbers says nothing of lockstep.
        return "plain" if alone(1).follows(first) else "fast"

    def _inputs(self, model: Model | None) -> Any:
        return self._encoded(model, self._sample) if model else self._sample

    def _encoded(self, model: Model, observations: Any) -> Any:
        """A network over a discrete observation usually takes it one-hot."""
        space, shape = self._space, model.inputs[0].shape if model.inputs else None
        if isinstance(space, gym.spaces.Discrete) and shape is not None and shape[1:] == (space.n,) and space.n > 1:
            return np.eye(space.n, dtype="float32")[observations - space.start]
        return observations

    def _play(
        self,
        model: Model,
        attempt: Attempt,
        indices: Sequence[int],
        route: Route,
        trails: dict[int, lockstep.Trail],
        most_steps: int | None = None,
        seed_offset: int = 0,
    ) -> list[Episode]:
        """Plays every episode to its own end with its own seed, so that short ones are not favoured.

        `seed_offset` changes the random numbers of the model and of the global generators, but not the episodes' seeds.
        """
        job, request, count = self._job, attempt.request, len(indices)
        max_steps = job.max_steps or (_TRIAL_STEPS if request.trial else limits.STEPS_PER_EPISODE + 1)
        max_steps = min(max_steps, most_steps or max_steps)
        policy = self._own_policy if model.gives_actions else self._policy
        model.is_plain = route == "plain"
        width = 1 if self._has_width_one or model.remembers_inputs or model.is_plain else job.lockstep
        seed_everything(request.seed + seed_offset)
        model.begin(request.seed + seed_offset)
        finished: dict[int, Episode] = {}
        games: list[_Game] = []
        # Each turn's time is shared among the episodes that took part in it.
        turn, share, clock = 0, 0.0, time.perf_counter()
        while len(finished) < count:
            while len(games) < width and len(finished) + len(games) < count:
                index = indices[len(finished) + len(games)]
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
                if game.index in trails:
                    trails[game.index].add(game.observation, float(reward))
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
        return [finished[index] for index in indices]


def factory(job: EpisodesJob, base: Path, backend: str) -> Evaluator:
    return _Player(job, base, load_backend(backend))
