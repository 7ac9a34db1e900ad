"""Evaluations on a Dask cluster. One thread keeps the connection, so the daemon never waits on the network."""

import asyncio
import logging
import pickle
import socket
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from distributed import Client, LocalCluster, Security

from orchestrator.config.schema import Config
from orchestrator.config.versions import stamps_of, without_packages
from orchestrator.core.errors import UsageError, describe
from orchestrator.core.files.drafts import draft_in
from orchestrator.core.paths import absolute
from orchestrator.execution import remote
from orchestrator.execution.local import threads_per_worker
from orchestrator.protocol.messages import Failure, Fault, Report, Request

_ROUND_SECONDS = 1.0
_CALL_SECONDS = 5.0
_RECHECK_SECONDS = 5.0
# Workers come and go, but an evaluation that every one of them dies under is probably the cause.
_MOST_LOSSES = 5


@dataclass
class _Member:
    """One of the cluster's Dask workers, as the daemon knows it."""

    slots: int
    # Why it may not be used. It is None for one that is fit.
    problem: str | None = "is being checked"
    checked_at: float = 0.0
    checked_for: Config | None = None
    # The name and version of each job that it has been sent.
    warm: set[tuple[str, str]] = field(default_factory=set)

    def needs_check(self, config: Config, now: float) -> bool:
        """Returns whether it has not been checked for this config, or was found unfit a while ago."""
        if self.checked_for is not config:
            return True
        return bool(self.problem) and now - self.checked_at > _RECHECK_SECONDS


@dataclass
class _Task:
    """An evaluation that is under way on the Dask worker at `address`."""

    evaluation_id: int
    address: str
    future: Any = None
    reports_posted: int = 0
    cancelled: bool = False


def _security(config: Config) -> Security | None:
    """Returns the TLS settings for the connection, or None to leave them to Dask's own configuration."""
    tls = config.settings.tls
    if tls is None:
        return None
    files = {"tls_ca_file": tls.ca_file, "tls_client_cert": tls.cert, "tls_client_key": tls.key}
    paths = {key: absolute(name, config.base) for key, name in files.items() if name}
    for path in paths.values():
        if not path.is_file():
            raise UsageError(f"{config.path}: [orchestrator], key `tls`: {path} does not exist")
    return Security(require_encryption=True, **{key: str(path) for key, path in paths.items()})


