"""Lines up a trainer's own curves with a run's checkpoints, as far as that is certain."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import NamedTuple

_KERAS_FORMATS = ("keras", "keras-shards", "hdf5")
# What these formats store is a count of steps. A PyTorch file may store its epoch instead.
_FORMATS_WITH_STEPS = (*_KERAS_FORMATS, "transformers", "torch-folder", "sb3")
# A log and a run count in the same unit only if neither has gone this many times as far as the other.
_SAME_UNIT = 1.5


class LoggedPoint(NamedTuple):
    """One point of a trainer's curve. NaN stays NaN."""

    step: int | None
    epoch: float | None
    value: float


class Place(NamedTuple):
    """Where a checkpoint lies in its run."""

    step: int | None
    # The number in its name, unless the name calls that a step.
    epoch: int | None
    format: str

    @property
    def surely_counts_steps(self) -> bool:
        return self.step != self.epoch and (self.epoch is not None or self.format in _FORMATS_WITH_STEPS)


@dataclass(frozen=True)
class TrainerCurve:
    """The values that a trainer has logged under one name."""

    metric: str
    source: str
    points: list[LoggedPoint]

    @property
    def folder(self) -> str:
        """The name of the folder of an event file, by which TensorBoard tells curves of one name apart."""
        return PurePosixPath(self.source).parent.name if ".tfevents." in self.source else ""

    @property
    def label(self) -> str:
        """Its name, after the folder if that is one of the two in which Keras logs the same names."""
        return f"{self.folder}/{self.metric}" if self.folder in ("train", "validation") else self.metric

    @property
    def words(self) -> list[str]:
        return re.findall(r"[a-z\d]+", f"{self.folder if self.folder == 'val' else ''} {self.label}".lower())

    @property
    def counts_epochs(self) -> bool:
        """Whether it has no steps of its own. Keras gives TensorBoard the epoch in the place of the step."""
        last = self.points[-1]
        is_keras_epoch = self.metric.startswith("epoch_") and last.step == last.epoch
        return last.epoch is not None and (last.step is None or is_keras_epoch)

    def along(self, unit: str) -> list[tuple[float, float]]:
        """Returns the points that have a "step" or an "epoch", as pairs of that and the value."""
        return [(getattr(point, unit), point.value) for point in self.points if getattr(point, unit) is not None]


def _steps_per_epoch(curve: TrainerCurve, places: Sequence[Place]) -> int | None:
    """Returns how many steps an epoch has, where Keras's checkpoints prove it: each lies at its epoch's last step."""
    named = [place for place in places if place.epoch is not None]
    if not named or any(place.format not in _KERAS_FORMATS or not place.epoch or not place.step for place in named):
        return None
    ratios = {divmod(place.step or 0, place.epoch or 1) for place in named}
    (ratio, remainder), *others = ratios
    # The log may be read a moment before the checkpoint of its next epoch is found.
    is_within_the_log = max(place.epoch or 0 for place in named) <= _SAME_UNIT * ((curve.points[-1].epoch or 0) + 2)
    return ratio if not remainder and not others and is_within_the_log else None


def by_step(curve: TrainerCurve, places: Sequence[Place]) -> list[tuple[float, float]]:
    """Returns the curve by step. It is empty for a curve of epochs whose steps are not certain."""
    if not curve.counts_epochs:
        return curve.along("step")
    steps = _steps_per_epoch(curve, places)
    # Keras's logs count epochs from 0, and its checkpoints from 1.
    return [((epoch + 1) * steps, value) for epoch, value in curve.along("epoch")] if steps else []


def _counts_alike(logged: list[float], saved: list[int], *, is_surely_steps: bool) -> bool:
    """Returns whether a log and a run have come about equally far, as they do when they count in the same unit."""
    if not logged or not saved:
        return False
    log_stride = logged[-1] - logged[-2] if len(logged) > 1 else logged[-1]
    run_is_within = max(saved) <= _SAME_UNIT * (max(logged) + abs(log_stride) + 1)
    # A trainer that saves only its best goes on logging long after its last checkpoint.
    return run_is_within and (is_surely_steps or max(logged) <= _SAME_UNIT * (max(saved) + 1))


def values_at(curve: TrainerCurve, places: Sequence[Place]) -> list[list[float]]:
    """Returns, for each place, the logged values that may be of that very checkpoint.

    Trainers count from 0 or from 1, and log before or after they count, so the neighbours are candidates too. Only
    Keras's epochs are matched exactly.
    """
    if curve.counts_epochs and (exact := by_step(curve, places)):
        return [[value for step, value in exact if step == place.step] for place in places]
    steps = [place.step for place in places]
    epochs = [place.epoch for place in places]
    readings = [(curve.along("epoch") or curve.along("step"), epochs, False)]
    if not curve.counts_epochs:
        readings.insert(0, (curve.along("step"), steps, all(place.surely_counts_steps for place in places)))
    # A log with a value for each of the run's epochs counts them by its order, whatever its own steps are.
    if abs(len(curve.points) - max(filter(None, epochs), default=-1)) <= 1:
        readings.append(([(index, point.value) for index, point in enumerate(curve.points, start=1)], epochs, False))
    for points, counts, is_surely_steps in readings:
        saved = [count for count in counts if count is not None]
        if _counts_alike([at for at, _ in points], saved, is_surely_steps=is_surely_steps):
            near = defaultdict(list)
            for at, value in points:
                for count in range(math.ceil(at - 1), math.floor(at + 1) + 1):
                    near[count].append(value)
            return [[] if count is None else near[count] for count in counts]
    return [[] for _ in places]
