"""The planner's records of jobs, tracks and evaluations. Anyone may read them, but only the planner changes them."""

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
    # The key of its checkpoint's pin.
    key: str
    checkpoint: SavedCheckpoint
    order: tuple[int, int, float, int]
    step: int | None
    repeat: int = 0
    attempts: int = 0
    seen_at: float = -math.inf
    # The user asked for it, so the job's policy does not skip it.
    requested: bool = False
    # The earlier evaluation that lacks some scores and is to get this one's. A recheck is only compared with it.
    completes: int | None = None
    is_recheck: bool = False
    crashes: int = 0
    stale_tries: int = 0
    # How many scores its job had when this last failed in a way that looked like the job's fault.
    blamed_job_at: int | None = None
    not_before: float = -math.inf
    fetching: bool = False
    lacks_room: str | None = None
    # It was cancelled or superseded while it ran, so whatever its worker still says is ignored.
    abandoned: bool = False

    @property
    def is_remote(self) -> bool:
        return sources.traits_of(self.checkpoint.directory).is_remote


@dataclass(eq=False)
class Track:
    """One version of one job on one run, with its queue."""

    id: int
    job: str
    run: str
    done: int = 0
    # These describe the newest checkpoint that is done. With several workers it need not be the last to finish.
    done_step: int | None = None
    done_order: tuple = ()
    queue: list[Pending] = field(default_factory=list)
    # The planner's turn at which it last started an evaluation.
    served: int = 0
    # It has a row for each checkpoint of its run.
    enrolled: bool = False
    failed_last: bool = False
    # The pin that is held for its repeats.
    repeat_key: str | None = None


@dataclass(eq=False)
class JobState:
    """A job's config and version, and everything that decides whether and when it may run."""

    config: Job
    version: Version
    paused: bool = False
    settled: Settled = field(default_factory=Settled)
    # Only its rechecks run meanwhile, since new scores might not stand beside the older ones.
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
    # The seconds that it has been charged for. The job with the fewest runs next.
    service: float = 0.0
    # What is left of a turn of several evaluations in a row, in their number and in seconds.
    turn_evaluations: int = 0
    turn_seconds: float = 0.0
    tracks: dict[str, Track] = field(default_factory=dict)
