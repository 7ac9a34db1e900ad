"""Runs a model over each named set of data, and scores its outputs."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, groupby
from pathlib import Path
from typing import Any

import numpy as np

from orchestrator.backends.interface import Backend
from orchestrator.backends.model import Model, Output, Prediction
from orchestrator.backends.registry import load_backend
from orchestrator.config.jobs import DatasetJob
from orchestrator.core.errors import JobError
from orchestrator.evaluation import data_checks, guesses
from orchestrator.evaluation.advice import likely_mistakes, may_be_unscaled
from orchestrator.evaluation.data import Dataset, Datasets
from orchestrator.evaluation.data.batch import FIXED_BATCH_SIZE, Batch
from orchestrator.evaluation.data.identity import identity_of
from orchestrator.evaluation.data.source import Needs
from orchestrator.evaluation.kinds import Evaluator
from orchestrator.evaluation.metrics import MetricSet
from orchestrator.evaluation.metrics.view import View
from orchestrator.evaluation.record import Recorder
from orchestrator.evaluation.running import Runner
from orchestrator.evaluation.scores import Scores, broken_rows
from orchestrator.evaluation.second_opinion import own_evaluation, routes
from orchestrator.evaluation.task import Reading, labelling_for, settle
from orchestrator.evaluation.task.evidence import BatchOutput, TaskEvidence
from orchestrator.protocol.task import Description, Settled
from orchestrator.runtime.arrays import is_text, leaves
from orchestrator.runtime.attempt import Attempt
from orchestrator.runtime.labels import Labelling

# So much is looked at before the task is settled, and the rest must bear it out.
_EVIDENCE_BYTES = 64_000_000


@dataclass(frozen=True)
class _Step:
    dataset: Dataset
    batch: Batch
    prediction: Prediction
    # By output.
    seen: dict[str, BatchOutput]


class _Scorer:
    def __init__(self, job: DatasetJob, base: Path, backend: Backend) -> None:
        self._job = job
        self._metrics = MetricSet(job, base)
        tables = [value for value in (job.classes, job.ignore_label) if isinstance(value, dict)]
        outputs = [*job.scored_outputs, *(output for table in tables for output in table)]
        self._classes = {output: data_checks.configured_classes(job, output, base) for output in outputs}
        self._loader = backend.loader(job, base)
        self._datasets = Datasets(job, base)
        self._runner = Runner(wants_loss=job.wants_loss)
        # The readings of the last model, which hold for as long as its weights are all that changes.
        self._readings: dict[str, Reading] = {}
        self._read_for: tuple[object, Settled] | None = None

    def _fit_data(self, model: Model | None) -> Any:
        """Returns a few inputs."""
        outputs = tuple(name for output in model.outputs for name in output.names) if model else ()
        needs = Needs()
        if model:
            needs = Needs(tuple(model.inputs), outputs, preparer=model.preparer, keeps_order=model.carries_batches_over)
        self._datasets.fit(needs)
        return self._datasets.first.first.head(FIXED_BATCH_SIZE).x

    def _restore(self, attempt: Attempt) -> Model:
        request = attempt.request
        with attempt.phase("restore"):
            model = attempt.model = self._loader.load(request.checkpoint, self._fit_data, request.seed, attempt.log)
            attempt.result.weights = model.weights_digest()
        with attempt.phase("data"):
            self._fit_data(model)
        model.labelling = lambda output: self._labelling(model, output)
        return model

    def _check_data(self, model: Model, attempt: Attempt) -> list[str]:
        """Returns the columns of a table, in the order in which the model gets them."""
        request, job = attempt.request, self._job
        data_checks.require_labels(job, self._datasets)
        if not request.has_other_data:
            data_checks.require_example_columns(job, self._datasets)
        for dataset in self._datasets:
            attempt.fixed_batches[dataset.name] = dataset.first.head(FIXED_BATCH_SIZE)
            data_checks.require_harmless_padding(job, dataset, model, attempt.log)
            for warning in dataset.warnings:
                attempt.log(f"{dataset.text}: {warning}", "warning")
        return data_checks.columns_in_order(job, self._datasets, request.earlier)

    def __call__(self, attempt: Attempt) -> None:
        request, result = attempt.request, attempt.result
        with attempt.phase("data"):
            for dataset in self._datasets:
                dataset.follow_its_files()
        model = self._restore(attempt)
        columns = self._check_data(model, attempt)
        route = None if request.trial else request.earlier.route
        if needs_second_opinion := route is None:
            route = routes.choose(self._job, model, self._datasets, self._runner, attempt)
            if not model.is_pure:
                model = self._restore(attempt)  # Running it may have changed it.
        model.is_plain = route == "plain"
        routes.start_afresh(model, request.seed)
        with closing(self._steps(model, attempt)) as steps:
            first_steps = self._settle(model, steps, columns, attempt)
            self._score(model, chain(first_steps, steps), attempt)
        attempt.view_of = partial(self._view_of, model) if self._readings else None
        for dataset in self._datasets if request.trial else ():
            for mistake in likely_mistakes(dataset.first, model):
                attempt.log(f"{dataset.text}: {mistake}", "warning")
        if needs_second_opinion and result.settled:
            for dataset in self._datasets:
                views_of = partial(self._views_of, model, dataset.first)
                own_evaluation.require_agreement(self._job, model, dataset, self._metrics, views_of, attempt)
            result.settled = replace(result.settled, route=route)

    def _views_of(self, model: Model, batch: Batch, prediction: Prediction) -> dict[str, View]:
        return {
            key: View(self._seen(model, key, batch, prediction), self._readings[key], batch.y)
            for key in prediction.outputs
        }

    def _view_of(self, model: Model, batch: Batch, outputs: np.ndarray) -> View:
        key = self._job.scored_outputs[0]
        return View(self._seen(model, key, batch, Prediction({key: outputs})), self._readings[key])

    def _labelling(self, model: Model, output: Output) -> Labelling:
        """An output that only the total loss covers goes by its own name, if the keys are tables."""
        job = self._job
        scored = (key for key in job.scored_outputs if model.is_scored_as(output, key))
        named = (name for name in output.names if name in self._classes)
        key = next(chain(scored, named), "" if not job.wants_outputs else output.names[0])
        # Transformers makes names up for classes that were given none.
        named_by_model = [] if model.classes[:1] == ["LABEL_0"] else model.classes
        classes = self._classes.get(key) or named_by_model or data_checks.classes_of_the_data(self._datasets)
        classes = classes or (model.classes if any(map(is_text, leaves(self._datasets.first.first.y))) else [])
        return labelling_for(classes, job.for_output("ignore_label", key), model.loss_hint(output).ignored_class)

    def _steps(self, model: Model, attempt: Attempt) -> Generator[_Step, None, None]:
        sizes = [dataset.size for dataset in self._datasets]
        total, done = None if None in sizes else sum(filter(None, sizes)), 0
        for dataset in self._datasets:
            model.reset_state()
            batches = _batches_of(dataset, attempt)
            with closing(self._runner.predictions(model, dataset, batches, attempt)) as predictions:
                for batch, prediction in predictions:
                    seen = {output: self._seen(model, output, batch, prediction) for output in prediction.outputs}
                    data_checks.require_filled_gaps(dataset, batch, list(seen.values()), model)
                    attempt.progress(done := done + batch.size, total)
                    yield _Step(dataset, batch, prediction, seen)

    def _seen(self, model: Model, key: str, batch: Batch, prediction: Prediction) -> BatchOutput:
        output, labels = model.scored(key), None
        # A function gets all the labels, and can pick its own.
        with nullcontext() if self._job.metrics_needing_labels else suppress(JobError):
            labels = model.part_for(output, batch.y)
        weights = model.part_for(output, batch.weights, "weights")
        return BatchOutput.of(prediction.outputs[key], prediction.masks.get(key), labels, weights, leaves(batch.x)[0])

    def _settle(self, model: Model, steps: Iterator[_Step], columns: list[str], attempt: Attempt) -> Iterator[_Step]:
        """Returns the steps that it has taken for evidence."""
        earlier = attempt.request.earlier
        if self._read_for == (model.identity, earlier):
            attempt.result.settled = earlier
            return iter(())
        taken, size = deque[_Step](), 0
        for step in steps:
            taken.append(step)
            size += step.batch.bytes_when_staged + sum(array.nbytes for array in step.prediction.outputs.values())
            if size > _EVIDENCE_BYTES:
                break
        self._read_for = None
        self._readings = {key: settle(self._evidence(model, key, taken), earlier) for key in taken[0].seen}
        if any(broken_rows(seen)[1] for step in taken for seen in step.seen.values()):
            return _drained(taken)  # NaN says nothing of the checkpoints to come.
        descriptions = {key: reading.description for key, reading in self._readings.items()} or {"": Description()}
        settled = earlier if earlier.descriptions else Settled(descriptions, columns)
        for line in () if earlier.descriptions else settled.lines():
            attempt.log(f"the task: {line}")
        if not any(reading.is_provisional for reading in self._readings.values()):
            self._read_for = model.identity, settled
        attempt.result.settled = settled
        return _drained(taken)

    def _evidence(self, model: Model, key: str, steps: Iterable[_Step]) -> TaskEvidence:
        output = model.scored(key)
        return TaskEvidence(
            job=self._job,
            output=key,
            batches=[step.seen[key] for step in steps],
            ending=model.ending(key),
            hint=model.loss_hint(output),
            labelling=self._labelling(model, output),
            wants_classes=key in self._metrics.classifying,
            padding=model.padding,
            has_usual_class_axis=model.has_usual_class_axis,
        )

    def _check_guesses(self, model: Model, dataset: Dataset, answers: guesses.ClassCounts) -> None:
        def scaled(batch: Batch) -> View:
            return self._view_of(model, batch, model.predict(model.stage(batch.x / np.float32(255))))

        if not self._job.transform and may_be_unscaled(dataset.first.x, model):
            answers.require_scale(dataset.text, dataset.batches(), scaled)
        is_named_by_model = model.classes and model.classes[0] != "LABEL_0"
        is_guessed = model.are_classes_guessed if is_named_by_model else bool(dataset.source.classes)
        if is_guessed and self._job.classes is None:
            answers.require_order(dataset.text)

    def _score(self, model: Model, steps: Iterator[_Step], attempt: Attempt) -> None:
        for dataset, own_steps in groupby(steps, lambda step: step.dataset):
            scores, examples = Scores(self._job, dataset.name, self._metrics, attempt), []
            recorder = Recorder(self._job, dataset, self._metrics, attempt)
            answers = guesses.ClassCounts()
            for step in own_steps:
                views = {key: View(seen, self._readings[key], step.batch.y) for key, seen in step.seen.items()}
                scores.add(step.batch, step.prediction, views)
                if not scores.has_nan:
                    recorder.add(step.batch, views, step.prediction.example_losses)
                    for view in views.values() if len(views) == 1 else ():
                        answers.add(view)
                # What files hold is part of the job's version already.
                examples += [step.batch.digests] if dataset.is_function else []
            if self._job.wants_loss and model.has_loss_of_set:
                scores.add_loss_of_set(model.loss_of_set(partial(_parts_of, dataset, attempt)))
            scores.finish()
            if not scores.has_nan:
                recorder.finish()
            if not (scores.has_nan or attempt.request.trial):
                self._check_guesses(model, dataset, answers)
            if examples:
                attempt.result.examples[dataset.name] = identity_of(examples)


def _batches_of(dataset: Dataset, attempt: Attempt) -> Iterable[Batch]:
    return [dataset.first] if attempt.request.trial else dataset.batches()


def _parts_of(dataset: Dataset, attempt: Attempt) -> Iterator[tuple[Any, Any, Any]]:
    return ((batch.x, batch.y, batch.weights) for batch in _batches_of(dataset, attempt))


def _drained(steps: deque[_Step]) -> Iterator[_Step]:
    """Lets go of each as it is passed on."""
    while steps:
        yield steps.popleft()


def factory(job: DatasetJob, base: Path, backend: str) -> Evaluator:
    return _Scorer(job, base, load_backend(backend))
