"""Applies a job's `interval`, `select`, `every` and `max_evaluations` to a track's queue.

Evaluations run out of order, but these keys pick what they would if every checkpoint were scored in its turn.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from orchestrator.config.jobs import Job
from orchestrator.daemon.scheduling.curve import Point, by_order
from orchestrator.daemon.scheduling.state import JobState, Pending, Track


@dataclass(frozen=True)
class Skip:
    """The decision to skip evaluations, by their job's policy."""

    pendings: list[Pending]
    reason: str


@dataclass
class _Picks:
    """What `every` and `max_evaluations` make of a queue. The rest of it depends on how the picked ones end."""

    # These are scored, unless an earlier one fails.
    picked: list[Pending] = field(default_factory=list)
    # These are never scored, since each is too near the scored step that it is listed under.
    too_near: dict[int, list[Pending]] = field(default_factory=dict)


def is_released(job: JobState, pending: Pending) -> bool:
    """Returns whether the evaluation waits neither for a tick nor for its job's rechecks."""
    if job.is_being_rechecked:
        return pending.is_recheck
    return not job.config.interval or pending.seen_at <= job.released_until


def scores_left(config: Job, track: Track) -> float:
    """Returns how many more scores `max_evaluations` allows the track."""
    return (config.max_evaluations or math.inf) - track.done


def _is_too_near(pending: Pending, step: int, config: Job) -> bool:
    return pending.step is not None and not pending.repeat and abs(pending.step - step) < (config.every or 0)


def _scored_beside_queue(config: Job, track: Track) -> list[Point]:
    """Returns the scored checkpoints that `every` must measure the queued ones from."""
    if not config.every or not track.newest or not track.queue:
        return []
    if track.newest.order < track.queue[0].order:
        return [track.newest]
    return track.curve.around(track.queue[0].order, track.queue[-1].order)


def _pick(config: Job, track: Track, running: Sequence[Pending]) -> _Picks:
    """Walks through a track's checkpoints from the oldest, and picks from the queued ones."""
    picks = _Picks()
    last_step = None
    is_last_scored = False
    # A completion's checkpoint is among the scored already.
    still_open = [pending for pending in (*running, *track.queue) if not pending.completes]
    checkpoints: list[Point | Pending] = [*_scored_beside_queue(config, track), *still_open]
    for each in sorted(checkpoints, key=by_order):
        if isinstance(each, Pending) and each not in running and not each.requested:
            if last_step is not None and _is_too_near(each, last_step, config):
                if is_last_scored:
                    picks.too_near.setdefault(last_step, []).append(each)
                continue
            picks.picked.append(each)
        last_step = each.step
        is_last_scored = isinstance(each, Point)
    if config.max_evaluations:
        del picks.picked[max(0, config.max_evaluations - track.done - len(running)) :]
    return picks


def likely_to_run(config: Job, track: Track, running: Sequence[Pending]) -> list[Pending]:
    """Returns the track's queued evaluations that will probably not be skipped, oldest first."""
    if not config.skips_some:
        return track.queue
    picked = set() if config.select == "latest" else set(_pick(config, track, running).picked)
    return [queued for queued in track.queue if queued.requested or queued in picked]


def eligible(
    job: JobState, track: Track, running: Sequence[Pending], now: float, *, is_arriving: bool, is_downloading: bool
) -> list[Pending] | Skip:
    """Returns the track's evaluations that may start now, oldest first, or those that must first be skipped."""
    config = job.config
    # Downloads may take longer than the trainer's pauses, and then no newest would ever be scored.
    takes_the_latest = config.select == "latest" and not is_downloading
    if takes_the_latest and is_arriving:
        return []
    released = [queued for queued in track.queue if is_released(job, queued)]
    ready = [queued for queued in released if queued.not_before <= now]
    if not config.skips_some:
        return ready
    requested = [queued for queued in ready if queued.requested]
    if len(requested) == len(ready):
        return requested
    if scores_left(config, track) <= 0:
        reason = f"the job had finished (max_evaluations = {config.max_evaluations})"
        return Skip([queued for queued in track.queue if not queued.requested], reason)
    if takes_the_latest:
        if scores_left(config, track) <= len(running):
            return requested
        *older, newest = (queued for queued in released if not queued.requested)
        if older:
            return Skip(older, f'select = "latest" took {newest.checkpoint.name}')
    picks = _pick(config, track, running)
    for step, too_near in picks.too_near.items():
        if skipped := [queued for queued in too_near if is_released(job, queued)]:
            return Skip(skipped, f"every = {config.every}: too near step {step}")
    picked = set(picks.picked)
    return [queued for queued in ready if queued.requested or queued in picked]
