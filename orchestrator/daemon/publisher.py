"""Publishes snapshots of the database, and puts off each deletion until a snapshot has the rows that allow it.

A machine may be lost with all results since its last snapshot. So their pins stay until the next one, for another
machine to score them again, and so do the kept copies that they displaced.
"""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from orchestrator.checkpoints.copies.space import Space
from orchestrator.core.errors import OrchestratorError
from orchestrator.core.paths import StateDir, size_of
from orchestrator.store.connection import snapshots
from orchestrator.store.connection.writer import Database

Chore = Callable[[], None]
_SOONEST_SECONDS = 1.0
# Progress and ticks change the database too, and those can wait.
_MINOR_SECONDS = 10.0
# Publishing takes at most these shares of the time.
_SHARE_OF_TIME = 0.1
_MINOR_SHARE_OF_TIME = 0.005


@dataclass(frozen=True)
class Published:
    """Says that an attempt to publish a snapshot has ended."""

    # The snapshot's count of changes, or None if it was not published.
    changes: int | None
    problem: str | None = None


class Publisher:
    """Decides when a snapshot is published. Only the copying runs on a thread of its own."""

    def __init__(
        self,
        db: Database,
        state: StateDir,
        space: Space,
        is_ours: Callable[[], bool],
        post: Callable[[Published], None],
    ) -> None:
        self._db = db
        self._state = state
        self._space = space
        self._is_ours = is_ours
        self._post = post
        self._waiting: list[Chore] = []
        self._under_way: list[Chore] = []
        self._thread: threading.Thread | None = None
        self._ended_at = time.monotonic()
        self._took = 0.0
        self._writes = -1

    def afterwards(self, chore: Chore) -> None:
        """Does the chore once the database, as it stands, would survive the loss of this machine."""
        if self._state.snapshot:
            self._waiting.append(chore)
        else:
            chore()

    def publish_soon(self) -> None:
        """Asks for a snapshot as soon as one is allowed."""
        self.afterwards(lambda: None)

    def beat(self) -> None:
        """Starts to publish in the background if a snapshot is due and none is under way."""
        waited = time.monotonic() - self._ended_at
        is_urgent = self._waiting and waited > max(_SOONEST_SECONDS, self._took / _SHARE_OF_TIME)
        is_due = self._db.writes != self._writes and waited > max(_MINOR_SECONDS, self._took / _MINOR_SHARE_OF_TIME)
        if self._state.snapshot and self._thread is None and (is_urgent or is_due):
            self._under_way = self._waiting
            self._waiting = []
            self._writes = self._db.writes
            self._thread = threading.Thread(target=lambda: self._post(self._publish()), daemon=True)
            self._thread.start()

    def _publish(self) -> Published:
        began = time.monotonic()
        try:
            if self._space.free - size_of(self._state.database) < self._space.one_save_each:
                raise OrchestratorError(f"there is no room for {self._state.snapshot} beside the trainers' saves")
            return Published(snapshots.publish_or_raise(self._state, self._is_ours))
        except OrchestratorError as error:
            return Published(None, f"{error}; other machines see older results, and copies are kept meanwhile")
        finally:
            self._took = time.monotonic() - began
            self._ended_at = time.monotonic()

    def finish(self, event: Published) -> None:
        """Does the chores that waited for this snapshot. If it failed, they wait for another."""
        chores = self._under_way
        self._under_way = []
        self._thread = None
        if event.problem:
            # The empty chore makes the next attempt urgent even if there are no others.
            self._waiting[:0] = [*chores, lambda: None]
            return
        for chore in chores:
            chore()

    def wait(self) -> None:
        """Waits for the snapshot that is under way, if there is one."""
        if self._thread:
            self._thread.join()

    def publish_now(self) -> Published:
        """Publishes on the caller's thread, and then does all chores. No other snapshot may be under way."""
        self._under_way = [*self._under_way, *self._waiting]
        self._waiting = []
        event = self._publish()
        self.finish(event)
        return event
