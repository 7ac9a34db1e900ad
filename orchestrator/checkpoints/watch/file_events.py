"""Listens for file events. They only say when to scan, since none come from NFS and a watch dies with its directory."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import watchfiles

from orchestrator.checkpoints.formats import PASSED_OVER

# This is also how often watchfiles wakes while nothing happens, so it trades delay against idle cost.
_QUIET_MS = 40
_LONGEST_BURST_MS = 60


class FileEvents:
    """Calls `wake`, from a thread of its own, with the directories in which something has changed."""

    def __init__(self, wake: Callable[[set[Path]], None]) -> None:
        logging.getLogger("watchfiles").setLevel(logging.ERROR)
        self._wake = wake
        self._watched: dict[Path, int] | None = None
        self._stop = threading.Event()
        self._threads: list[threading.Thread] = []

    def follow(self, directories: dict[Path, int]) -> None:
        """Watches these directories in place of the earlier ones.

        Each directory comes with its inode, so that one which was made anew is watched anew.
        """
        if directories == self._watched:
            return
        self._stop.set()
        self._watched = directories
        self._stop = threading.Event()
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        if directories:
            listener = threading.Thread(target=self._listen, args=[set(directories), self._stop], daemon=True)
            self._threads.append(listener)
            listener.start()

    def _listen(self, directories: set[Path], stop: threading.Event) -> None:
        # Without events, as when the system's watches are used up, the scans go on alone.
        with suppress(Exception):
            for changes in watchfiles.watch(
                *directories,
                watch_filter=None,
                debounce=_LONGEST_BURST_MS,
                step=_QUIET_MS,
                stop_event=stop,
                recursive=False,
                raise_interrupt=False,
                ignore_permission_denied=True,
            ):
                paths = {Path(path): change for change, path in changes}
                if any(path in directories and change == watchfiles.Change.deleted for path, change in paths.items()):
                    self._watched = None
                if woken := {path.parent for path in paths if not PASSED_OVER.search(path.name)}:
                    self._wake(woken)

    def close(self) -> None:
        self._stop.set()
        for thread in self._threads:
            thread.join(2)
