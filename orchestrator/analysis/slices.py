"""Each metric on the examples that share a column's value."""

from collections.abc import Iterator, Mapping

import numpy as np

from orchestrator.analysis import intervals
from orchestrator.analysis.examples import Examples, as_text
from orchestrator.analysis.measures import Measure, sample_of
from orchestrator.core import limits
from orchestrator.protocol.messages import Outcomes
from orchestrator.protocol.records import SliceScore


def rows_by_slice(column: str, values: np.ndarray) -> dict[str, np.ndarray]:
    """Empty for a column with too many values."""
    distinct, places = np.unique(values, return_inverse=True)
    if len(distinct) > limits.SLICES_PER_COLUMN:
        return {}
    return {
        f"{column}={as_text(value)}": np.flatnonzero(places == place) for place, value in enumerate(distinct.tolist())
    }


def group_numbers(examples: Examples, group: str) -> np.ndarray | None:
    values = examples.column(group)
    return None if values is None else np.unique(values, return_inverse=True)[1]


def slice_scores(
    examples: Examples,
    scores: Mapping[str, float],
    outcomes: Mapping[str, Outcomes],
    measures: Mapping[str, Measure],
    columns: list[str],
    group: str | None,
) -> Iterator[SliceScore]:
    """Of the metrics that the record allows, and the columns that it has."""
    groups, counts = group_numbers(examples, group) if group else None, examples.counts
    for column in columns:
        values = examples.column(column)
        for name, rows in ({} if values is None else rows_by_slice(column, values)).items():
            for metric, whole in scores.items():
                measure = measures.get(metric, Measure(metric))
                if sample := sample_of(measure, whole, outcomes.get(metric), examples, rows):
                    is_known = groups is not None or not group
                    bounds = (
                        intervals.around(sample.grouped(None if groups is None else groups[rows])) if is_known else None
                    )
                    yield SliceScore(
                        column, name, metric, sample.value, int(counts[rows].sum()), *(bounds or (None, None))
                    )
