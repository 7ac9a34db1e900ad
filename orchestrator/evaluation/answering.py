"""Has a model write an answer to each example of a set, for the metrics that read texts."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from orchestrator.backends.model import Model
from orchestrator.backends.shared.preparing import Answer, Question
from orchestrator.config import metric_names
from orchestrator.config.jobs import DatasetJob
from orchestrator.core.errors import JobError
from orchestrator.evaluation.data import Dataset
from orchestrator.evaluation.data.batch import Batch
from orchestrator.evaluation.metrics.view import View
from orchestrator.evaluation.task import Reading
from orchestrator.evaluation.task.evidence import BatchOutput
from orchestrator.protocol.task import Description
from orchestrator.runtime.attempt import Attempt
from orchestrator.runtime.labels import Labelling

# The prompts of so many examples are sorted by their lengths together, which bounds the memory that they take.
_EXAMPLES_AT_ONCE = 2048


@dataclass(frozen=True)
class Written:
    """One batch's questions, with the answers that a model wrote."""

    questions: list[Question]
    answers: list[Answer]

    def view(self, batch: Batch) -> View:
        """Returns the answers as outputs, with the references as their labels."""
        references = np.array([question.reference for question in self.questions], object)
        texts = np.array([answer.text for answer in self.answers], object)
        seen = BatchOutput.of(texts, None, references, batch.weights, None)
        return View(seen, Reading(Description(), Labelling()), references)


def _questions_of(model: Model, dataset: Dataset, batch: Batch) -> list[Question] | None:
    """Returns a batch's questions, or None if it holds nothing to answer."""
    if model.preparer is None or batch.origin is None:
        return None
    whole, rows = batch.origin
    with dataset.blamed():
        questions = whole.remembered("questions", model.preparer, partial(model.preparer.questions, whole.x, whole.y))
    return None if questions is None else questions[rows]


def is_answered(job: DatasetJob, model: Model, dataset: Dataset) -> bool:
    """Returns whether answers are generated for the set. Raises JobError if the job wants them in vain."""
    has_questions = job.may_want_answers and _questions_of(model, dataset, dataset.first) is not None
    if job.generate and not has_questions:
        raise JobError(
            f"`generate` is set, but nothing is generated for {dataset.text}; that needs a text metric, a model of "
            "Transformers that writes, and prompts with completions, messages, or sources with targets"
        )
    text_metrics = [entry.name for entry in job.metric_entries if entry.name in metric_names.TEXT]
    if text_metrics and model.writes_text and not has_questions:
        raise JobError(
            f"{text_metrics[0]} needs answers, and {dataset.text} has nothing to answer; give it `prompt` and "
            "`completion`, or `messages`, or keep only `loss` and `perplexity` in `metrics`"
        )
    return has_questions


class Answering:
    """Passes a set's batches on once their answers are written, and hands those answers out in the same order."""

    def __init__(self, model: Model, dataset: Dataset, batches: Callable[[], Iterable[Batch]]) -> None:
        self._model = model
        self._dataset = dataset
        self._batches = batches
        self._written: deque[Written] = deque()
        self.count = 0
        self.cut = 0

    def _questions(self, batch: Batch) -> list[Question]:
        questions = _questions_of(self._model, self._dataset, batch)
        if questions is None:
            raise JobError(f"some batches of {self._dataset.text} hold prompts to answer, and others none")
        return questions

    def _windows(self) -> Iterator[list[Batch]]:
        window: list[Batch] = []
        size = 0
        for batch in self._batches():
            window.append(batch)
            size += batch.size
            if size >= _EXAMPLES_AT_ONCE:
                yield window
                window = []
                size = 0
        if window:
            yield window

    def batches(self, report: Callable[[int], None], attempt: Attempt) -> Iterator[Batch]:
        """Yields the batches, and reports how many answers there are as they come. A broken model writes nothing."""
        room = max(question.room for batch in self._batches() for question in self._questions(batch))
        for window in self._windows():
            by_batch = list(map(self._questions, window))
            questions = [question for each in by_batch for question in each]
            answers = dict.fromkeys(range(len(questions)), Answer("", is_cut=False))
            began = time.perf_counter()
            for new in () if attempt.result.has_broken_weights else self._model.answers(questions, room):
                answers |= new
                self.count += len(new)
                self.cut += sum(answer.is_cut for answer in new.values())
                report(self.count)
            # Whoever waits for a batch books that time to the data.
            attempt.meter.move(began - time.perf_counter(), "data")
            in_order = iter(answers.values())
            for batch, of_batch in zip(window, by_batch, strict=True):
                self._written.append(Written(of_batch, [next(in_order) for _ in of_batch]))
                yield batch

    def take(self) -> Written:
        """Returns the answers of the oldest batch whose answers have not been taken."""
        return self._written.popleft()
