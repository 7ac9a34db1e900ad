"""Finds where an evaluation is wrong: its weakest classes and slices, its confusions, and its worst examples."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from orchestrator.analysis import mistakes
from orchestrator.analysis.examples import Examples
from orchestrator.core import limits
from orchestrator.core.errors import OrchestratorError, short_list
from orchestrator.reports.score_statistics import ScoreStatistics
from orchestrator.store.connection.reader import Reader
from orchestrator.store.read import evaluations, example_records, leaderboard, weakest
from orchestrator.store.read.evaluations import Evaluation

Row = dict[str, Any]
_LATE_CHECKPOINTS = 10


@dataclass
class Errors:
    """The tables that show where one evaluation is wrong on one set. Each has the worst first."""

    dataset: str
    classes: list[Row] = field(default_factory=list)
    slices: list[Row] = field(default_factory=list)
    confusions: list[Row] = field(default_factory=list)
    worst: list[Row] = field(default_factory=list)
    # These examples are wrong in every one of the run's last `late_checkpoints`.
    suspects: list[Row] = field(default_factory=list)
    late_checkpoints: int = 0


def choose_dataset(db: Reader, evaluation: Evaluation, wanted: str | None) -> str:
    """Returns the wanted set, or else the one that the job is ranked on, or else the evaluation's first.

    Raises OrchestratorError if the evaluation is not done, or lacks the wanted set.
    """
    evaluations.require_done(evaluation)
    scored = [dataset for dataset, _ in evaluations.scores(db, evaluation.id)]
    recorded = example_records.datasets_of(db, evaluation.id)
    names = list(dict.fromkeys([*scored, *recorded])) or ["default"]
    if wanted is not None and wanted not in names:
        raise OrchestratorError(f"evaluation {evaluation.id} has no set {wanted!r}; it has {short_list(names)}")
    ranking = leaderboard.ranking_of(db, evaluation.job)
    if wanted:
        return wanted
    if ranking and ranking.dataset in names:
        return ranking.dataset
    return names[0]


def no_record_error(evaluation: Evaluation) -> OrchestratorError:
    return OrchestratorError(
        f"evaluation {evaluation.id} has no record of its examples. Those come with `dataset` jobs of up to "
        f"{limits.PAIRED_EXAMPLES:,} examples and no NaN outputs, and with episodes. To score a checkpoint of an "
        "earlier release again, add a metric to its job"
    )


def columns_of(examples: Examples, statistics: ScoreStatistics) -> dict[str, np.ndarray]:
    """Returns what is known of each example, as columns under the names that users see."""
    label = examples.label
    prediction = examples.prediction
    columns: dict[str, np.ndarray | None] = {"id": examples.ids(statistics.id)}
    if label is not None and prediction is not None:
        columns["label"] = examples.named(label)
        columns["prediction"] = examples.named(prediction)
    columns["confidence"] = examples.answers.get("confidence")
    columns["loss"] = examples.answers.get("loss")
    columns["weight"] = examples.weight if label is not None else None
    for name in filter(None, [*statistics.slices, statistics.group]):
        columns.setdefault(name, examples.column(name))
    return {name: values for name, values in columns.items() if values is not None}


def _rows_of(columns: dict[str, np.ndarray], rows: np.ndarray) -> list[Row]:
    """Returns the examples at these indices as the rows of a table.

    An example with many positions, such as a sequence, shows how many of them are wrong instead of each one.
    """
    shown = {name: values[rows].tolist() for name, values in columns.items() if values.ndim == 1 and name != "weight"}
    if "label" in columns and columns["label"].ndim > 1 and "confidence" in columns:
        is_counted = columns["weight"][rows] > 0
        is_wrong = (columns["label"][rows] != columns["prediction"][rows]) & is_counted
        shown |= {"wrong": is_wrong.sum(1).tolist(), "of": is_counted.sum(1).tolist()}
    return [dict(zip(shown, cells, strict=True)) for cells in zip(*shown.values(), strict=True)]


def episode_id(episode: Row) -> int:
    """Returns an episode's seed, or its number if it has no seed."""
    return episode["episode"] if episode["seed"] is None else episode["seed"]


def _episodes_by_id(db: Reader, evaluation_id: int) -> dict[int, Row]:
    return {episode_id(episode): episode for episode in example_records.episodes(db, evaluation_id)}


def _reward_of(row: Row) -> float:
    """Returns a row's reward, where a missing one counts as the lowest."""
    return -math.inf if row["reward"] is None else row["reward"]


def _episode_errors(db: Reader, evaluation: Evaluation, most: int) -> Errors:
    """Returns an agent's worst seeds, and as suspects those on which every late checkpoint is below its own mean."""
    episodes = _episodes_by_id(db, evaluation.id)
    late_ids = example_records.late_in_the_run_of(db, evaluation.id, _LATE_CHECKPOINTS)
    late = [_episodes_by_id(db, late_id) for late_id in late_ids]
    means = [np.mean([_reward_of(episode) for episode in played.values()] or [0]) for played in late]

    def is_always_below_mean(seed: int) -> bool:
        return all(seed in played and _reward_of(played[seed]) < mean for played, mean in zip(late, means, strict=True))

    worst = []
    suspects = []
    for seed, episode in episodes.items():
        worst.append({"id": seed, "reward": episode["reward"], "length": episode["length"]})
        if late and is_always_below_mean(seed):
            late_rewards = [_reward_of(played[seed]) for played in late]
            suspects.append({"id": seed, "reward": float(np.mean(late_rewards))})
    return Errors(
        "default",
        worst=sorted(worst, key=_reward_of)[:most],
        suspects=sorted(suspects, key=_reward_of)[:most],
        late_checkpoints=len(late),
    )


