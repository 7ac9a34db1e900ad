"""Notices when files in the state directory are deleted while the daemon runs, and has them made again."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from orchestrator.core.paths import StateDir
from orchestrator.daemon.actions import Action
from orchestrator.daemon.scheduling.planner import Planner
from orchestrator.statedir.reconcile import check_artifacts, check_kept_copies
from orchestrator.store.connection.writer import Database

# The folders' own times show most losses at once. Our own writes change them too, so checks are spaced out.
_SOONEST_SECONDS = 2.0
_LATEST_SECONDS = 120.0
_SHARE_OF_TIME = 0.01


@dataclass(kw_only=True)
class LostFiles:
    """Compares the state directory with the rows from time to time, and tells the actions what has changed."""

    db: Database
    state: StateDir
    planner: Planner
    actions: list[Action]
    clock: Callable[[], float]

    def __post_init__(self) -> None:
        self._checked_at = self.clock()
        self._pause = _SOONEST_SECONDS
        self._folder_times = self._read_folder_times()

    def _read_folder_times(self) -> dict[str, int]:
        """Returns the modification time of each of our folders that exists."""
        times = {}
        for folder in (self.state.kept, self.state.artifacts, self.state.best, self.state.events):
            with suppress(OSError):
                times[folder.name] = folder.stat().st_mtime_ns
        return times

    def beat(self) -> None:
        """Checks the files if a folder has changed, or if the last check was long ago."""
        waited = self.clock() - self._checked_at
        is_overdue = waited > max(_LATEST_SECONDS, self._pause)
        if is_overdue or (waited > self._pause and self._read_folder_times() != self._folder_times):
            self._check()

    def _check(self) -> None:
        began = self.clock()
        earlier = self._folder_times
        self._folder_times = self._read_folder_times()
        changed_tracks = check_kept_copies(self.db, self.state)
        check_artifacts(self.db, self.state)
        has_lost_a_folder = bool(earlier.keys() - self._folder_times.keys())
        for track in self.planner.tracks.values():
            if has_lost_a_folder or track.id in changed_tracks:
                for action in self.actions:
                    action.files_changed(track)
        self._checked_at = self.clock()
        self._pause = max(_SOONEST_SECONDS, (self._checked_at - began) / _SHARE_OF_TIME)
