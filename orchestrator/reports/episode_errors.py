"""Finds the seeds on which an agent does worst, and those on which two checkpoints differ."""

import math
from typing import Any

import numpy as np

from orchestrator.analysis import paired
from orchestrator.config.metric_names import EPISODES, SUCCESS_RATE
from orchestrator.store.connection.reader import Reader
from orchestrator.store.read import evaluations, example_records
from orchestrator.store.read.evaluations import Evaluation

Row = dict[str, Any]
# A suspect lies this many standard deviations below the mean, on average.
_STANDS_OUT = 1.0


def episode_id(episode: Row) -> int:
    """Returns an episode's seed, or its number if it has no seed."""
    return episode["episode"] if episode["seed"] is None else episode["seed"]


def _episodes_by_id(db: Reader, evaluation_id: int) -> dict[int, Row]:
    return {episode_id(episode): episode for episode in example_records.episodes(db, evaluation_id)}


def reward_of(row: Row) -> float:
    """Returns a row's reward, where a missing one counts as the lowest."""
    return -math.inf if row["reward"] is None else row["reward"]


def info_columns(db: Reader, evaluation_id: int) -> dict[str, np.ndarray]:
    """Returns each recorded entry of the episodes' last `info`, with a value for each episode."""
    outcomes = evaluations.outcomes(db, evaluation_id)
    of_rewards = outcomes.get(("default", "reward_mean"))
    return {
        "is_success" if metric == SUCCESS_RATE else metric.removesuffix("_mean"): paired.values_of(each)
        for (_, metric), each in outcomes.items()
        if of_rewards and each.examples == of_rewards.examples and metric not in (*EPISODES, "id_mean")
    }


def worst_seeds(db: Reader, evaluation: Evaluation) -> list[Row]:
    """Returns a row for each episode, the lowest reward first."""
    info = info_columns(db, evaluation.id)
    rows = []
    for seed, episode in _episodes_by_id(db, evaluation.id).items():
        entries = {name: float(values[episode["episode"]]) for name, values in info.items()}
        rows.append({"id": seed, "reward": episode["reward"], "length": episode["length"]} | entries)
    return sorted(rows, key=reward_of)


def hard_seeds(db: Reader, late_ids: list[int]) -> list[Row]:
    """Returns the seeds that lie below the mean in each of these evaluations, and far below on average."""
    rewards: dict[int, list[float]] = {}
    deviations: dict[int, list[float]] = {}
    for late_id in late_ids:
        played = {seed: reward_of(episode) for seed, episode in _episodes_by_id(db, late_id).items()}
        values = np.array(list(played.values()))
        if not played or not np.isfinite(values).all():
            return []
        for seed, deviation in zip(played, (values - values.mean()) / (values.std() or 1), strict=True):
            rewards.setdefault(seed, []).append(played[seed])
            deviations.setdefault(seed, []).append(deviation)
    rows = [
        {"id": seed, "reward": float(np.mean(rewards[seed]))}
        for seed, each in deviations.items()
        if len(each) == len(late_ids) and max(each) < 0 and np.mean(each) <= -_STANDS_OUT
    ]
    return sorted(rows, key=reward_of)


def _rewards_by_seed(db: Reader, evaluation: Evaluation) -> dict[int, float]:
    """Returns the reward of each episode that has both a seed and a reward."""
    rewards = {}
    for episode in example_records.episodes(db, evaluation.id):
        if episode["seed"] is not None and episode["reward"] is not None:
            rewards[episode["seed"]] = episode["reward"]
    return rewards


def changed_episodes(db: Reader, a: Evaluation, b: Evaluation, most: int) -> Row | None:
    """Returns the seeds on which A earns more than B as fixed, and less as broken, or None if they share no seed."""

    def gain(pair: Row) -> float:
        return pair["reward"] - pair["reward in B"]

    in_a = _rewards_by_seed(db, a)
    in_b = _rewards_by_seed(db, b)
    pairs = [{"id": seed, "reward": reward, "reward in B": in_b[seed]} for seed, reward in in_a.items() if seed in in_b]
    if not pairs:
        return None
    pairs.sort(key=lambda pair: -abs(gain(pair)))
    fixed = [pair for pair in pairs if gain(pair) > 0]
    broken = [pair for pair in pairs if gain(pair) < 0]
    return {
        "judged_by": None,
        "fixed": len(fixed),
        "broken": len(broken),
        "classes": [],
        "slices": [],
        "fixed_examples": fixed[:most],
        "broken_examples": broken[:most],
    }
