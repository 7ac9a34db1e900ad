"""Scores one pass over one dataset, saves its predictions, and adds both to the result."""

import math

import numpy as np

from orchestrator.analysis import paired
from orchestrator.backends.model import Prediction
from orchestrator.config.jobs import DatasetJob
from orchestrator.config.metric_names import MetricEntry
from orchestrator.core.errors import JobError
from orchestrator.core.formatting import metric_label
from orchestrator.evaluation.data.batch import FIXED_BATCH_SIZE, Batch
from orchestrator.evaluation.metrics import MetricSet
from orchestrator.evaluation.metrics.base import Metric
from orchestrator.evaluation.metrics.regression import Loss
from orchestrator.evaluation.metrics.view import ANSWERS, View, view_for
from orchestrator.evaluation.predictions import PredictionWriter
from orchestrator.evaluation.task.evidence import BatchOutput
from orchestrator.runtime.arrays import aligned, sliced
from orchestrator.runtime.attempt import Attempt


def broken_rows(seen: BatchOutput) -> tuple[np.ndarray, bool]:
    """Returns the rows that have an unmasked output which is not finite, and whether any such output is NaN."""
    outputs = seen.outputs
    if outputs.dtype.kind != "f" or np.isfinite(outputs).all():
        return np.zeros(0, int), False
    shown = outputs if seen.mask is None else np.where(aligned(seen.mask, outputs.ndim), outputs, 0)
    return np.flatnonzero(~np.isfinite(shown).reshape(len(shown), -1).all(1)), bool(np.isnan(shown).any())


class Scores:
    """Feeds one dataset's batches to the job's metrics and prediction files."""

    def __init__(
        self, job: DatasetJob, dataset: str, metrics: MetricSet, attempt: Attempt, *, has_own_batches: bool
    ) -> None:
        self._dataset = dataset
        self._has_own_batches = has_own_batches
        self._attempt = attempt
        self._metrics = metrics.start()
        outputs = job.scored_outputs if job.predictions else []
        names = {output: MetricEntry("predictions", output).stored_name for output in outputs}
        self._writers = {key: PredictionWriter(attempt, metric_label(dataset, name)) for key, name in names.items()}
        # The fingerprint of each batch.
        self._fingerprints: list[str] = []
        self._outputs_with_nan: set[str] = set()

    @property
    def has_nan(self) -> bool:
        return bool(self._outputs_with_nan)

    def _is_spoilt(self, entry: MetricEntry) -> bool:
        """Returns whether the metric's output has had a NaN, whose argmax is class 0 and would pass for a score."""
        return entry.output in self._outputs_with_nan and entry.name not in ("loss", "mean_tensor")

    def add(self, batch: Batch, prediction: Prediction, views: dict[str, View]) -> None:
        """Adds one batch, and keeps the first inputs with broken outputs for the diagnostics."""
        for output, view in views.items():
            rows, has_nan = broken_rows(view.seen)
            if rows.size and not self._attempt.suspect_batch:
                self._attempt.suspect_batch = Batch.of(sliced(batch.x, rows[:FIXED_BATCH_SIZE]))
            if has_nan:
                self._outputs_with_nan.add(output)
        if ANSWERS in views and self._attempt.result.has_broken_weights:
            self._outputs_with_nan.add("")
        if batch.fingerprint:
            self._fingerprints.append(batch.fingerprint)
        with np.errstate(all="ignore"):
            for entry, metric in self._metrics:
                if isinstance(metric, Loss):
                    if prediction.tokens and prediction.example_losses is not None:
                        own_batch = len(self._fingerprints) if self._has_own_batches else None
                        metric.add_by_tokens(prediction.example_losses, prediction.tokens, own_batch)
                    elif prediction.losses:
                        metric.add(prediction.losses[entry.output], prediction.example_losses, batch.size)
                elif not self._is_spoilt(entry):
                    metric.update(view_for(entry, views))
        for output, writer in self._writers.items():
            writer.add(views[ANSWERS].outputs.astype(str) if ANSWERS in views else prediction.outputs[output])

    def add_loss_of_set(self, loss: float) -> None:
        """Adds a loss that the model has worked out for the whole set at once."""
        for _, metric in self._metrics:
            if isinstance(metric, Loss):
                metric.add(loss, None, 1)

    def finish(self) -> None:
        """Closes the prediction files, and stores each metric as a score, or as an artifact if it is an array."""
        for writer in self._writers.values():
            writer.finish()
        for entry, metric in self._metrics:
            with np.errstate(all="ignore"):
                value = math.nan if self._is_spoilt(entry) else metric.result()
            if isinstance(value, np.ndarray):
                path = self._attempt.artifact(metric_label(self._dataset, entry.stored_name), ".npy")
                np.save(path, value, allow_pickle=False)
                self._attempt.log(f"{entry.stored_name} is an array, so it is saved as an artifact")
            elif isinstance(value, dict):
                for name, score in entry.stored_values(value).items():
                    self._store(name, score)
            else:
                self._store(entry.stored_name, value)
                self._store_details(entry.stored_name, value, metric)

    def _store(self, name: str, value: float) -> None:
        if (self._dataset, name) in self._attempt.result.scores:
            raise JobError(f"two metrics are named {name!r}; give the entry of one of them another name with `as`")
        self._attempt.result.scores[self._dataset, name] = value

    def _store_details(self, name: str, value: float, metric: Metric) -> None:
        """Stores the metric's value for each example and its signature, where it has them."""
        attempt = self._attempt
        if math.isfinite(value) and (by_example := metric.each_example()):
            examples = paired.fingerprint(np.array(self._fingerprints))
            attempt.result.outcomes[self._dataset, name] = paired.pack(examples, *by_example)
        if signature := metric.signature():
            attempt.artifact(metric_label(self._dataset, f"{name}_signature"), ".txt").write_text(signature + "\n")
            attempt.log(f"{name} signature: {signature}")
