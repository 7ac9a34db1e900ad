"""Where an evaluation is wrong: its weakest classes and slices, its confusions, and its worst examples."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from orchestrator.analysis import mistakes
from orchestrator.analysis.examples import Examples
from orchestrator.core import limits
from orchestrator.core.errors import OrchestratorError, short_list
from orchestrator.reports.evidence import ScoreStatistics
from orchestrator.store.connection.reader import Reader
from orchestrator.store.read import evaluations, example_records, leaderboard, weakest
from orchestrator.store.read.evaluations import Evaluation

Row = dict[str, Any]
_LATE_CHECKPOINTS = 10


@dataclass
class Errors:
    """Each list has the worst first."""

    dataset: str
    classes: list[Row] = field(default_factory=list)
    slices: list[Row] = field(default_factory=list)
    confusions: list[Row] = field(default_factory=list)
    worst: list[Row] = field(default_factory=list)
    # Wrong in every one of the run's last `late_checkpoints`.
    suspects: list[Row] = field(default_factory=list)
    late_checkpoints: int = 0


def choose_dataset(db: Reader, evaluation: Evaluation, wanted: str | None) -> str:
    """By default the one that the job is ranked on."""
    evaluations.require_done(evaluation)
    names = list(dict.fromkeys(dataset for dataset, _ in evaluations.scores(db, evaluation.id)))
    names = list(dict.fromkeys([*names, *example_records.datasets_of(db, evaluation.id)])) or ["default"]
    if wanted is not None and wanted not in names:
        raise OrchestratorError(f"evaluation {evaluation.id} has no set {wanted!r}; it has {short_list(names)}")
    ranking = leaderboard.ranking_of(db, evaluation.job)
    return wanted or (ranking.dataset if ranking and ranking.dataset in names else names[0])


def no_record(evaluation: Evaluation) -> OrchestratorError:
    return OrchestratorError(
        f"evaluation {evaluation.id} has no record of its examples. Those come with `dataset` jobs of up to "
        f"{limits.PAIRED_EXAMPLES:,} examples and no NaN outputs, and with episodes. To score a checkpoint of an "
        "earlier release again, add a metric to its job"
    )


def columns_of(examples: Examples, evidence: ScoreStatistics) -> dict[str, np.ndarray]:
    """What is known of each example, under the names that users see."""
    label, prediction = examples.label, examples.prediction
    found: dict[str, np.ndarray | None] = {"id": examples.ids(evidence.id)}
    if label is not None and prediction is not None:
        found |= {"label": examples.named(label), "prediction": examples.named(prediction)}
    found |= {name: examples.answers.get(name) for name in ("confidence", "loss")}
    found["weight"] = examples.weight if label is not None else None
    for name in filter(None, [*evidence.slices, evidence.group]):
        found.setdefault(name, examples.column(name))
    return {name: values for name, values in found.items() if values is not None}


def rows_of(columns: dict[str, np.ndarray], rows: np.ndarray) -> list[Row]:
    """Of an example with many positions, how many are wrong says more than all of them would."""
    shown = {name: values[rows].tolist() for name, values in columns.items() if values.ndim == 1 and name != "weight"}
    if "label" in columns and columns["label"].ndim > 1 and "confidence" in columns:
        counts = columns["weight"][rows] > 0
        is_wrong = (columns["label"][rows] != columns["prediction"][rows]) & counts
        shown |= {"wrong": is_wrong.sum(1).tolist(), "of": counts.sum(1).tolist()}
    return [dict(zip(shown, cells, strict=True)) for cells in zip(*shown.values(), strict=True)]


def _of_episodes(db: Reader, evaluation: Evaluation, most: int) -> Errors:
    def rewards(evaluation_id: int) -> dict[int, Row]:
        return {
            each["episode"] if each["seed"] is None else each["seed"]: each
            for each in example_records.episodes(db, evaluation_id)
        }

    def lowest_first(row: Row) -> float:
        return -math.inf if row["reward"] is None else row["reward"]

    own, late = (
        rewards(evaluation.id),
        list(map(rewards, example_records.late_in_the_run_of(db, evaluation.id, _LATE_CHECKPOINTS))),
    )
    worst = [{"id": seed, "reward": each["reward"], "length": each["length"]} for seed, each in own.items()]
    # The seeds on which every late checkpoint stays below its own mean.
    means = [np.mean([lowest_first(each) for each in found.values()] or [0]) for found in late]
    hard = [
        seed
        for seed in own
        if late and all(seed in f and lowest_first(f[seed]) < mean for f, mean in zip(late, means, strict=True))
    ]
    suspects = [{"id": seed, "reward": float(np.mean([lowest_first(found[seed]) for found in late]))} for seed in hard]
    return Errors(
        "default",
        worst=sorted(worst, key=lowest_first)[:most],
        suspects=sorted(suspects, key=lowest_first)[:most],
        late_checkpoints=len(late),
    )


def errors_of(db: Reader, evaluation: Evaluation, dataset: str, most: int, *, with_pictures: bool = False) -> Errors:
    if example_records.record_of(db, evaluation.id, dataset, with_answers=False) is None:
        if not (found := _of_episodes(db, evaluation, most)).worst:
            raise no_record(evaluation)
        return found
    confusions = [
        each for each in example_records.confusion(db, evaluation.id, dataset) if each.label != each.predicted
    ]
    found = Errors(
        dataset,
        weakest.classes(db, evaluation.id, dataset)[:most],
        weakest.slices(db, evaluation, dataset)[:most],
        [each._asdict() for each in sorted(confusions, key=lambda each: -each.examples)[:most]],
    )
    evidence = ScoreStatistics(db, evaluation.job)
    if (examples := evidence.examples(evaluation.id, dataset)) is None or (
        badness := mistakes.badness(examples)
    ) is None:
        return found
    columns, rows = columns_of(examples, evidence), mistakes.worst_first(badness, most)
    found.worst = rows_of(columns, rows)
    for row, place in zip(found.worst, examples.order[rows].tolist(), strict=True) if with_pictures else ():
        row["picture"] = example_records.picture(db, examples.example_set, place)
    late = [
        each
        for id_ in example_records.late_in_the_run_of(db, evaluation.id, _LATE_CHECKPOINTS)
        if (each := evidence.examples(id_, dataset))
    ]
    rows, losses = mistakes.never_right(examples, late)
    found.suspects = [
        row | {"loss": loss} for row, loss in zip(rows_of(columns, rows[:most]), losses.tolist(), strict=False)
    ]
    found.late_checkpoints = len(late) if examples.is_right is not None else 0
    return found


def _changed_episodes(db: Reader, a: Evaluation, b: Evaluation, most: int) -> Row | None:
    ours, theirs = (
        {e["seed"]: e["reward"] for e in example_records.episodes(db, each.id) if None not in (e["seed"], e["reward"])}
        for each in (a, b)
    )
    pairs = [
        {"id": seed, "reward": reward, "reward in B": theirs[seed]} for seed, reward in ours.items() if seed in theirs
    ]
    pairs.sort(key=lambda row: -abs(row["reward"] - row["reward in B"]))
    fixed, broken = ([row for row in pairs if sign * (row["reward"] - row["reward in B"]) > 0] for sign in (1, -1))
    summary = {"fixed": len(fixed), "broken": len(broken), "classes": [], "slices": []}
    return summary | {"fixed_examples": fixed[:most], "broken_examples": broken[:most]} if pairs else None


def changes_between(db: Reader, a: Evaluation, b: Evaluation, dataset: str, most: int) -> Row:
    """What A has right that B had wrong, and the reverse."""
    evidence = ScoreStatistics(db, a.job)
    ours, theirs = (evidence.examples(each.id, dataset) for each in (a, b))
    if ours is None or theirs is None:
        if found := _changed_episodes(db, a, b, most):
            return found
        raise no_record(a if ours is None else b)
    if (changes := mistakes.changes(ours, theirs, evidence.slices)) is None:
        raise OrchestratorError(f"evaluations {a.id} and {b.id} saw other examples, or recorded no loss for them")
    columns = columns_of(ours, evidence)
    if (before := columns_of(theirs, evidence).get("prediction")) is not None:
        columns["prediction in B"] = before[theirs.aligned_with(ours)]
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
        "fixed_examples": rows_of(columns, changes.fixed[:most]),
        "broken_examples": rows_of(columns, changes.broken[:most]),
    }
