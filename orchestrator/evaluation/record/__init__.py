"""Keeps what one pass over a dataset shows of each example, of each class and of each slice."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import TypeVar

import numpy as np
import xxhash

from orchestrator.analysis import paired, slices
from orchestrator.analysis.examples import Examples, pack, pack_column
from orchestrator.analysis.measures import Measure
from orchestrator.config.jobs import DatasetJob
from orchestrator.core import limits
from orchestrator.evaluation.answering import Written
from orchestrator.evaluation.data import Dataset
from orchestrator.evaluation.data.batch import Batch
from orchestrator.evaluation.metrics import MetricSet
from orchestrator.evaluation.metrics.view import View
from orchestrator.evaluation.record.answers import Answers, answers_of
from orchestrator.evaluation.record.sliced import SlicedMetrics
from orchestrator.evaluation.record.tally import Tally
from orchestrator.evaluation.record.texts import WrittenTexts
from orchestrator.evaluation.record.worst import WorstPictures
from orchestrator.protocol.records import LABEL, POSITION, WEIGHT, Record, RecordHeader, SliceScore, slicing_signature
from orchestrator.runtime.attempt import Attempt

T = TypeVar("T")


def _joined(parts: list[np.ndarray]) -> np.ndarray:
    """Joins batches into one array. Sequences of different lengths are padded with 0, which has no weight."""
    if all(part.shape[1:] == parts[0].shape[1:] for part in parts):
        return np.concatenate(parts)
    parts = [part.reshape(len(part), -1) for part in parts]
    width = max(part.shape[1] for part in parts)
    return np.concatenate([np.pad(part, [(0, 0), (0, width - part.shape[1])]) for part in parts])


def _in_smallest_type(classes: np.ndarray) -> np.ndarray:
    """Returns class numbers in the smallest type that holds them, and any other array as it is."""
    is_class = classes.dtype.kind == "i" and classes.min() >= 0
    return classes.astype(np.min_scalar_type(classes.max())) if is_class else classes


def _by_slice(scores: Iterable[SliceScore]) -> dict[tuple, SliceScore]:
    return {(score.column, score.slice, score.metric): score for score in scores}


def _ranked_output_of(job: DatasetJob) -> str:
    """Returns the output of the metric by which the job ranks checkpoints, or "" if there is none."""
    if ranking := job.ranking:
        for entry in job.metric_entries:
            if entry.stored_name == ranking.metric:
                return entry.output
    return ""


class Recorder:
    """Collects one dataset's batches, and adds its record to the result."""

    def __init__(self, job: DatasetJob, dataset: Dataset, metrics: MetricSet, attempt: Attempt) -> None:
        self._job = job
        self._dataset = dataset
        self._attempt = attempt
        self._ranked_output = _ranked_output_of(job)
        self._tallies: dict[str, Tally] = {}
        self._sliced = SlicedMetrics(job, metrics)
        self._pictures = WorstPictures(dataset.pictures)
        wants_exact_match = any(entry.name == "exact_match" for entry in job.metric_entries)
        self._texts = WrittenTexts(dataset.size, wants_exact_match=wants_exact_match)
        self._header = RecordHeader(0)
        self._batches = 0
        self._positions = 0
        # These hold each batch's array by name. An array that some batch lacks is left out in the end.
        self._parts: dict[str, list[np.ndarray]] = {}
        self._columns: dict[str, list[np.ndarray]] = {}

    def add(
        self, batch: Batch, views: dict[str, View], example_losses: np.ndarray | None, written: Written | None
    ) -> None:
        """Adds one batch to the tallies and the slices, and keeps its examples unless there are too many."""
        wants_scores = any(entry.name in ("auc", "average_precision") for entry in self._job.metric_entries)
        by_output = {
            output: answers_of(view, wants_scores=wants_scores) for output, view in views.items() if not written
        }
        for output, answers in by_output.items():
            if answers.about.kind != "regression" and "label" in answers.arrays:
                self._tallies.setdefault(output, Tally(answers.about)).add(answers)
        output, answers = self._choose_output(by_output)
        start = self._header.count
        self._batches += 1
        self._header = replace(answers.about, count=start + batch.size, output=output)
        self._sliced.add(batch, views, answers, output)
        if self._header.count > limits.PAIRED_EXAMPLES:
            self._parts = {}
            self._columns = {}
        else:
            self._keep_examples(batch, start, answers, example_losses)
            if written:
                self._keep_written(written, batch)

    def _keep_written(self, written: Written, batch: Batch) -> None:
        shared, answers = self._texts.arrays(written)
        if batch.weights is not None:
            shared[WEIGHT] = batch.weights
        for parts, arrays in ((self._columns, shared), (self._parts, answers)):
            for name, array in arrays.items():
                parts.setdefault(name, []).append(array)

    def _choose_output(self, by_output: dict[str, Answers]) -> tuple[str, Answers]:
        """Returns the output whose examples are kept: the ranked one if it has answers, or else the first that has."""
        for output in sorted(by_output, key=lambda output: output != self._ranked_output):
            if by_output[output].arrays:
                return output, by_output[output]
        return "", Answers(RecordHeader(0), {})

    def _keep_examples(self, batch: Batch, start: int, answers: Answers, example_losses: np.ndarray | None) -> None:
        """Keeps the batch's arrays and columns, but drops labels and predictions once there are too many."""
        arrays = dict(answers.arrays)
        if example_losses is not None:
            arrays["loss"] = example_losses.astype(np.float32)
        if self._dataset.is_function:
            arrays["digest"] = batch.digests
        if "label" in arrays:
            self._positions += arrays["label"].size
        if self._positions > limits.RECORDED_POSITIONS:
            for name in ("label", "prediction", "weight"):
                self._parts.pop(name, None)
                arrays.pop(name, None)
        for name, array in arrays.items():
            self._parts.setdefault(name, []).append(array)
        for name, array in batch.columns.items():
            self._columns.setdefault(name, []).append(array)
        if "loss" in arrays:
            self._pictures.add(batch, start, arrays["loss"])

    def _whole(self, parts: dict[str, list[np.ndarray]]) -> dict[str, np.ndarray]:
        """Joins the arrays that every batch has."""
        return {name: _joined(arrays) for name, arrays in parts.items() if len(arrays) == self._batches}

    def _take_shared(self, answers: dict[str, np.ndarray]) -> tuple[str, dict[str, np.ndarray]]:
        """Moves what every checkpoint shares from `answers` to the columns, and returns their key and the columns.

        A function's examples are sorted by their digests, since it may return them in another order each time.
        """
        columns = self._whole(self._columns)
        if "label" in answers:
            columns[LABEL] = _in_smallest_type(answers.pop("label"))
            answers["prediction"] = _in_smallest_type(answers["prediction"])
            weight = answers.pop("weight")
            if not (weight == 1).all():
                columns[WEIGHT] = weight
        parts = self._attempt.request.version.parts
        version = (parts.shared, parts.sets.get(self._dataset.name)) if parts else parts
        key = xxhash.xxh3_128(repr((version, self._header.count)).encode())
        digests = answers.pop("digest", None)
        if digests is not None:
            ids = [columns[self._job.id]] if self._job.id in columns else []
            in_order = np.lexsort([*ids, digests])
            columns = {name: values[in_order] for name, values in columns.items()} | {POSITION: in_order}
            answers["order"] = _in_smallest_type(np.argsort(in_order))
            key.update(digests[in_order].tobytes())
        for name in (LABEL, WEIGHT):
            key.update(paired.content_of(columns[name]) if name in columns else b"-")
        return key.hexdigest(), columns

    def _store_examples(self, record: Record, scores: dict[str, float]) -> dict[tuple, SliceScore]:
        """Packs the examples into the record, and returns the slices' scores that follow from them."""
        job = self._job
        answers = self._whole(self._parts)
        record.example_set, columns = self._take_shared(answers)
        examples = Examples(self._header, record.example_set, answers, columns.get)
        prediction = answers.get("prediction")
        is_large = prediction is not None and (prediction.ndim > 1 or prediction.dtype == object)
        record.answers = pack(answers, compress=is_large)
        record.columns = self._dataset.packed_columns(record.example_set, columns, pack_column)
        record.pictures = self._pictures.encoded(examples.order, record.example_set)

        outcomes = self._of_this_set(self._attempt.result.outcomes)
        measures = {metric: Measure(*fields) for metric, fields in job.measures.items()}
        slice_scores = _by_slice(slices.slice_scores(examples, scores, outcomes, measures, job.slices, job.group))
        for column in job.slices:
            if column in columns and len(np.unique(columns[column])) > limits.SLICES_PER_COLUMN:
                self._attempt.log(
                    f"`slices` has {column!r}, with over {limits.SLICES_PER_COLUMN} values; put them in ranges",
                    "warning",
                )
        return slice_scores

    def _of_this_set(self, values: dict[tuple[str, str], T]) -> dict[str, T]:
        return {metric: value for (dataset, metric), value in values.items() if dataset == self._dataset.name}

    def finish(self) -> None:
        """Adds the record to the result, which must already have this set's scores."""
        result = self._attempt.result
        record = Record(self._header, sliced_by=slicing_signature(self._job.slices, self._job.group))
        result.records[self._dataset.name] = record
        for output, tally in self._tallies.items():
            tally.add_to(record, f"{output}/" if len(self._tallies) > 1 else "")
        scores = self._of_this_set(result.scores)
        from_examples = {}
        if self._header.count <= limits.PAIRED_EXAMPLES:
            from_examples = self._store_examples(record, scores)
        streamed = _by_slice(
            score for score in self._sliced.scores() if math.isfinite(scores.get(score.metric, math.nan))
        )
        record.slices = list((streamed | from_examples).values())
