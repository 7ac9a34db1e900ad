"""Runs on each slice the metrics that cannot be worked out from the record afterwards."""

import math
from collections import Counter
from collections.abc import Iterator

import numpy as np

from orchestrator.analysis import counts, measures
from orchestrator.analysis.slices import rows_by_slice
from orchestrator.config.jobs import DatasetJob
from orchestrator.config.metric_names import MetricEntry
from orchestrator.core import limits
from orchestrator.evaluation.data.batch import Batch
from orchestrator.evaluation.metrics import MetricSet
from orchestrator.evaluation.metrics.base import Mean, Metric
from orchestrator.evaluation.metrics.view import View, view_for
from orchestrator.evaluation.record.answers import Answers
from orchestrator.evaluation.task.evidence import BatchOutput
from orchestrator.protocol.records import SliceScore
from orchestrator.runtime.arrays import sliced


def _follows_from_the_record(entry: MetricEntry, metric: Metric, answers: Answers, output: str) -> bool:
    """Returns whether the metric needs no run of its own on each slice, given the recorded output."""
    if isinstance(metric, Mean) or entry.name in ("loss", "mean_tensor"):
        return True
    if entry.output != output or answers.arrays.get("label", np.zeros((0, 0))).ndim > 1:
        return False
    if entry.name in counts.NAMES:
        return True
    return entry.name in measures.RANKING and "score" in answers.arrays and not entry.arguments


def _part_of(view: View, rows: np.ndarray) -> View:
    """Returns a view of these rows only."""
    seen = view.seen
    parts = (seen.outputs, seen.labels, seen.weights, seen.mask, seen.labelled, seen.first_input)
    return View(BatchOutput(*sliced(parts, rows)), view.reading, sliced(view.all_labels, rows))


class SlicedMetrics:
    """Keeps a metric running for each slice, where the record cannot give the slice's score."""

    def __init__(self, job: DatasetJob, metrics: MetricSet) -> None:
        self._columns = job.slices
        self._metrics = metrics
        # The stored names of the metrics to run, which the first batch decides.
        self._wanted: set[str] | None = None
        self._running: dict[tuple[str, str], list[tuple[MetricEntry, Metric]]] = {}
        # The number of examples that count in each slice, and the number of slices in each column.
        self._sizes: Counter[tuple[str, str]] = Counter()
        self._slice_counts: Counter[str] = Counter()

    def add(self, batch: Batch, views: dict[str, View], answers: Answers, output: str) -> None:
        """Splits one batch by each column, and adds each part to its slice's metrics."""
        if self._columns and self._wanted is None:
            self._wanted = {
                entry.stored_name
                for entry, metric in self._metrics.start()
                if not _follows_from_the_record(entry, metric, answers, output)
            }
        has_weight = answers.arrays.get("weight", np.ones(batch.size)).reshape(batch.size, -1).max(1) > 0
        if not self._wanted:
            return
        for column in self._columns:
            if column not in batch.columns:
                continue
            for name, rows in rows_by_slice(column, batch.columns[column]).items():
                self._add_slice((column, name), {key: _part_of(view, rows) for key, view in views.items()})
                self._sizes[column, name] += int(has_weight[rows].sum())

    def _add_slice(self, key: tuple[str, str], views: dict[str, View]) -> None:
        if key not in self._running:
            column, _ = key
            self._slice_counts[column] += 1
            if self._slice_counts[column] > limits.SLICES_PER_COLUMN:
                return
            wanted = self._wanted or ()
            self._running[key] = [
                (entry, metric) for entry, metric in self._metrics.start() if entry.stored_name in wanted
            ]
        for entry, metric in list(self._running[key]):
            try:
                with np.errstate(all="ignore"):
                    metric.update(view_for(entry, views))
            except Exception:  # The whole set has shown that the metric works. A slice may be too small for it.
                self._running[key].remove((entry, metric))

    def scores(self) -> Iterator[SliceScore]:
        """Yields each slice's scores, except for empty slices and for columns that have too many."""
        for (column, name), metrics in self._running.items():
            size = self._sizes[column, name]
            if not size or self._slice_counts[column] > limits.SLICES_PER_COLUMN:
                continue
            for entry, metric in metrics:
                try:
                    with np.errstate(all="ignore"):
                        value = metric.result()
                except Exception:
                    value = math.nan
                if isinstance(value, np.ndarray):
                    continue
                for stored_name, score in entry.stored_values(value).items():
                    yield SliceScore(column, name, stored_name, score, size, None, None)
