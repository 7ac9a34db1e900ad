"""Tells a run that has ended from one that has fallen silent, as far as that can be told."""

import math
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median_low
from typing import Any, NamedTuple

from orchestrator.analysis.health.base import Entry, Finding
from orchestrator.analysis.health.scores import last_good
from orchestrator.analysis.history import Save
from orchestrator.analysis.restarts import usual_pause
from orchestrator.core.formatting import duration, timestamp

_PAUSES = 5
_LEAST_SECONDS = 60.0
# A run that may only have finished is not talked about for longer than this.
_DOUBT_SECONDS = 86_400.0
_RECENT_SAVES = 20
# What people call the length of a training among its hyperparameters.
_PLANNED_STEPS = re.compile(r"(^|[./])((max|total|num|num_train|train)_)?(steps|timesteps|iters|iterations)$")
_PLANNED_EPOCHS = re.compile(r"(^|[./])((max|total|n|num|num_train)_)?epochs$")


@dataclass(frozen=True)
class Pace:
    """How a run has been saving, and where it is meant to end."""

    newest: Entry
    last_good: Entry | None
    saved_at: float
    # When its own logs were last written. A trainer that saves only its best is alive for as long as they grow.
    logged_at: float
    # This is infinite for a run with one save.
    pause: float
    step: int | None
    # How many steps lie between its saves.
    stride: int
    planned_step: int | None
    is_told_to_stop: bool
    # Whether it stands where its hyperparameters say that it ends, or None if they do not say.
    is_at_its_set_length: bool | None

    @property
    def silent_from(self) -> float:
        """The time from which the run counts as silent, unless it saves or logs again."""
        return max(self.saved_at, self.logged_at) + max(_LEAST_SECONDS, _PAUSES * self.pause)

    @property
    def has_done_its_plan(self) -> bool:
        """Whether its next save would come after its planned last step."""
        return self.step is not None and self.step + self.stride > (self.planned_step or math.inf)


class Silence(NamedTuple):
    """What a run's silence means at one moment, and when that changes if the run saves nothing."""

    finding: Finding | None = None
    has_ended: bool = False
    changes_at: float = math.inf


def _longest_plan(settings: Mapping[str, Any], pattern: re.Pattern[str]) -> float:
    """Returns the largest number among the hyperparameters of such a name, or 0. The others may be of a warm-up."""
    plans = [value for name, value in settings.items() if pattern.search(name) and type(value) in (int, float)]
    return max([0, *plans])


def _is_at_set_length(settings: Mapping[str, Any], step: int | None, stride: int, epochs: int | None) -> bool | None:
    """Compares a run with the length that its hyperparameters name. One that it has passed must mean something else."""
    planned_steps = _longest_plan(settings, _PLANNED_STEPS)
    planned_epochs = _longest_plan(settings, _PLANNED_EPOCHS)
    steps_left = planned_steps - step if planned_steps and step is not None else -math.inf
    epochs_left = planned_epochs - epochs if planned_epochs and epochs is not None else -math.inf
    if abs(steps_left) < stride or epochs_left == 0:
        return True
    return False if max(steps_left, epochs_left) > 0 else None


def pace_of(
    entries: Sequence[Entry],
    *,
    planned_step: int | None,
    logged_at: float,
    settings: Mapping[str, Any],
    epoch_of: Callable[[str], int | None],
    is_told_to_stop: bool,
) -> Pace:
    """Returns the pace of a run that has at least one checkpoint. `settings` are its hyperparameters."""
    recent = sorted(entries, key=lambda entry: entry.saved_at)[-_RECENT_SAVES:]
    # The files of one step are one save.
    distinct = {entry.evaluation_id if entry.step is None else (entry.step,): entry for entry in recent}
    saves = [
        Save(each.evaluation_id, each.checkpoint, each.step, False, each.saved_at, 0, "") for each in distinct.values()
    ]
    steps = sorted({entry.step for entry in entries if entry.step is not None})[-_RECENT_SAVES:]
    strides = [later - earlier for earlier, later in pairwise(steps)]
    stride = median_low(strides) if strides else 1
    step = steps[-1] if steps else None
    newest = recent[-1].checkpoint
    epochs_done = epoch_of(newest)
    if epochs_done is not None and ("epoch=" in newest or epoch_of(entries[0].checkpoint) == 0):
        epochs_done += 1  # Lightning counts epochs from 0, as do many loops.
    return Pace(
        newest=recent[-1],
        last_good=last_good(entries),
        saved_at=recent[-1].saved_at,
        logged_at=logged_at,
        pause=usual_pause(sorted(saves, key=lambda save: save.modified)),
        step=step,
        stride=stride,
        planned_step=planned_step,
        is_told_to_stop=is_told_to_stop,
        is_at_its_set_length=_is_at_set_length(settings, step, stride, epochs_done),
    )


def usual_last_steps(paces: Sequence[Pace], now: float) -> set[int]:
    """Returns the steps at which a job's runs end: several have stopped there, and no later step has more of them.

    Two runs may well die together, so two are enough only where no other has stopped later.
    """
    stopped = [pace for pace in paces if now - pace.saved_at > min(2 * pace.pause, _LEAST_SECONDS)]
    counts = Counter(pace.step for pace in stopped if pace.step is not None)
    usual = set()
    needed = 2
    for step in sorted(counts, reverse=True):
        if counts[step] >= needed:
            usual.add(step)
        needed = max(needed, counts[step], 3)
    return usual


def judge_silence(pace: Pace, last_steps: set[int], now: float) -> Silence:
    """Returns whether a run is still saving, has ended or is quiet. `last_steps` are where its siblings end."""
    if now < pace.silent_from:
        return Silence(changes_at=pace.silent_from)
    has_no_plan = pace.planned_step is None and pace.is_at_its_set_length is None
    ends_with_siblings = has_no_plan and pace.step in last_steps
    if pace.has_done_its_plan or pace.is_at_its_set_length or pace.is_told_to_stop or ends_with_siblings:
        return Silence(has_ended=True)
    since = f"{timestamp(pace.saved_at)[:19]}Z"
    what = f"it saved every {duration(pace.pause)}, and has saved nothing since {pace.newest.moment} at {since}"
    changes_at = math.inf
    if pace.planned_step is None or pace.step is None:
        what += ", so it may have finished or died"
        changes_at = pace.silent_from + _DOUBT_SECONDS
    else:
        what += f", short of its planned step {pace.planned_step}"
    if now >= changes_at:
        return Silence()
    return Silence(
        Finding("quiet", what, pace.newest, pace.newest, pace.last_good, pace.silent_from), changes_at=changes_at
    )
