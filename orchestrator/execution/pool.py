"""Keeps a bounded number of warm workers, each for one version of one job."""

import socket
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import psutil

from orchestrator.backends.registry import backend_of
from orchestrator.checkpoints.formats import DEFAULT_BACKEND
from orchestrator.config.jobs import Job
from orchestrator.core.errors import describe
from orchestrator.execution.fork_server import ForkServer, Worker
from orchestrator.execution.supervision import Supervision
from orchestrator.protocol.messages import Failure, Fault, Report, Request, WorkerStart

# So many workers may be kept beyond the number that run at once.
_SPARE_WORKERS = 7
# Below this share of free memory, the idle workers are ended before a new one starts.
_LEAST_FREE_MEMORY = 0.2
_IDLE_SECONDS = 3600.0
# A worker's size after its first evaluations is its measure; one that creeps past it is replaced.
_SETTLING_EVALUATIONS = 10
_CREEP_EVALUATIONS = 50
_CREEP = 1.08
# Until it has run `_CREEP_EVALUATIONS`, it may grow by this factor instead.
_EARLY_CREEP = 2


class _Purpose(NamedTuple):
    """What a worker has been set up for. It serves only requests with the same purpose."""

    job: str
    version: str
    base: Path
    backend: str
    # The keys that its evaluator holds on to, but that make no new version.
    description: str


def _purpose(request: Request) -> _Purpose:
    return _Purpose(
        request.job_name,
        request.version.id,
        request.base,
        backend_of(request),
        repr((request.job.description_keys, getattr(request.job, "keras_backend", None))),
    )


