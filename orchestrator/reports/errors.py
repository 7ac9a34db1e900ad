"""Finds where an evaluation is wrong: its weakest classes and slices, its confusions, and its worst examples."""

from dataclasses import dataclass, field

import numpy as np

from orchestrator.analysis import mistakes
from orchestrator.analysis.examples import Examples
from orchestrator.core import limits
from orchestrator.core.errors import OrchestratorError, short_list
from orchestrator.core.formatting import counted
from orchestrator.protocol.records import INPUT
from orchestrator.reports.compare import mode_of
from orchestrator.reports.episode_errors import Row, changed_episodes, hard_seeds, worst_seeds
from orchestrator.reports.score_statistics import ScoreStatistics
from orchestrator.store.connection.reader import Reader
from orchestrator.store.read import evaluations, example_records, leaderboard, weakest
from orchestrator.store.read.evaluations import Evaluation

_LATE_CHECKPOINTS = 10
_PROMPTS_OVER_TIME = 4


@dataclass
class Errors:
    """The tables that show where one evaluation is wrong on one set. Each has the worst first."""

    dataset: str
    classes: list[Row] = field(default_factory=list)
    slices: list[Row] = field(default_factory=list)
    confusions: list[Row] = field(default_factory=list)
    worst: list[Row] = field(default_factory=list)
    # These examples stand out as wrong in every one of the run's last `late_checkpoints`.
    suspects: list[Row] = field(default_factory=list)
    late_checkpoints: int = 0
    is_of_episodes: bool = False
    # This counts the written answers that were stopped at the limit.
    cut_answers: int = 0
    # Where the worst examples are not those with the highest loss, this says which they are.
    judged_by: str | None = None

    @property
    def about_suspects(self) -> str:
        late = f"the run's last {counted(self.late_checkpoints, 'checkpoint')}"
        if self.is_of_episodes:
            return f"well below the mean in {late}"
        return f"wrong with confidence in {late}, so check their labels"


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
        f"{limits.PAIRED_EXAMPLES:,} examples and no NaN outputs, with episodes, and with `ctx.example`. "
        "To score a checkpoint of an "
        "earlier release again, add a metric to its job"
    )


def columns_of(examples: Examples, statistics: ScoreStatistics) -> dict[str, np.ndarray]:
    """Returns what is known of each example, as columns under the names that users see."""
    label = examples.label
    prediction = examples.prediction
    columns: dict[str, np.ndarray | None] = {"id": examples.ids(statistics.id), "input": examples.column(INPUT)}
    if label is not None and prediction is not None:
        columns["label"] = examples.named(label)
        columns["prediction"] = examples.named(prediction)
    columns["confidence"] = examples.answers.get("confidence")
    columns["is_cut"] = examples.answers.get("is_cut")
    columns["loss"] = examples.answers.get("loss")
    columns["weight"] = examples.weight if label is not None else None
    columns |= examples.own_numbers | examples.own_texts
    for name in filter(None, [*statistics.slices, statistics.group]):
        columns.setdefault(name, examples.column(name))
    return {name: values for name, values in columns.items() if values is not None}


def _rows_of(columns: dict[str, np.ndarray], rows: np.ndarray) -> list[Row]:
    """Returns the examples at these indices as the rows of a table.

    An example with many positions, such as a sequence, shows how many of them are wrong instead of each one.
    """
    shown = {name: values[rows].tolist() for name, values in columns.items() if values.ndim == 1}
    if "label" in columns:
        shown.pop("weight", None)
    if "label" in columns and columns["label"].ndim > 1 and "confidence" in columns:
        is_counted = columns["weight"][rows] > 0
        is_wrong = (columns["label"][rows] != columns["prediction"][rows]) & is_counted
        shown |= {"wrong": is_wrong.sum(1).tolist(), "of": is_counted.sum(1).tolist()}
    return [dict(zip(shown, cells, strict=True)) for cells in zip(*shown.values(), strict=True)]


def _judged(db: Reader, job: str, examples: Examples) -> tuple[Examples, str | None]:
    """Returns a job's own examples with their badness, and words for how that is judged. Others stay as they are.

    They are judged by the metric that ranks the job, or else by their first number.
    """
    if examples.are_written:
        return examples, "answers least like their references"
    names = list(examples.own_numbers)
    if not names:
        return examples, None
    ranking = leaderboard.ranking_of(db, job)
    name = ranking.metric if ranking and ranking.metric in names else names[0]
    is_lower_better = mode_of(name, ranking) == "min"
    worst = "highest" if is_lower_better else "lowest"
    return examples.judged_by(name, is_lower_better=is_lower_better), f"examples with the {worst} {name}"


