"""Runs a model over batches, several at a time where that is safe."""

import time
from collections import deque
from collections.abc import Generator, Iterable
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


def staged(model: Model, batch: Batch, dataset: Dataset) -> list:
    try:
        return batch.remembered("inputs", model.staging_key, lambda: model.stage(batch.x))
    except WrongShape as error:
        raise WrongShape(error.problem, dataset.source.shape_advice or error.advice) from None


def _checked(batch: Batch, prediction: Prediction) -> tuple[Batch, Prediction]:
    for outputs in prediction.outputs.values():
        if outputs.shape[:1] != (batch.size,):
            raise EvaluationError(
                f"the model gave shape {outputs.shape} for {batch.size} examples; its output must have one row for each"
            )
    return batch, prediction


class Runner:
    def __init__(self, *, wants_loss: bool) -> None:
        self._wants_loss = wants_loss
        self._width = min(own_threads(), _MOST_BATCHES_AT_ONCE)
        self._threads = ThreadPoolExecutor(self._width)

    def predictions(
        self, model: Model, dataset: Dataset, batches: Iterable[Batch], attempt: Attempt
    ) -> Generator[tuple[Batch, Prediction], None, None]:
        """In input order."""
        model.threads_for_each_batch = own_threads() // self._width
        under_way: deque[tuple[Batch, Future[Prediction]]] = deque()
        remaining = iter(batches)
        try:
            while True:
                began = time.perf_counter()
                if (batch := next(remaining, None)) is None:
                    break
                inputs = staged(model, batch, dataset)
                run = partial(model.run, inputs)
                if self._wants_loss and not model.has_loss_of_set:
                    stage = partial(model.stage_targets, inputs, batch.y, batch.weights)
                    run = partial(model.run_with_loss, inputs, batch.remembered("targets", model.identity, stage))
                attempt.meter.move(time.perf_counter() - began, "data")
                if not under_way and not (self._width > 1 and model.is_pure and not model.is_plain):
                    yield _checked(batch, run())
                    continue
                under_way.append((batch, self._threads.submit(run)))
                if len(under_way) > self._width:
                    yield _checked(under_way[0][0], under_way.popleft()[1].result())
            while under_way:
                yield _checked(under_way[0][0], under_way.popleft()[1].result())
        finally:
            # The next restore must not change weights under a batch that still runs.
            for _, future in under_way:
                future.exception()
