"""Actions are what follows from an evaluation. The daemon tells each of them in turn, on the daemon's thread."""

from dataclasses import dataclass

from orchestrator.daemon.scheduling.state import Track


@dataclass(frozen=True)
class Scored:
    """Tells the actions of a result that has been stored."""

    track: Track
    evaluation_id: int
    is_repeat: bool
    is_new_best: bool
    # The job's `slices` or `group` changed while it ran.
    has_outdated_slices: bool = False


class Action:
    """Reacts to the daemon's events. An action overrides what concerns it, and is told after the rows are written."""

    def configured(self, job: str) -> None:
        """Is called when the job's keys or its rows may have changed."""

    def enrolled(self, track: Track) -> None:
        """Is called when a track has taken up its run, at a start or after an edit of the config."""

    def described(self, track: Track) -> None:
        """Is called when the track's run has new hyperparameters."""

    def scanned(self) -> None:
        """Is called when a scan of any run has ended."""

    def scored(self, event: Scored) -> None:
        """Is called when a result has been stored."""

    def failed(self, track: Track, evaluation_id: int) -> None:
        """Is called when an evaluation has failed for good."""

    def held(self, track: Track, evaluation_id: int) -> None:
        """Is called when this evaluation has shown that the job cannot run."""

    def reordered(self, track: Track) -> None:
        """Is called when the track's run went back to an earlier step, or a checkpoint came late."""

    def files_changed(self, track: Track) -> None:
        """Is called when the track's files in the state directory are gone, or there is room for them again."""

    def beat(self) -> None:
        """Is called about twice a second, for periodic work."""

    def went_without(self, track: Track) -> None:
        """Is called when evaluations have been skipped for any reason, and have left the track's queue."""

    def skipped(self, track: Track, evaluation_id: int) -> None:
        """Is called when `select`, `every` or `max_evaluations` skips an evaluation. Its pin is still there."""
