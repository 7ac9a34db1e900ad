"""Where evaluations run: on this machine, or on a Dask cluster."""

from collections.abc import Callable
from typing import Protocol

from orchestrator.config.schema import Config
from orchestrator.core.errors import UsageError, missing_extra
from orchestrator.protocol.messages import Report, Request


class Executor(Protocol):
    """Each submitted task gets any number of reports, and then exactly one with an outcome."""

    def capacity(self) -> int:
        """How many tasks may be under way at once, as of now."""

    def waiting_for(self) -> str | None:
        """Why there is no capacity."""

    def trouble(self) -> str | None:
        """What is amiss, even if there is capacity."""

    def prepare(self, config: Config, *, warm_up: bool) -> None:
        """Called with each config. `warm_up` says that its jobs will soon have work."""

    def submit(self, request: Request) -> None: ...

    def cancel(self, evaluation_id: int) -> None:
        """Ends a task early; its outcome is then an interruption."""

    def tidy(self, versions: set[str]) -> None:
        """Retires warm workers that are not for these job versions, or that have long been idle."""

    def close(self) -> None:
        """Interrupts every task, and returns when they have reported and no process is left."""


def executor_settings(config: Config) -> dict[str, object]:
    """The settings whose change needs a new executor."""
    return {
        key: getattr(config.settings, key) for key in ("workers", "threads", "nice", "executor", "scheduler", "tls")
    }


def create_executor(config: Config, post: Callable[[Report], None]) -> Executor:
    if config.settings.executor == "local":
        from orchestrator.execution.local import LocalExecutor

        return LocalExecutor(config, post)
    try:
        from orchestrator.execution.cluster import DaskExecutor
    except ModuleNotFoundError:
        raise UsageError(f"{config.path}: " + missing_extra("dask", "distributed", 'executor = "dask"')) from None
    return DaskExecutor(config, post)
