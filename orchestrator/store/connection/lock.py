"""Allows one daemon for each state directory. The lock file also says who holds it, and what troubles it."""

import fcntl
import json
import os
import socket
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator.core.errors import OrchestratorError
from orchestrator.core.files.disks import may_be_shared
from orchestrator.core.files.state_files import require_free_names
from orchestrator.core.paths import StateDir
from orchestrator.store.connection.lease import Lease, LeaseTaken, holder_of, this_machine

# The lock file is rewritten in place at this size, which works even on a full disk.
_RECORD_BYTES = 8192
_TROUBLE_CHARACTERS = 300
# Readers hold the lock for an instant to test it.
_PATIENCE_SECONDS = 0.5


class AlreadyRunning(OrchestratorError):
    """Another daemon holds the state directory."""


@dataclass(frozen=True)
class DaemonState:
    """What the lock file says of a state directory's daemon."""

    running: bool = False
    pid: int | None = None
    host: str | None = None
    ready: bool = False
    died: bool = False
    troubles: tuple[str, ...] = ()
    is_local: bool = False
    # For a daemon that publishes snapshots, this is the path of its own database on its machine.
    live_database: Path | None = None


def _is_locked(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _lock_beside(database: Path) -> Path:
    return Path(f"{database}-lock")


def is_live_here(state: StateDir) -> bool:
    """Returns whether the live database of a state directory with a snapshot is in use on this machine."""
    return _is_locked(_lock_beside(state.database)) and state.database.exists()


def daemon_state(state: StateDir) -> DaemonState:
    """Reads from the lock file whether a daemon is running, has died or has ended."""
    is_locked = _is_locked(state.lock)
    try:
        record = json.loads(state.lock.read_bytes())
        if record.get("is_leased") and (holder := holder_of(state.lease)):
            is_locked = holder.seems_alive and holder.record.get("pid") == record.get("pid")
    except (OSError, ValueError):
        return DaemonState()
    pid = record.get("pid")
    troubles = tuple(record.get("troubles", {}).values())
    if is_locked and pid:
        is_local = record.get("machine", this_machine()) == this_machine() and record["host"] == socket.gethostname()
        live_database = Path(record["live"]) if record.get("live") else None
        return DaemonState(
            running=True,
            pid=pid,
            host=record["host"],
            ready=record["ready"],
            troubles=troubles,
            is_local=is_local,
            live_database=live_database,
        )
    # A daemon that ends in good order clears its pid.
    if pid is not None:
        return DaemonState(died=True)
    return DaemonState(troubles=troubles)


class DaemonLock:
    """Takes the state directory for this process, or raises AlreadyRunning.

    With `announce=False`, it borrows the state directory without posing as a daemon.
    """

    def __init__(self, state: StateDir, *, announce: bool = True) -> None:
        self._state = state
        self._descriptors: list[int] = []
        self._record: dict[str, Any] | None = None
        # Why the daemon ended, for `status` to show.
        self.last_word: str | None = None
        if announce:
            self._record = {
                "pid": os.getpid(),
                "host": socket.gethostname(),
                "ready": False,
                "database": str(state.results),
                "troubles": {},
            }
        self._lease: Lease | None = None
        self._is_leased = may_be_shared(state.root)
        if self._record and self._is_leased:
            self._record |= {
                "is_leased": True,
                "machine": this_machine(),
                "live": str(state.database) if state.snapshot else None,
            }
        self.follows_a_crash = daemon_state(state).died
        self._take()

    def _lock_files(self) -> list[Path]:
        """Returns the files to lock, with the state directory's first."""
        state = self._state
        paths = [state.lock]
        # A database outside has a lock too, since a copy of the project would name the same one.
        if not state.database.is_relative_to(state.root) and state.database.parent.is_dir():
            paths.append(_lock_beside(state.database))
        return paths

    def _take(self) -> None:
        """Takes the lease and the locks, and writes the record. If that fails, it releases what it has taken."""
        try:
            self._state.root.mkdir(parents=True, exist_ok=True)
            require_free_names(self._state)
            self._take_lease()
            if self._state.snapshot:
                _make_own_folder(self._state.database.parent)
            with suppress(OSError):  # Opening the database says what is wrong there.
                self._state.database.parent.mkdir(parents=True, exist_ok=True)
            for path in self._lock_files():
                self._descriptors.append(os.open(path, os.O_RDWR | os.O_CREAT, 0o666))
                is_covered_by_lease = self._lease is not None and path == self._state.lock
                if not is_covered_by_lease:
                    self._acquire(path)
            if self._record:
                self._write()
        except BaseException as error:
            self._close()
            if isinstance(error, OSError):
                raise _unwritable_error(self._state, error) from None
            raise

    def _take_lease(self) -> None:
        try:
            self._lease = Lease(self._state.lease) if self._is_leased else None
        except LeaseTaken as taken:
            raise _already_running_error(self._state, taken.record.get("pid"), taken.record.get("host")) from None

    def is_ours(self) -> bool:
        """Returns False once a daemon on another machine has taken this one for dead."""
        return self._lease is None or self._lease.is_held()

    def _acquire(self, path: Path) -> None:
        """Locks the file that was opened last. Raises OrchestratorError if another process keeps it locked."""
        state = self._state
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            try:
                return fcntl.flock(self._descriptors[-1], fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if time.monotonic() < deadline:
                    time.sleep(0.02)
                elif path != state.lock:
                    raise OrchestratorError(
                        f"a daemon with another state directory is using {state.database}; "
                        "stop it, or set `database` to another file"
                    ) from None
                else:
                    other = daemon_state(state)
                    raise _already_running_error(state, other.pid, other.host) from None

    def _close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.pop())
        if self._lease:
            self._lease.end()

    def renew(self) -> None:
        """Takes the lock afresh, since its file may have been deleted with the state directory.

        Raises AlreadyRunning if another daemon was quicker.
        """
        self._close()
        if self._record:
            self._record |= {"ready": False, "troubles": {}}
        self._take()

    def _write(self) -> None:
        os.pwrite(self._descriptors[0], json.dumps(self._record).encode().ljust(_RECORD_BYTES), 0)
        if self._is_leased:
            os.fsync(self._descriptors[0])  # Without this, other machines would not see it.

    def _update(self, **changes: Any) -> None:
        """Changes the record in the lock file, as long as this daemon holds it. A failed write is ignored."""
        if self._record is not None and self._descriptors and self.is_ours():
            self._record |= changes
            with suppress(OSError):
                self._write()

    def mark_ready(self) -> None:
        self._update(ready=True)

    def set_trouble(self, topic: str, message: str | None) -> bool:
        """Records the trouble under that topic, or clears it if there is no message.

        Returns whether that changed it.
        """
        troubles = dict(self._record["troubles"]) if self._record else {}
        earlier = troubles.pop(topic, None)
        if message:
            troubles[topic] = message[:_TROUBLE_CHARACTERS]
        if troubles.get(topic) == earlier:
            return False
        self._update(troubles=troubles)
        return True

    def __enter__(self) -> "DaemonLock":
        return self

    def __exit__(self, *_: object) -> None:
        self._update(pid=None, troubles={"end": self.last_word} if self.last_word else {})
        self._close()


def _unwritable_error(state: StateDir, error: OSError) -> OrchestratorError:
    return OrchestratorError(
        f"cannot write in the state directory {state.root}: {error.strerror}; "
        "make it writable with room to spare, or pass another --state-dir"
    )


def _already_running_error(state: StateDir, pid: int | None, host: str | None) -> AlreadyRunning:
    holder = f" (pid {pid} on {host})" if pid else ""
    return AlreadyRunning(
        f"a daemon is already running on {state.root}{holder}; end it with "
        "`orchestrator stop`, watch it with `orchestrator board`, or pass another --state-dir"
    )


def _make_own_folder(folder: Path) -> None:
    """Creates a private folder, or raises OrchestratorError if it is another user's.

    The check is needed because its name can be guessed, and it lies where every user can write.
    """
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.is_symlink() or folder.stat().st_uid != os.getuid():
        raise OrchestratorError(f"{folder} is another user's; set TMPDIR to a folder of your own on a local disk")
