"""Decides what becomes of an evaluation that gave no result."""

from dataclasses import dataclass
from enum import Enum, auto

from orchestrator.daemon.scheduling.state import JobState, Pending
from orchestrator.protocol.messages import Failure, Fault

_LONGEST_BACKOFF_SECONDS = 60.0
_PAUSE_SECONDS = 0.5
# An edit is picked up within two pauses, so this many mean a file that never stands still.
_MOST_STALE_TRIES = 8


class Fate(Enum):
    """What is done with an evaluation that gave no result."""

    FAIL = auto()
    RETRY = auto()
    # Its whole job waits, since the job seems unable to run.
    HOLD = auto()
    # It returns to the queue, and this attempt does not count.
    REQUEUE = auto()


@dataclass(frozen=True)
class Verdict:
    """An evaluation's fate, and the seconds until it may run again."""

    fate: Fate
    delay: float = 0.0

    @property
    def counts_as_attempt(self) -> bool:
        return self.fate in (Fate.FAIL, Fate.RETRY)


def _backoff(tries: int) -> float:
    return min(2.0 ** min(tries, 10), _LONGEST_BACKOFF_SECONDS)


def judge_failure(failure: Failure, pending: Pending, job: JobState) -> Verdict:
    """Decides whether the evaluation fails, is retried, returns to the queue or holds its job."""
    hold = Verdict(Fate.HOLD, _backoff(job.holds + 1))
    requeue = Verdict(Fate.REQUEUE, _PAUSE_SECONDS)
    match failure.fault:
        case Fault.INTERRUPTED:
            return requeue
        case Fault.STALE:
            return hold if pending.stale_tries + 1 >= _MOST_STALE_TRIES else requeue
        case Fault.CRASH if pending.crashes < job.config.retries:
            return Verdict(Fate.RETRY, _backoff(pending.crashes))
        case Fault.CRASH | Fault.JOB if failure.in_setup:
            return hold
        case Fault.JOB:
            # It looks like the job's fault. It is the checkpoint's if others have been scored since it last did.
            if pending.blamed_job_at is not None and pending.blamed_job_at < job.successes:
                return Verdict(Fate.FAIL)
            has_others = any(track.queue for track in job.tracks.values())
            return requeue if has_others and not job.holds else hold
    return Verdict(Fate.FAIL)
