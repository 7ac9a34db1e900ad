"""Runs one evaluation at once, in a worker like the daemon's, and stores nothing."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from orchestrator.checkpoints import sources
from orchestrator.checkpoints.copies.copying import snapshot
from orchestrator.checkpoints.run_settings import read_settings, restore_secrets
from orchestrator.checkpoints.runs import run_directory
from orchestrator.checkpoints.steps import resolve_step
from orchestrator.config.jobs import DatasetJob, Job
from orchestrator.config.loading import choose_job, load_config, parse_job
from orchestrator.config.schema import Config, Settings
from orchestrator.config.versions import Version
from orchestrator.core.errors import OrchestratorError, UsageError
from orchestrator.core.files import own_files
from orchestrator.core.files.outputs import require_outside_copies
from orchestrator.core.formatting import metric_label
from orchestrator.core.paths import StateDir, absolute, run_name
from orchestrator.core.usercode import is_reference
from orchestrator.execution.local import threads_per_worker
from orchestrator.execution.pool import WorkerPool
from orchestrator.protocol.hyperparameters import Hyperparameters
from orchestrator.protocol.messages import CheckpointCopy, Failure, Report, Request, Result
from orchestrator.protocol.task import Settled
from orchestrator.store.connection.reader import open_database
from orchestrator.store.read.hyperparameters import of_run
from orchestrator.store.read.jobs import job_record
from orchestrator.store.write import files


@contextmanager
def worker_pool(settings: Settings) -> Iterator[WorkerPool]:
    """Yields a pool of one worker, and closes it afterwards."""
    with closing(WorkerPool(1, threads_per_worker(settings), settings.nice)) as pool:
        yield pool


def _stored_column_order(config: Config, name: str) -> Settled:
    """Returns the order of the columns that the daemon settled on for a job, if it has run.

    The rest of what it settled is left out, since the job may have been edited since.
    """
    with suppress(OrchestratorError), open_database(config.state) as db:
        return Settled(columns=job_record(db, name).settled.columns)
    return Settled()


def _read_hyperparameters(config: Config, job: Job, path: Path) -> Hyperparameters | None:
    """Returns the hyperparameters for the job's builder, from the checkpoint's run or, for a kept copy, the store."""
    if not job.builder:
        return None
    real_path = path.resolve()
    kept = config.state.kept.resolve()
    if real_path.is_relative_to(kept):
        with open_database(config.state) as db:
            evaluation_id = int(real_path.relative_to(kept).parts[0])
            checkpoint, _ = files.checkpoint_and_copies(db, evaluation_id)
            stored = of_run(db, checkpoint.run, job.hyperparameters, checkpoint.candidate.modified)
        return restore_secrets(stored, absolute(checkpoint.run, config.base), job.hyperparameters)
    run = sources.locate(run_directory(path, job))
    with suppress(OSError):
        run.source.refresh()
    settings = read_settings(run, job.hyperparameters)
    return settings.found if settings else None


def _rebase_data(data: str, base: Path) -> str:
    """Rewrites a source of data whose path starts from the current directory, so that it starts from `base`."""
    if not is_reference(data):
        return run_name(absolute(data), base)
    path, colon, function = data.rpartition(":")
    is_module = bool(colon) and not path.endswith(".py")
    if is_module:
        return data
    return run_name(absolute(path), base) + colon + function


def with_data(config: Config, name: str, data: str) -> Config:
    """Returns a config that holds only that job, on other data. A path in `data` starts from the current directory."""
    job = config.jobs[name]
    if not isinstance(job, DatasetJob):
        raise UsageError(f'only a `dataset` job can be given other data, and {name!r} is of kind "{job.kind}"')
    source = _rebase_data(data, config.base)
    keys = job.model_dump(exclude_unset=True, exclude={"best", "early_stop"}) | {"data": source}
    return replace(config, jobs={name: parse_job(keys, data)})


def _refuse_to_replace(path: Path) -> None:
    raise OrchestratorError(
        f"{path} exists, and is not an artifact that we wrote or has been changed since; "
        "delete it, or name another folder for the artifacts"
    )


def run_once(
    pool: WorkerPool,
    config: Config,
    name: str,
    path: Path | None,
    *,
    trial: bool = False,
    artifacts: Path | None = None,
    hyperparameters: Hyperparameters | None = None,
    **fields: Any,
) -> Report:
    """Evaluates a copy of a checkpoint, and returns the worker's last report with every log line.

    Without a checkpoint, the job is only set up. Summaries and dumps are made only if `artifacts` names their folder.
    `fields` replace those of the worker's request.
    """
    if artifacts:
        require_outside_copies(config.state, artifacts)
    job = config.jobs[name]
    if not artifacts or "errand" in fields:
        job = job.model_copy(update={"summaries": [], "dump": []})
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="orchestrator-")))
        checkpoint = CheckpointCopy(scratch, "", None)
        step = None
        run = ""
        if path is not None:
            checkpoint, candidate, metadata = stack.enter_context(snapshot(path, accept_foreign=not job.loads_models))
            directory = run_directory(absolute(path), job)
            step = resolve_step(job.step, candidate.name, metadata.stored_step).number
            run = run_name(directory, config.base)
            hyperparameters = hyperparameters or _read_hyperparameters(config, job, absolute(path))
            checkpoint = replace(checkpoint, hyperparameters=hyperparameters)
        draft = scratch / "artifacts"
        request = Request(
            evaluation_id=0,
            job_name=name,
            job=job,
            version=Version("", ()),
            base=config.base,
            run=run,
            checkpoint=checkpoint,
            step=step,
            seed=job.seed,
            artifacts=draft,
            scratch=scratch,
            earlier=_stored_column_order(config, name),
            trial=trial,
            setup_only=path is None,
        )
        interim_reports: list[Report] = []
        # The worker's temporary files lie in this call's folder, so the worker must serve no other call.
        stack.callback(pool.tidy, set())
        report = pool.run(replace(request, **fields), interim_reports.append, lambda: False)
        report.logs[:0] = [line for interim in interim_reports for line in interim.logs]
        if artifacts and draft.exists() and isinstance(report.outcome, Result):
            own_files.record(draft)
            own_files.move(draft, artifacts, _refuse_to_replace)
        return report


def require_result(report: Report) -> Result:
    """Returns a report's result. Raises OrchestratorError with the reason if the evaluation failed."""
    if isinstance(report.outcome, Failure):
        raise OrchestratorError(report.outcome.reason)
    assert report.outcome is not None
    return report.outcome


