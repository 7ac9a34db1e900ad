"""Publishes snapshots of the database, and puts off whatever the last one would miss.

A node may be lost with all results since its last snapshot. So their pins stay until the next, for another node to
score them again, and so do the kept copies that they pushed out.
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
_SHARE_OF_TIME, _MINOR_SHARE_OF_TIME = 0.1, 0.005


@dataclass(frozen=True)
class Published:
    # None if it failed.
    changes: int | None
    problem: str | None = None


class Publisher:
    """Only the copying is on a thread of its own."""

    def __init__(
        self,
        db: Database,
        state: StateDir,
        space: Space,
        is_ours: Callable[[], bool],
        post: Callable[[Published], None],
    ) -> None:
        self._db, self._state, self._space, self._is_ours, self._post = db, state, space, is_ours, post
        self._waiting: list[Chore] = []
        self._under_way: list[Chore] = []
        self._thread: threading.Thread | None = None
        self._ended_at, self._took, self._writes = time.monotonic(), 0.0, -1

    def afterwards(self, chore: Chore) -> None:
        """Does it once what the database now says would survive this machine."""
        if self._state.snapshot:
            self._waiting.append(chore)
        else:
            chore()

    def soon(self) -> None:
        self.afterwards(lambda: None)

    def beat(self) -> None:
        waited = time.monotonic() - self._ended_at
        is_urgent = self._waiting and waited > max(_SOONEST_SECONDS, self._took / _SHARE_OF_TIME)
        is_due = self._db.writes != self._writes and waited > max(_MINOR_SECONDS, self._took / _MINOR_SHARE_OF_TIME)
        if self._state.snapshot and self._thread is None and (is_urgent or is_due):
            self._under_way, self._waiting, self._writes = self._waiting, [], self._db.writes
            self._thread = threading.Thread(target=lambda: self._post(self._publish()), daemon=True)
            self._thread.start()

    def _publish(self) -> Published:
        began = time.monotonic()
        try:
            if self._space.free - size_of(self._state.database) < self._space.one_save_each:
                raise OrchestratorError(f"there is no room for {self._state.snapshot} beside the trainers' saves")
            return Published(snapshots.try_to_publish(self._state, self._is_ours))
        except OrchestratorError as error:
            return Published(None, f"{error}; other machines see older results, and copies are kept meanwhile")
        finally:
            self._took, self._ended_at = time.monotonic() - began, time.monotonic()

    def ended(self, event: Published) -> None:
        chores, self._under_way, self._thread = self._under_way, [], None
        if event.problem:
            self._waiting[:0] = [*chores, lambda: None]
        for chore in () if event.problem else chores:
            chore()

    def wait(self) -> None:
        if self._thread:
            self._thread.join()

    def now(self) -> Published:
        """At a start and at a stop, with no other under way."""
        self._under_way, self._waiting = [*self._under_way, *self._waiting], []
        self.ended(event := self._publish())
        return event
