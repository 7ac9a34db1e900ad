"""Works out each metric on each slice, which is the examples that share a column's value."""

from collections.abc import Iterator, Mapping

import numpy as np

from orchestrator.analysis import intervals
from orchestrator.analysis.examples import Examples, as_text
from orchestrator.analysis.measures import Measure, sample_of
from orchestrator.core import limits
from orchestrator.protocol.messages import Outcomes
from orchestrator.protocol.records import SliceScore


def rows_by_slice(column: str, values: np.ndarray) -> dict[str, np.ndarray]:
    """Returns the rows of each of the column's slices by its name, or no slices if it has too many values."""
    distinct, places = np.unique(values, return_inverse=True)
    if len(distinct) > limits.SLICES_PER_COLUMN:
        return {}
    rows = {}
    for place, value in enumerate(distinct.tolist()):
        rows[f"{column}={as_text(value)}"] = np.flatnonzero(places == place)
    return rows


def group_numbers(examples: Examples, group: str) -> np.ndarray | None:
    """Returns each example's group, numbered from 0, or None if the column `group` is not stored."""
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
    """Yields each slice's score for each metric, as far as the record has the column and allows the metric."""
    groups = group_numbers(examples, group) if group else None
    counts = examples.counts
    for column in columns:
        values = examples.column(column)
        if values is None:
            continue
        for name, rows in rows_by_slice(column, values).items():
            for metric, whole in scores.items():
                measure = measures.get(metric, Measure(metric))
                sample = sample_of(measure, whole, outcomes.get(metric), examples, rows)
                if sample is None:
                    continue
                if groups is not None:
                    bounds = intervals.score_interval(sample.grouped(groups[rows]))
                elif group:
                    # The job's groups are not stored, and an interval that ignored them could be too narrow.
                    bounds = None
                else:
                    bounds = intervals.score_interval(sample)
                low, high = bounds or (None, None)
                yield SliceScore(column, name, metric, sample.value, int(counts[rows].sum()), low, high)
