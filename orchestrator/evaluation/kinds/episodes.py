"""Plays Gymnasium episodes in lockstep, with one batched model call for each step of them all."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from orchestrator.backends.interface import Backend
from orchestrator.backends.model import Model, Recurrence
from orchestrator.backends.registry import load_backend
from orchestrator.backends.shared.inputs import Port
from orchestrator.config.jobs import EpisodesJob
from orchestrator.core import limits
from orchestrator.core.errors import EvaluationError, JobError, describe
from orchestrator.core.usercode import is_reference, load_callable
from orchestrator.evaluation.data.batch import FIXED_BATCH_SIZE, Batch
from orchestrator.evaluation.kinds import Evaluator, environments, episode_info, filming
from orchestrator.evaluation.kinds.policies import make_policy, stack_observations
from orchestrator.evaluation.returned import summarise_episodes
from orchestrator.evaluation.second_opinion import lockstep
from orchestrator.protocol.messages import REPLAY, Episode, Replay
from orchestrator.protocol.task import Route, Settled
from orchestrator.runtime.arrays import mapped
from orchestrator.runtime.attempt import Attempt, seed_everything

_TRIAL_STEPS = 1000
_FEWEST_STARTS = 8


@dataclass(slots=True)
class _Game:
    """An episode that is being played."""

    index: int
    env: Any
    observation: Any
    began_at_turn: int
    began_at_share: float
    reward: float = 0.0
    info: dict[str, Any] = field(default_factory=dict)


class _Played(NamedTuple):
    """An episode that has ended, with the entries of its last `info` that are recorded."""

    episode: Episode
    entries: dict[str, float]


class _Memory:
    """Keeps a recurrent policy's state, with a row for each game that is being played."""

    def __init__(self, recurrence: Recurrence) -> None:
        self._recurrence = recurrence
        self._state = [each[None][:0] for each in recurrence.first_state]

    def add_game(self) -> None:
        pairs = zip(self._state, self._recurrence.first_state, strict=True)
        self._state = [np.concatenate([rows, first[None]]) for rows, first in pairs]

    def keep_games(self, rows: list[int]) -> None:
        self._state = [each[rows] for each in self._state]

    def outputs(self, observations: Any) -> np.ndarray:
        outputs, state = self._recurrence.step(observations, self._state)
        self._state = [new.astype(old.dtype, copy=False) for new, old in zip(state, self._state, strict=True)]
        return outputs


def _environment_maker(job: EpisodesJob, base: Path) -> Callable[..., Any]:
    """Returns a function that makes a new environment. Raises JobError if Gymnasium cannot make it."""
    name = job.env
    # `package:Name-v0` is Gymnasium's own way to name an environment in a package.
    if is_reference(name):
        return load_callable(name, base)
    try:
        with gym.make(name) as env:
            spec = env.spec
    except gym.error.Error as error:
        raise JobError(f"cannot make the environment {name!r}: {describe(error)}") from None

    def make(render_mode: str | None = None) -> Any:
        options: dict[str, Any] = {"render_mode": render_mode} if render_mode else {}
        return gym.make(spec or name, disable_env_checker=True, **options)

    return make


def _outputs_of(model: Model, observations: Any) -> np.ndarray:
    """Runs the model. One that keeps state for a batch of a fixed size gets its lone episode in every row."""
    if model.remembers_inputs and model.rows_of_state > 1:
        repeated = mapped(lambda array: np.repeat(array, model.rows_of_state, 0), observations)
        return model.predict(model.stage(repeated))[:1]
    return model.predict(model.stage(observations))


