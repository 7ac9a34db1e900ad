"""A TensorFlow 1 graph that computes its own metrics."""

from pathlib import Path
from typing import Any

import numpy as np

from orchestrator.backends.registry import TENSORFLOW, load_backend
from orchestrator.config.jobs import GraphJob
from orchestrator.evaluation.kinds import Evaluator
from orchestrator.evaluation.returned import add_scores
from orchestrator.runtime.attempt import Attempt


def _record(attempt: Attempt, values: dict[str, Any]) -> None:
    is_score = {name: np.size(value) == 1 and np.asarray(value).dtype.kind in "biuf" for name, value in values.items()}
    add_scores(attempt.result, {name: value for name, value in values.items() if is_score[name]})
    with attempt.phase("save"):
        for name in (name for name in values if not is_score[name]):
            array = np.asarray(values[name])
            np.save(
                attempt.artifact(name, ".npy"),
                array.astype(bytes) if array.dtype == object else array,
                allow_pickle=False,
            )


def factory(job: GraphJob, base: Path, _backend: str) -> Evaluator:
    run = load_backend(TENSORFLOW).graph_runner(job, base)
    return lambda attempt: _record(attempt, run(attempt))
