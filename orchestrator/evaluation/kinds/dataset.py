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
from orchestrator.evaluation.answering import Answering, Written, is_answered
from orchestrator.evaluation.data import Dataset, Datasets
from orchestrator.evaluation.data.batch import FIXED_BATCH_SIZE, Batch
from orchestrator.evaluation.data.identity import identity_of
from orchestrator.evaluation.data.source import ModelNeeds, rows_for_outputs
from orchestrator.evaluation.kinds import Evaluator
from orchestrator.evaluation.metrics import MetricSet
from orchestrator.evaluation.metrics.view import ANSWERS, View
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

# This much data is looked at before the task is settled, and the rest must bear it out.
_EVIDENCE_BYTES = 64_000_000
# One alone can be very slow, as `onednn.py` explains.
_EXAMPLES_TO_MEASURE = 2


@dataclass(frozen=True)
class _Step:
    """One batch of one set, with what the model made of it."""

    dataset: Dataset
    batch: Batch
    prediction: Prediction
    # The keys are the outputs' names.
    seen: dict[str, BatchOutput]
    written: Written | None = None


class _Scorer:
    """The evaluator of a dataset job. It keeps the model and the data from one checkpoint to the next."""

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
        # By run, the most examples in a batch that its model's outputs allow; and that for the present checkpoint.
        self._most_rows_by_run: dict[str, int | None] = {}
        self._most_rows: int | None = None

    def _fit_data(self, model: Model | None) -> Any:
        """Fits the data to what the model needs, and returns a few inputs."""
        needs = ModelNeeds(most_rows=self._most_rows)
        if model:
            outputs = tuple(name for output in model.outputs for name in output.names)
            needs = ModelNeeds(
                tuple(model.inputs),
                outputs,
                preparer=model.preparer,
                keeps_order=model.carries_batches_over,
                most_rows=self._most_rows,
            )
        self._datasets.fit(needs)
        return self._datasets.first.first.head(FIXED_BATCH_SIZE).x

    def _restore(self, attempt: Attempt) -> Model:
        """Loads the checkpoint, fits the data to its model, and returns the model."""
        request = attempt.request
        with attempt.phase("restore"):
            model = self._loader.load(request.checkpoint, self._fit_data, request.seed, attempt.log)
            attempt.model = model
            attempt.result.weights = model.weights_digest()
        with attempt.phase("data"):
            self._fit_data(model)
        are_all_answered = all(is_answered(self._job, model, dataset) for dataset in self._datasets)
        model.gives_outputs = not are_all_answered or self._job.wants_more_than_answers
        model.labelling = lambda output: self._labelling(model, output)
        return model

    def _measure_outputs(self, model: Model) -> int | None:
        """Runs the model on a few examples, and returns the most that a batch may have, or None for no bound."""
        with suppress(Exception):  # The evaluation itself will report whatever is wrong.
            few = self._datasets.first.first.head(_EXAMPLES_TO_MEASURE)
            outputs = model.all_outputs(model.stage(few.x))
            return rows_for_outputs(sum(array.size for array in outputs) // few.size)
        return None

    def _restore_and_size_batches(self, attempt: Attempt) -> Model:
        """Restores the checkpoint. A run's first is also measured, since large outputs call for smaller batches."""
        run = attempt.request.run
        self._most_rows = self._most_rows_by_run.get(run, self._most_rows)
        model = self._restore(attempt)
        if run in self._most_rows_by_run:
            return model
        is_ours_to_size = any(routes.is_batched_by_default(self._job, model, dataset) for dataset in self._datasets)
        is_sized_by_the_model = model.carries_batches_over or (model.preparer and model.preparer.batch_size)
        is_measured = is_ours_to_size and not is_sized_by_the_model
        self._most_rows = self._most_rows_by_run[run] = self._measure_outputs(model) if is_measured else None
        if is_measured and not model.is_pure:
            return self._restore(attempt)  # Running it may have changed it.
        with attempt.phase("data"):
            self._fit_data(model)
        return model

    def _check_data(self, model: Model, attempt: Attempt) -> list[str]:
        """Checks that the data suits the model, and returns a table's columns in the order that the model gets."""
        request = attempt.request
        job = self._job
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
        """Restores the checkpoint and scores it. A version's first result must also pass the second opinions."""
        request = attempt.request
        result = attempt.result
        with attempt.phase("data"):
            for dataset in self._datasets:
                dataset.reopen_if_files_changed()
        model = self._restore_and_size_batches(attempt)
        columns = self._check_data(model, attempt)
        route = None if request.trial else request.earlier.route
        needs_second_opinion = route is None
        if needs_second_opinion:
            route = routes.choose(self._job, model, self._datasets, self._runner, attempt)
            if not model.is_pure:
                model = self._restore(attempt)  # Running it may have changed it.
        model.is_plain = route == "plain"
        routes.start_afresh(model, request.seed)
        with closing(self._steps(model, attempt)) as steps:
            first_steps = self._settle(model, steps, columns, attempt)
            self._score(model, chain(first_steps, steps), attempt)
        attempt.view_of = partial(self._view_of, model) if self._readings else None
        if request.trial:
            self._warn_of_likely_mistakes(model, attempt)
        if needs_second_opinion and result.settled:
            for dataset in self._datasets:
                views_of = partial(self._views_of, model, dataset.first)
                own_evaluation.require_agreement(self._job, model, dataset, self._metrics, views_of, attempt)
            result.settled = replace(result.settled, route=route)

    def _warn_of_likely_mistakes(self, model: Model, attempt: Attempt) -> None:
        for dataset in self._datasets:
            for mistake in likely_mistakes(dataset.first, model):
                attempt.log(f"{dataset.text}: {mistake}", "warning")

    def _views_of(self, model: Model, batch: Batch, prediction: Prediction) -> dict[str, View]:
        """Returns a view of each output in the prediction."""
        return {
            key: View(self._batch_output(model, key, batch, prediction), self._readings[key], batch.y)
            for key in prediction.outputs
        }

    def _view_of(self, model: Model, batch: Batch, outputs: np.ndarray) -> View:
        """Returns a view of these values as the job's first scored output."""
        key = self._job.scored_outputs[0]
        return View(self._batch_output(model, key, batch, Prediction({key: outputs})), self._readings[key])

    def _key_for(self, model: Model, output: Output) -> str:
        """Returns the name under which the job's settings for this output are found."""
        for key in self._job.scored_outputs:
            if model.is_scored_as(output, key):
                return key
        # An output that only the total loss covers goes by its own name, if the settings are tables.
        for name in output.names:
            if name in self._classes:
                return name
        return output.names[0] if self._job.wants_outputs else ""

    def _labelling(self, model: Model, output: Output) -> Labelling:
        """Returns the output's classes and ignored labels, from the job, or else the model, or else the data."""
        key = self._key_for(model, output)
        # Transformers makes names up for classes that were given none.
        named_by_model = [] if model.classes[:1] == ["LABEL_0"] else model.classes
        classes = self._classes.get(key) or named_by_model or data_checks.classes_of_the_data(self._datasets)
        if not classes and any(map(is_text, leaves(self._datasets.first.first.y))):
            classes = model.classes
        return labelling_for(classes, self._job.for_output("ignore_label", key), model.loss_hint(output).ignored_class)

    def _steps(self, model: Model, attempt: Attempt) -> Generator[_Step, None, None]:
        """Runs the model over each set in turn, reports the progress, and yields a step for each batch."""
        sizes = [dataset.size for dataset in self._datasets]
        total = None if None in sizes else sum(filter(None, sizes))
        done = 0
        for dataset in self._datasets:
            model.reset_state()
            batches = _batches_of(dataset, attempt)
            answering = None
            if is_answered(self._job, model, dataset):
                answering = Answering(model, dataset, partial(_batches_of, dataset, attempt))
                report = partial(_report_answers, attempt, done, total)
                batches = answering.batches(report, attempt)
            first_of_set = done
            with closing(self._runner.predictions(model, dataset, batches, attempt)) as predictions:
                for batch, prediction in predictions:
                    seen = {
                        output: self._batch_output(model, output, batch, prediction) for output in prediction.outputs
                    }
                    data_checks.require_filled_gaps(dataset, batch, list(seen.values()), model)
                    done += batch.size
                    attempt.progress(max(done, first_of_set + answering.count) if answering else done, total)
                    yield _Step(dataset, batch, prediction, seen, answering.take() if answering else None)
            if answering and answering.cut:
                advice = "if they should go on, raise max_new_tokens in `generate`"
                attempt.log(
                    f"{dataset.text}: {answering.cut} of {answering.count} answers were cut at the limit; {advice}",
                    "warning",
                )

    def _batch_output(self, model: Model, key: str, batch: Batch, prediction: Prediction) -> BatchOutput:
        """Returns one output of the prediction, with its part of the batch's labels and weights."""
        output = model.scored(key)
        labels = None
        # A function gets all the labels, and can pick its own.
        with nullcontext() if self._job.metrics_needing_labels else suppress(JobError):
            labels = model.part_for(output, batch.y)
        weights = model.part_for(output, batch.weights, "weights")
        return BatchOutput.of(prediction.outputs[key], prediction.masks.get(key), labels, weights, leaves(batch.x)[0])

    def _settle(self, model: Model, steps: Iterator[_Step], columns: list[str], attempt: Attempt) -> Iterator[_Step]:
        """Settles each output's task from the first steps, and returns the steps that it has taken for that."""
        earlier = attempt.request.earlier
        if self._read_for == (model.identity, earlier):
            attempt.result.settled = earlier
            return iter(())
        taken = _take_evidence(steps)
        self._read_for = None
        self._readings = {key: settle(self._evidence(model, key, taken), earlier) for key in taken[0].seen}
        if any(broken_rows(seen)[1] for step in taken for seen in step.seen.values()):
            return _drained(taken)  # NaN says nothing of the checkpoints to come.
        descriptions = {key: reading.description for key, reading in self._readings.items()} or {"": Description()}
        if earlier.descriptions:
            settled = earlier
        else:
            settled = Settled(descriptions, columns)
            for line in settled.lines():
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
        """Raises EvaluationError if the answers show a wrong guess at the pixels' scale or the classes' order."""

        def scaled(batch: Batch) -> View:
            return self._view_of(model, batch, model.predict(model.stage(batch.x / np.float32(255))))

        if not self._job.transform and may_be_unscaled(dataset.first.x, model):
            answers.require_scale(dataset.text, dataset.batches, scaled)
        is_named_by_model = model.classes and model.classes[0] != "LABEL_0"
        is_guessed = model.are_classes_guessed if is_named_by_model else bool(dataset.source.classes)
        if is_guessed and self._job.classes is None:
            answers.require_order(dataset.text)

    def _score(self, model: Model, steps: Iterator[_Step], attempt: Attempt) -> None:
        for dataset, steps_of_set in groupby(steps, lambda step: step.dataset):
            self._score_set(model, dataset, steps_of_set, attempt)

    def _score_set(self, model: Model, dataset: Dataset, steps: Iterator[_Step], attempt: Attempt) -> None:
        """Adds one set's scores and its record of examples to the result."""
        scores = Scores(self._job, dataset.name, self._metrics, attempt, has_own_batches=dataset.source.has_own_batches)
        recorder = Recorder(self._job, dataset, self._metrics, attempt)
        answers = guesses.ClassCounts()
        digests = []
        for step in steps:
            views = {key: View(seen, self._readings[key], step.batch.y) for key, seen in step.seen.items()}
            if step.written:
                views[ANSWERS] = step.written.view(step.batch)
            scores.add(step.batch, step.prediction, views)
            if not scores.has_nan:
                recorder.add(step.batch, views, step.prediction.example_losses, step.written)
                if len(views) == 1:
                    (only_view,) = views.values()
                    answers.add(only_view)
            # What files hold is part of the job's version already.
            if dataset.is_function:
                digests.append(step.batch.digests)
        if self._job.wants_loss and model.has_loss_of_set:
            scores.add_loss_of_set(model.loss_of_set(partial(_parts_of, dataset, attempt)))
        scores.finish()
        if not scores.has_nan:
            recorder.finish()
            if not attempt.request.trial:
                self._check_guesses(model, dataset, answers)
        if digests:
            attempt.result.examples[dataset.name] = identity_of(digests)


def _report_answers(attempt: Attempt, before: int, total: int | None, count: int) -> None:
    attempt.progress(before + count, total)


def _batches_of(dataset: Dataset, attempt: Attempt) -> Iterable[Batch]:
    """Returns the batches to score. A trial takes only the first."""
    return [dataset.first] if attempt.request.trial else dataset.batches()


def _parts_of(dataset: Dataset, attempt: Attempt) -> Iterator[tuple[Any, Any, Any]]:
    return ((batch.x, batch.y, batch.weights) for batch in _batches_of(dataset, attempt))


def _take_evidence(steps: Iterator[_Step]) -> deque[_Step]:
    """Takes steps until they hold enough data to settle the task."""
    taken: deque[_Step] = deque()
    size = 0
    for step in steps:
        taken.append(step)
        size += step.batch.bytes_when_staged + sum(array.nbytes for array in step.prediction.outputs.values())
        if size > _EVIDENCE_BYTES:
            break
    return taken


def _drained(steps: deque[_Step]) -> Iterator[_Step]:
    """Yields the steps and removes each from the queue, so that its memory is freed."""
    while steps:
        yield steps.popleft()


def factory(job: DatasetJob, base: Path, backend: str) -> Evaluator:
    return _Scorer(job, base, load_backend(backend))
