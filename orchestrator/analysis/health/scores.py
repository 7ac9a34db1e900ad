"""Finds what a run's evaluations show to be wrong: NaN, unchanged weights, a fall, failures and losses."""

import math
import textwrap
from collections.abc import Callable, Sequence
from itertools import groupby

from orchestrator.analysis.health.base import Entry, Finding
from orchestrator.analysis.health.worsening import find_fall
from orchestrator.config.ranking import Ranking
from orchestrator.core.formatting import counted, number

_IN_A_ROW = 3
# A run is behind while this many of its last endings are losses, and for this long after the last loss.
_LEAST_LOSSES = 2
_RECENT_ENDINGS = 10
BEHIND_SECONDS = 600.0
_LONGEST_REASON = 200


def is_finite(entry: Entry) -> bool:
    return not entry.has_broken_weights and (entry.value is None or math.isfinite(entry.value))


def scored(entries: Sequence[Entry]) -> list[Entry]:
    """Returns the entries that are done, one for each step. Where some have steps, those without are left out."""
    done = [entry for entry in entries if entry.state == "done"]
    by_step: dict[int | None, Entry] = {entry.step: entry for entry in reversed(done) if entry.step is not None}
    return [entry for entry in done if by_step.get(entry.step) is entry] or done


def last_good(entries: Sequence[Entry]) -> Entry | None:
    return next(filter(is_finite, reversed(scored(entries))), None)


def _split_tail(entries: Sequence[Entry], is_bad: Callable[[Entry], bool]) -> tuple[Sequence[Entry], Sequence[Entry]]:
    """Returns the entries up to the last one that is not bad, and the bad ones after it."""
    start = len(entries)
    while start > 0 and is_bad(entries[start - 1]):
        start -= 1
    return entries[:start], entries[start:]


def not_finite(entries: Sequence[Entry], metric: str) -> Finding | None:
    before, bad = _split_tail(scored(entries), lambda entry: not is_finite(entry))
    if not bad:
        return None
    subject = "its weights have" if bad[-1].has_broken_weights else f"its {metric} has"
    what = f"{subject} been NaN or infinite since {bad[0].moment}"
    return Finding("not_finite", what, bad[0], bad[-1], last_good(before))


def unchanged(entries: Sequence[Entry]) -> Finding | None:
    done = [entry for entry in scored(entries) if entry.step is not None]
    # Weights that have turned NaN stay the same too, and have an alert of their own.
    if not done or not is_finite(done[-1]):
        return None
    *earlier, same = [list(stretch) for _, stretch in groupby(done, key=lambda entry: entry.weights)]
    # An agent may always save several times between two updates.
    habit = [len(stretch) for stretch in earlier if len(stretch) >= _IN_A_ROW]
    if len(same) < _IN_A_ROW or (len(habit) > 1 and len(same) <= max(habit) + 1):
        return None
    what = f"its weights have not changed since {same[0].moment}"
    return Finding("unchanged", what, same[1], same[-1], same[0])


def worsening(entries: Sequence[Entry], ranking: Ranking, *, is_reward: bool, is_standing: bool) -> Finding | None:
    finite = [entry for entry in scored(entries) if is_finite(entry) and entry.value is not None]
    values = [entry.value or 0.0 for entry in finite]
    fall = find_fall(values, ranking.mode, is_reward=is_reward, is_standing=is_standing)
    if fall is None:
        return None
    first_bad = finite[fall.first_bad]
    what = (
        f"its {ranking.metric} has worsened since {first_bad.moment}: it is {number(values[-1])}, "
        f"and was {number(values[fall.best])} at {finite[fall.best].moment}"
    )
    return Finding("worsening", what, first_bad, finite[-1], finite[fall.first_bad - 1])


def failing(entries: Sequence[Entry]) -> Finding | None:
    ended = [entry for entry in entries if entry.state in ("done", "failed")]
    before, failed = _split_tail(ended, lambda entry: entry.state == "failed")
    if len(failed) < _IN_A_ROW:
        return None
    reason = textwrap.shorten(failed[-1].reason or "", _LONGEST_REASON, placeholder=" …")
    what = f"{len(failed)} evaluations in a row have failed since {failed[0].moment} ({reason})"
    return Finding("failing", what, failed[0], failed[-1], last_good(before))


def behind(entries: Sequence[Entry], now: float) -> Finding | None:
    ended = [entry for entry in entries if entry.is_lost or entry.state in ("done", "failed")]
    recent = sorted(ended, key=lambda entry: entry.ended_at)[-_RECENT_ENDINGS:]
    recent_losses = [entry for entry in recent if entry.is_lost]
    if len(recent_losses) < _LEAST_LOSSES or now >= recent_losses[-1].ended_at + BEHIND_SECONDS:
        return None
    lost = [entry for entry in entries if entry.is_lost]
    what = (
        f"the trainer has deleted {counted(len(lost), 'checkpoint')} before their turn since {lost[0].moment} "
        "(raise `pin_budget` or `workers`, or have the trainer keep more)"
    )
    return Finding("behind", what, lost[0], recent_losses[-1], last_good(entries), recent_losses[0].ended_at)