def _commonest_confusions(db: Reader, evaluation: Evaluation, dataset: str, most: int) -> list[Row]:
    cells = example_records.confusion(db, evaluation.id, dataset)
    confusions = [cell for cell in cells if cell.label != cell.predicted]
    confusions.sort(key=lambda cell: -cell.examples)
    return [cell._asdict() for cell in confusions[:most]]


def errors_of(db: Reader, evaluation: Evaluation, dataset: str, most: int, *, with_pictures: bool = False) -> Errors:
    """Returns where an evaluation is wrong on a set, with up to `most` rows in each table.

    Raises OrchestratorError if it recorded neither examples nor episodes.
    """
    if example_records.record_of(db, evaluation.id, dataset, with_answers=False) is None:
        errors = _episode_errors(db, evaluation, most)
        if not errors.worst:
            raise no_record_error(evaluation)
        return errors
    errors = Errors(
        dataset,
        confusions=_commonest_confusions(db, evaluation, dataset, most),
        classes=weakest.classes(db, evaluation.id, dataset)[:most],
        slices=weakest.slices(db, evaluation, dataset)[:most],
    )
    statistics = ScoreStatistics(db, evaluation.job)
    examples = statistics.examples(evaluation.id, dataset)
    if examples is None:
        return errors
    badness = mistakes.badness(examples)
    if badness is None:
        return errors

    columns = columns_of(examples, statistics)
    worst_rows = mistakes.worst_first(badness, most)
    errors.worst = _rows_of(columns, worst_rows)
    if with_pictures:
        for row, place in zip(errors.worst, examples.order[worst_rows].tolist(), strict=True):
            row["picture"] = example_records.picture(db, examples.example_set, place)

    late = []
    for late_id in example_records.late_in_the_run_of(db, evaluation.id, _LATE_CHECKPOINTS):
        if late_examples := statistics.examples(late_id, dataset):
            late.append(late_examples)
    suspect_rows, losses = mistakes.never_right(examples, late)
    for row, loss in zip(_rows_of(columns, suspect_rows[:most]), losses.tolist(), strict=False):
        errors.suspects.append(row | {"loss": loss})
    errors.late_checkpoints = len(late) if examples.is_right is not None else 0
    return errors


def _rewards_by_seed(db: Reader, evaluation: Evaluation) -> dict[int, float]:
    """Returns the reward of each episode that has both a seed and a reward."""
    rewards = {}
    for episode in example_records.episodes(db, evaluation.id):
        if episode["seed"] is not None and episode["reward"] is not None:
            rewards[episode["seed"]] = episode["reward"]
    return rewards


def _changed_episodes(db: Reader, a: Evaluation, b: Evaluation, most: int) -> Row | None:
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
        "fixed": len(fixed),
        "broken": len(broken),
        "classes": [],
        "slices": [],
        "fixed_examples": fixed[:most],
        "broken_examples": broken[:most],
    }


def changes_between(db: Reader, a: Evaluation, b: Evaluation, dataset: str, most: int) -> Row:
    """Returns the examples that A has fixed and broken against B, with their counts by class and by slice.

    Raises OrchestratorError if the two have no records that can be compared.
    """
    statistics = ScoreStatistics(db, a.job)
    examples_a = statistics.examples(a.id, dataset)
    examples_b = statistics.examples(b.id, dataset)
    if examples_a is None or examples_b is None:
        if found := _changed_episodes(db, a, b, most):
            return found
        raise no_record_error(a if examples_a is None else b)
    changes = mistakes.changes(examples_a, examples_b, statistics.slices)
    if changes is None:
        raise OrchestratorError(f"evaluations {a.id} and {b.id} saw other examples, or recorded no loss for them")
    columns = columns_of(examples_a, statistics)
    predictions_b = columns_of(examples_b, statistics).get("prediction")
    if predictions_b is not None:
        columns["prediction in B"] = predictions_b[examples_b.aligned_with(examples_a)]
    return {
        "fixed": len(changes.fixed),
        "broken": len(changes.broken),
        "classes": [
            {"class": each.name, "examples": each.examples, "fixed": each.fixed, "broken": each.broken}
            for each in changes.by_class
        ],
        "slices": [
            {
                "slice": each.name,
                "examples": each.examples,
                "fixed": each.fixed,
                "broken": each.broken,
                "small": each.examples < limits.SMALL_SLICE,
            }
            for each in changes.by_slice
        ],
        "fixed_examples": _rows_of(columns, changes.fixed[:most]),
        "broken_examples": _rows_of(columns, changes.broken[:most]),
    }
