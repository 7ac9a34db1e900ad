"""One module for each kind of job. Each has a factory that runs once in a worker, as a user's own does."""

from collections.abc import Callable
from importlib import import_module
from pathlib import Path

from orchestrator.config.jobs import Job
from orchestrator.runtime.attempt import Attempt

# An evaluator fills in `attempt.result`, or raises.
Evaluator = Callable[[Attempt], None]


def create_evaluator(job: Job, base: Path, backend: str) -> Evaluator:
    """Returns the job's evaluator. Its module is imported by name, so that a worker loads only what it needs."""
    return import_module(f"{__name__}.{job.kind}").factory(job, base, backend)
