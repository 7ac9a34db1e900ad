"""Sends results to MLflow from the database, on a thread of its own, so that an outage delays nothing else."""

import re
import threading
from collections.abc import Callable
from dataclasses import dataclass

from orchestrator.config.schema import Config, Mlflow
from orchestrator.core.errors import missing_extra
from orchestrator.daemon.actions import Action, Scored
from orchestrator.daemon.actions.mlflow_runs import Mirror
from orchestrator.daemon.scheduling.state import Track
from orchestrator.store.connection.reader import open_database
from orchestrator.store.read import jobs
from orchestrator.store.read.mlflow import tracked

_GATHER_SECONDS = 1.0
_LONGEST_PAUSE_SECONDS = 30.0
_PATIENCE_WHEN_STOPPED = 3.0
_PATIENCE_WHEN_FINISHED = 600.0


@dataclass(frozen=True)
class MlflowProblem:
    message: str | None


def _explained(error: Exception) -> str:
    """Without its text, which may quote the address and what was sent."""
    if isinstance(error, ImportError):
        return missing_extra("mlflow", "mlflow-skinny", "`mlflow`")
    status = re.search(r"(?:error code|too many) (\d{3})", str(error))
    is_away = any(word in str(error) for word in ("Connection", "timeout", "timed out"))
    cause = (
        f"HTTP {status[1]}"
        if status
        else "no answer"
        if is_away
        else getattr(error, "error_code", type(error).__name__)
    )
    return f"cannot reach or write to MLflow ({cause}); check `mlflow`. The scores are safe, and follow when it works"


class MlflowExport(Action):
    def __init__(self, config: Config, post: Callable[[MlflowProblem], None]) -> None:
        self._state, self._post = config.state, post
        self._settings: Mlflow | None = None
        self._changed = threading.Condition()
        # None stands for all tracks.
        self._outdated: set[int | None] = set()
        self._closed = self._is_abandoned = False
        self._thread = threading.Thread(target=self._follow, daemon=True)
        self._thread.start()

    def configure(self, settings: Mlflow | None) -> None:
        """Whatever was edited, steps or versions may have changed."""
        self._settings = settings
        self.update(None)

    def enrolled(self, track: Track) -> None:
        self.update(track.id)

    def described(self, track: Track) -> None:
        self.update(track.id)

    def scored(self, event: Scored) -> None:
        self.update(event.track.id)

    def update(self, track_id: int | None) -> None:
        with self._changed:
            self._outdated.add(track_id)
            self._changed.notify()

    def _send(self, mirror: Mirror, outdated: set[int | None]) -> None:
        """Takes each out of `outdated` once it is through."""
        if None in outdated:
            with open_database(self._state) as db:
                outdated.update(track.id for track in jobs.current_tracks(db))
            outdated.remove(None)
        for track_id in sorted(filter(None, outdated)):
            with open_database(self._state) as db:
                track = tracked(db, track_id)
            if track and track.scores and not self._is_abandoned:
                mirror.update(track)
            outdated.remove(track_id)

    def _follow(self) -> None:
        mirror, pause, is_last = None, _GATHER_SECONDS, False
        problem: str | None = None
        while not is_last:
            with self._changed:
                self._changed.wait_for(lambda: self._outdated or self._closed)
                self._changed.wait_for(lambda: self._closed, pause)
                outdated, self._outdated, is_last = self._outdated, set(), self._closed
            earlier, problem = problem, None
            try:
                if (settings := self._settings) and outdated:
                    mirror = mirror if mirror and mirror.settings == settings else Mirror(settings)
                    self._send(mirror, outdated)
                pause = _GATHER_SECONDS
            except Exception as error:
                mirror, problem, pause = None, _explained(error), min(pause * 2, _LONGEST_PAUSE_SECONDS)
                with self._changed:
                    self._outdated |= outdated
            if problem != earlier:
                self._post(MlflowProblem(problem))

    def close(self, *, in_a_hurry: bool = True) -> None:
        """It tries once more. What is left goes at the next start."""
        with self._changed:
            was_closed, self._closed = self._closed, True
            self._changed.notify()
        self._thread.join(0 if was_closed else _PATIENCE_WHEN_STOPPED if in_a_hurry else _PATIENCE_WHEN_FINISHED)
        self._is_abandoned = True