def require_scores(report: Report) -> dict[str, float]:
    """Returns a report's scores by label, or raises as `require_result` does."""
    return {metric_label(*name): value for name, value in require_result(report).scores.items()}


def evaluate(
    checkpoint: str | os.PathLike[str],
    job: str | None = None,
    *,
    config: str | os.PathLike[str] = "orchestrator.toml",
    artifacts: str | os.PathLike[str] | None = None,
    **keys: Any,
) -> dict[str, float]:
    """Scores one checkpoint with a job of the config, or with a job made of `keys`.

    Given both, the keys replace the job's. Raises OrchestratorError with the reason for a failure.
    """
    keys = {key: os.fspath(value) if isinstance(value, os.PathLike) else value for key, value in keys.items()}
    if keys and job is None:
        no_state = StateDir(Path(), Path(os.devnull, "none"))
        loaded = Config(absolute("orchestrator.toml"), Settings(), {}, no_state)
        name = "evaluate"
        table = {"watch": "."}
    else:
        loaded = load_config(Path(config))
        name = choose_job(loaded, job)
        table = loaded.jobs[name].model_dump(exclude_unset=True, exclude={"best", "early_stop"})
    loaded.jobs[name] = parse_job(table | keys, "evaluate()")
    with worker_pool(loaded.settings) as pool:
        report = run_once(pool, loaded, name, Path(checkpoint), artifacts=Path(artifacts) if artifacts else None)
        return require_scores(report)
