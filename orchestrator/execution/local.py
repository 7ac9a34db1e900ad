"""Evaluations on this machine: a thread supervises each."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from orchestrator.config.schema import Config, Settings
from orchestrator.core.processes import usable_cores
from orchestrator.execution.pool import WorkerPool
from orchestrator.protocol.messages import Report, Request


def threads_per_worker(settings: Settings) -> int:
    """Returns the setting `threads`, or else each worker's even share of the usable cores."""
    return settings.threads or max(1, usable_cores() // settings.workers)


class LocalExecutor:
    """The `Executor` that runs evaluations in a pool of workers on this machine."""

    def __init__(self, config: Config, post: Callable[[Report], None]) -> None:
        self._workers = config.settings.workers
        self._post = post
        self._pool = WorkerPool(self._workers, threads_per_worker(config.settings), config.settings.nice)
        self._supervisors = ThreadPoolExecutor(self._workers, "supervisor")
        self._cancellations: dict[int, threading.Event] = {}

    def capacity(self) -> int:
        return self._workers

    def waiting_for(self) -> str | None:
        return None

    def trouble(self) -> str | None:
        return None

    def prepare(self, config: Config, *, warm_up: bool) -> None:
        if warm_up:
            for job in config.jobs.values():
                self._pool.prepare(job)

    def submit(self, request: Request) -> None:
        self._cancellations[request.evaluation_id] = threading.Event()
        self._supervisors.submit(self._run, request)

    def _run(self, request: Request) -> None:
        report = self._pool.run(request, self._post, self._cancellations[request.evaluation_id].is_set)
        del self._cancellations[request.evaluation_id]
        self._post(report)

    def cancel(self, evaluation_id: int) -> None:
        if cancellation := self._cancellations.get(evaluation_id):
            cancellation.set()

    def tidy(self, versions: set[str]) -> None:
        self._pool.tidy(versions)

    def close(self) -> None:
        for cancellation in list(self._cancellations.values()):
            cancellation.set()
        self._supervisors.shutdown()
        self._pool.close()
