"""Where evaluations run: on this machine, or on a Dask cluster."""

from collections.abc import Callable
from typing import Protocol

from orchestrator.config.schema import Config
from orchestrator.core.errors import UsageError, missing_extra
from orchestrator.protocol.messages import Report, Request


class Executor(Protocol):
    """Runs evaluations. Each one that is submitted gets any number of reports, and then one with an outcome."""

    def capacity(self) -> int:
        """Returns how many evaluations may be under way at once, at present."""

    def waiting_for(self) -> str | None:
        """Says what it is waiting for while it has no capacity."""

    def trouble(self) -> str | None:
        """Says what is wrong, if anything is, even while it has capacity."""

    def prepare(self, config: Config, *, warm_up: bool) -> None:
        """Takes each new config. `warm_up` says that its jobs will soon have work."""

    def submit(self, request: Request) -> None:
        """Starts an evaluation, and returns at once."""

    def cancel(self, evaluation_id: int) -> None:
        """Ends an evaluation early. Its outcome is then an interruption."""

    def tidy(self, versions: set[str]) -> None:
        """Retires warm workers that are not for these job versions, or that have long been idle."""

    def close(self) -> None:
        """Interrupts every evaluation, and returns when they have reported and no process is left."""


def executor_settings(config: Config) -> dict[str, object]:
    """Returns the settings whose change needs a new executor."""
    keys = ("workers", "threads", "nice", "executor", "scheduler", "tls")
    return {key: getattr(config.settings, key) for key in keys}


def create_executor(config: Config, post: Callable[[Report], None]) -> Executor:
    """Creates the executor that the config names. It calls `post` with each report, from its own threads."""
    if config.settings.executor == "local":
        from orchestrator.execution.local import LocalExecutor

        return LocalExecutor(config, post)
    try:
        from orchestrator.execution.cluster import DaskExecutor
    except ModuleNotFoundError:
        raise UsageError(f"{config.path}: " + missing_extra("dask", "distributed", 'executor = "dask"')) from None
    return DaskExecutor(config, post)
