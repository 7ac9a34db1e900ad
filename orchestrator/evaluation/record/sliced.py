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
from orchestrator.evaluation.metrics.view import View
from orchestrator.evaluation.record.answers import Answers
from orchestrator.evaluation.task.evidence import BatchOutput
from orchestrator.protocol.records import SliceScore
from orchestrator.runtime.arrays import sliced


def _follows_from_the_record(entry: MetricEntry, metric: Metric, answers: Answers, output: str) -> bool:
    if isinstance(metric, Mean) or entry.name in ("loss", "mean_tensor"):
        return True
    if entry.output != output or answers.arrays.get("label", np.zeros((0, 0))).ndim > 1:
        return False
    return entry.name in counts.NAMES or (
        entry.name in measures.RANKING and "score" in answers.arrays and not entry.arguments
    )


def _part_of(view: View, rows: np.ndarray) -> View:
    seen = view.seen
    parts = (seen.outputs, seen.labels, seen.weights, seen.mask, seen.labelled, seen.first_input)
    return View(BatchOutput(*sliced(parts, rows)), view.reading, sliced(view.all_labels, rows))


class SlicedMetrics:
    def __init__(self, job: DatasetJob, metrics: MetricSet) -> None:
        self._columns, self._metrics = job.slices, metrics
        self._wanted: set[str] | None = None
        self._running: dict[tuple[str, str], list[tuple[MetricEntry, Metric]]] = {}
        self._sizes, self._counts = Counter[tuple[str, str]](), Counter[str]()

    def add(self, batch: Batch, views: dict[str, View], answers: Answers, output: str) -> None:
        if self._columns and self._wanted is None:
            every = self._metrics.start()
            self._wanted = {
                e.stored_name for e, metric in every if not _follows_from_the_record(e, metric, answers, output)
            }
        counts = answers.arrays.get("weight", np.ones(batch.size)).reshape(batch.size, -1).max(1) > 0
        for column in (column for column in self._columns if self._wanted and column in batch.columns):
            for name, rows in rows_by_slice(column, batch.columns[column]).items():
                self._add_slice((column, name), {key: _part_of(view, rows) for key, view in views.items()})
                self._sizes[column, name] += int(counts[rows].sum())

    def _add_slice(self, key: tuple[str, str], views: dict[str, View]) -> None:
        if key not in self._running:
            self._counts[key[0]] += 1
            if self._counts[key[0]] > limits.SLICES_PER_COLUMN:
                return
            self._running[key] = [each for each in self._metrics.start() if each[0].stored_name in (self._wanted or ())]
        for entry, metric in list(self._running[key]):
            try:
                with np.errstate(all="ignore"):
                    metric.update(views[entry.output])
            except Exception:  # The whole set has shown that the metric works. A slice may be too small for it.
                self._running[key].remove((entry, metric))

    def scores(self) -> Iterator[SliceScore]:
        for (column, name), metrics in self._running.items():
            size = self._sizes[column, name]
            for entry, metric in metrics if size and self._counts[column] <= limits.SLICES_PER_COLUMN else ():
                try:
                    with np.errstate(all="ignore"):
                        value = metric.result()
                except Exception:
                    value = math.nan
                for stored, each in entry.stored_values(value).items() if not isinstance(value, np.ndarray) else ():
                    yield SliceScore(column, name, stored, each, size, None, None)
