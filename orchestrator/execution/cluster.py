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
from orchestrator.config.versions import own_files, stamps_of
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
    slots: int
    problem: str | None = "is being checked"
    checked_at: float = 0.0
    checked_for: Config | None = None
    warm: set[tuple[str, str]] = field(default_factory=set)


@dataclass
class _Flight:
    evaluation_id: int
    address: str
    future: Any = None
    reports_posted: int = 0
    cancelled: bool = False


def _security(config: Config) -> Security | None:
    """None leaves it to Dask's own configuration."""
    if (tls := config.settings.tls) is None:
        return None
    files = {"tls_ca_file": tls.ca_file, "tls_client_cert": tls.cert, "tls_client_key": tls.key}
    paths = {key: absolute(name, config.base) for key, name in files.items() if name}
    for path in (path for path in paths.values() if not path.is_file()):
        raise UsageError(f"{config.path}: [orchestrator], key `tls`: {path} does not exist")
    return Security(require_encryption=True, **{key: str(path) for key, path in paths.items()})


class DaskExecutor:
    def __init__(self, config: Config, post: Callable[[Report], None]) -> None:
        for name in ("distributed", "tornado", "asyncio"):  # What they would print, `status` says.
            logging.getLogger(name).setLevel(logging.CRITICAL)
        settings = config.settings
        self._config, self._post, self._security = config, post, _security(config)
        threads = (settings.threads or 1) if settings.scheduler else threads_per_worker(settings)
        self._lease = remote.Tenancy(str(config.state.root), f"orchestrator-{uuid.uuid4().hex}", threads, settings.nice)
        self._lock = threading.RLock()
        self._client: Any = None
        self._own_cluster: Any = None
        self._members: dict[str, _Member] = {}
        self._flights: dict[str, _Flight] = {}
        self._losses: Counter[int] = Counter()
        self._versions: set[str] | None = None
        self._unreachable: str | None = "connecting"
        self._wake, self._closed = threading.Event(), False
        self._thread = threading.Thread(target=self._keep_in_touch, daemon=True)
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
        return (
            f"a Dask worker that is fit for use ({problem})"
            if (problem := self.trouble())
            else f"a Dask worker to join {scheduler}"
        )

    def trouble(self) -> str | None:
        with self._lock:
            unfit = (
                f"the Dask worker {address} {m.problem}"
                for address, m in self._members.items()
                if m.problem and m.checked_for
            )
            return next(unfit, None)

    def prepare(self, config: Config, *, warm_up: bool) -> None:
        self._config = config

    def tidy(self, versions: set[str]) -> None:
        self._versions = versions

    def submit(self, request: Request) -> None:
        token, job = f"evaluate-{uuid.uuid4().hex}", (request.job_name, request.version.id)
        with self._lock:
            busy = Counter(flight.address for flight in self._flights.values())
            free = {a: m for a, m in self._members.items() if not m.problem and busy[a] < m.slots}
            address = min(free, key=lambda a: (job not in free[a].warm, busy[a], len(free[a].warm)), default="")
            flight = self._flights[token] = _Flight(request.evaluation_id, address)
            try:
                free[address].warm.add(job)
                flight.future = self._client.submit(
                    remote.evaluate, self._lease, token, pickle.dumps(request), key=token, pure=False, workers=[address]
                )
                flight.future.add_done_callback(partial(self._landed, token))
            except Exception:
                self._lose(token, "the cluster changed")

    def cancel(self, evaluation_id: int) -> None:
        with self._lock:
            for flight in self._flights.values():
                flight.cancelled |= flight.evaluation_id == evaluation_id
        self._wake.set()

    def _heard(self, event: tuple[float, bytes]) -> None:
        token, number, report = pickle.loads(event[1])
        with self._lock:
            if (flight := self._flights.get(token)) and number == flight.reports_posted:
                flight.reports_posted += 1
                self._post(report)

    def _landed(self, token: str, future: Any) -> None:
        """Whatever Dask did with the task, only its first ending finds the token."""
        try:
            reports = pickle.loads(future.result(_CALL_SECONDS * 6))
        except BaseException as error:  # Cancellation is no Exception.
            self._lose(token, describe(error, 200))
            return
        with self._lock:
            if flight := self._flights.pop(token, None):
                self._losses.pop(flight.evaluation_id, None)
                for report in reports[flight.reports_posted :]:
                    self._post(report)

    def _lose(self, token: str, why: str, *, counts: bool = False) -> None:
        with self._lock:
            if (flight := self._flights.pop(token, None)) is None:
                return
            self._losses[flight.evaluation_id] += counts or "KilledWorker" in why
            fault = Fault.CRASH if self._losses[flight.evaluation_id] >= _MOST_LOSSES else Fault.INTERRUPTED
            failure = Failure(fault, f"the Dask worker {flight.address} was lost: {why}")
            self._post(Report(flight.evaluation_id, socket.gethostname(), outcome=failure))

    def _connect(self) -> None:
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
        self._client.subscribe_topic(self._lease.daemon, self._heard)

    def _disconnect(self, why: str) -> None:
        with self._lock:
            self._members, self._unreachable, client, self._client = {}, why, self._client, None
            for token in list(self._flights):
                self._lose(token, why)
        with suppress(Exception):
            client.close(timeout=_CALL_SECONDS / 2)

    def _run_on(self, addresses: list[str], function: Callable[..., Any], *arguments: Any) -> dict[str, Any]:
        """A worker that hangs is left out of the answers, and holds up no other's."""
        client, answers = self._client, dict[str, Any]()

        async def ask(address: str) -> None:
            with suppress(Exception):
                call = client._run(function, *arguments, workers=[address], on_error="return")
                answers.update(await asyncio.wait_for(call, _CALL_SECONDS))

        async def ask_all() -> None:
            await asyncio.gather(*map(ask, addresses))

        client.sync(ask_all, callback_timeout=2 * _CALL_SECONDS)
        return answers

    def _round(self) -> None:
        if self._client is None:
            self._connect()
        # A client that has reconnected by itself has lost its tasks and its subscription.
        if self._client.status != "running" or self._client.scheduler_comm is not self._stream:
            raise ConnectionError("the connection was lost")
        threads = self._client.sync(self._client.scheduler.ncores, workers=None, callback_timeout=_CALL_SECONDS * 2)
        per_slot = self._lease.threads if self._config.settings.scheduler else 1
        with self._lock:
            self._unreachable = None
            self._members = {
                a: self._members.get(a) or _Member(max(1, count // per_slot)) for a, count in threads.items()
            }
            for token in [token for token, flight in self._flights.items() if flight.address not in threads]:
                self._lose(token, "it left the cluster", counts=True)
            cancelled = {token for token, flight in self._flights.items() if flight.cancelled}
            members = dict(self._members)
        self._run_on(
            [address for address, m in members.items() if not m.problem or m.warm],
            remote.renew,
            self._lease,
            cancelled,
            self._versions,
        )
        self._check(members)

    def _check(self, members: dict[str, _Member]) -> None:
        config, now = self._config, time.monotonic()
        due = [
            a
            for a, m in members.items()
            if m.checked_for is not config or (m.problem and now - m.checked_at > _RECHECK_SECONDS)
        ]
        if not due:
            return
        (marker := draft_in(config.state.scratch, self._lease.daemon)).touch()
        files = own_files(entry for job in config.jobs.values() for entry in stamps_of(job, config))
        expected = remote.Expectations(marker, (config.base, config.state.pins), files, remote.package_versions())
        for address, problem in self._run_on(due, remote.check, expected).items():
            if isinstance(problem, BaseException):
                problem = f"cannot run checkpoint-orchestrator ({describe(problem, 120)}); install it there"
            members[address].problem, members[address].checked_at, members[address].checked_for = (problem, now, config)

    def _keep_in_touch(self) -> None:
        while not self._closed:
            self._wake.clear()
            try:
                self._round()
            except Exception as error:
                is_timeout = "Timed out" in str(error) and not isinstance(error.__cause__, Exception)
                self._disconnect("it does not answer" if is_timeout else describe(error.__cause__ or error, 120))
            self._wake.wait(0 if self._closed else _ROUND_SECONDS)
        if self._client is not None:
            with suppress(Exception):
                self._run_on(list(self._members), remote.vacate, self._lease)
        self._disconnect("the daemon stopped")
        if self._own_cluster is not None:
            with suppress(Exception):
                self._own_cluster.close(timeout=_CALL_SECONDS)

    def close(self) -> None:
        self._closed = True
        self._wake.set()
        self._thread.join()
