"""Holds on to the pins that an edit would release, in case the edit was a mistake."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from orchestrator.checkpoints.copies.pins import PinHolder, Pins, Use
from orchestrator.checkpoints.saved import SavedCheckpoint
from orchestrator.core.formatting import timestamp
from orchestrator.daemon.actions import Action, Scored
from orchestrator.daemon.scheduling.planner import Planner
from orchestrator.daemon.scheduling.state import Track
from orchestrator.store.connection.writer import Database
from orchestrator.store.write import checkpoints

_UNDO_SECONDS = 600.0
_HOLDER = PinHolder(Use.UNDO)


@dataclass(kw_only=True)
class UndoWindow(Action):
    """Keeps a pin for ten minutes when an edit has cancelled, skipped or perhaps failed its evaluation."""

    db: Database
    planner: Planner
    pins: Pins
    clock: Callable[[], float]

    def __post_init__(self) -> None:
        # By pin: until when it is held.
        self._until: dict[str, float] = {}
        # By pin: the evaluations that lost their turn to the edit.
        self._cut_off: dict[str, list[int]] = {}
        # The pins that have been scored since, though not by an evaluation that the edit cut off.
        self._scored: set[str] = set()

    def _hold(self, checkpoint: SavedCheckpoint) -> None:
        if checkpoint.key not in self._until and self.pins.has(checkpoint.key):
            self._until[checkpoint.key] = self.clock() + _UNDO_SECONDS
            self.pins.hold(checkpoint.key, _HOLDER)

    def _let_go(self, key: str) -> None:
        if self._until.pop(key, None) is not None:
            self._scored.discard(key)
            self._cut_off.pop(key, None)
            self.pins.let_go(key, _HOLDER)

    def hold_cut_off_pins(self) -> None:
        """Holds the pins whose evaluations a recent edit has cancelled. Call it before the queues are rebuilt."""
        since = timestamp(time.time() - _UNDO_SECONDS)
        for checkpoint in self.pins.pinned():
            if ids := checkpoints.cancelled_since(self.db, checkpoint, since):
                self._cut_off.setdefault(checkpoint.key, ids)
                self._hold(checkpoint)

    def failed(self, track: Track, evaluation_id: int) -> None:
        """Holds the evaluation's pin if its job was edited lately, since the edit may be the cause."""
        is_recent = time.time() - self.planner.job_of(track).edited_at < _UNDO_SECONDS
        if is_recent and (checkpoint := checkpoints.of_evaluation(self.db, evaluation_id).saved):
            self._hold(checkpoint)

    skipped = failed

    def scored(self, event: Scored) -> None:
        """Releases the checkpoint's pin if the edit was undone, or if the original is still there."""
        if not self._until:
            return
        record = checkpoints.of_evaluation(self.db, event.evaluation_id)
        if not record.saved:
            return
        key = record.saved.key
        ids = self._cut_off.get(key)
        was_undone = ids is None or event.evaluation_id in ids
        if was_undone or record.is_present:
            self._let_go(key)
        elif key in self._until:
            self._scored.add(key)

    def beat(self) -> None:
        expired = [key for key, until in self._until.items() if until < self.clock()]
        for key in expired:
            self._let_go(key)

    def release_spare_pins(self) -> None:
        """Releases the pins that have been scored or still have their originals.

        A daemon that ends by itself calls this. The next daemon decides on the pins that stay.
        """
        for checkpoint in self.pins.pinned():
            if checkpoint.key in self._scored or checkpoint.is_unchanged:
                self._let_go(checkpoint.key)
