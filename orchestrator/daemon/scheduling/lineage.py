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
    """Traces each track's history, and reorders its rows when that has changed."""

    db: Database
    journal: Journal

    def __post_init__(self) -> None:
        self._outdated: set[int] = set()
        # The last history is cached with its track's id, since one result asks for it several times.
        self._cached: tuple[int, History] | None = None
        # By track: how many of its checkpoints were abandoned at the last update.
        self._abandoned: dict[int, int] = {}

    def outdate(self, track: Track) -> None:
        """Marks the track for the next `update`, because it has a new row or two rows have the same weights."""
        self._outdated.add(track.id)
        self.clear_cache()

    def clear_cache(self) -> None:
        self._cached = None

    def history(self, track: Track) -> History:
        """Returns the track's line of training, and the checkpoints that it has abandoned."""
        if self._cached is None or self._cached[0] != track.id:
            self._cached = track.id, trace(lineage.saves(self.db, track.id))
        return self._cached[1]

    def update(self, track: Track) -> bool:
        """Reorders the rows of an outdated track. Returns whether any row moved, or the line is in doubt."""
        if track.id not in self._outdated:
            return False
        history = self.history(track)
        moved = lineage.place(self.db, track.id, history)
        self._outdated.discard(track.id)
        count = len(history.abandoned)
        earlier = self._abandoned.get(track.id, 0)
        self._abandoned[track.id] = count
        if moved and count > earlier:
            self.journal.say(f"went back  {track.job}  {track.run}  it has abandoned {counted(count, 'checkpoint')}")
        return moved > 0 or history.shortest_line is not None
