"""Compares how one episode went among others with how it goes alone."""

from typing import Any

import numpy as np

from orchestrator.runtime.arrays import leaves

STEPS_TO_COMPARE = 1000
_VALUES_OF_A_STEP = 256
# These are shares of the values' size.
_PLAIN_DIFFERENCE = 1e-2
_ROUNDING = 1e-5


class Trail:
    """The rewards and a part of the observations of an episode's first steps."""

    def __init__(self) -> None:
        self.steps: list[np.ndarray] = []

    def add(self, observation: Any, reward: float) -> None:
        """Records one step, with evenly spaced values of each numeric part of the observation."""
        if len(self.steps) == STEPS_TO_COMPARE:
            return
        arrays = (np.asarray(part).ravel() for part in leaves(observation))
        parts = [array[:: 1 + array.size // _VALUES_OF_A_STEP] for array in arrays if array.dtype.kind in "biuf"]
        self.steps.append(np.nan_to_num(np.concatenate([[reward], *parts], dtype=float)))

    def follows(self, other: "Trail") -> bool:
        """Returns whether they are the same, or drift apart slowly, as rounding makes them do in a chaotic world."""
        first_gap = gap = 0.0
        for ours, theirs in zip(self.steps, other.steps, strict=False):
            if ours.shape != theirs.shape:
                return False
            earlier_gap = gap
            gap = float((abs(ours - theirs) / (1 + abs(theirs))).max())
            first_gap = first_gap or gap
            if first_gap > _ROUNDING:
                return False
            if gap > _PLAIN_DIFFERENCE:
                return earlier_gap > _ROUNDING
        return len(self.steps) == len(other.steps) or gap > _ROUNDING
