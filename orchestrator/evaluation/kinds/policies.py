"""Turns observations into a batch, and a batch of outputs into actions."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from orchestrator.config.jobs import EpisodesJob
from orchestrator.core.errors import EvaluationError, JobError
from orchestrator.core.usercode import load_callable

Policy = Callable[[np.ndarray, int], Sequence[Any]]


def stack_observations(observations: list[Any]) -> Any:
    """Returns the observations as one batch, keeping the structure of dicts and of tuples of arrays."""
    first = observations[0]
    if isinstance(first, dict):
        return {key: stack_observations([each[key] for each in observations]) for key in first}
    if isinstance(first, tuple) and any(np.ndim(part) for part in first):
        return tuple(stack_observations(list(parts)) for parts in zip(*observations, strict=True))
    return np.array(observations)


def _best_of(choices: int) -> Callable[[np.ndarray], Any]:
    """Returns a function that picks each row's highest output, or takes a lone integer as the choice itself."""

    def choose(outputs: np.ndarray) -> list[int]:
        rows = outputs.reshape(len(outputs), -1)
        if rows.shape[1] == 1 and outputs.dtype.kind in "iu":
            return rows[:, 0].tolist()
        if rows.shape[1] != choices:
            raise EvaluationError(
                f"the model gives {rows.shape[1]} outputs, but there are {choices} actions; "
                "set `actions` to the action for each output, or give a `policy`"
            )
        return rows.argmax(1).tolist()

    return choose


def _clipped_to(space: gym.spaces.Box) -> Callable[[np.ndarray], Any]:
    """Returns a function that takes the outputs as continuous actions, clipped to the space."""

    def clip(outputs: np.ndarray) -> np.ndarray:
        if outputs[0].size != space.low.size:
            raise EvaluationError(
                f"the model's output has shape {outputs.shape[1:]}, but actions have {space.shape}; give a `policy`"
            )
        return np.clip(outputs.reshape(len(outputs), *space.shape), space.low, space.high).astype(space.dtype)

    return clip


def _no_default_policy_error(space: Any) -> JobError:
    return JobError(f'there is no default policy for actions in {space}; set policy = "file.py:name"')


def _already_in(space: Any) -> Callable[[np.ndarray], Any]:
    """Returns a function that checks and passes on outputs which are actions already, and not their scores."""

    def take(outputs: np.ndarray) -> np.ndarray:
        actions = outputs.astype(space.dtype)
        if not (actions == outputs).all() or not all(map(space.contains, actions)):
            raise _no_default_policy_error(space)
        return actions

    return take


def _action_table(job: EpisodesJob, space: Any) -> list[Any] | None:
    """Returns the action for each of the model's choices, or None if the choices are the actions."""
    if job.actions is None:
        is_offset = isinstance(space, gym.spaces.Discrete) and space.start != 0 and not job.policy
        return list(range(space.start, space.start + space.n)) if is_offset else None
    table = job.actions
    if not isinstance(space, gym.spaces.Discrete) and space.shape:
        table = [np.asarray(action, space.dtype).reshape(space.shape) for action in table]
    if outside := [action for action in table if not space.contains(action)]:
        raise JobError(f"`actions` has {outside[0]}, which is not in the environment's {space}")
    return table


def make_policy(job: EpisodesJob, base: Path, space: Any) -> Policy:
    """Returns the job's policy, or the default for this space of actions, with checks on what goes in and out."""
    table = _action_table(job, space)
    if job.policy:
        choose = load_callable(job.policy, base)
    elif table or isinstance(space, gym.spaces.Discrete):
        choose = _best_of(len(table) if table else int(space.n))
    elif isinstance(space, gym.spaces.Box):
        choose = _clipped_to(space)
    elif isinstance(space, gym.spaces.MultiDiscrete | gym.spaces.MultiBinary):
        choose = _already_in(space)
    else:
        raise _no_default_policy_error(space)

    def act(outputs: np.ndarray, count: int) -> Sequence[Any]:
        if outputs.shape[:1] != (count,):
            raise EvaluationError(f"the model gave shape {outputs.shape} for {count} observations")
        if outputs.dtype.kind == "f" and np.isnan(outputs).any():
            raise EvaluationError("the model's output is NaN, so it chooses no action")
        actions = choose(outputs)
        if hasattr(actions, "numpy"):
            actions = actions.numpy()
        if not hasattr(actions, "__len__") or getattr(actions, "ndim", 1) == 0 or len(actions) != count:
            raise JobError(
                f"{job.policy} gets the outputs of {count} episodes as rows, and must return an action for each row"
            )
        return [table[int(action)] for action in actions] if table else actions

    return act
