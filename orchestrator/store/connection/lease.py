"""Allows one daemon for a state directory on a shared disk.

A lock there may not reach other machines, or may outlast its own. So the holder keeps rewriting a numbered file.
Whoever sees it stand still may create the next number, which only one can, and then deletes the old one. From that, a
holder that was merely asleep learns that it must end.
"""

import json
import os
import socket
import threading
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

_RENEW_SECONDS = 1.0
_EXPIRY_SECONDS = 15.0
# With a last sign of life as old as this, clocks that disagree cannot explain it.
_LONG_DEAD_SECONDS = 300.0
# A holder that seems long dead is watched only for this long.
_BRIEF_WATCH_SECONDS = 3
_RECORD_BYTES = 512


@cache
def this_machine() -> str:
    """Returns a name that is equal for processes that can see each other's ids."""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {os.stat('/proc/self/ns/pid').st_ino}"
    return socket.gethostname()


class LeaseHolder(NamedTuple):
    """The number of a lease's file, and what its holder last wrote there."""

    number: int
    record: dict[str, Any]

    @property
    def age(self) -> float:
        """The seconds since the holder's last sign of life."""
        return time.time() - self.record.get("at", time.time())

    @property
    def is_alive_here(self) -> bool | None:
        """Whether the holder's process is alive, or None if it is on another machine."""
        import psutil

        if self.record.get("machine") != this_machine():
            return None
        with suppress(psutil.Error):
            process = psutil.Process(self.record["pid"])
            return process.status() != psutil.STATUS_ZOMBIE and process.create_time() <= self.record["at"] + 2
        return False

    @property
    def seems_alive(self) -> bool:
        """Whether the holder is alive, as far as a reader can tell without waiting."""
        if self.record.get("is_over"):
            return False
        is_alive = self.is_alive_here
        if is_alive is None:
            return self.age < 2 * _EXPIRY_SECONDS
        return is_alive


def holder_of(folder: Path) -> LeaseHolder | None:
    """Returns the holder of the newest lease, or None if there is none. Its record is empty if it cannot be read."""
    try:
        number = max((int(name) for name in os.listdir(folder) if name.isdecimal()), default=None)
    except FileNotFoundError:
        return None
    if number is None:
        return None
    try:
        record = dict(json.loads((folder / str(number)).read_bytes()))
    except (OSError, ValueError):
        record = {}
    return LeaseHolder(number, record)


class LeaseTaken(Exception):
    """Another process holds the lease."""

    def __init__(self, holder: LeaseHolder | None) -> None:
        self.record = holder.record if holder else {}


def _await_expiry(folder: Path) -> LeaseHolder | None:
    """Waits until the lease is free, and returns its last holder. Raises LeaseTaken at any sign of life.

    The wait is timed by our own clock, since another machine's may differ.
    """
    holder = holder_of(folder)
    began = time.monotonic()
    if holder is None or holder.record.get("is_over") or holder.is_alive_here is False:
        return holder
    latest: LeaseHolder | None = holder
    while not holder.is_alive_here:
        latest = holder_of(folder)
        if latest != holder:
            break
        waited = time.monotonic() - began
        is_long_dead = holder.age > _LONG_DEAD_SECONDS
        if waited > _EXPIRY_SECONDS or (is_long_dead and waited > _BRIEF_WATCH_SECONDS):
            return holder
        time.sleep(0.1)
    if not holder.is_alive_here and (latest is None or latest.record.get("is_over")):
        return latest
    raise LeaseTaken(holder)


class Lease:
    """Takes the lease, or raises LeaseTaken, and renews it on a thread of its own until `end` is called."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        earlier = _await_expiry(folder)
        number = earlier.number + 1 if earlier else 1
        self._path = folder / str(number)
        self._ended = threading.Event()
        self._writing = threading.Lock()
        self._is_lost = False
        try:
            os.close(os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666))
        except FileExistsError:
            raise LeaseTaken(holder_of(folder)) from None
        self._renew()
        newest = holder_of(folder)
        if newest and newest.number != number:
            raise LeaseTaken(newest)
        for name in os.listdir(folder):
            if name.isdecimal() and int(name) < number:
                (folder / name).unlink(missing_ok=True)
        threading.Thread(target=self._keep_renewing, daemon=True).start()

    def _renew(self, *, is_over: bool = False) -> None:
        """Writes a sign of life. If a successor has deleted the file, it notes that the lease is lost."""
        began = time.monotonic()
        record = {"machine": this_machine(), "host": socket.gethostname(), "pid": os.getpid(), "at": time.time()}
        with self._writing:
            try:
                # The file is opened anew and closed each time, which is when a network disk shows changes.
                with self._path.open("r+b") as file:
                    record["is_over"] = is_over or self._ended.is_set()
                    file.write(json.dumps(record).encode().ljust(_RECORD_BYTES))
                self._renewed_at = began
            except FileNotFoundError:
                self._is_lost = True

    def _keep_renewing(self) -> None:
        while not self._ended.wait(_RENEW_SECONDS) and not self._is_lost:
            with suppress(OSError):
                self._renew()

    def is_held(self) -> bool:
        """Returns whether the lease is still ours. Call it before writing anything that a successor might own.

        If the last renewal was long ago, as after a sleep, it renews the lease to find out.
        """
        if not self._is_lost and time.monotonic() - self._renewed_at > _EXPIRY_SECONDS / 3:
            with suppress(OSError):
                self._renew()
        return not self._is_lost

    def end(self) -> None:
        """Stops renewing the lease, and marks it as over so that a successor need not wait."""
        self._ended.set()
        with suppress(OSError):
            self._renew(is_over=True)
