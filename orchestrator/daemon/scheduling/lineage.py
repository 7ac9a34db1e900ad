"""Keeps each track's rows in the order of its run's current line of training."""

from dataclasses import dataclass

from orchestrator.analysis.history import History, trace
from orchestrator.core.formatting import counted
from orchestrator.daemon.scheduling.journal import Journal
from orchestrator.daemon.scheduling.state import Track
from orchestrator.store.connection.writer import Database
from orchestrator.store.write import lineage


@dataclass
class Lineage:
    db: Database
    journal: Journal

    def __post_init__(self) -> None:
        self._outdated: set[int] = set()
        # The last that was traced, since one result asks for it several times.
        self._last: tuple[int, History] | None = None
        self._abandoned: dict[int, int] = {}

    def outdate(self, track: Track) -> None:
        """It has a new row, or has learnt that two rows are of the same weights."""
        self._outdated.add(track.id)
        self.forget_last()

    def forget_last(self) -> None:
        self._last = None

    def history(self, track: Track) -> History:
        if self._last is None or self._last[0] != track.id:
            self._last = track.id, trace(lineage.saves(self.db, track.id))
        return self._last[1]

    def update(self, track: Track) -> bool:
        """Returns whether any row moved, or the line is in doubt."""
        if track.id not in self._outdated:
            return False
        history = self.history(track)
        moved = lineage.place(self.db, track.id, history)
        self._outdated.discard(track.id)
        count, earlier = len(history.abandoned), self._abandoned.get(track.id, 0)
        self._abandoned[track.id] = count
        if moved and count > earlier:
            self.journal.say(f"went back  {track.job}  {track.run}  it has abandoned {counted(count, 'checkpoint')}")
        return moved > 0 or history.shortest_line is not None
