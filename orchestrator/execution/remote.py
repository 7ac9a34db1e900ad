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
_FRAMEWORKS = ["gymnasium", *(name for each in REGISTRATIONS for name in each.packages if name not in _PACKAGES)]
_lock = threading.Lock()
# By Dask worker and state directory. Several workers may live in one process.
_tenants: dict[tuple[str, str], "_Tenant"] = {}


@dataclass(frozen=True)
class Tenancy:
    state_root: str
    daemon: str
    threads: int
    nice: int


@dataclass(frozen=True)
class Expectations:
    marker: Path
    directories: tuple[Path, ...]
    files: tuple[tuple[str, Stamp], ...]
    packages: dict[str, str]


def package_versions() -> dict[str, str]:
    versions = {"Python": "{}.{}".format(*sys.version_info)}
    for name in (*_PACKAGES, *_FRAMEWORKS):
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            versions[name] = "missing"
    return versions


def check(expected: Expectations) -> str | None:
    """What keeps this worker from giving the scores that the daemon's machine would."""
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
    def __init__(self, key: tuple[str, str], lease: Tenancy, slots: int) -> None:
        self.lease, self._key = lease, key
        self.pool = WorkerPool(slots, lease.threads, lease.nice)
        self.renewed_at = time.monotonic()
        self.cancelled: set[str] = set()
        self.versions: set[str] | None = None
        self.busy = 0
        self.ended = threading.Event()
        self.keeper = threading.Thread(target=self._keep, daemon=True)
        self.keeper.start()

    def _keep(self) -> None:
        while not self.ended.wait(1) and time.monotonic() - self.renewed_at < _LEASE_SECONDS:
            if self.versions is not None:
                self.pool.tidy(self.versions)
        self.ended.set()
        while True:
            with _lock:
                if not self.busy:
                    if _tenants.get(self._key) is self:
                        del _tenants[self._key]
                    break
            time.sleep(0.02)
        self.pool.close()


def renew(lease: Tenancy, cancelled: set[str], versions: set[str] | None, dask_worker: object = None) -> None:
    tenant = _tenants.get((getattr(dask_worker, "address", ""), lease.state_root))
    if tenant and tenant.lease == lease:
        tenant.renewed_at, tenant.cancelled, tenant.versions = time.monotonic(), cancelled, versions
    elif tenant:
        tenant.ended.set()  # Only one daemon at a time has a state directory, so the other is dead.


async def vacate(lease: Tenancy, dask_worker: object = None) -> None:
    tenant = _tenants.get((getattr(dask_worker, "address", ""), lease.state_root))
    if tenant and tenant.lease == lease:
        tenant.ended.set()
        await asyncio.to_thread(tenant.keeper.join)


def evaluate(lease: Tenancy, token: str, pickled: bytes) -> bytes:
    """Returns every report, since events may still be on their way when the result arrives."""
    worker, reports = get_worker(), list[Report]()
    request: Request = pickle.loads(pickled)
    with _lock:
        tenant = _tenants.get(key := (worker.address, lease.state_root))
        if tenant is None or tenant.lease != lease or tenant.ended.is_set():
            if tenant:
                tenant.ended.set()
            tenant = _tenants[key] = _Tenant(key, lease, worker.state.nthreads)
        tenant.busy += 1

    def post(report: Report) -> None:
        worker.log_event(lease.daemon, pickle.dumps((token, len(reports), report)))
        # Progress that is old by then is not worth sending twice.
        reports.append(report if report.logs or report.samples else Report(report.evaluation_id, report.host))

    try:
        reports.append(tenant.pool.run(request, post, lambda: tenant.ended.is_set() or token in tenant.cancelled))
    finally:
        with _lock:
            tenant.busy -= 1
    return pickle.dumps(reports)
