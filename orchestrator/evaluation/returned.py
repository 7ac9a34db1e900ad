"""Checks the metrics that users' own code returns."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from orchestrator.analysis import paired
from orchestrator.core import limits
from orchestrator.core.errors import EvaluationError
from orchestrator.core.formatting import storable
from orchestrator.protocol.messages import Result


def as_number(value: Any, what: str) -> float:
    """Returns a scalar of Python, NumPy or TensorFlow as a float.

    Raises EvaluationError for anything else, even if it would convert to one.
    """
    try:
        if isinstance(value, int | float):
            return float(value)
        array = np.asarray(value.numpy() if hasattr(value, "numpy") else value)
        is_real = array.dtype.kind in "biuf" or "float" in array.dtype.name
        if is_real and array.size == 1 and not isinstance(value, list | tuple):
            return float(array.reshape(()))
    except (TypeError, ValueError, OverflowError):
        pass
    raise EvaluationError(f"{what} must be one number, but it is the {type(value).__name__} {value!r:.80}")


def checked_scores(metrics: Mapping[Any, Any], source: str) -> dict[str, float]:
    """Returns the metrics as floats under storable names. Raises EvaluationError if any is not valid."""
    if len(metrics) > limits.METRICS_PER_RESULT:
        raise EvaluationError(f"{source} returned {len(metrics)} metrics, and the limit is {limits.METRICS_PER_RESULT}")
    for name in metrics:
        if not isinstance(name, str) or not 0 < len(name.strip()) <= limits.METRIC_NAME_CHARACTERS:
            raise EvaluationError(
                f"a metric's name must be text of 1 to {limits.METRIC_NAME_CHARACTERS} characters, not {name!r:.80}"
            )
    return {storable(str(name)): as_number(value, f"the metric {name!r}") for name, value in metrics.items()}


def add_scores(result: Result, metrics: Mapping[Any, Any]) -> None:
    """Adds a job's own metrics to the result. Each replaces any other value of that name, and its outcomes."""
    for name, value in checked_scores(metrics, "the job").items():
        if not math.isclose(value, result.scores.get(("default", name), math.nan), rel_tol=1e-5):
            result.outcomes.pop(("default", name), None)
        result.scores["default", name] = value


def summarise_episodes(result: Result, more: Mapping[str, np.ndarray] | None = None) -> None:
    """Adds the statistics of the result's episodes to its scores, and each episode's values to its outcomes.

    `more` has further values of each episode, under the name of their mean.
    """
    rewards = np.array([episode.reward for episode in result.episodes])
    quarter = len(rewards) // 4
    middle = np.sort(rewards)[quarter : len(rewards) - quarter]
    with np.errstate(invalid="ignore"):
        scores = {"mean": rewards.mean(), "std": rewards.std(), "min": rewards.min(), "max": rewards.max()}
        scores["iqm"] = np.nan if np.isnan(rewards).any() else middle.mean()
    result.scores |= {("default", f"reward_{name}"): float(value) for name, value in scores.items()}
    by_episode = {"reward_mean": rewards}
    if all(episode.length is not None for episode in result.episodes):
        by_episode["length_mean"] = np.array([episode.length for episode in result.episodes], float)
        result.scores["default", "length_mean"] = float(by_episode["length_mean"].mean())
    for name, values in (more or {}).items():
        by_episode[name] = values
        result.scores["default", name] = float(values.mean())
    # Episodes pair up only through their seeds.
    seeds = [episode.seed for episode in result.episodes]
    if None not in seeds:
        examples = paired.fingerprint(np.array(seeds))
        result.outcomes |= {("default", name): paired.pack(examples, values) for name, values in by_episode.items()}
