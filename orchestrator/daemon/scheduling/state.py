"""What the planner knows of jobs, tracks and evaluations. Anyone may read these; only the planner changes them."""

import math
from dataclasses import dataclass, field

from orchestrator.checkpoints import sources
from orchestrator.checkpoints.saved import SavedCheckpoint
from orchestrator.config.jobs import Job
from orchestrator.config.versions import Version
from orchestrator.protocol.task import Settled


@dataclass(eq=False)
class Pending:
    """An evaluation that is queued or running."""

    id: int
    track_id: int
    key: str
    checkpoint: SavedCheckpoint
    order: tuple[int, int, float, int]
    step: int | None
    repeat: int = 0
    attempts: int = 0
    seen_at: float = -math.inf
    requested: bool = False
    # The evaluation that is to get this one's scores, since it lacks some. A recheck's are only compared with its.
    completes: int | None = None
    is_recheck: bool = False
    crashes: int = 0
    stale_tries: int = 0
    # How many scores its job had when this last failed in a way that looked like the job's fault.
    blamed_job_at: int | None = None
    not_before: float = -math.inf
    fetching: bool = False
    lacks_room: str | None = None
    # Cancelled or superseded while it ran: whatever its worker still says is ignored.
    abandoned: bool = False

    @property
    def is_remote(self) -> bool:
        return sources.traits_of(self.checkpoint.directory).is_remote


@dataclass(eq=False)
class Track:
    """One job on one run."""

    id: int
    job: str
    run: str
    done: int = 0
    # Of the newest that is done, which with several workers need not be the last to finish.
    done_step: int | None = None
    done_order: tuple = ()
    queue: list[Pending] = field(default_factory=list)
    served: int = 0
    enrolled: bool = False
    failed_last: bool = False
    # The pin that is held for its repeats.
    repeat_key: str | None = None


@dataclass(eq=False)
class JobState:
    config: Job
    version: Version
    paused: bool = False
    settled: Settled = field(default_factory=Settled)
    # Nothing else of it runs meanwhile, since those scores might not stand beside the older ones.
    is_being_rechecked: bool = False
    inherited: Settled = field(default_factory=Settled)
    examples: dict[str, str] = field(default_factory=dict)
    # The bytes that one of its evaluations takes, and why the disk has no room for that.
    wrote: int = 0
    lacks_room: str | None = None
    no_room_until: float = -math.inf
    # When this daemon saw it get another version or policy, on the wall clock.
    edited_at: float = -math.inf
    # Why the job cannot run at all.
    held: str | None = None
    held_until: float = -math.inf
    holds: int = 0
    successes: int = 0
    # The first tick is at start, and covers all that the first scans find.
    released_until: float = -math.inf
    service: float = 0.0
    # What is left of a turn of several evaluations in a row, in their number and in seconds.
    turn_evaluations: int = 0
    turn_seconds: float = 0.0
    tracks: dict[str, Track] = field(default_factory=dict)
