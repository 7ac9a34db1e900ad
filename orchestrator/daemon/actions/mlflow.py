"""Sends results to MLflow from the database, on a thread of its own, so that an outage delays nothing else."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from orchestrator.config.schema import Config, Mlflow
from orchestrator.core.errors import missing_extra
from orchestrator.daemon.actions import Action, Scored
from orchestrator.daemon.actions.background import Background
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
        self._mirror: Mirror | None = None
        self._problem: str | None = None
        self._is_abandoned = False
        # Its items are tracks, and None stands for all of them.
        self._background = Background[int | None](self._export, _GATHER_SECONDS)

    def configure(self, settings: Mlflow | None) -> None:
        """Whatever was edited, steps or versions may have changed."""
        self._settings = settings
        self._background.add(None)

    def enrolled(self, track: Track) -> None:
        self._background.add(track.id)

    def described(self, track: Track) -> None:
        self._background.add(track.id)

    def scored(self, event: Scored) -> None:
        self._background.add(event.track.id)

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

    def _export(self, outdated: set[int | None]) -> None:
        background, settings, problem = self._background, self._settings, None
        try:
            if settings:
                if self._mirror is None or self._mirror.settings != settings:
                    self._mirror = Mirror(settings)
                self._send(self._mirror, outdated)
            background.pause = _GATHER_SECONDS
        except Exception as error:
            self._mirror, problem = None, _explained(error)
            background.pause = min(background.pause * 2, _LONGEST_PAUSE_SECONDS)
            background.add(*outdated)
        if problem != self._problem:
            self._problem = problem
            self._post(MlflowProblem(problem))

    def close(self, *, in_a_hurry: bool = True) -> None:
        """Tries once more to send what is left. Whatever is still left then goes at the next start."""
        self._background.close(_PATIENCE_WHEN_STOPPED if in_a_hurry else _PATIENCE_WHEN_FINISHED)
        self._is_abandoned = True
