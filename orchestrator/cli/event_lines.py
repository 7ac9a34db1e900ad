"""Prints a line for each of the daemon's events, and rotates the log of a detached daemon."""

import os
import sys
import threading
from collections import deque
from contextlib import suppress
from pathlib import Path

from orchestrator.core.formatting import printable, timestamp

_MOST_WAITING_LINES = 100_000
_MOST_LOG_BYTES = 20_000_000


class EventPrinter:
    """Prints lines on a thread of its own, so that a pipe which nobody reads cannot stop the daemon.

    If standard output is a log file, `log` is its path.
    """

    def __init__(self, log: Path | None = None) -> None:
        self._log = log
        self._lines: deque[str] = deque(maxlen=_MOST_WAITING_LINES)
        self._has_lines = threading.Event()
        self._closed = False
        self._thread = threading.Thread(target=self._print_until_closed, daemon=True)
        self._thread.start()

    def say(self, message: str) -> None:
        """Queues a message with the current time. If the queue is full, its oldest line is dropped."""
        self._lines.append(f"{timestamp()[:19]}Z  {printable(message)}\n")
        self._has_lines.set()

    def _print_until_closed(self) -> None:
        while not self._closed or self._lines:
            self._has_lines.wait()
            if not self._closed:
                self._has_lines.clear()
            while self._lines:
                with suppress(OSError):
                    self._rotate_log()
                with suppress(OSError):
                    os.write(sys.stdout.fileno(), self._lines.popleft().encode())

    def _rotate_log(self) -> None:
        """Starts a new log if this one has grown too large, or was deleted with the state directory's contents."""
        if self._log and os.fstat(sys.stdout.fileno()).st_size > _MOST_LOG_BYTES:
            self._log.replace(self._log.with_suffix(".log.1"))
        if self._log and not self._log.exists():
            with self._log.open("ab") as fresh:
                os.dup2(fresh.fileno(), sys.stdout.fileno())
                os.dup2(fresh.fileno(), sys.stderr.fileno())

    def close(self) -> None:
        """Waits up to five seconds for the queued lines to be printed."""
        self._closed = True
        self._has_lines.set()
        self._thread.join(5)
