"""Orders a job's backlog so that each evaluation tells as much as it can.

Each of a job's turns has an aim. Every run's newest checkpoint comes first. After that, turns go alternately to the
middle of a run's widest gap and to the neighbourhood of a leading run's best. Now and then the oldest has one, so that
none waits for ever beside a trainer that never stops.
"""

import math
from collections.abc import Iterator, Sequence

from orchestrator.daemon.scheduling.curve import Point, by_order, gaps_between
from orchestrator.daemon.scheduling.policy import is_released
from orchestrator.daemon.scheduling.state import Aim, JobState, Pending, Track

_BACKLOG_CYCLE = (*(Aim.GAP, Aim.BEST) * 5, Aim.OLDEST)
# Only so many runs get turns for the neighbourhood of their best.
_LEADERS = 4


def _is_due_for_early_stop(job: JobState) -> bool:
    """Returns whether this turn goes to the oldest. Early stop counts in step order, so it gets every second turn."""
    return job.config.early_stop is not None and job.last_aim not in (None, Aim.OLDEST)


def turns_on_offer(job: JobState, tracks: list[Track]) -> Iterator[tuple[Aim, Track]]:
    """Yields the ways in which the job could use its next turn, the most wanted first."""

    def longest_waiting(aim: Aim, in_order: list[Track]) -> Iterator[tuple[Aim, Track]]:
        for track in sorted(in_order, key=lambda track: track.last_turns[aim]):
            yield aim, track

    if _is_due_for_early_stop(job):
        yield from longest_waiting(Aim.OLDEST, tracks)
    # The backlog gets a turn after each round of newest checkpoints.
    in_this_round = [track for track in tracks if track.last_turns[Aim.NEWEST] <= job.round_began]
    yield from longest_waiting(Aim.NEWEST, in_this_round)
    # Where nothing older waits, there is no need to read the curves.
    has_backlog = any(len(track.queue) > 1 for track in tracks)
    leaders_first = sorted(tracks, key=lambda track: track.curve.best_merit, reverse=True) if has_backlog else tracks
    aim = _BACKLOG_CYCLE[job.backlog_turns % len(_BACKLOG_CYCLE)]
    if aim is Aim.OLDEST:
        yield from longest_waiting(Aim.OLDEST, tracks)
    if aim is Aim.BEST and has_backlog:
        yield from ((Aim.BEST, track) for track in leaders_first[:_LEADERS])
    yield from longest_waiting(Aim.GAP, leaders_first)


def choose(aim: Aim, track: Track, waiting: Sequence[Pending], running: Sequence[Pending]) -> Pending | None:
    """Returns the one of a track's waiting evaluations that serves the aim, or None if none does."""
    points = [Point(each.order, each.step) for each in running]
    if aim is Aim.NEWEST:
        if track.newest:
            points.append(track.newest)
        return waiting[-1] if all(waiting[-1].order > point.order for point in points) else None
    if aim is Aim.OLDEST or (aim is Aim.GAP and len(waiting) == 1):
        return waiting[0]
    points += track.curve.around(waiting[0].order, waiting[-1].order)
    gaps = list(gaps_between(sorted(points, key=by_order), [pending.order for pending in waiting]))
    if aim is Aim.BEST:
        gaps = [gap for gap in gaps if gap.merit == track.curve.best_merit > -math.inf]
    widest = max(gaps, key=lambda gap: (gap.width, gap.merit), default=None)
    return waiting[widest.middle] if widest else None


def take_turn(job: JobState, track: Track, aim: Aim) -> None:
    """Notes that the job has given a turn with that aim to an evaluation that has left the track's queue."""
    job.turns += 1
    track.last_turns[aim] = job.turns
    if aim is not Aim.NEWEST and not (aim is Aim.OLDEST and _is_due_for_early_stop(job)):
        job.backlog_turns += 1
    is_more_waiting = any(each.queue and is_released(job, each.queue[0]) for each in job.tracks.values())
    if aim is not Aim.NEWEST or not is_more_waiting:
        job.round_began = job.turns
    job.last_aim = aim
