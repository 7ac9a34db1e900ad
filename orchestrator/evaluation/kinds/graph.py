"""Evaluates a TensorFlow 1 graph that computes its own metrics."""

from pathlib import Path
from typing import Any

import numpy as np

from orchestrator.backends.registry import TENSORFLOW, load_backend
from orchestrator.config.jobs import GraphJob
from orchestrator.evaluation.kinds import Evaluator
from orchestrator.evaluation.returned import add_scores
from orchestrator.runtime.attempt import Attempt


def _is_score(value: Any) -> bool:
    return np.size(value) == 1 and np.asarray(value).dtype.kind in "biuf"


def _record(attempt: Attempt, values: dict[str, Any]) -> None:
    """Adds the values that are single numbers to the scores, and saves the others as artifacts."""
    scores = {name: value for name, value in values.items() if _is_score(value)}
    add_scores(attempt.result, scores)
    with attempt.phase("save"):
        for name, value in values.items():
            if name in scores:
                continue
            array = np.asarray(value)
            path = attempt.artifact(name, ".npy")
            if array.dtype == object:
                array = array.astype(bytes)
            np.save(path, array, allow_pickle=False)


def factory(job: GraphJob, base: Path, _backend: str) -> Evaluator:
    run = load_backend(TENSORFLOW).graph_runner(job, base)
    return lambda attempt: _record(attempt, run(attempt))
