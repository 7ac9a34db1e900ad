"""The planner's records of jobs, tracks and evaluations. Anyone may read them, but only the planner changes them."""

import math
from collections import Counter
from dataclasses import dataclass, field
from enum import Enum, auto

from orchestrator.checkpoints import sources
from orchestrator.checkpoints.saved import SavedCheckpoint
from orchestrator.config.jobs import Job
from orchestrator.config.ranking import Ranking
from orchestrator.config.versions import Version
from orchestrator.daemon.scheduling.curve import Curve, Point
from orchestrator.protocol.task import Settled
from orchestrator.store.write.queue import Order


class Aim(Enum):
    """What a job's turn is to find out. `turns.py` says how they follow each other."""

    NEWEST = auto()
    GAP = auto()  # The middle of the longest stretch without a score.
    BEST = auto()  # A checkpoint next to a leading run's best.
    OLDEST = auto()


@dataclass(eq=False)
class Pending:
    """An evaluation that is queued or running."""

    id: int
    track_id: int
    # The key of its checkpoint's pin.
    key: str
    checkpoint: SavedCheckpoint
    order: Order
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
    # Why it was last chosen.
    aim: Aim = Aim.NEWEST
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
    # The newest checkpoint that is done, which need not be the last to have finished.
    newest: Point | None = None
    curve: Curve = field(default_factory=Curve)
    # It is sorted from the oldest to the newest.
    queue: list[Pending] = field(default_factory=list)
    # For each aim, the number of the job's turn in which this track last served it.
    last_turns: Counter[Aim] = field(default_factory=Counter)
    # It has a row for each checkpoint of its run.
    enrolled: bool = False
    failed_last: bool = False
    # Why the last checkpoint whose turn came could not be copied.
    lacks_room: str | None = None
    # The pin that is held for its repeats.
    repeat_key: str | None = None


@dataclass(eq=False)
class JobState:
    """A job's config and version, and everything that decides whether and when it may run."""

    config: Job
    version: Version
    paused: bool = False
    settled: Settled = field(default_factory=Settled)
    ranking: Ranking | None = None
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
    # How many turns it has had, and how many of them were for its backlog.
    turns: int = 0
    backlog_turns: int = 0
    # After this turn, each track may have one turn for its newest checkpoint.
    round_began: int = 0
    last_aim: Aim | None = None
    # What is left of a turn of several evaluations in a row, in their number and in seconds.
    turn_evaluations: int = 0
    turn_seconds: float = 0.0
    tracks: dict[str, Track] = field(default_factory=dict)
