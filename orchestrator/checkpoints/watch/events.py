"""What a scan of a run tells the daemon."""

from dataclasses import dataclass
from pathlib import PurePosixPath

from orchestrator.checkpoints import formats
from orchestrator.checkpoints.candidate import FILE, Candidate
from orchestrator.checkpoints.saved import SavedCheckpoint
from orchestrator.protocol.hyperparameters import Hyperparameters


@dataclass(frozen=True)
class Listed:
    """The first event of a scan. It names the candidates whose last known files have changed or vanished."""

    run: str
    changed: list[str]
    vanished: list[str]


@dataclass(frozen=True)
class HyperparametersRead:
    """A run's file of hyperparameters is new, or has changed."""

    run: str
    # The job's `hyperparameters`, which is empty for the default files.
    key: str
    # The hyperparameters, without their secrets.
    found: Hyperparameters
    modified: float


@dataclass(frozen=True)
class Arrived:
    """A complete checkpoint has been found, and has settled."""

    checkpoint: SavedCheckpoint
    # When the scan that found it began, on the monotonic clock. One scan's arrivals share it.
    seen_at: float
    pinned: bool = True
    # It was there when the daemon, or its job, started, so the first tick covers it.
    at_start: bool = False
    # How many new candidates its scan has found.
    scan_size: int = 1


@dataclass(frozen=True)
class Missed:
    """A checkpoint that cannot be evaluated: it is damaged, or it was gone too soon."""

    run: str
    candidate: Candidate
    stored_step: int | None
    reason: str
    damaged: bool
    seen_at: float

    @property
    def is_foreign(self) -> bool:
        """Whether it is a lone file that is named like none of our formats, and so only for jobs that include it."""
        is_lone = self.candidate.grouping == FILE and len(self.candidate.files) == 1
        has_suffix = bool(PurePosixPath(self.candidate.name).suffix)
        return is_lone and has_suffix and not formats.named_like(self.candidate.name)


@dataclass(frozen=True)
class Scanned:
    """The last event of a scan. It says what the run is waiting for, and carries notes for the user."""

    run: str
    waiting_for: str | None
    notes: tuple[str, ...] = ()
    # Something is incomplete or settling, so a later scan has more to say.
    undecided: bool = False
    # Some of one scan's arrivals are out and some still settling, so its newest is not known yet.
    is_split: bool = False
    settling: bool = False
    undecided_names: frozenset[str] = frozenset()
    is_unreadable: bool = False
    # The run's checkpoints that are folders, whole or not, with the newest last.
    checkpoint_folders: tuple[str, ...] = ()


@dataclass(frozen=True)
class Abandoned:
    """A copy of a half-way state, which is no checkpoint."""

    key: str


Event = Listed | HyperparametersRead | Arrived | Missed | Scanned | Abandoned