def _episode_errors(db: Reader, evaluation: Evaluation, most: int) -> Errors:
    late_ids = example_records.late_in_the_run_of(db, evaluation.id, _LATE_CHECKPOINTS)
    return Errors(
        "default",
        worst=worst_seeds(db, evaluation)[:most],
        suspects=hard_seeds(db, late_ids)[:most],
        late_checkpoints=len(late_ids),
        is_of_episodes=True,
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
    examples, errors.judged_by = _judged(db, evaluation.job, examples)
    errors.cut_answers = int(np.sum(examples.answers.get("is_cut", 0)))
    badness = mistakes.badness(examples)
    if badness is None:
        return errors

    columns = columns_of(examples, statistics)
    if examples.are_written:
        # An answer that equals its reference is no error.
        badness = np.where(badness > 0, badness, -np.inf)
    worst_rows = mistakes.worst_first(badness, most)
    errors.worst = _rows_of(columns, worst_rows)
    if with_pictures:
        for row, place in zip(errors.worst, examples.order[worst_rows].tolist(), strict=True):
            row["picture"] = example_records.picture(db, examples.example_set, place)

    late = []
    for late_id in example_records.late_in_the_run_of(db, evaluation.id, _LATE_CHECKPOINTS):
        if late_examples := statistics.examples(late_id, dataset):
            late.append(late_examples)
    suspect_rows, losses = mistakes.suspects(examples, late)
    for row, loss in zip(_rows_of(columns, suspect_rows[:most]), losses.tolist(), strict=False):
        errors.suspects.append(row | {"loss": loss})
    errors.late_checkpoints = len(late) if examples.is_right is not None else 0
    return errors


def changes_between(db: Reader, a: Evaluation, b: Evaluation, dataset: str, most: int) -> Row:
    """Returns the examples that A has fixed and broken against B, with their counts by class and by slice.

    Raises OrchestratorError if the two have no records that can be compared.
    """
    statistics = ScoreStatistics(db, a.job)
    examples_a = statistics.examples(a.id, dataset)
    examples_b = statistics.examples(b.id, dataset)
    if examples_a is None or examples_b is None:
        if found := changed_episodes(db, a, b, most):
            return found
        raise no_record_error(a if examples_a is None else b)
    examples_a, judged_by = _judged(db, a.job, examples_a)
    examples_b, _ = _judged(db, a.job, examples_b)
    changes = mistakes.changes(examples_a, examples_b, statistics.slices)
    if changes is None:
        raise OrchestratorError(f"evaluations {a.id} and {b.id} saw other examples, or recorded no loss for them")
    columns = columns_of(examples_a, statistics)
    columns_b = columns_of(examples_b, statistics)
    for name in ("prediction", *examples_b.own_numbers, *examples_b.own_texts):
        if name in columns_b:
            in_b = columns_b[name][examples_b.aligned_with(examples_a)]
            # A text that is the same in both, such as the question, is shown once.
            if name not in examples_b.own_texts or not np.array_equal(in_b, columns.get(name, [])):
                columns[f"{name} in B"] = in_b
    return {
        "judged_by": judged_by,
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
        "changed_examples": _rows_of(columns, changes.changed[:most]),
    }


def answers_over_time(
    db: Reader, evaluation: Evaluation, dataset: str, evaluation_ids: dict[int, int | None]
) -> list[Row]:
    """Returns a few of a set's prompts, each with its answers in these evaluations, whose steps are given by id."""
    statistics = ScoreStatistics(db, evaluation.job)
    examples = statistics.examples(evaluation.id, dataset)
    if examples is None or not examples.are_written:
        return []
    places = np.unique(np.linspace(0, examples.count - 1, _PROMPTS_OVER_TIME).astype(int))
    prompts = _rows_of(columns_of(examples, statistics), places)
    for prompt in prompts:
        prompt["answers"] = []
    for other_id, step in evaluation_ids.items():
        other = statistics.examples(other_id, dataset)
        rows = other.aligned_with(examples) if other and other.are_written else None
        if other and rows is not None:
            for prompt, text in zip(prompts, other.answers["prediction"][rows[places]], strict=True):
                prompt["answers"].append({"step": step, "text": text})
    return prompts