class _Player:
    """The evaluator of an episodes job."""

    def __init__(self, job: EpisodesJob, base: Path, backend: Backend) -> None:
        # The loader comes first, since `imports` may register the environment.
        self._loader = backend.loader(job, base)
        self._job = job
        make = _environment_maker(job, base)
        self._make = lambda: environments.adapted(make(), job)
        self._make_drawing = lambda: environments.adapted(filming.make_drawing(make), job)
        first = self._make()
        second = self._make()
        if not all(hasattr(first, name) for name in ("reset", "step", "action_space", "observation_space")):
            raise JobError(f"{job.env} returned {first!r:.60}, not a Gymnasium environment")
        # Whether the user's function returns the same environment each time.
        self._is_shared = first.unwrapped is second.unwrapped if hasattr(first, "unwrapped") else first is second
        self._observation_space = first.observation_space
        self._action_space = first.action_space
        self._plays_one_at_a_time = self._is_shared or getattr(getattr(first, "unwrapped", None), "num_envs", 1) > 1
        count = min(job.episodes, FIXED_BATCH_SIZE)
        starts = [environments.reset(first, job.seed + index) for index in range(max(count, _FEWEST_STARTS))]
        self._starts = stack_observations(starts)
        self._sample = stack_observations(starts[:count])
        self._policy = make_policy(job, base, first.action_space)
        # A model that chooses its own actions counts them from 0, wherever the space starts.
        self._own_policy = self._policy
        if isinstance(self._action_space, gym.spaces.Discrete) and not (job.policy or job.actions):
            self._own_policy = make_policy(job, base, gym.spaces.Discrete(self._action_space.n))
        if not self._plays_one_at_a_time and min(job.episodes, job.lockstep) > 1:
            self._plays_one_at_a_time = environments.disturb_each_other(first, second)
        if not self._is_shared:
            first.close()
            second.close()

    def _restore(self, attempt: Attempt) -> Model:
        with attempt.phase("restore"):
            model = self._loader.load(attempt.request.checkpoint, self._inputs, attempt.request.seed, attempt.log)
            attempt.result.weights = model.weights_digest()
        attempt.model = model
        return model

    def __call__(self, attempt: Attempt) -> None:
        """Restores the checkpoint and plays its episodes. A version's first result also settles the route."""
        request = attempt.request
        job = self._job
        model = self._restore(attempt)
        if not (job.policy or job.actions):
            model.require_actions(self._action_space)
        model.require_observations(self._starts)
        recurrence = model.recurrence(self._sample)
        inputs = self._inputs(model)
        attempt.fixed_batches = {"default": Batch.of(recurrence.first_inputs(inputs) if recurrence else inputs)}
        indices = range(1 if request.trial else job.episodes)
        route = request.earlier.route
        if isinstance(request.errand, Replay):
            # The others play too, since they share the random numbers and the batches with the one that is filmed.
            film = filming.Film(request.errand.index)
            (played,) = self._play(model, attempt, indices, route or "fast", {}, film=film)
            attempt.result.episodes = [played.episode]
            attempt.artifact(REPLAY).write_bytes(film.as_gif())
            return
        # The last of the first games has others before it in the batch.
        trails = {} if route else {min(len(indices), job.lockstep) - 1: lockstep.Trail()}
        episodes = self._play(model, attempt, indices, route or "fast", trails)
        if route is None:
            index, trail = trails.popitem()
            route = self._second_opinion(model, attempt, index, trail)
            attempt.result.settled = Settled(route=route)
            if route == "plain":
                attempt.log("an episode goes otherwise among others than alone, so they are played one at a time")
                episodes = self._play(self._restore(attempt), attempt, indices, route, {})
        attempt.result.episodes = [each.episode for each in episodes]
        assert isinstance(request.job, EpisodesJob)
        entries = episode_info.by_name([each.entries for each in episodes], request.job, attempt.log)
        summarise_episodes(attempt.result, entries)

    def _second_opinion(self, model: Model, attempt: Attempt, index: int, among_others: lockstep.Trail) -> Route:
        """Replays one episode alone, and returns "plain" if playing it among others has changed it."""

        def alone(seed_offset: int) -> lockstep.Trail:
            trail = lockstep.Trail()
            self._play(model, attempt, [index], "plain", {index: trail}, lockstep.STEPS_TO_COMPARE, seed_offset)
            return trail

        is_alone = index == 0 or self._plays_one_at_a_time
        recurrence = model.recurrence(self._sample)
        # Where we pass in the state that the model would keep itself, even a lone episode takes a shortcut.
        if not (recurrence and recurrence.replaces_own_state) and (is_alone or model.remembers_inputs):
            return "fast"
        first = alone(0)
        if among_others.follows(first):
            return "fast"
        # An episode that changes with other random numbers says nothing about lockstep.
        return "plain" if alone(1).follows(first) else "fast"

    def _inputs(self, model: Model | None) -> Any:
        """Returns a few observations, as the model takes them if there is one."""
        return self._encoded(self._observed_by(model), self._sample) if model else self._sample

    def _observed_by(self, model: Model) -> list[Port]:
        """Returns the model's inputs that take the observation."""
        recurrence = model.recurrence(self._sample)
        return recurrence.inputs if recurrence else model.inputs

    def _encoded(self, inputs: list[Port], observations: Any) -> Any:
        """Returns the observations as the model takes them, which for discrete ones is usually one-hot."""
        space = self._observation_space
        shape = inputs[0].shape if inputs else None
        if not isinstance(space, gym.spaces.Discrete) or shape is None or space.n == 1:
            return observations
        # A recurrent layer takes a sequence of one step.
        if shape[1:] in ((space.n,), (1, space.n), (None, space.n)):
            return np.eye(space.n, dtype="float32")[observations - space.start]
        return observations

    def _totals(self, game: _Game, turn: int) -> tuple[float, int]:
        """Returns an ended game's reward and length. Raises EvaluationError if it ran into our limit on steps."""
        length = turn - game.began_at_turn
        if length > (self._job.max_steps or limits.STEPS_PER_EPISODE):
            raise EvaluationError(f"an episode did not end within {limits.STEPS_PER_EPISODE} steps; set `max_steps`")
        monitored = game.env.totals() if isinstance(game.env, environments.Monitored) else None
        return monitored or (game.reward, length)

    def _play(
        self,
        model: Model,
        attempt: Attempt,
        indices: Sequence[int],
        route: Route,
        trails: dict[int, lockstep.Trail],
        most_steps: int | None = None,
        seed_offset: int = 0,
        film: filming.Film | None = None,
    ) -> list[_Played]:
        """Plays every episode to its own end with its own seed, so that short ones are not favoured.

        `seed_offset` changes the random numbers of the model and of the global generators, but not the episodes' seeds.
        With a `film`, it stops once that episode has ended, and returns only that one.
        """
        job = self._job
        request = attempt.request
        count = len(indices)
        max_steps = job.max_steps or (_TRIAL_STEPS if request.trial else limits.STEPS_PER_EPISODE + 1)
        if most_steps:
            max_steps = min(max_steps, most_steps)
        policy = self._own_policy if model.gives_actions else self._policy
        model.is_plain = route == "plain"
        observed = self._observed_by(model)
        recurrence = model.recurrence(self._sample)
        memory = None
        if recurrence and not (model.is_plain and recurrence.replaces_own_state):
            memory = _Memory(recurrence)
        keeps_one_state = model.remembers_inputs and not memory
        width = 1 if self._plays_one_at_a_time or keeps_one_state or model.is_plain else job.lockstep
        seed_everything(request.seed + seed_offset)
        model.begin(request.seed + seed_offset)
        finished: dict[int, _Played] = {}
        games: list[_Game] = []
        turn = 0
        # Each turn's time is shared among the episodes that took part in it. This is the sum of one episode's shares.
        share = 0.0
        clock = time.perf_counter()
        while len(finished) < count:
            while len(games) < width and len(finished) + len(games) < count:
                index = indices[len(finished) + len(games)]
                # Each episode gets a new environment, since a reset need not clear a wrapper's statistics.
                env = self._make_drawing() if film and film.index == index else self._make()
                games.append(_Game(index, env, environments.reset(env, request.seed + index), turn, share))
                if memory:
                    memory.add_game()
                else:
                    model.reset_state()
            observations = self._encoded(observed, stack_observations([game.observation for game in games]))
            if model.takes_action_masks:
                model.action_masks = np.stack([environments.action_mask(game.env) for game in games])
            outputs = memory.outputs(observations) if memory else _outputs_of(model, observations)
            actions = policy(outputs, len(games))
            turn += 1
            ended = []
            for game, action in zip(games, actions, strict=True):
                if film and film.index == game.index:
                    film.shoot(game.env)
                stepped = game.env.step(action)
                if len(stepped) != 5:
                    raise JobError(environments.OLD_INTERFACE)
                game.observation, reward, terminated, truncated, game.info = stepped
                game.reward += float(reward)
                if game.index in trails:
                    trails[game.index].add(game.observation, float(reward))
                if terminated or truncated or turn - game.began_at_turn >= max_steps:
                    ended.append((game, bool(terminated), bool(truncated or not terminated)))
            now = time.perf_counter()
            share += (now - clock) / len(games)
            clock = now
            for game, terminated, truncated in ended:
                reward, length = self._totals(game, turn)
                seconds = share - game.began_at_share
                seed = request.seed + game.index
                episode = Episode(reward, length, seed, seconds, terminated, truncated)
                finished[game.index] = _Played(episode, episode_info.read_entries(game.info, job.info, seed))
                if film and film.index == game.index:
                    film.shoot(game.env, is_last=True)
                    return [finished[game.index]]
                if not self._is_shared:
                    game.env.close()
            if ended:
                rows = [row for row, game in enumerate(games) if game.index not in finished]
                games = [games[row] for row in rows]
                if memory:
                    memory.keep_games(rows)
            attempt.progress(len(finished), count)
        return [finished[index] for index in indices]


def factory(job: EpisodesJob, base: Path, backend: str) -> Evaluator:
    return _Player(job, base, load_backend(backend))
