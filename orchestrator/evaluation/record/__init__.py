"""Keeps what one pass over a dataset shows of each example, of each class and of each slice."""

import math
from dataclasses import replace

import numpy as np
import xxhash

from orchestrator.analysis import slices
from orchestrator.analysis.examples import Examples, pack, pack_column
from orchestrator.analysis.measures import Measure
from orchestrator.config.jobs import DatasetJob
from orchestrator.core import limits
from orchestrator.evaluation.data import Dataset
from orchestrator.evaluation.data.batch import Batch
from orchestrator.evaluation.metrics import MetricSet
from orchestrator.evaluation.metrics.view import View
from orchestrator.evaluation.record.answers import Answers, answers_of
from orchestrator.evaluation.record.sliced import SlicedMetrics
from orchestrator.evaluation.record.tally import Tally
from orchestrator.evaluation.record.worst import WorstPictures
from orchestrator.protocol.records import LABEL, POSITION, WEIGHT, Record, RecordHeader, slicing_signature
from orchestrator.runtime.attempt import Attempt


def _joined(parts: list[np.ndarray]) -> np.ndarray:
    """Batches of sequences may differ in length. What pads them has no weight."""
    if all(part.shape[1:] == parts[0].shape[1:] for part in parts):
        return np.concatenate(parts)
    parts = [part.reshape(len(part), -1) for part in parts]
    width = max(part.shape[1] for part in parts)
    return np.concatenate([np.pad(part, [(0, 0), (0, width - part.shape[1])]) for part in parts])


def _smallest(classes: np.ndarray) -> np.ndarray:
    is_class = classes.dtype.kind == "i" and classes.min() >= 0
    return classes.astype(np.min_scalar_type(classes.max())) if is_class else classes


class Recorder:
    def __init__(self, job: DatasetJob, dataset: Dataset, metrics: MetricSet, attempt: Attempt) -> None:
        self._job, self._dataset, self._attempt = job, dataset, attempt
        ranking = job.ranking
        self._ranked_output = next(
            (e.output for e in job.metric_entries if ranking and e.stored_name == ranking.metric), ""
        )
        self._tallies: dict[str, Tally] = {}
        self._sliced, self._pictures = SlicedMetrics(job, metrics), WorstPictures(dataset.pictures)
        self._about, self._batches, self._positions = RecordHeader(0), 0, 0
        # By name, each batch's array. One that some batch lacks is left out in the end.
        self._parts: dict[str, list[np.ndarray]] = {}
        self._columns: dict[str, list[np.ndarray]] = {}

    def add(self, batch: Batch, views: dict[str, View], example_losses: np.ndarray | None) -> None:
        wants_scores = any(entry.name in ("auc", "average_precision") for entry in self._job.metric_entries)
        found = {output: answers_of(view, wants_scores=wants_scores) for output, view in views.items()}
        for output, each in found.items():
            if each.about.kind != "regression" and "label" in each.arrays:
                self._tallies.setdefault(output, Tally(each.about)).add(each)
        ranked_first = sorted(found, key=lambda output: output != self._ranked_output)
        answers = next((found[output] for output in ranked_first if found[output].arrays), Answers(RecordHeader(0), {}))
        output = next((output for output, each in found.items() if each is answers), "")
        start, self._batches = self._about.count, self._batches + 1
        self._about = replace(answers.about, count=start + batch.size, output=output)
        self._sliced.add(batch, views, answers, output)
        if self._about.count > limits.PAIRED_EXAMPLES:
            self._parts, self._columns = {}, {}
            return
        arrays = answers.arrays | ({} if example_losses is None else {"loss": example_losses.astype(np.float32)})
        arrays |= {"digest": batch.digests} if self._dataset.is_function else {}
        self._positions += arrays["label"].size if "label" in arrays else 0
        for name in ("label", "prediction", "weight") if self._positions > limits.RECORDED_POSITIONS else ():
            self._parts.pop(name, None)
            arrays.pop(name, None)
        for parts, new in ((self._parts, arrays), (self._columns, batch.columns)):
            for name, array in new.items():
                parts.setdefault(name, []).append(array)
        if "loss" in arrays:
            self._pictures.add(batch, start, arrays["loss"])

    def _whole(self, parts: dict[str, list[np.ndarray]]) -> dict[str, np.ndarray]:
        return {name: _joined(each) for name, each in parts.items() if len(each) == self._batches}

    def _shared(self, answers: dict[str, np.ndarray]) -> tuple[str, dict[str, np.ndarray]]:
        """Takes out of `answers` what every checkpoint shares, and returns it with its key, in an order of its own."""
        columns, parts = self._whole(self._columns), self._attempt.request.version.parts
        if "label" in answers:
            columns[LABEL], answers["prediction"] = _smallest(answers.pop("label")), _smallest(answers["prediction"])
            if not ((weight := answers.pop("weight")) == 1).all():
                columns[WEIGHT] = weight
        key = xxhash.xxh3_128(
            repr((parts and (parts.shared, parts.sets.get(self._dataset.name)), self._about.count)).encode()
        )
        if (digests := answers.pop("digest", None)) is not None:
            ids = [columns[self._job.id]] if self._job.id in columns else []
            in_order = np.lexsort([*ids, digests])
            columns = {name: values[in_order] for name, values in columns.items()} | {POSITION: in_order}
            answers["order"] = _smallest(np.argsort(in_order))
            key.update(digests[in_order].tobytes())
        for name in (LABEL, WEIGHT):
            key.update(columns[name].tobytes() if name in columns else b"-")
        return key.hexdigest(), columns

    def finish(self) -> None:
        job, name, result = self._job, self._dataset.name, self._attempt.result
        record = result.records[name] = Record(self._about, sliced_by=slicing_signature(job.slices, job.group))
        for output, tally in self._tallies.items():
            tally.add_to(record, f"{output}/" if len(self._tallies) > 1 else "")
        scores = {metric: value for (dataset, metric), value in result.scores.items() if dataset == name}
        found = {}
        if self._about.count <= limits.PAIRED_EXAMPLES:
            answers = self._whole(self._parts)
            record.example_set, columns = self._shared(answers)
            examples = Examples(self._about, record.example_set, answers, columns.get)
            record.answers = pack(answers, compress=answers.get("prediction", np.zeros(0)).ndim > 1)
            record.columns = self._dataset.packed_columns(record.example_set, columns, pack_column)
            record.pictures = self._pictures.encoded(examples.order, record.example_set)
            outcomes = {metric: each for (dataset, metric), each in result.outcomes.items() if dataset == name}
            measures = {metric: Measure(*each) for metric, each in job.measures.items()}
            found = {
                each[:3]: each
                for each in slices.slice_scores(examples, scores, outcomes, measures, job.slices, job.group)
            }
            for column in (column for column in job.slices if column in columns):
                if len(np.unique(columns[column])) > limits.SLICES_PER_COLUMN:
                    self._attempt.log(
                        f"`slices` has {column!r}, with over {limits.SLICES_PER_COLUMN} values; put them in ranges",
                        "warning",
                    )
        streamed = {
            each[:3]: each for each in self._sliced.scores() if math.isfinite(scores.get(each.metric, math.nan))
        }
        record.slices = list((streamed | found).values())
