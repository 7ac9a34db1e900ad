"""Works out which of a run's checkpoints lie on its current line of training.

A trainer that resumes from an earlier checkpoint, or starts again in the same folder, abandons what it had written
from that step on. Files that are copied in out of order go back in steps too, so it takes more than that to tell.
"""

import math
import re
from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from statistics import median

# Saves that lie this far apart in time come from a trainer, and not from a copy.
_TRAINING_SECONDS = 30.0
# Gaps that differ by less than this factor count as alike.
_ALIKE = 1.5
_MOST_STEPS_BACK = 50
_MOST_FILES_IN_A_SAVE = 8
_NUMBER = re.compile(r"[0-9a-f]{6,}|-?\d+(\.\d+)?(e[-+]?\d+)?|nan|inf")


def series_of(name: str) -> str:
    """Returns the name with `#` for each number, which is what the names that one callback writes have in common."""
    return _NUMBER.sub("#", name)


@dataclass(frozen=True, eq=False)
class Save:
    """One checkpoint that a trainer has written."""

    id: int
    name: str
    step: int | None
    has_stored_step: bool
    modified: float
    scan: int
    # This digest is equal for the same weights.
    content: str
    is_whole: bool = True
    is_present: bool = True
    # When the same bytes were last written under its name, or touched.
    rewritten: float | None = None

    @cached_property
    def series(self) -> str:
        return series_of(self.name)

    @property
    def at(self) -> int:
        """The step, for a save that is known to have one."""
        assert self.step is not None
        return self.step


@dataclass(frozen=True)
class History:
    """A run's saves, split into its current line of training and those that the trainer has abandoned."""

    # The newest comes last.
    line: list[Save]
    abandoned: list[Save]
    # What would be left of the line if every step back had been a rollback. It is None if there was no step back.
    shortest_line: list[Save] | None


def _times_of_writing(saves: Iterable[Save]) -> dict[Save, float]:
    """Returns when each save was written, the earliest first.

    What replaced a file came after it, whatever its modification time says.
    """
    last_by_name: dict[str, float] = {}
    times = {}
    for save in sorted(saves, key=lambda save: save.scan):
        earliest = math.nextafter(last_by_name.get(save.name, -math.inf), math.inf)
        written = max(save.modified, earliest)
        times[save] = written
        last_by_name[save.name] = written
    return dict(sorted(times.items(), key=lambda item: (item[1], item[0].step or 0)))


def _without_late_aliases(saves: Iterable[Save]) -> list[Save]:
    """Leaves out the copies of earlier checkpoints under other names, such as `best`, which are no steps back."""
    first_series: dict[str, str] = {}
    kept: list[Save] = []
    for save in saves:
        is_alias = first_series.setdefault(save.content, save.series) != save.series
        if not (is_alias and save.at < kept[-1].at):
            kept.append(save)
    return kept


def _rising_stretches(saves: Sequence[Save]) -> list[list[Save]]:
    """Splits the saves wherever the step does not rise."""
    stretches = [[saves[0]]]
    for earlier, save in pairwise(saves):
        if save.at <= earlier.at:
            stretches.append([])
        stretches[-1].append(save)
    return stretches


def _step(save: Save) -> int:
    return save.at


def _gaps(values: Iterable[float]) -> list[float]:
    return [later - earlier for earlier, later in pairwise(values)]


def _is_evenly_spaced(saves: Iterable[Save]) -> bool:
    return len(set(_gaps(sorted({save.at for save in saves})))) <= 1


def _falls_between_regular_steps(line: list[Save], stretch: list[Save]) -> bool:
    """Returns whether a save of the stretch lies within one of the line's regular gaps.

    A file that comes late fills a hole. Where there is no hole, the step is a new line's.
    """
    steps = [save.at for save in line]
    gaps = _gaps(steps)
    if len(gaps) < 3 or _is_evenly_spaced(line + stretch):
        return False
    usual = median(gaps)
    is_usual = [usual / _ALIKE < gap < usual * _ALIKE for gap in gaps]
    is_regular = sum(is_usual) >= 0.75 * len(gaps)
    gaps_entered = [bisect_left(steps, save.at) - 1 for save in stretch if steps[0] < save.at < steps[-1]]
    return is_regular and any(is_usual[index] for index in gaps_entered)


