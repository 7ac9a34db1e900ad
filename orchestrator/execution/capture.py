"""A worker's output as log lines: the first so many, and the last so many."""

import re
from collections import deque

from orchestrator.core import limits
from orchestrator.core.formatting import printable, timestamp
from orchestrator.core.secrets import KEY_LINE, KEY_START, hide_in_text
from orchestrator.protocol.messages import LogLine


class Capture:
    def __init__(self) -> None:
        self._fresh: list[LogLine] = []
        self._last: deque[LogLine] = deque(maxlen=limits.LOG_LINES_LAST)
        self._count = 0
        self._partial = b""
        self._is_in_key = False

    @property
    def is_flooded(self) -> bool:
        return self._count > limits.LOG_LINES_FIRST

    def add(self, level: str, message: str) -> None:
        # A private key comes line by line, and only its first shows what it is.
        if self._is_in_key and KEY_LINE.fullmatch(message.strip()):
            return
        self._is_in_key = bool(KEY_START.search(message))
        self._count += 1
        line = LogLine(timestamp(), level, hide_in_text(printable(message[: limits.LOG_LINE_CHARACTERS])))
        (self._last if self.is_flooded else self._fresh).append(line)

    def feed(self, output: bytes) -> None:
        *lines, self._partial = re.split(rb"[\r\n]+", self._partial + output)
        self._partial = self._partial[: 4 * limits.LOG_LINE_CHARACTERS]
        if self.is_flooded and (passed_over := len(lines) - limits.LOG_LINES_LAST) > 0:
            self._count += passed_over
            del lines[:passed_over]
        for line in filter(bytes.strip, lines):
            self.add("output", line.decode(errors="replace"))

    def take(self, *, final: bool = False) -> list[LogLine]:
        if final:
            self.feed(b"\n")
            if (dropped := self._count - limits.LOG_LINES_FIRST - len(self._last)) > 0:
                self._fresh.append(LogLine(timestamp(), "warning", f"{dropped} lines are left out here"))
            self._fresh += self._last
        lines, self._fresh = self._fresh, []
        return lines
