"""The one kind of thread on which actions do slow work, so that it delays nothing else."""

import threading
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

Item = TypeVar("Item", bound=Hashable)


class Background(Generic[Item]):
    """Gathers the items that are out of date, and hands them to `work` together, after a pause."""

    def __init__(self, work: Callable[[set[Item]], None], pause: float) -> None:
        self._work = work
        # The pause is in seconds. `work` may change it.
        self.pause = self._least_pause = pause
        self._changed = threading.Condition()
        self._waiting: set[Item] = set()
        self._is_closed = False
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def add(self, *items: Item) -> None:
        """Marks items as out of date. Any thread may call it, and `work` may put back what it could not finish."""
        with self._changed:
            if not self._waiting:
                self._changed.notify()
            self._waiting.update(items)

    def pause_for_share(self, seconds_of_work: float, share: float) -> None:
        """Lengthens the pause so that such work takes only that share of the time. Work counts for a second at most."""
        self.pause = max(self._least_pause, min(seconds_of_work, 1) / share)

    def _run(self) -> None:
        is_last_round = False
        while not is_last_round:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._is_closed)
                self._changed.wait_for(lambda: self._is_closed, self.pause)
                items = self._waiting
                self._waiting = set()
                is_last_round = self._is_closed
            if items:
                self._work(items)

    def close(self, patience: float | None = None) -> None:
        """Has the thread do one last round, and waits for that. A second call waits no more."""
        with self._changed:
            was_closed = self._is_closed
            self._is_closed = True
            self._changed.notify()
        self._thread.join(0 if was_closed else patience)
