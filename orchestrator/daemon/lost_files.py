"""Notices when files in the state directory go while the daemon runs, and has them made again."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from orchestrator.core.paths import StateDir
from orchestrator.daemon.actions import Action
from orchestrator.daemon.scheduling.planner import Planner
from orchestrator.statedir.reconcile import check_artifacts, check_kept_copies
from orchestrator.store.connection.writer import Database

# The folders' own times show most losses at once. Our own writes change them too, so looks are spaced out.
_SOONEST_SECONDS = 2.0
_LATEST_SECONDS = 120.0
_SHARE_OF_TIME = 0.01


@dataclass(kw_only=True)
class LostFiles:
    db: Database
    state: StateDir
    planner: Planner
    actions: list[Action]
    clock: Callable[[], float]

    def __post_init__(self) -> None:
        self._looked_at, self._pause, self._seen = self.clock(), _SOONEST_SECONDS, self._look()

    def _look(self) -> dict[str, int]:
        times = {}
        for folder in (self.state.kept, self.state.artifacts, self.state.best, self.state.events):
            with suppress(OSError):
                times[folder.name] = folder.stat().st_mtime_ns
        return times

    def beat(self) -> None:
        waited = self.clock() - self._looked_at
        if waited > max(_LATEST_SECONDS, self._pause) or (waited > self._pause and self._look() != self._seen):
            self.check()

    def check(self) -> None:
        began, earlier, self._seen = self.clock(), self._seen, self._look()
        tracks = check_kept_copies(self.db, self.state)
        check_artifacts(self.db, self.state)
        has_lost_a_folder = bool(earlier.keys() - self._seen.keys())
        for track in self.planner.tracks.values():
            for action in self.actions if has_lost_a_folder or track.id in tracks else ():
                action.files_changed(track)
        self._looked_at = self.clock()
        self._pause = max(_SOONEST_SECONDS, (self._looked_at - began) / _SHARE_OF_TIME)
