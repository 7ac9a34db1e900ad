"""An evaluation's classes and slices, the weakest first. It needs no NumPy, so the board starts fast."""

import math
from typing import Any

from orchestrator.config.metric_names import natural_mode
from orchestrator.core import limits
from orchestrator.store.connection.reader import Reader
from orchestrator.store.read import evaluations, example_records, leaderboard
from orchestrator.store.read.evaluations import Evaluation

Row = dict[str, Any]


def classes(db: Reader, evaluation_id: int, dataset: str) -> list[Row]:
    found = sorted(example_records.classes(db, evaluation_id, dataset), key=lambda each: (not each.examples, each.f1))
    return [
        {"class": each.name, **{key: value for key, value in each._asdict().items() if key != "name"}} for each in found
    ]


def slices(db: Reader, evaluation: Evaluation, dataset: str) -> list[Row]:
    """By the metric that ranks the job, or else its first. Small ones come last."""
    found, ranking = example_records.slices(db, evaluation.id, dataset), leaderboard.ranking_of(db, evaluation.job)
    metrics = [metric for _, metric in evaluations.scores(db, evaluation.id) if any(s.metric == metric for s in found)]
    is_ranked = ranking is not None and ranking.metric in metrics
    metric = ranking.metric if ranking and is_ranked else next(iter(metrics), None)
    sign = -1 if (ranking.mode if ranking and is_ranked else natural_mode(metric or "")) == "min" else 1
    rows = [
        {
            "slice": name,
            "metric": metric,
            "value": value,
            "examples": count,
            "low": low,
            "high": high,
            "small": count < limits.SMALL_SLICE,
        }
        for name, own, value, count, low, high in found
        if own == metric
    ]
    return sorted(rows, key=lambda row: (row["small"], math.inf if row["value"] is None else sign * row["value"]))
