"""Runs a model over each named set of data, and scores its outputs."""

import math
import os
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np

from orchestrator import paired
from orchestrator.config.schema import Job
from orchestrator.errors import EvaluationError, JobError
from orchestrator.evaluators import Evaluator
from orchestrator.evaluators.advice import likely_mistakes
from orchestrator.evaluators.data import Dataset, open_datasets
from orchestrator.evaluators.data.batch import FIXED_BATCH_SIZE, Batch, sliced
from orchestrator.evaluators.metrics import MetricSet
from orchestrator.evaluators.metrics.logits import Reading, Reconsidered
from orchestrator.evaluators.metrics.view import View
from orchestrator.evaluators.predictions import PredictionWriter
from orchestrator.formatting import metric_label
from orchestrator.job import Attempt
from orchestrator.models.base import Model, Prediction
from orchestrator.models.loader import Loader

# Batches side by side use cores better than one batch split among them, but each holds its activations.
_MOST_BATCHES_AT_ONCE = 4


def _culprits(batch: Batch, outputs: np.ndarray) -> Batch:
    rows = np.flatnonzero(~np.isfinite(outputs).reshape(len(outputs), -1).all(1))
    return Batch.of(sliced(batch.x, rows[:FIXED_BATCH_SIZE]))


class _Scorer:
    def __init__(self, job: Job, base: Path) -> None:
        self._job = job
        self._metrics = MetricSet(job, base)
        self._loader = Loader(job, base)
        self._datasets = open_datasets(job, base)
        for dataset in self._datasets:
            if dataset.first.y is None and (needing := self._metrics.needing_labels):
                raise JobError(
                    f"{dataset.source} has no labels, which {needing[0]} needs; add `y` to the data, or set `label`"
                )
        self._width = min(int(os.environ.get("TF_NUM_INTRAOP_THREADS", 1)), _MOST_BATCHES_AT_ONCE)
        self._threads = ThreadPoolExecutor(self._width)
        self._wants_loss = "loss" in job.metrics
        self._wants_outputs = job.predictions or job.metrics != ["loss"]

    def __call__(self, attempt: Attempt) -> None:
        task = attempt.task
        with attempt.phase("restore"):
            model = self._loader.load(task.checkpoint, self._datasets[0].first.x, task.seed, attempt.log)
        attempt.model = model
        reading = Reading(model, self._job.logits, task.logits, attempt.log)
        try:
            self._score_all(model, reading, attempt)
        except Reconsidered:
            model = self._loader.load(task.checkpoint, self._datasets[0].first.x, task.seed, attempt.log)
            self._score_all(model, reading, attempt)
        attempt.result.logits = reading.decided
        if task.trial:
            for dataset in self._datasets:
                for mistake in likely_mistakes(dataset.first, model):
                    attempt.log(f"{dataset.source}: {mistake}", "warning")

    def _score_all(self, model: Model, reading: Reading, attempt: Attempt) -> None:
        sizes = [dataset.size for dataset in self._datasets]
        total, done = None if None in sizes else sum(filter(None, sizes)), 0
        for dataset in self._datasets:
            attempt.fixed_batches[dataset.name] = dataset.first.head(FIXED_BATCH_SIZE)
            model.reset_state()
            for count in self._score(model, reading, dataset, attempt):
                done += count
                attempt.progress(done, total)

    def _score(self, model: Model, reading: Reading, dataset: Dataset, attempt: Attempt) -> Iterator[int]:
        metrics, examples, has_nan = self._metrics.start(), [], False
        writer = PredictionWriter(attempt, metric_label(dataset.name, "predictions")) if self._job.predictions else None
        for batch, prediction in self._predictions(model, dataset, attempt):
            outputs = prediction.outputs
            if outputs is not None and outputs.shape[:1] != (batch.size,):
                raise EvaluationError(
                    f"the model gave shape {outputs.shape} for {batch.size} examples; "
                    "its output must have one row for each"
                )
            view = View(prediction, batch, model, reading)
            if outputs is not None and outputs.dtype.kind == "f" and not np.isfinite(outputs).all():
                attempt.suspect_batch = attempt.suspect_batch or _culprits(batch, outputs)
                has_nan |= bool(np.isnan(outputs).any())
            with np.errstate(all="ignore"):
                for name, metric in metrics.items():
                    # The argmax of NaN is class 0, which would pass for a score.
                    if not has_nan or name in ("loss", "mean_tensor"):
                        metric.update(view)
            if writer and outputs is not None:
                writer.add(outputs)
            examples.append(batch.fingerprint)
            yield batch.size
        if writer:
            writer.finish()
        identity = paired.fingerprint(np.array(examples))
        for name, metric in metrics.items():
            with np.errstate(all="ignore"):
                value = math.nan if has_nan and name not in ("loss", "mean_tensor") else metric.result()
            if isinstance(value, np.ndarray):
                np.save(attempt.artifact(metric_label(dataset.name, name), ".npy"), value, allow_pickle=False)
                continue
            attempt.result.scores[dataset.name, name] = value
            if math.isfinite(value) and (each := metric.each_example()):
                attempt.result.outcomes[dataset.name, name] = paired.pack(identity, *each)
            if signature := metric.signature():
                attempt.artifact(metric_label(dataset.name, f"{name}_signature"), ".txt").write_text(signature + "\n")
                attempt.log(f"{name} signature: {signature}")

    def _predictions(self, model: Model, dataset: Dataset, attempt: Attempt) -> Iterator[tuple[Batch, Prediction]]:
        """In input order."""
        under_way: deque[tuple[Batch, Future[Prediction]]] = deque()
        batches = iter([dataset.first]) if attempt.task.trial else dataset.batches()
        side_by_side = False
        try:
            while True:
                began = time.perf_counter()
                if (batch := next(batches, None)) is None:
                    break
                staged = self._staged(model, batch)
                targets = self._targets(model, batch, staged) if self._wants_loss else None
                attempt.meter.move(time.perf_counter() - began, "data")
                side_by_side = side_by_side or (self._width > 1 and model.is_pure)
                if not side_by_side:
                    yield batch, self._predict(model, staged, targets)
                    continue
                under_way.append((batch, self._threads.submit(self._predict, model, staged, targets)))
                if len(under_way) > self._width:
                    yield under_way[0][0], under_way.popleft()[1].result()
            while under_way:
                yield under_way[0][0], under_way.popleft()[1].result()
        finally:
            # The next restore must not change weights under a batch that still runs.
            for _, future in under_way:
                future.exception()

    @staticmethod
    def _staged(model: Model, batch: Batch) -> list:
        return batch.remembered("inputs", model.staging_key, lambda: model.stage(batch.x))

    @staticmethod
    def _targets(model: Model, batch: Batch, staged: list) -> object:
        return batch.remembered("targets", model.identity, lambda: model.stage_targets(staged, batch.y, batch.weights))

    def _predict(self, model: Model, staged: list, targets: object) -> Prediction:
        if self._wants_loss:
            return model.predict_with_loss(staged, targets, want_outputs=self._wants_outputs)
        return Prediction(model.predict(staged))


def factory(job: Job, base: Path) -> Evaluator:
    return _Scorer(job, base)
