"""Runs TensorFlow 1's evaluation loop: restore, start the input, run `eval_ops`, then read `final_ops`."""

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tensorflow as tf

from orchestrator.backends.shared import formats
from orchestrator.backends.tensorflow.graphs.loop import GraphLoop
from orchestrator.backends.tensorflow.graphs.sessions import first_cause
from orchestrator.backends.tensorflow.loader import GraphLoader
from orchestrator.config.jobs import GraphJob
from orchestrator.core.errors import EvaluationError
from orchestrator.runtime.attempt import Attempt


def graph_runner(job: GraphJob, base: Path) -> Callable[[Attempt], dict[str, Any]]:
    """Returns the function that evaluates a `graph` job's checkpoint and returns the values of its `final_ops`."""
    loader = GraphLoader(job, base)

    def evaluate(attempt: Attempt) -> dict[str, Any]:
        request = attempt.request
        if request.checkpoint.format in formats.KERAS_FILES:
            raise EvaluationError(
                'kind "graph" restores TensorFlow\'s own checkpoints; use kind "dataset" for Keras files'
            )
        with attempt.phase("restore"):
            stored = loader.graph(request.checkpoint, request.seed)
            if stored.model is None:
                stored.model = GraphLoop(stored, job)
            loop = stored.model
            try:
                session, coordinator = attempt.resources.enter_context(loop.started(request.checkpoint))
            except tf.errors.OpError as error:
                raise EvaluationError(f"the graph could not be started: {first_cause(error)}") from error
        total = 1 if request.trial else job.num_evals
        try:
            if loop.eval_ops:
                _run_eval_ops(attempt, loop, session, coordinator, total)
            values = session.run(loop.final_ops, loop.constants)
        except tf.errors.OpError as error:
            raise EvaluationError(f"the graph failed: {first_cause(error)}") from error
        loop.session = session
        attempt.model = loop
        return values

    return evaluate


def _run_eval_ops(attempt: Attempt, loop: GraphLoop, session: Any, coordinator: Any, total: int | None) -> None:
    """Runs `eval_ops` until the input ends, or `total` times if that comes first."""
    step = 0
    try:
        for step in itertools.islice(itertools.count(1), total):
            session.run(loop.eval_ops, loop.constants)
            attempt.progress(step, total)
    except tf.errors.OutOfRangeError:
        # A reader that failed closes its queue too, which must not pass for the input's end.
        coordinator.raise_requested_exception()
        if step == 1:
            raise EvaluationError("the input ended before its first batch") from None
        attempt.log(f"the input ended after {step - 1} batches", "warning" if total else "info")
