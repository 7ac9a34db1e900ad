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
    """Says why the export to MLflow fails, or with None that it works again."""

    message: str | None


def _explain(error: Exception) -> str:
    """Returns a message for the user. It leaves out the error's text, which may quote the address and what was sent."""
    if isinstance(error, ImportError):
        return missing_extra("mlflow", "mlflow-skinny", "`mlflow`")
    if status := re.search(r"(?:error code|too many) (\d{3})", str(error)):
        cause = f"HTTP {status[1]}"
    elif any(word in str(error) for word in ("Connection", "timeout", "timed out")):
        cause = "no answer"
    else:
        cause = getattr(error, "error_code", type(error).__name__)
    return f"cannot reach or write to MLflow ({cause}); check `mlflow`. The scores are safe, and follow when it works"


class MlflowExport(Action):
    """Sends each track that has changed to MLflow, and tries again with growing pauses after an error."""

    def __init__(self, config: Config, post: Callable[[MlflowProblem], None]) -> None:
        self._state = config.state
        self._post = post
        self._settings: Mlflow | None = None
        self._mirror: Mirror | None = None
        self._problem: str | None = None
        self._is_abandoned = False
        # Its items are tracks, and None stands for all of them.
        self._background = Background[int | None](self._export, _GATHER_SECONDS)

    def configure(self, settings: Mlflow | None) -> None:
        """Takes the settings, and marks every track as outdated, since any edit may change steps or versions."""
        self._settings = settings
        self._background.add(None)

    def enrolled(self, track: Track) -> None:
        self._background.add(track.id)

    went_without = enrolled

    def described(self, track: Track) -> None:
        self._background.add(track.id)

    def scored(self, event: Scored) -> None:
        self._background.add(event.track.id)

    def failed(self, track: Track, evaluation_id: int) -> None:
        """Marks the track as outdated, since later scores may have waited for this evaluation."""
        self._background.add(track.id)

    def _send(self, mirror: Mirror, outdated: set[int | None]) -> None:
        """Sends the outdated tracks, and removes each from `outdated` once it is sent."""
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
        background = self._background
        settings = self._settings
        problem = None
        try:
            if settings:
                if self._mirror is None or self._mirror.settings != settings:
                    self._mirror = Mirror(settings)
                self._send(self._mirror, outdated)
            background.pause = _GATHER_SECONDS
        except Exception as error:
            self._mirror = None
            problem = _explain(error)
            background.pause = min(background.pause * 2, _LONGEST_PAUSE_SECONDS)
            background.add(*outdated)
        if problem != self._problem:
            self._problem = problem
            self._post(MlflowProblem(problem))

    def close(self, *, in_a_hurry: bool = True) -> None:
        """Tries once more to send what is left. Whatever is still left then is sent at the next start."""
        self._background.close(_PATIENCE_WHEN_STOPPED if in_a_hurry else _PATIENCE_WHEN_FINISHED)
        self._is_abandoned = True
