"""The daemon's one line for each event."""

import os
import sys
import threading
from collections import deque
from contextlib import suppress
from pathlib import Path

from orchestrator.core.formatting import printable, timestamp

_WAITING_LINES = 100_000
_LOG_BYTES = 20_000_000


class EventPrinter:
    """Prints on a thread of its own, so that a pipe which nobody reads cannot stop the daemon."""

    def __init__(self, log: Path | None = None) -> None:
        self._log = log
        self._lines: deque[str] = deque(maxlen=_WAITING_LINES)
        self._news = threading.Event()
        self._closed = False
        self._thread = threading.Thread(target=self._print, daemon=True)
        self._thread.start()

    def say(self, message: str) -> None:
        self._lines.append(f"{timestamp()[:19]}Z  {printable(message)}\n")
        self._news.set()

    def _print(self) -> None:
        while not self._closed or self._lines:
            self._news.wait()
            if not self._closed:
                self._news.clear()
            while self._lines:
                with suppress(OSError):
                    self._rotate()
                with suppress(OSError):
                    os.write(sys.stdout.fileno(), self._lines.popleft().encode())

    def _rotate(self) -> None:
        """Also starts a new log where the state directory was cleared."""
        if self._log and os.fstat(sys.stdout.fileno()).st_size > _LOG_BYTES:
            self._log.replace(self._log.with_suffix(".log.1"))
        if self._log and not self._log.exists():
            with self._log.open("ab") as fresh:
                os.dup2(fresh.fileno(), sys.stdout.fileno())
                os.dup2(fresh.fileno(), sys.stderr.fileno())

    def close(self) -> None:
        self._closed = True
        self._news.set()
        self._thread.join(5)
