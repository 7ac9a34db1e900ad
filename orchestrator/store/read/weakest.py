"""Lists an evaluation's classes and slices, the weakest first. It needs no NumPy, so the board starts fast."""

import math
from typing import Any

from orchestrator.config.metric_names import natural_mode
from orchestrator.config.ranking import Ranking
from orchestrator.core import limits
from orchestrator.store.connection.reader import Reader
from orchestrator.store.read import evaluations, example_records, leaderboard
from orchestrator.store.read.evaluations import Evaluation

Row = dict[str, Any]


def classes(db: Reader, evaluation_id: int, dataset: str) -> list[Row]:
    """Returns a row for each class, the lowest F1 first. Classes without examples come last."""
    scores = example_records.classes(db, evaluation_id, dataset)
    rows = []
    for score in sorted(scores, key=lambda score: (not score.examples, score.f1)):
        fields = score._asdict()
        name = fields.pop("name")
        rows.append({"class": name, **fields})
    return rows


def _choose_metric(metrics: list[str], ranking: Ranking | None) -> tuple[str | None, str | None]:
    """Returns the metric that ranks the job if it is among these, or else the first of these, and its mode."""
    if ranking is not None and ranking.metric in metrics:
        return ranking.metric, ranking.mode
    metric = metrics[0] if metrics else None
    return metric, natural_mode(metric or "")


def slices(db: Reader, evaluation: Evaluation, dataset: str) -> list[Row]:
    """Returns a row for each slice, the worst first by the job's ranking metric, or else by its first metric.

    Small slices come last.
    """
    stored = example_records.slices(db, evaluation.id, dataset)
    ranking = leaderboard.ranking_of(db, evaluation.job)
    sliced_metrics = {score.metric for score in stored}
    metrics = [metric for _, metric in evaluations.scores(db, evaluation.id) if metric in sliced_metrics]
    metric, mode = _choose_metric(metrics, ranking)
    sign = -1 if mode == "min" else 1
    rows: list[Row] = [
        {
            "slice": score.name,
            "metric": metric,
            "value": score.value,
            "examples": score.examples,
            "low": score.low,
            "high": score.high,
            "small": score.examples < limits.SMALL_SLICE,
        }
        for score in stored
        if score.metric == metric
    ]

    def order(row: Row) -> tuple[bool, float]:
        merit = math.inf if row["value"] is None else sign * row["value"]
        return row["small"], merit

    return sorted(rows, key=order)