def _has_the_pace_of_training(saves: list[Save]) -> bool:
    return len(saves) > 1 and median(_gaps(save.modified for save in saves)) >= _TRAINING_SECONDS


def _old_line_goes_on(line: list[Save], stretch: list[Save]) -> bool:
    """Returns whether the stretch leaps over the rest of the line, to where the line's next save was due."""
    behind = [save for save in stretch if save.at < line[-1].at]
    if len(behind) == len(stretch) or not behind:
        return False
    leap = stretch[len(behind)].at - behind[-1].at
    usual_gap = median(_gaps(save.at for save in line) or [0])
    return leap > _ALIKE * usual_gap


def _looks_like_training(line: list[Save], stretch: list[Save]) -> bool:
    """Returns whether a stretch that goes back in steps comes from a trainer, and not from files being copied in."""
    came_by_name = all(earlier.name < later.name for earlier, later in pairwise(line + stretch))
    if came_by_name or _old_line_goes_on(line, stretch):
        return False
    is_paced = _has_the_pace_of_training(line) and _has_the_pace_of_training(stretch)
    return is_paced or _falls_between_regular_steps(line, stretch)


@dataclass(frozen=True)
class _Rollback:
    """A trainer's return to an earlier step."""

    # The new line's first save, and the saves of its series that it left behind.
    to: Save
    left: list[Save]


def _rollbacks_in(series: list[Save]) -> list[_Rollback]:
    """Returns the rollbacks that the saves of one series show, given in the order of writing."""
    line, *stretches = _rising_stretches(series)
    # A trainer goes back now and then, and a copy all the time.
    steps_back = len(stretches)
    has_short_stretches = steps_back > 1 and len(series) < 3 * (steps_back + 1)
    is_shuffled = steps_back > _MOST_STEPS_BACK or has_short_stretches
    rollbacks = []
    steps = {save.at for save in line}
    step_by_name = {save.name: save.at for save in line}
    for stretch in stretches:
        cut = bisect_left(line, stretch[0].at, key=_step)
        is_rewritten = any(save.at in steps or step_by_name.get(save.name, -1) >= save.at for save in stretch)
        if cut < len(line) and (is_rewritten or (not is_shuffled and _looks_like_training(line, stretch))):
            rollbacks.append(_Rollback(stretch[0], line[cut:]))
            steps.difference_update(map(_step, line[cut:]))
            del line[cut:]
        for save in stretch:
            insort(line, save, key=_step)
            steps.add(save.at)
            step_by_name[save.name] = save.at
    return rollbacks


def _left_in_other_series(
    rollback: _Rollback, times: dict[Save, float], in_time: list[Save], moments: list[float]
) -> Iterator[Save]:
    """Yields the saves of other series, and the incomplete ones, that were written along with what a rollback left.

    `in_time` and `moments` are the keys and the values of `times`.
    """
    start = min(times[save] for save in rollback.left)
    end = max(times[save] for save in rollback.left)
    # The other files of one save are written just before it or just after.
    first = max(0, bisect_left(moments, start) - _MOST_FILES_IN_A_SAVE)
    last = bisect_right(moments, (end + times[rollback.to]) / 2)
    for save in in_time[first:last]:
        is_comparable = save.has_stored_step and rollback.to.has_stored_step
        was_left = save.at >= rollback.to.at if is_comparable else start <= times[save]
        if was_left and (save.series != rollback.to.series or not save.is_whole):
            yield save


