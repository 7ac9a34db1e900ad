"""Offers the shell the names of jobs and runs. A project that cannot be read offers none."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import typer

from orchestrator.config.document import locate_state, read_document
from orchestrator.core.errors import OrchestratorError
from orchestrator.core.formatting import printable
from orchestrator.store.connection.reader import Reader, open_database
from orchestrator.store.read import jobs


def _config_of(ctx: typer.Context) -> Path:
    return Path(ctx.params.get("config") or "orchestrator.toml")


def _stored_names(ctx: typer.Context, read: Callable[[Reader], list[str]]) -> list[str]:
    state_dir = ctx.params.get("state_dir")
    with (
        suppress(OrchestratorError, OSError),
        open_database(locate_state(_config_of(ctx), state_dir and Path(state_dir))) as db,
    ):
        return read(db)
    return []


def _starting_with(names: list[str], incomplete: str) -> list[str]:
    """Returns the names that go on from what was typed. One with a control character could not be typed."""
    return [name for name in dict.fromkeys(names) if name.startswith(incomplete) and name == printable(name)]


def complete_job(ctx: typer.Context, incomplete: str) -> list[str]:
    names = _stored_names(ctx, jobs.job_names)
    with suppress(OrchestratorError, TypeError):
        names += read_document(_config_of(ctx)).get("jobs", ())
    return _starting_with(list(map(str, names)), incomplete)


def complete_run(ctx: typer.Context, incomplete: str) -> list[str]:
    return _starting_with(_stored_names(ctx, jobs.run_names), incomplete)


def complete_job_or_run(ctx: typer.Context, incomplete: str) -> list[str]:
    return complete_job(ctx, incomplete) + complete_run(ctx, incomplete)


def complete_evaluation(ctx: typer.Context, incomplete: str) -> list[str]:
    names = [f"{run}@{which}" for run in _stored_names(ctx, jobs.run_names) for which in ("best", "latest")]
    return _starting_with(["best", *names], incomplete)