class DaskExecutor:
    """The `Executor` that runs evaluations on a Dask cluster. Without a `scheduler` it starts one of its own."""

    def __init__(self, config: Config, post: Callable[[Report], None]) -> None:
        # These are silenced, since `status` says what they would print.
        for name in ("distributed", "tornado", "asyncio"):
            logging.getLogger(name).setLevel(logging.CRITICAL)
        settings = config.settings
        self._config = config
        self._post = post
        self._security = _security(config)
        threads = (settings.threads or 1) if settings.scheduler else threads_per_worker(settings)
        self._tenancy = remote.Tenancy(
            str(config.state.root), f"orchestrator-{uuid.uuid4().hex}", threads, settings.nice
        )
        self._lock = threading.RLock()
        self._client: Any = None
        self._own_cluster: Any = None
        # Members are keyed by their address, and tasks by their token.
        self._members: dict[str, _Member] = {}
        self._tasks: dict[str, _Task] = {}
        # How many Dask workers have been lost under each evaluation.
        self._losses: Counter[int] = Counter()
        self._versions: set[str] | None = None
        self._unreachable: str | None = "connecting"
        self._wake = threading.Event()
        self._closed = False
        self._thread = threading.Thread(target=self._keep_connected, daemon=True)
        self._thread.start()

    def capacity(self) -> int:
        with self._lock:
            return sum(member.slots for member in self._members.values() if not member.problem)

    def waiting_for(self) -> str | None:
        scheduler = self._config.settings.scheduler or "loopback"
        if self.capacity():
            return None
        if self._unreachable:
            return f"the Dask scheduler at {scheduler} ({self._unreachable})"
        if problem := self.trouble():
            return f"a Dask worker that is fit for use ({problem})"
        return f"a Dask worker to join {scheduler}"

    def trouble(self) -> str | None:
        with self._lock:
            for address, member in self._members.items():
                if member.problem and member.checked_for:
                    return f"the Dask worker {address} {member.problem}"
        return None

    def prepare(self, config: Config, *, warm_up: bool) -> None:
        self._config = config

    def tidy(self, versions: set[str]) -> None:
        self._versions = versions

    def submit(self, request: Request) -> None:
        token = f"evaluate-{uuid.uuid4().hex}"
        job = (request.job_name, request.version.id)
        with self._lock:
            address = self._choose_member(job)
            task = self._tasks[token] = _Task(request.evaluation_id, address)
            try:
                self._members[address].warm.add(job)  # This raises KeyError if none was free.
                pickled = pickle.dumps(request)
                task.future = self._client.submit(
                    remote.evaluate, self._tenancy, token, pickled, key=token, pure=False, workers=[address]
                )
                task.future.add_done_callback(partial(self._on_task_done, token))
            except Exception:
                self._lose(token, "the cluster changed")

    def _choose_member(self, job: tuple[str, str]) -> str:
        """Returns the address of the free member that suits a job best, or "" if none is free. Hold the lock."""
        busy = Counter(task.address for task in self._tasks.values())
        free = [
            address for address, member in self._members.items() if not member.problem and busy[address] < member.slots
        ]

        def cost(address: str) -> tuple[bool, int, int]:
            warm = self._members[address].warm
            return job not in warm, busy[address], len(warm)

        return min(free, key=cost, default="")

    def cancel(self, evaluation_id: int) -> None:
        with self._lock:
            for task in self._tasks.values():
                if task.evaluation_id == evaluation_id:
                    task.cancelled = True
        self._wake.set()

    def _on_report(self, event: tuple[float, bytes]) -> None:
        """Posts a report that came as an event, if it is the next in order. The task's result brings any others."""
        token, number, report = pickle.loads(event[1])
        with self._lock:
            task = self._tasks.get(token)
            if task and number == task.reports_posted:
                task.reports_posted += 1
                self._post(report)

    def _on_task_done(self, token: str, future: Any) -> None:
        """Posts the reports of a finished task that have not come as events.

        Whatever Dask did with the task, only its first ending finds the token.
        """
        try:
            reports = pickle.loads(future.result(_CALL_SECONDS * 6))
        except BaseException as error:  # Cancellation is no Exception.
            self._lose(token, describe(error, 200))
            return
        with self._lock:
            if task := self._tasks.pop(token, None):
                self._losses.pop(task.evaluation_id, None)
                for report in reports[task.reports_posted :]:
                    self._post(report)

    def _lose(self, token: str, why: str, *, counts: bool = False) -> None:
        """Reports a task as interrupted, or as crashed if too many Dask workers have been lost under its evaluation."""
        with self._lock:
            task = self._tasks.pop(token, None)
            if task is None:
                return
            if counts or "KilledWorker" in why:
                self._losses[task.evaluation_id] += 1
            fault = Fault.CRASH if self._losses[task.evaluation_id] >= _MOST_LOSSES else Fault.INTERRUPTED
            failure = Failure(fault, f"the Dask worker {task.address} was lost: {why}")
            self._post(Report(task.evaluation_id, socket.gethostname(), outcome=failure))

    def _connect(self) -> None:
        """Connects to the scheduler, after starting a cluster on loopback if the config names none."""
        settings = self._config.settings
        if not settings.scheduler and self._own_cluster is None:
            # Left to itself, Dask finds its address by opening a socket towards an outside host.
            self._own_cluster = LocalCluster(
                n_workers=settings.workers,
                threads_per_worker=1,
                processes=False,
                host="127.0.0.1",
                protocol="tcp://",
                dashboard_address=None,
                scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
                worker_dashboard_address="127.0.0.1:0",
                dashboard=False,
                memory_limit=0,
                silence_logs=logging.CRITICAL,
                local_directory=str(draft_in(self._config.state.scratch)),
            )
        address = settings.scheduler or self._own_cluster.scheduler_address
        self._client = Client(
            address, timeout=_CALL_SECONDS / 2, security=self._security, set_as_default=False, direct_to_workers=False
        )
        self._stream = self._client.scheduler_comm
        self._client.subscribe_topic(self._tenancy.daemon, self._on_report)

    def _disconnect(self, why: str) -> None:
        """Forgets the members, reports every task as lost, and closes the connection."""
        with self._lock:
            client = self._client
            self._members = {}
            self._unreachable = why
            self._client = None
            for token in list(self._tasks):
                self._lose(token, why)
        with suppress(Exception):
            client.close(timeout=_CALL_SECONDS / 2)

    def _run_on(self, addresses: list[str], function: Callable[..., Any], *arguments: Any) -> dict[str, Any]:
        """Calls a function on these Dask workers at once, and returns each one's answer or exception by address.

        A worker that hangs is left out of the answers, and holds up no other's.
        """
        client = self._client
        answers: dict[str, Any] = {}

        async def ask(address: str) -> None:
            with suppress(Exception):
                call = client._run(function, *arguments, workers=[address], on_error="return")
                answers.update(await asyncio.wait_for(call, _CALL_SECONDS))

        async def ask_all() -> None:
            await asyncio.gather(*map(ask, addresses))

        client.sync(ask_all, callback_timeout=2 * _CALL_SECONDS)
        return answers

    def _refresh(self) -> None:
        """Does one round: connects if need be, updates the members, renews the leases and checks who is fit."""
        if self._client is None:
            self._connect()
        # A client that has reconnected by itself has lost its tasks and its subscription.
        if self._client.status != "running" or self._client.scheduler_comm is not self._stream:
            raise ConnectionError("the connection was lost")
        threads = self._client.sync(self._client.scheduler.ncores, workers=None, callback_timeout=_CALL_SECONDS * 2)
        per_slot = self._tenancy.threads if self._config.settings.scheduler else 1
        with self._lock:
            self._unreachable = None
            self._members = {
                address: self._members.get(address) or _Member(max(1, count // per_slot))
                for address, count in threads.items()
            }
            stranded = [token for token, task in self._tasks.items() if task.address not in threads]
            for token in stranded:
                self._lose(token, "it left the cluster", counts=True)
            cancelled = {token for token, task in self._tasks.items() if task.cancelled}
            members = dict(self._members)
        in_use = [address for address, member in members.items() if not member.problem or member.warm]
        self._run_on(in_use, remote.renew, self._tenancy, cancelled, self._versions)
        self._check_members(members)

    def _check_members(self, members: dict[str, _Member]) -> None:
        """Asks each member that is due whether it has the daemon's packages and files, and notes its answer."""
        config = self._config
        now = time.monotonic()
        due = [address for address, member in members.items() if member.needs_check(config, now)]
        if not due:
            return
        marker = draft_in(config.state.scratch, self._tenancy.daemon)
        marker.touch()
        files = without_packages(entry for job in config.jobs.values() for entry in stamps_of(job, config))
        expected = remote.Expectations(marker, (config.base, config.state.pins), files, remote.package_versions())
        for address, problem in self._run_on(due, remote.check, expected).items():
            if isinstance(problem, BaseException):
                problem = f"cannot run checkpoint-orchestrator ({describe(problem, 120)}); install it there"
            member = members[address]
            member.problem = problem
            member.checked_at = now
            member.checked_for = config

    def _keep_connected(self) -> None:
        """Runs the connection's thread: does a round every second until `close`, and then leaves the cluster."""
        while not self._closed:
            self._wake.clear()
            try:
                self._refresh()
            except Exception as error:
                is_timeout = "Timed out" in str(error) and not isinstance(error.__cause__, Exception)
                why = "it does not answer" if is_timeout else describe(error.__cause__ or error, 120)
                self._disconnect(why)
            self._wake.wait(0 if self._closed else _ROUND_SECONDS)
        if self._client is not None:
            with suppress(Exception):
                self._run_on(list(self._members), remote.vacate, self._tenancy)
        self._disconnect("the daemon stopped")
        if self._own_cluster is not None:
            with suppress(Exception):
                self._own_cluster.close(timeout=_CALL_SECONDS)

    def close(self) -> None:
        self._closed = True
        self._wake.set()
        self._thread.join()
