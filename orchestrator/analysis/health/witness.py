"""Compares our scores with the validation scores that the trainer logged of the same checkpoints."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from orchestrator.analysis.health.base import Entry, Finding
from orchestrator.analysis.intervals import Sample
from orchestrator.analysis.trainer_curves import Place, TrainerCurve, values_at
from orchestrator.core.formatting import number

LIKELY_CAUSES = (
    "the job's inputs may be scaled or ordered otherwise than the trainer's, its labels numbered otherwise, "
    "or its data different on purpose"
)
# The metrics that mean the same in every trainer, with the trainers' names for them.
_NAMES = {
    "accuracy": ("accuracy", "acc", "top1", "acc1", "top1 acc", "top1 accuracy"),
    "loss": ("loss",),
    "mae": ("mae", "mean absolute error"),
    "mse": ("mse", "mean squared error"),
    "rmse": ("rmse", "root mean squared error"),
    "reward_mean": ("mean reward", "reward mean", "reward"),
}
_VALIDATION_WORDS = {"val", "valid", "validation", "eval", "evaluation", "dev", "test"}
_FILLER_WORDS = {"epoch", "vs", "iterations", "metrics", "sparse", "categorical", "binary"}
# Two samples of the same data differ by more than this many standard errors once in a thousand times.
_STANDARD_ERRORS = 3.3
# Losses have long tails, which a sample's own spread does not show, so they are given this much more room.
_ROOM_FOR_TAILS = 1.3
# No log says how large the trainer's sample is, so it is taken to be no larger than ours, or than this.
_MOST_EXAMPLES = 300
_MOST_EPISODES = 5
# How much single examples differ, as a share of their mean: at least, and where nothing is stored of them.
_LEAST_SPREAD_OF_ERRORS = 1.0
_USUAL_SPREAD_OF_ERRORS = 3.0
_LEAST_SPREAD_OF_REWARDS = 0.2
_IN_A_ROW = 3
_LEAST_IN_A_ROW = 2


class Testimony(NamedTuple):
    """One of our scores, and the closest value that the trainer may have logged of the same checkpoint."""

    metric: str
    ours: float
    theirs: float
    curve: TrainerCurve

    def __str__(self) -> str:
        return (
            f"{self.metric} is {number(self.ours)} here and {number(self.theirs)} "
            f"in the trainer's log ({self.curve.metric} in {self.curve.source})"
        )


def our_name_for(curve: TrainerCurve) -> str | None:
    """Returns our name for a validation curve's metric, or None unless it surely means the same as one of ours."""
    words = curve.words
    if _VALIDATION_WORDS.isdisjoint(words):
        return None
    name = " ".join(word for word in words if word not in _VALIDATION_WORDS | _FILLER_WORDS)
    return next((ours for ours, theirs in _NAMES.items() if name in theirs), None)


def testimonies(
    metric: str, scores: Sequence[float], places: Sequence[Place], curves: Sequence[TrainerCurve]
) -> list[Testimony | None]:
    """Returns what the trainer logged beside each of our scores of one metric. A score of NaN gets None."""
    candidates: list[list[Testimony]] = [[] for _ in scores]
    for curve in curves:
        if our_name_for(curve) != metric:
            continue
        is_percent = metric == "accuracy" and any(point.value > 1 for point in curve.points)
        scale = 100 if is_percent else 1
        for found, ours, values in zip(candidates, scores, values_at(curve, places), strict=True):
            found += [Testimony(metric, ours, value / scale, curve) for value in values if math.isfinite(ours + value)]
    return [min(found, key=lambda each: abs(each.ours - each.theirs), default=None) for found in candidates]


def is_too_far(testimony: Testimony, sample: Sample | None) -> bool:
    """Returns whether two samples of the same data would hardly differ so. `sample` is that of our score, if known."""
    metric, ours, theirs, _ = testimony
    is_reward = metric == "reward_mean"
    most = _MOST_EPISODES if is_reward else _MOST_EXAMPLES
    size = sample.size if sample else most
    allowed = _STANDARD_ERRORS * math.sqrt(1 / size + 1 / min(size, most))
    deviation = math.sqrt(sample.terms @ sample.terms * size) if sample else 0.0
    if is_reward:
        return abs(ours - theirs) > allowed * max(deviation, _LEAST_SPREAD_OF_REWARDS * max(abs(ours), abs(theirs)))
    if metric == "accuracy":
        share = min(max((ours + theirs) / 2, 0.02), 0.98)
        return abs(ours - theirs) > allowed * math.sqrt(share * (1 - share))
    if ours <= 0 or theirs <= 0:
        return False
    # A few examples make most of a loss, so two samples differ by a factor.
    spread = max(deviation / ours, _LEAST_SPREAD_OF_ERRORS) if sample else _USUAL_SPREAD_OF_ERRORS
    return abs(math.log(ours / theirs)) > allowed * spread * _ROOM_FOR_TAILS


def disagrees(
    pairs: Sequence[tuple[Entry, Testimony]], sample_of: Callable[[Entry, Testimony], Sample | None]
) -> Finding | None:
    """Returns a finding if the last few testimonies of one metric are all too far from our scores, on the same side."""
    recent = pairs[-_IN_A_ROW:]
    sides = {testimony.ours > testimony.theirs for _, testimony in recent}
    if len(recent) < _LEAST_IN_A_ROW or len(sides) > 1:
        return None
    if not all(is_too_far(testimony, sample_of(entry, testimony)) for entry, testimony in reversed(recent)):
        return None
    newest, testimony = pairs[-1]
    # The newest's sample stands for the older ones, which spares reading them all.
    sample = sample_of(newest, testimony)
    start = len(pairs) - len(recent)
    while start > 0 and is_too_far(pairs[start - 1][1], sample):
        start -= 1
    first, _ = pairs[start]
    what = f"it has disagreed with the trainer since {first.moment}: at {newest.moment}, {testimony}; {LIKELY_CAUSES}"
    return Finding("disagrees", what, first, newest, pairs[start - 1][0] if start else None)
