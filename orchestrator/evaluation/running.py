"""Runs a model over batches, several at a time where that is safe."""

import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from orchestrator.backends.model import Model, Prediction
from orchestrator.backends.shared.inputs import WrongShape
from orchestrator.core.errors import EvaluationError
from orchestrator.core.processes import own_threads
from orchestrator.evaluation.data import Dataset
from orchestrator.evaluation.data.batch import Batch
from orchestrator.runtime.attempt import Attempt

# Batches side by side use cores better than one batch split among them, but each holds its activations.
_MOST_BATCHES_AT_ONCE = 4


def _staged_inputs(model: Model, batch: Batch, dataset: Dataset) -> list:
    """Returns the batch's inputs as the model takes them. The batch keeps them for the next checkpoint."""
    try:
        return batch.remembered("inputs", model.staging_key, lambda: model.stage(batch.x))
    except WrongShape as error:
        raise WrongShape(error.problem, dataset.source.shape_advice or error.advice) from None


def _checked(batch: Batch, prediction: Prediction) -> tuple[Batch, Prediction]:
    """Returns both arguments. Raises EvaluationError unless each output has one row for each example."""
    for outputs in prediction.outputs.values():
        if outputs.shape[:1] != (batch.size,):
            raise EvaluationError(
                f"the model gave shape {outputs.shape} for {batch.size} examples; its output must have one row for each"
            )
    return batch, prediction


def _take_oldest(under_way: deque[tuple[Batch, Future[Prediction]]]) -> tuple[Batch, Prediction]:
    """Removes the oldest batch from the queue, and waits for its prediction."""
    batch, future = under_way.popleft()
    return _checked(batch, future.result())


class Runner:
    """Runs batches through a model, on a pool of threads if the model allows it."""

    def __init__(self, *, wants_loss: bool) -> None:
        self._wants_loss = wants_loss
        self._width = min(own_threads(), _MOST_BATCHES_AT_ONCE)
        self._threads = ThreadPoolExecutor(self._width)

    def _may_overlap(self, model: Model) -> bool:
        """Returns whether several batches may run at once."""
        return self._width > 1 and model.is_pure and not model.is_plain

    def _prepare_call(self, model: Model, batch: Batch, dataset: Dataset) -> Callable[[], Prediction]:
        """Stages the batch, and returns the call that runs the model on it."""
        inputs = _staged_inputs(model, batch, dataset)
        if not self._wants_loss or model.has_loss_of_set:
            return partial(model.run, inputs)
        stage_targets = partial(model.stage_targets, inputs, batch.y, batch.weights)
        targets = batch.remembered("targets", model.identity, stage_targets)
        return partial(model.run_with_loss, inputs, targets)

    def predictions(
        self, model: Model, dataset: Dataset, batches: Iterable[Batch], attempt: Attempt
    ) -> Generator[tuple[Batch, Prediction], None, None]:
        """Yields each batch with its prediction, in the order of the batches."""
        model.threads_for_each_batch = own_threads() // self._width
        under_way: deque[tuple[Batch, Future[Prediction]]] = deque()
        remaining = iter(batches)
        try:
            while True:
                began = time.perf_counter()
                if (batch := next(remaining, None)) is None:
                    break
                run = self._prepare_call(model, batch, dataset)
                attempt.meter.move(time.perf_counter() - began, "data")
                if not under_way and not self._may_overlap(model):
                    yield _checked(batch, run())
                    continue
                under_way.append((batch, self._threads.submit(run)))
                if len(under_way) > self._width:
                    yield _take_oldest(under_way)
            while under_way:
                yield _take_oldest(under_way)
        finally:
            # The next restore must not change weights under a batch that still runs.
            for _, future in under_way:
                future.exception()
