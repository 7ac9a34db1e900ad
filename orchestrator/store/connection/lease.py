"""One daemon for a state directory on a shared disk, where a lock may not reach other machines, or outlast its own.

The holder keeps rewriting a numbered file. Whoever sees it stand still may create the next number, which only one
can, and then deletes the old one. From that, a holder that was merely asleep learns that it must end.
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
_RECORD_BYTES = 512


@cache
def this_machine() -> str:
    """Equal for processes that can see each other's ids."""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {os.stat('/proc/self/ns/pid').st_ino}"
    return socket.gethostname()


class LeaseHolder(NamedTuple):
    number: int
    record: dict[str, Any]

    @property
    def age(self) -> float:
        return time.time() - self.record.get("at", time.time())

    @property
    def is_alive_here(self) -> bool | None:
        """None for one on another machine."""
        import psutil

        if self.record.get("machine") != this_machine():
            return None
        with suppress(psutil.Error):
            process = psutil.Process(self.record["pid"])
            return process.status() != psutil.STATUS_ZOMBIE and process.create_time() <= self.record["at"] + 2
        return False

    @property
    def seems_alive(self) -> bool:
        """At a glance, for a reader."""
        is_alive = False if self.record.get("is_over") else self.is_alive_here
        return self.age < 2 * _EXPIRY_SECONDS if is_alive is None else is_alive


def holder_of(folder: Path) -> LeaseHolder | None:
    try:
        number = max((int(name) for name in os.listdir(folder) if name.isdecimal()), default=None)
    except FileNotFoundError:
        return None
    with suppress(OSError, ValueError):
        return None if number is None else LeaseHolder(number, dict(json.loads((folder / str(number)).read_bytes())))
    return LeaseHolder(number or 0, {})


class Taken(Exception):
    def __init__(self, holder: LeaseHolder | None) -> None:
        self.record = holder.record if holder else {}


def _await_expiry(folder: Path) -> LeaseHolder | None:
    """By our own clock, since another machine's may differ. Raises Taken at any sign of life."""
    first, deadline = holder_of(folder), time.monotonic() + _EXPIRY_SECONDS
    if first is None or first.record.get("is_over") or first.is_alive_here is False:
        return first
    while not first.is_alive_here and (now := holder_of(folder)) == first:
        if time.monotonic() > deadline or (
            first.age > _LONG_DEAD_SECONDS and time.monotonic() > deadline - _EXPIRY_SECONDS + 3
        ):
            return first
        time.sleep(0.1)
    if not first.is_alive_here and (now is None or now.record.get("is_over")):
        return now
    raise Taken(first)


class Lease:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        earlier = _await_expiry(folder)
        number = earlier.number + 1 if earlier else 1
        self._path, self._ended, self._writing = folder / str(number), threading.Event(), threading.Lock()
        self._is_lost = False
        try:
            os.close(os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666))
        except FileExistsError:
            raise Taken(holder_of(folder)) from None
        self._renew()
        if (newest := holder_of(folder)) and newest.number != number:
            raise Taken(newest)
        for name in (name for name in os.listdir(folder) if name.isdecimal() and int(name) < number):
            (folder / name).unlink(missing_ok=True)
        threading.Thread(target=self._keep, daemon=True).start()

    def _renew(self, *, is_over: bool = False) -> None:
        began = time.monotonic()
        record = {"machine": this_machine(), "host": socket.gethostname(), "pid": os.getpid(), "at": time.time()}
        with self._writing:
            try:
                # Opened anew and closed each time, which is when a network disk shows changes.
                with self._path.open("r+b") as file:
                    file.write(
                        json.dumps(record | {"is_over": is_over or self._ended.is_set()}).encode().ljust(_RECORD_BYTES)
                    )
                self._renewed_at = began
            except FileNotFoundError:
                self._is_lost = True

    def _keep(self) -> None:
        while not self._ended.wait(_RENEW_SECONDS) and not self._is_lost:
            with suppress(OSError):
                self._renew()

    def is_held(self) -> bool:
        """Before anything is written that a successor might own. After a sleep, it looks."""
        if not self._is_lost and time.monotonic() - self._renewed_at > _EXPIRY_SECONDS / 3:
            with suppress(OSError):
                self._renew()
        return not self._is_lost

    def end(self) -> None:
        self._ended.set()
        with suppress(OSError):
            self._renew(is_over=True)
