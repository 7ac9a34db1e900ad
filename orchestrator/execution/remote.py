"""What runs on a Dask worker: the same pool of warm processes as on the daemon's own machine.

The daemon holds a lease on that pool and renews it every second. A daemon that dies says nothing,
so the pool ends by itself when its lease runs out.
"""

import asyncio
import os
import pickle
import sys
import threading
import time
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from distributed import get_worker

from orchestrator.backends.registry import REGISTRATIONS
from orchestrator.config.versions import Stamp, stamp
from orchestrator.execution.pool import WorkerPool
from orchestrator.protocol.messages import Report, Request

_LEASE_SECONDS = 15.0
_PACKAGES = ("checkpoint-orchestrator", "tensorflow", "keras", "numpy")
# These must match where both have them. A worker that lacks one fails by itself on a job that needs it.
_FRAMEWORKS = ["gymnasium", *(name for record in REGISTRATIONS for name in record.packages if name not in _PACKAGES)]
_lock = threading.Lock()
# The key is a Dask worker's address and a state directory, since several workers may live in one process.
_tenants: dict[tuple[str, str], "_Tenant"] = {}


@dataclass(frozen=True)
class Tenancy:
    """Says which daemon a pool is for, and how the pool's workers run."""

    state_root: str
    daemon: str
    threads: int
    nice: int


@dataclass(frozen=True)
class Expectations:
    """What a Dask worker must see and have installed in order to work for a daemon."""

    # A file that the daemon has just made in its scratch folder.
    marker: Path
    directories: tuple[Path, ...]
    files: tuple[tuple[str, Stamp], ...]
    packages: dict[str, str]


def package_versions() -> dict[str, str]:
    """Returns the version of Python, and of each package that scores depend on, or "missing"."""
    versions = {"Python": "{}.{}".format(*sys.version_info)}
    for name in (*_PACKAGES, *_FRAMEWORKS):
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            versions[name] = "missing"
    return versions


def check(expected: Expectations) -> str | None:
    """Says what keeps this worker from giving the scores that the daemon's machine would, if anything does."""
    advice = "it must be at the same path on a shared file system"
    for name, version in package_versions().items():
        is_unused = name in _FRAMEWORKS and "missing" in (version, expected.packages[name])
        if version != expected.packages[name] and not is_unused:
            return f"has {name} {version}, but the daemon has {expected.packages[name]}; use the same environment"
    if not expected.marker.exists():
        return f"cannot see {expected.marker.parent.parent}; {advice}"
    if not os.access(expected.marker.parent, os.W_OK):
        return f"cannot write in {expected.marker.parent}; run it as a user who can"
    for directory in expected.directories:
        if not directory.is_dir():
            return f"cannot see {directory}; {advice}"
    for path, seen in expected.files:
        if stamp(path) != seen or (seen and not os.access(path, os.R_OK)):
            return f"cannot read the daemon's {path}; {advice}"
    return None


class _Tenant:
    """One daemon's pool on one Dask worker, with the thread that closes it when the lease ends."""

    def __init__(self, key: tuple[str, str], lease: Tenancy, slots: int) -> None:
        self.lease = lease
        self._key = key
        self.pool = WorkerPool(slots, lease.threads, lease.nice)
        self.renewed_at = time.monotonic()
        self.cancelled: set[str] = set()
        self.versions: set[str] | None = None
        self.busy = 0
        self.ended = threading.Event()
        self.keeper = threading.Thread(target=self._keep, daemon=True)
        self.keeper.start()

    def _keep(self) -> None:
        """Tidies the pool every second while the lease lasts, and then closes it."""
        while not self.ended.wait(1) and time.monotonic() - self.renewed_at < _LEASE_SECONDS:
            if self.versions is not None:
                self.pool.tidy(self.versions)
        self.ended.set()
        self._leave_when_idle()
        self.pool.close()

    def _leave_when_idle(self) -> None:
        """Waits until its evaluations have ended, and takes itself off the list of tenants."""
        while True:
            with _lock:
                if not self.busy:
                    if _tenants.get(self._key) is self:
                        del _tenants[self._key]
                    return
            time.sleep(0.02)


def renew(lease: Tenancy, cancelled: set[str], versions: set[str] | None, dask_worker: object = None) -> None:
    """Extends a daemon's lease, and tells its pool which tasks are cancelled and which job versions are current."""
    tenant = _tenants.get((getattr(dask_worker, "address", ""), lease.state_root))
    if tenant and tenant.lease == lease:
        tenant.renewed_at = time.monotonic()
        tenant.cancelled = cancelled
        tenant.versions = versions
    elif tenant:
        tenant.ended.set()  # Only one daemon at a time has a state directory, so the other is dead.


async def vacate(lease: Tenancy, dask_worker: object = None) -> None:
    """Ends a daemon's lease, and waits until its pool has closed."""
    tenant = _tenants.get((getattr(dask_worker, "address", ""), lease.state_root))
    if tenant and tenant.lease == lease:
        tenant.ended.set()
        await asyncio.to_thread(tenant.keeper.join)


def evaluate(lease: Tenancy, token: str, pickled: bytes) -> bytes:
    """Runs a pickled request in the daemon's pool, and sends each report on the way as an event.

    It also returns every report, pickled, since events may still be on their way when the result arrives.
    """
    worker = get_worker()
    reports: list[Report] = []
    request: Request = pickle.loads(pickled)
    with _lock:
        key = (worker.address, lease.state_root)
        tenant = _tenants.get(key)
        if tenant is None or tenant.lease != lease or tenant.ended.is_set():
            if tenant:
                tenant.ended.set()
            tenant = _tenants[key] = _Tenant(key, lease, worker.state.nthreads)
        tenant.busy += 1

    def post(report: Report) -> None:
        worker.log_event(lease.daemon, pickle.dumps((token, len(reports), report)))
        # Progress that is old by then is not worth sending twice.
        reports.append(report if report.logs or report.samples else Report(report.evaluation_id, report.host))

    def is_cancelled() -> bool:
        return tenant.ended.is_set() or token in tenant.cancelled

    try:
        reports.append(tenant.pool.run(request, post, is_cancelled))
    finally:
        with _lock:
            tenant.busy -= 1
    return pickle.dumps(reports)
