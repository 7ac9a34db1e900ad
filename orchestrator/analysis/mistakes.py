"""Finds which examples a checkpoint gets wrong, which may be mislabelled, and what changed between two."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from orchestrator.analysis.examples import Examples
from orchestrator.analysis.slices import rows_by_slice

# The odds against a suspect's label are higher than the odds for this share of the labels that are always met.
_LEAST_SURE_SHARE = 1 / 3
_ROUNDING = 1e-7
_TUKEYS_FENCE = 1.5


def badness(examples: Examples) -> np.ndarray | None:
    """Returns each example's loss, or else 1 where it is wrong and 0 where it is right, or None if neither is known.

    An example that does not count, or whose loss is NaN, gets a value below all others.
    """
    is_right = examples.is_right
    is_wrong = None if is_right is None else ~is_right
    values = examples.answers.get("badness", examples.answers.get("loss", is_wrong))
    if values is None:
        return None
    return np.where(examples.counts, np.nan_to_num(values.astype(float), nan=-np.inf), -np.inf)


def worst_first(values: np.ndarray, most: int | None = None) -> np.ndarray:
    """Returns the rows with the highest values, the highest first, and without those at -inf."""
    rows = np.argsort(-values, kind="stable")[:most]
    return rows[values[rows] > -np.inf]


def suspects(examples: Examples, late: list[Examples]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rows of the examples whose labels may be wrong, and their mean losses in `late`, highest first.

    All of `late` get them wrong, and are about as sure against their labels as they are for those that they get right.
    A model is less sure of an example that is merely hard. An example with many positions has only means of both, so
    it stands out by a loss far above those of the other errors.
    """
    is_wrong = examples.counts.copy()
    is_right = examples.counts.copy()
    losses = []
    confidences = []
    for other in late:
        rows = other.aligned_with(examples)
        right = other.is_right
        loss = badness(other)
        if rows is not None and right is not None and loss is not None and "confidence" in other.answers:
            is_wrong &= ~right[rows]
            is_right &= right[rows]
            losses.append(loss[rows])
            confidences.append(other.answers["confidence"][rows])
    if not losses or not is_wrong.any():
        return np.zeros(0, int), np.zeros(0)
    mean_loss = np.mean(losses, 0)
    if examples.has_one_class_each and is_right.any():
        confidence = np.clip(np.mean(confidences, 0, dtype=float), _ROUNDING, 1 - _ROUNDING)
        odds_for_label = np.log(confidence / (1 - confidence))[is_right]
        odds_against_label = np.log(confidence) + mean_loss
        stands_out = odds_against_label >= np.quantile(odds_for_label, _LEAST_SURE_SHARE)
    else:
        lower, upper = np.quantile(mean_loss[is_wrong], [0.25, 0.75])
        stands_out = mean_loss > upper + _TUKEYS_FENCE * (upper - lower)
    worst = worst_first(np.where(is_wrong & stands_out, mean_loss, -np.inf))
    return worst, mean_loss[worst]


@dataclass(frozen=True)
class Flips:
    """How many examples of a class or a slice A has right and B had wrong (`fixed`), and the reverse (`broken`)."""

    name: Any
    examples: int
    fixed: int
    broken: int


@dataclass(frozen=True)
class Changes:
    """The examples on which an evaluation A differs from an evaluation B."""

    # These two are rows of A, with the largest changes first.
    fixed: np.ndarray
    broken: np.ndarray
    # These are written answers that have come nearer to their references or left them, and are wrong in both.
    changed: np.ndarray
    by_class: list[Flips]
    by_slice: list[Flips]


def _rows_by_class(examples: Examples) -> dict[Any, np.ndarray]:
    """Returns the rows of each class, or no classes unless each example has just one."""
    if examples.label is None or not examples.has_one_class_each:
        return {}
    classes = examples.named(examples.label)
    return {name: np.flatnonzero(classes == name) for name in np.unique(classes).tolist()}


def _rows_by_slices(examples: Examples, columns: list[str]) -> dict[str, np.ndarray]:
    """Returns the rows of each slice of those of the columns that are stored."""
    rows: dict[str, np.ndarray] = {}
    for column in columns:
        values = examples.column(column)
        if values is not None:
            rows |= rows_by_slice(column, values)
    return rows


def changes(a: Examples, b: Examples, columns: list[str]) -> Changes | None:
    """Returns what `a` has fixed and broken compared with `b`, or None if they cannot be compared.

    Where nothing is simply right or wrong, a lower loss counts as fixed.
    """
    rows = b.aligned_with(a)
    badness_in_a = badness(a)
    badness_in_b = badness(b)
    if rows is None or badness_in_a is None or badness_in_b is None:
        return None
    with np.errstate(invalid="ignore"):
        gain = np.where(a.counts, badness_in_b[rows] - badness_in_a, 0)
    if "badness" in a.answers:
        # An example that lacks the number in either evaluation has not changed.
        gain[np.isneginf(badness_in_a) | np.isneginf(badness_in_b[rows])] = 0
    if a.is_right is not None and b.is_right is not None:
        is_fixed = a.is_right & ~b.is_right[rows] & a.counts
        is_broken = ~a.is_right & b.is_right[rows] & a.counts
    else:
        is_fixed = gain > 0
        is_broken = gain < 0

    def count_flips(parts: dict[Any, np.ndarray]) -> list[Flips]:
        """Returns the flips in each part, starting with the part that has lost most."""
        flips = [
            Flips(name, int(a.counts[part].sum()), int(is_fixed[part].sum()), int(is_broken[part].sum()))
            for name, part in parts.items()
        ]
        return sorted(flips, key=lambda flip: (flip.fixed - flip.broken, -flip.broken))

    by_class = _rows_by_class(a)
    by_slice = _rows_by_slices(a, columns)
    fixed = worst_first(np.where(is_fixed, np.abs(gain), -np.inf))
    broken = worst_first(np.where(is_broken, np.abs(gain), -np.inf))
    is_changed = a.are_written & (gain != 0) & ~is_fixed & ~is_broken
    changed = worst_first(np.where(is_changed, np.abs(gain), -np.inf))
    return Changes(fixed, broken, changed, count_flips(by_class), count_flips(by_slice))
