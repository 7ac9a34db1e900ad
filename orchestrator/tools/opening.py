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
class Opened:
    size: int
    step: int | None
    step_source: str
    contents: Contents


def plain_job(*, trust: bool = False) -> ModelJob:
    return ModelJob(kind="dataset", watch=["."], trust=trust)


@contextmanager
def open_checkpoint(path: Path, job: ModelJob, base: Path) -> Iterator[Opened]:
    with snapshot(path) as (checkpoint, candidate, metadata), on_the_cpu_and_quiet():
        keep_others_from(checkpoint.backend or DEFAULT_BACKEND)
        backend = load_backend(checkpoint.backend or DEFAULT_BACKEND)
        contents = backend.contents(checkpoint, job, base, lacks_graph=metadata.lacks_companion)
        yield Opened(candidate.size, *resolve_step(job.step, candidate.name, metadata.stored_step), contents)
