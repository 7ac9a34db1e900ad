"""Holds on to the pins that an edit would let go, in case it was a slip."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from orchestrator.checkpoints.copies.pins import Holder, Pins, Use
from orchestrator.checkpoints.saved import SavedCheckpoint
from orchestrator.core.formatting import timestamp
from orchestrator.daemon.actions import Action, Scored
from orchestrator.daemon.scheduling.planner import Planner
from orchestrator.daemon.scheduling.state import Track
from orchestrator.store.connection.writer import Database
from orchestrator.store.write import checkpoints

UNDO_SECONDS = 600.0
_HOLDER = Holder(Use.UNDO)


@dataclass(kw_only=True)
class UndoWindow(Action):
    db: Database
    planner: Planner
    pins: Pins
    clock: Callable[[], float]

    def __post_init__(self) -> None:
        self._until: dict[str, float] = {}
        # By pin: the evaluations that lost their turn to the edit.
        self._cut_off: dict[str, list[int]] = {}
        self._scored: set[str] = set()

    def _hold(self, checkpoint: SavedCheckpoint) -> None:
        if checkpoint.key not in self._until and self.pins.has(checkpoint.key):
            self._until[checkpoint.key] = self.clock() + UNDO_SECONDS
            self.pins.hold(checkpoint.key, _HOLDER)

    def _let_go(self, key: str) -> None:
        if self._until.pop(key, None) is not None:
            self._scored.discard(key)
            self._cut_off.pop(key, None)
            self.pins.let_go(key, _HOLDER)

    def edited(self) -> None:
        """Before the queues are rebuilt."""
        since = timestamp(time.time() - UNDO_SECONDS)
        for checkpoint in self.pins.pinned():
            if ids := checkpoints.cut_off(self.db, checkpoint, since):
                self._cut_off.setdefault(checkpoint.key, ids)
                self._hold(checkpoint)

    def failed(self, track: Track, evaluation_id: int) -> None:
        """The edit may be why."""
        is_recent = time.time() - self.planner.job_of(track).edited_at < UNDO_SECONDS
        if is_recent and (checkpoint := checkpoints.of_evaluation(self.db, evaluation_id).saved):
            self._hold(checkpoint)

    skipped = failed

    def scored(self, event: Scored) -> None:
        if not self._until or not (record := checkpoints.of_evaluation(self.db, event.evaluation_id)).saved:
            return
        ids = self._cut_off.get(record.saved.key)
        was_undone = ids is None or event.evaluation_id in ids
        if was_undone or record.is_present:
            self._let_go(record.saved.key)
        elif record.saved.key in self._until:
            self._scored.add(record.saved.key)

    def beat(self) -> None:
        for key in [key for key, until in self._until.items() if until < self.clock()]:
            self._let_go(key)

    def keep_only_the_unscored(self) -> None:
        """For a daemon that ends by itself. The next one decides on what stays."""
        for checkpoint in self.pins.pinned():
            if checkpoint.key in self._scored or checkpoint.is_unchanged:
                self._let_go(checkpoint.key)
