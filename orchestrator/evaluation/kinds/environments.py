"""Gives environments, as trainers make them, the one interface that episodes are played through."""

import inspect
import random
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from orchestrator.config.jobs import EpisodesJob
from orchestrator.core.errors import JobError
from orchestrator.runtime.arrays import leaves, mapped

OLD_INTERFACE = (
    "the environment follows the old `gym` interface; as in Gymnasium, `reset(seed=None, options=None)` must "
    "return (observation, info), and `step` must return (observation, reward, terminated, truncated, info)"
)
_STEPS_TO_COMPARE = 20


def _layers(env: Any, link: str) -> Iterator[Any]:
    """Yields an environment and each one that it wraps, following the attribute `link`."""
    while env is not None:
        yield env
        env = getattr(env, "__dict__", {}).get(link)


def _is_sb3_instance(layer: Any, name: str) -> bool:
    """Returns whether the layer is an instance of the Stable-Baselines3 class of this name."""
    return any(
        kind.__name__ == name and kind.__module__.startswith("stable_baselines3") for kind in type(layer).__mro__
    )


class _FirstOfVector:
    """Presents the first of Stable-Baselines3's vectorised environments as a Gymnasium environment."""

    def __init__(self, vector: Any, job: EpisodesJob) -> None:
        self.unwrapped = vector
        self.close = vector.close
        self.observation_space = vector.observation_space
        self.action_space = vector.action_space
        for layer in _layers(vector, "venv"):
            if not _is_sb3_instance(layer, "VecNormalize"):
                continue
            if layer.norm_obs and (job.normalize is not False or all(each.count < 1 for each in leaves(layer.obs_rms))):
                raise JobError(
                    "`env` has a VecNormalize; leave that out, and each checkpoint gets its own statistics, or have "
                    "`env` load the trainer's and set normalize = false"
                )
            layer.training = layer.norm_reward = False

    def reset(self, seed: int | None = None) -> tuple[Any, dict]:
        self.unwrapped.seed(seed)
        return mapped(lambda rows: rows[0], self.unwrapped.reset()), {}

    def step(self, action: Any) -> tuple:
        observations, rewards, ends, infos = self.unwrapped.step(np.array([action] * self.unwrapped.num_envs))
        is_truncated = bool(ends[0] and infos[0].get("TimeLimit.truncated"))
        return (
            mapped(lambda rows: rows[0], observations),
            rewards[0],
            ends[0] and not is_truncated,
            is_truncated,
            infos[0],
        )

    def render(self) -> Any:
        return self.unwrapped.env_method("render", indices=0)[0]

    def get_wrapper_attr(self, name: str) -> Any:
        if name == "action_masks":
            return lambda: self.unwrapped.env_method(name, indices=0)[0]
        return self.unwrapped.get_attr(name, 0)[0]


class Monitored:
    """Takes an episode's reward and end from its Monitor, as `evaluate_policy` does.

    The wrappers around a Monitor change both for training.
    """

    def __init__(self, env: Any, monitor: Any) -> None:
        """`monitor` is None for one inside a vectorised environment."""
        self._env = env
        self._monitor = monitor
        self.observation_space = env.observation_space
        self.action_space = env.action_space
        self.unwrapped = env.unwrapped
        self.close = env.close
        self.render = env.render
        self.get_wrapper_attr = env.get_wrapper_attr

    def _rewards_now(self) -> list[float]:
        return self._monitor.rewards if self._monitor else self.get_wrapper_attr("rewards")

    def reset(self, seed: int | None = None) -> tuple[Any, dict]:
        started = self._env.reset(seed=seed)
        self._rewards = self._rewards_now()
        self._steps = 0
        self._reported: dict[str, Any] | None = None
        return started

    def step(self, action: Any) -> tuple:
        observation, reward, terminated, truncated, info = self._env.step(action)
        self._steps += 1
        if terminated or truncated:
            self._reported = info.get("episode")
        if (terminated or truncated) and self._reported is None:
            # It may only be a life that was lost, and then the reset does not reach the Monitor.
            if self._monitor:
                observation = self._env.reset()[0]
            if len(self._rewards_now()) >= self._steps:
                terminated = truncated = False
        return observation, reward, terminated, truncated, info

    def totals(self) -> tuple[float, int] | None:
        """Returns the episode's reward and length, unless the Monitor has lost them."""
        if self._reported:
            return float(self._reported["r"]), int(self._reported["l"])
        rewards = max(self._rewards, self._rewards_now(), key=len)
        if len(rewards) < self._steps:
            return None
        return float(sum(rewards)), len(rewards)


def adapted(env: Any, job: EpisodesJob) -> Any:
    """Returns the environment, wrapped if it is vectorised or has a Monitor."""
    if _is_sb3_instance(env, "VecEnv"):
        first = _FirstOfVector(env, job)
        has_monitor = env.env_is_wrapped(sys.modules["stable_baselines3.common.monitor"].Monitor)[0]
        return Monitored(first, None) if has_monitor else first
    monitor = next((layer for layer in _layers(env, "env") if _is_sb3_instance(layer, "Monitor")), None)
    return Monitored(env, monitor) if monitor else env


def reset(env: Any, seed: int) -> Any:
    """Resets the environment and returns its first observation. Raises JobError if it has the old interface."""
    parameters = inspect.signature(env.reset).parameters.values()
    takes_seed = any(each.name == "seed" or each.kind is each.VAR_KEYWORD for each in parameters)
    try:
        started = env.reset(seed=seed) if takes_seed else None
    except TypeError as error:
        if "'seed'" not in str(error):
            raise
        started = None
    if not (isinstance(started, tuple) and len(started) == 2 and isinstance(started[1], dict)):
        raise JobError(OLD_INTERFACE)
    return started[0]


def action_mask(env: Any) -> np.ndarray:
    """Returns which actions are allowed. Raises JobError if the environment does not say."""
    try:
        find = env.get_wrapper_attr("action_masks") if hasattr(env, "get_wrapper_attr") else env.action_masks
    except AttributeError:
        raise JobError("the agent trained with action masks; have `env` return one that has `action_masks`") from None
    return np.asarray(find())


def _short_game(env: Any, beside: Any, actions: list[Any]) -> list[bytes]:
    """Returns the observations and rewards of `env`, while `beside`, if given, plays another episode."""
    players = [env] if beside is None else [env, beside]
    seen = []
    for turn, action in enumerate([None, *actions]):
        for number, player in enumerate(players):
            # Sharing the global generators is harmless, so each step gets a seed of its own.
            random.seed(2 * turn + number)
            np.random.seed(2 * turn + number)
            stepped = player.step(action) if turn else (reset(player, number), 0, False, False)
            if player is env:
                seen.append(b"".join(np.asarray(each).tobytes() for each in leaves(stepped[:2])))
            if stepped[2] or stepped[3]:
                return seen
    return seen


def disturb_each_other(first: Any, second: Any) -> bool:
    """Returns whether playing one environment changes the other, as when both drive one simulator.

    An environment that never plays the same way twice shows nothing, and counts as undisturbed.
    """
    try:
        first.action_space.seed(0)
        actions = [first.action_space.sample() for _ in range(_STEPS_TO_COMPARE)]
        alone = _short_game(first, None, actions)
        together = _short_game(first, second, actions)
        again = _short_game(first, None, actions)
    except Exception:  # Random actions may be against its rules.
        return False
    return alone == again and together != alone[: len(together)]
