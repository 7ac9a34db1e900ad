"""Turns a worker's output into log lines, and keeps only the first and the last of too many."""

import re
from collections import deque

from orchestrator.core import limits
from orchestrator.core.formatting import printable, timestamp
from orchestrator.core.secrets import KEY_LINE, KEY_START, hide_in_text
from orchestrator.protocol.messages import LogLine


class Capture:
    """Collects the log of one evaluation, with its secrets hidden."""

    def __init__(self) -> None:
        # The lines that have not been taken yet.
        self._fresh: list[LogLine] = []
        # The latest lines past the limit, which are held back until the end.
        self._last: deque[LogLine] = deque(maxlen=limits.LOG_LINES_LAST)
        self._count = 0
        # The start of a line whose end has not come yet.
        self._partial = b""
        self._is_in_key = False

    @property
    def is_flooded(self) -> bool:
        """Returns whether there have been more lines than are kept from the start."""
        return self._count > limits.LOG_LINES_FIRST

    def add(self, level: str, message: str) -> None:
        """Adds one line to the log."""
        # A private key comes line by line, and only its first shows what it is.
        if self._is_in_key and KEY_LINE.fullmatch(message.strip()):
            return
        self._is_in_key = bool(KEY_START.search(message))
        self._count += 1
        line = LogLine(timestamp(), level, hide_in_text(printable(message[: limits.LOG_LINE_CHARACTERS])))
        if self.is_flooded:
            self._last.append(line)
        else:
            self._fresh.append(line)

    def feed(self, output: bytes) -> None:
        """Adds each line that this piece of raw output completes."""
        *lines, self._partial = re.split(rb"[\r\n]+", self._partial + output)
        self._partial = self._partial[: 4 * limits.LOG_LINE_CHARACTERS]
        passed_over = len(lines) - limits.LOG_LINES_LAST
        if self.is_flooded and passed_over > 0:
            self._count += passed_over
            del lines[:passed_over]
        for line in filter(bytes.strip, lines):
            self.add("output", line.decode(errors="replace"))

    def take(self, *, final: bool = False) -> list[LogLine]:
        """Returns the lines that are new since the last call. The `final` call adds those that were held back."""
        if final:
            self.feed(b"\n")
            dropped = self._count - limits.LOG_LINES_FIRST - len(self._last)
            if dropped > 0:
                self._fresh.append(LogLine(timestamp(), "warning", f"{dropped} lines are left out here"))
            self._fresh += self._last
        lines = self._fresh
        self._fresh = []
        return lines