def _abandoned(times: dict[Save, float], steps_taken: list[Save]) -> set[Save]:
    """Returns the saves that rollbacks have left behind.

    Each series shows its own rollbacks. Those also take along what other series wrote meanwhile.
    """
    by_series = defaultdict(list)
    for save in steps_taken:
        by_series[save.series].append(save)
    left: set[Save] = set()
    in_time = list(times)
    moments = list(times.values())
    for series in by_series.values():
        for rollback in _rollbacks_in(series):
            left.update(rollback.left)
            # A file that is overwritten at one step says nothing of the numbered ones beside it.
            is_overwritten = all(save.at == rollback.to.at for save in rollback.left)
            if is_overwritten and len(times) > 2 * len(series):
                continue
            left.update(_left_in_other_series(rollback, times, in_time, moments))
    # The same weights share their fate, and a name with a step knows it best.
    stepped = {save.content for save in steps_taken}
    alive = {save.content for save in steps_taken if save not in left}
    abandoned = set()
    for save in times:
        is_abandoned = save.content not in alive if save.content in stepped else save in left
        if is_abandoned:
            abandoned.add(save)
    return abandoned


def _in_order(line: list[Save], *, by_step: bool) -> list[Save]:
    """Sorts the line from the oldest to the newest: by step, or else by scan and then by step.

    A save without a step comes just before its own weights under a step, or else after the saves of earlier scans.
    """

    def order(save: Save) -> tuple[int, int, bool, int, float]:
        leading = 0 if by_step else save.scan
        is_numbered = "#" in save.series
        return leading, save.at, is_numbered, save.scan, save.modified

    stepped = sorted((save for save in line if save.step is not None), key=order)
    places: dict[Save, float] = {save: place for place, save in enumerate(stepped)}
    by_content = {save.content: place for save, place in places.items()}
    last_place = -1.0
    for save in sorted(line, key=lambda save: (save.scan, save.step is not None, save.modified)):
        if save.step is not None:
            last_place = max(last_place, places[save])
        elif save.content in by_content:
            places[save] = by_content[save.content] - 0.25
        else:
            places[save] = last_place + 0.5
    return sorted(places, key=places.__getitem__)


def _after_every_step_back(line: list[Save], steps_taken: list[Save]) -> list[Save]:
    """Returns what would be left of the line if every step back had been a rollback."""
    left: list[Save] = []
    for save in steps_taken:
        goes_back = bool(left) and left[-1].at > save.at
        while goes_back and left and left[-1].at >= save.at:
            left.pop()
        left.append(save)
    contents = {save.content for save in left}
    return [save for save in line if save.step is None or save.content in contents]


def _ahead_of_a_rerun(steps_taken: list[Save]) -> list[Save]:
    """Returns the saves that a seeded trainer, which has started again and writes the same bytes, has yet to reach."""
    again = max(steps_taken, key=lambda save: save.rewritten or -math.inf, default=None)
    if again is None or again.rewritten is None:
        return []
    moment = again.rewritten
    ahead = [save for save in steps_taken if save.at > again.at and save.modified < moment]
    since = [save.at for save in steps_taken if save.modified > moment]
    old_line_goes_on = bool(ahead and since) and min(since) > max(map(_step, ahead))
    return [] if old_line_goes_on else ahead


def trace(saves: Iterable[Save]) -> History:
    """Returns the history of a run from all its saves, given in any order."""
    times = _times_of_writing(saves)
    steps_taken = _without_late_aliases(save for save in times if save.step is not None and save.is_whole)
    abandoned = _abandoned(times, steps_taken)
    steps_taken = [save for save in steps_taken if save not in abandoned]
    ahead = _ahead_of_a_rerun(steps_taken)
    contents_ahead = {save.content for save in ahead}
    # While they are still there, it may be no more than `touch`.
    if not any(save.is_present for save in ahead):
        abandoned.update(save for save in times if save.content in contents_ahead)
        steps_taken = [save for save in steps_taken if save.content not in contents_ahead]
        ahead = []
    goes_back = any(later.at < earlier.at for earlier, later in pairwise(steps_taken))
    # A step back that nothing explains may be a new line after all, so what came last is the newest.
    has_each_step_once = len({save.at for save in steps_taken}) == len({save.content for save in steps_taken})
    by_step = not goes_back or (has_each_step_once and _is_evenly_spaced(steps_taken))
    line = _in_order([save for save in times if save not in abandoned], by_step=by_step)
    surely_taken = [save for save in steps_taken if save.content not in contents_ahead]
    shortest = _after_every_step_back(line, surely_taken) if goes_back or ahead else None
    return History(line, [save for save in times if save in abandoned], shortest)
