"""Evaluates a checkpoint with the function that a user's own factory returns."""

import math
import sys
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from orchestrator.backends.interface import Restorer
from orchestrator.backends.registry import TENSORFLOW, backend_for_model, load_backend
from orchestrator.config.jobs import PythonJob
from orchestrator.core.errors import EvaluationError, JobError
from orchestrator.core.usercode import import_module, load_callable, module_of
from orchestrator.evaluation.context import Context
from orchestrator.evaluation.kinds import Evaluator
from orchestrator.evaluation.record.own_examples import OwnExamples
from orchestrator.evaluation.returned import add_scores, summarise_episodes
from orchestrator.runtime.attempt import Attempt

_REMEMBERED_MODELS = 4


def factory(job: PythonJob, base: Path, _backend: str) -> Evaluator:
    """Calls the user's factory, and returns an evaluator that runs its function and checks what that returns."""
    for name in job.imports:
        import_module(module_of(name), base)
    run = load_callable(job.entry, base)(**job.params)
    if not callable(run):
        raise JobError(f"{job.entry} returned {run!r:.60}; it must return the function that evaluates a checkpoint")
    # By the model's id, least recently used first. The model is kept too, so that no other object can get its id.
    restorers: dict[int, tuple[Any, Restorer]] = {}

    def restore(attempt: Attempt, model: Any) -> None:
        if id(model) in restorers:
            _, restorer = restorers.pop(id(model))
        else:
            # The back end is imported only here, so that a job which never restores needs none.
            restorer = backend_for_model(model).restorer(model, job)
        restorers[id(model)] = model, restorer
        if len(restorers) > _REMEMBERED_MODELS:
            del restorers[next(iter(restorers))]
        attempt.result.weights = restorer(attempt.request.checkpoint, attempt.request.seed)
        attempt.model = model

    def evaluate(attempt: Attempt) -> None:
        if {"keras", "tensorflow"} <= sys.modules.keys() and sys.modules["keras"].backend.backend() == "tensorflow":
            load_backend(TENSORFLOW).reset_generators(attempt.request.seed)
        examples = OwnExamples()
        metrics = run(Context(attempt, partial(restore, attempt), examples))
        result = attempt.result
        if result.episodes:
            summarise_episodes(result)
        if examples:
            examples.add_to(result)
        if not isinstance(metrics, Mapping) and not (metrics is None and result.scores):
            raise EvaluationError(f"the job returned {metrics!r:.80}; it must return a dict from metric name to number")
        from_examples = {name: result.scores["default", name] for name in examples.number_names}
        add_scores(result, metrics or {})
        for name, mean in from_examples.items():
            if ("default", name) not in result.outcomes and math.isfinite(mean):
                raise EvaluationError(
                    f"the job returned another {name!r} than its examples' mean, {mean:g}; rename one"
                )
        if not result.scores and not any(attempt.request.artifacts.glob("*")):
            raise EvaluationError("the job returned no metric, and recorded no number or artifact")

    return evaluate
