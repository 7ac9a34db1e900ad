"""Opens a copy of one checkpoint in this process, for `inspect`, `graph` and `init`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from orchestrator.backends.interface import Contents
from orchestrator.backends.registry import load_backend
from orchestrator.checkpoints.copies.copying import snapshot
from orchestrator.checkpoints.formats import DEFAULT_BACKEND
from orchestrator.checkpoints.steps import resolve_step
from orchestrator.config.jobs import ModelJob
from orchestrator.execution.worker.frameworks import keep_others_from
from orchestrator.tools.in_process import on_the_cpu_and_quiet


@dataclass
class OpenedCheckpoint:
    """A checkpoint's size in bytes, its step, and what its back end found in it."""

    size: int
    step: int | None
    step_source: str
    contents: Contents


def plain_job(*, trust: bool = False) -> ModelJob:
    """Returns a job with only default keys, for loading a checkpoint without a config."""
    return ModelJob(kind="dataset", watch=["."], trust=trust)


@contextmanager
def open_checkpoint(path: Path, job: ModelJob, base: Path) -> Iterator[OpenedCheckpoint]:
    """Copies a checkpoint, reads the copy with its back end, and yields what it holds. The copy is then deleted."""
    with snapshot(path) as (checkpoint, candidate, metadata), on_the_cpu_and_quiet():
        backend_name = checkpoint.backend or DEFAULT_BACKEND
        keep_others_from(backend_name)
        backend = load_backend(backend_name)
        contents = backend.contents(checkpoint, job, base, lacks_graph=metadata.lacks_companion)
        step, step_source = resolve_step(job.step, candidate.name, metadata.stored_step)
        yield OpenedCheckpoint(candidate.size, step, step_source, contents)
