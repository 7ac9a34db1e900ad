"""What follows from an evaluation. The daemon tells each action of a list, in order, on its own thread."""

from dataclasses import dataclass

from orchestrator.daemon.scheduling.state import Track


@dataclass(frozen=True)
class Scored:
    track: Track
    evaluation_id: int
    is_repeat: bool
    is_new_best: bool
    # The job's `slices` or `group` changed while it ran.
    has_outdated_slices: bool = False


class Action:
    """An action overrides what concerns it. Each is told after the rows have been written."""

    def configured(self, job: str) -> None:
        """Its keys or its rows may have changed."""

    def enrolled(self, track: Track) -> None:
        """A track has taken up its run, with a config that may have changed or after a crash."""

    def described(self, track: Track) -> None:
        """Its run has new hyperparameters."""

    def scanned(self) -> None:
        """A scan of some run has ended."""

    def scored(self, event: Scored) -> None: ...

    def failed(self, track: Track, evaluation_id: int) -> None: ...

    def held(self, track: Track, evaluation_id: int) -> None:
        """This evaluation showed that the job cannot run."""

    def reordered(self, track: Track) -> None:
        """Its run went back to an earlier step, or a checkpoint came late."""

    def files_changed(self, track: Track) -> None:
        """Files of its own in the state directory have gone, or there is room for them again."""

    def beat(self) -> None:
        """Comes about twice a second."""

    def skipped(self, track: Track, evaluation_id: int) -> None:
        """By `select`, `every` or `max_evaluations`. Its pin is still there."""
