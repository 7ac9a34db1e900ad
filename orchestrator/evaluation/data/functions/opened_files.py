"""Notes which files a data function opens, so that a warm worker does not go on with what they held before."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from orchestrator.config.versions import Stamp, stamp

_NOT_DATA = ("/proc/", "/sys/", "/dev/", f"{sys.prefix}/lib", f"{sys.base_prefix}/lib")
_noting: list[dict[str, Stamp]] = []


def _note(event: str, arguments: tuple) -> None:
    """Records the stamp of a data file that is opened for reading. It is called for every audit event."""
    if _noting and event == "open" and not isinstance(arguments[0], int):
        path = os.path.abspath(os.fsdecode(arguments[0]))
        is_only_read = arguments[2] & os.O_ACCMODE == os.O_RDONLY
        if is_only_read and not path.startswith(_NOT_DATA) and not path.endswith((".py", ".pyc")):
            _noting[-1][path] = stamp(path)


@cache
def _listen() -> None:
    """Installs the audit hook, only once, since it cannot be removed."""
    sys.addaudithook(_note)


class OpenedFiles:
    """The files that a function has read, each with its stamp at that time."""

    def __init__(self) -> None:
        self._stamps: dict[str, Stamp] = {}

    @contextmanager
    def noting(self) -> Iterator[None]:
        """Notes each file that is opened for reading inside the block."""
        _listen()
        _noting.append(self._stamps)
        try:
            yield
        finally:
            _noting.pop()

    @property
    def have_changed(self) -> bool:
        return any(stamp(path) != seen for path, seen in self._stamps.items())