class WorkerPool:
    """Runs each evaluation in a warm worker that fits it, or else in a new one. Several threads may use it."""

    def __init__(self, workers: int, threads: int, nice: int) -> None:
        self._most_workers = workers + _SPARE_WORKERS
        self._threads = threads
        self._nice = nice
        self._lock = threading.Lock()
        # The key is the back end that the server has imported, if any.
        self._servers: dict[str | None, ForkServer] = {}
        # The least recently used comes first.
        self._idle: dict[Worker, _Purpose] = {}
        # How the workers must start for the purposes that have asked for something other than the usual.
        self._starts: dict[_Purpose, WorkerStart] = {}
        # The purposes whose worker was ended to make room for another.
        self._pushed_out: set[_Purpose] = set()
        self._used_servers: set[str | None] = set()
        self._busy = 0

    def prepare(self, job: Job, backend: str | None = DEFAULT_BACKEND) -> ForkServer:
        """Returns the fork server for a job's back end, and starts it if it is not running.

        A job that reads its checkpoints by itself gets a server that has imported no back end.
        """
        preloaded = backend if job.loads_models else None
        with self._lock:
            server = self._servers.get(preloaded)
            if server is None or server.exit_status is not None:
                if server:
                    server.close()
                server = self._servers[preloaded] = ForkServer(self._threads, self._nice, preloaded)
            return server

    def _take(self, request: Request) -> Worker:
        """Returns an idle worker that fits the request, or else a new one. Either counts as busy."""
        purpose = _purpose(request)
        with self._lock:
            self._busy += 1
            alike = (worker for worker, its_purpose in reversed(self._idle.items()) if its_purpose == purpose)
            worker = next((worker for worker in alike if worker.start == request.start), None)
            if worker:
                del self._idle[worker]
        if worker:
            # An idle worker has nothing to say, so a readable channel is a closed one.
            if not worker.channel.poll():
                return worker
            worker.end()
        self._make_room()
        return self._spawn(request, purpose)

    def _spawn(self, request: Request, purpose: _Purpose) -> Worker:
        """Forks a new worker from the server that suits the request."""
        is_imported_late = request.start != WorkerStart()
        backend = purpose.backend if request.job.loads_models and not is_imported_late else None
        with self._lock:
            self._used_servers.add(backend)
            # The default server was started on the guess that the checkpoints would be TensorFlow's.
            was_wrong_guess = backend is not None and DEFAULT_BACKEND not in self._used_servers
            unneeded = self._servers.pop(DEFAULT_BACKEND, None) if was_wrong_guess else None
        if unneeded:
            unneeded.close()
        return self.prepare(request.job, backend).spawn()

    def _make_room(self) -> None:
        """Ends the least recently used idle workers while there are too many workers, or memory is short."""
        while True:
            memory = psutil.virtual_memory()
            with self._lock:
                is_tight = memory.available < memory.total * _LEAST_FREE_MEMORY
                is_crowded = self._busy + len(self._idle) > self._most_workers
                if not self._idle or not (is_crowded or is_tight):
                    return
                oldest = next(iter(self._idle))
                self._pushed_out.add(self._idle.pop(oldest))
            oldest.end()

    @staticmethod
    def _has_crept(worker: Worker, rss_mb: float) -> bool:
        """Returns whether a worker has grown too far beyond its size after its first evaluations, which it notes."""
        if worker.served <= _SETTLING_EVALUATIONS:
            worker.settled_rss_mb = max(worker.settled_rss_mb, rss_mb)
        allowed_growth = _CREEP if worker.served > _CREEP_EVALUATIONS else _EARLY_CREEP
        return rss_mb > worker.settled_rss_mb * allowed_growth

    def run(self, request: Request, post: Callable[[Report], None], is_cancelled: Callable[[], bool]) -> Report:
        """Runs an evaluation, posts its news as it comes, and returns the report with the outcome. It never raises.

        If the worker says that it should have been started in another way, the evaluation runs again in such a one.
        """
        purpose = _purpose(request)
        while True:
            start = self._starts.get(purpose, request.start)
            report = self._run_once(replace(request, start=start), post, is_cancelled)
            needed = report.outcome.needs_start if isinstance(report.outcome, Failure) else None
            if needed is None or needed == start:
                return report
            self._starts[purpose] = needed

    def _run_once(self, request: Request, post: Callable[[Report], None], is_cancelled: Callable[[], bool]) -> Report:
        """Runs an evaluation in one worker, which is then kept if it is fit for another, and ended if not."""
        worker = None
        reusable = False
        try:
            worker = self._take(request)
            worker.scratch = request.scratch
            worker.start = request.start
            supervision = Supervision(worker, request, post, is_cancelled)
            report = supervision.run()
            report.was_pushed_out = not report.warm and _purpose(request) in self._pushed_out
            self._pushed_out.discard(_purpose(request))
            worker.served += 1
            outcome = report.outcome
            is_spent = isinstance(outcome, Failure) and outcome.needs_start is not None
            reusable = supervision.worker_is_sound and not is_spent and not self._has_crept(worker, report.usage.rss_mb)
        except Exception as error:
            failure = Failure(Fault.CRASH, f"could not run a worker: {describe(error)}", in_setup=True)
            report = Report(request.evaluation_id, socket.gethostname(), outcome=failure)
        if worker and not reusable:
            worker.end()
        with self._lock:
            self._busy -= 1
            if worker and reusable:
                worker.idle_since = time.monotonic()
                self._idle[worker] = _purpose(request)
        return report

    def _retire(self, is_unwanted: Callable[[Worker, str], bool]) -> None:
        """Ends the idle workers that `is_unwanted` picks, given each worker and its job's version."""
        with self._lock:
            unwanted = [worker for worker, purpose in self._idle.items() if is_unwanted(worker, purpose.version)]
            for worker in unwanted:
                del self._idle[worker]
        for worker in unwanted:
            worker.end()

    def tidy(self, versions: set[str]) -> None:
        """Ends the idle workers that are not for these job versions, or that have long been idle."""
        stale = time.monotonic() - _IDLE_SECONDS
        self._retire(lambda worker, version: version not in versions or worker.idle_since < stale)

    def close(self) -> None:
        """Ends all idle workers and all fork servers."""
        self._retire(lambda *_: True)
        while self._servers:
            _, server = self._servers.popitem()
            server.close()
