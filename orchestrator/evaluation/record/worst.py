"""Keeps pictures of the examples with the highest loss, since a report cannot read the data."""

import numpy as np

from orchestrator.core import limits
from orchestrator.evaluation.data.batch import Batch
from orchestrator.protocol.pictures import as_images, small_png
from orchestrator.runtime.arrays import leaves

_SIDE = 96
_REMEMBERED = 1000


class WorstPictures:
    """Keeps the input images of the examples with the highest loss in one pass."""

    def __init__(self, encoded: dict[tuple[str, int], bytes]) -> None:
        """`encoded` is a cache that outlives the pass, since the same examples are the worst again and again."""
        self._encoded = encoded
        # Each entry has an example's loss, its row in the whole pass, and its input.
        self._worst: list[tuple[float, int, np.ndarray]] = []
        # Which input holds images. It is None if none does, and -1 before the first batch.
        self._input: int | None = -1

    def add(self, batch: Batch, start: int, losses: np.ndarray) -> None:
        """Keeps those of the batch's examples that are among the worst so far. `start` is its first row."""
        inputs = leaves(batch.x)
        if self._input == -1:
            are_images = (isinstance(array, np.ndarray) and as_images(array[:1]) is not None for array in inputs)
            self._input = next((index for index, is_image in enumerate(are_images) if is_image), None)
        if self._input is None:
            return
        least = self._worst[-1][0] if len(self._worst) == limits.PICTURES else -np.inf
        rows = np.flatnonzero(losses > least)
        rows = rows[np.argsort(-losses[rows], kind="stable")[: limits.PICTURES]]
        self._worst += [
            (float(losses[row]), start + int(row), inputs[self._input][row : row + 1].copy()) for row in rows
        ]
        self._worst = sorted(self._worst, key=lambda entry: -entry[0])[: limits.PICTURES]

    def encoded(self, order: np.ndarray, example_set: str) -> dict[int, bytes]:
        """Returns a small PNG for each of the worst examples, by its place in the example set."""
        if len(self._encoded) > _REMEMBERED:
            self._encoded.clear()
        for _, row, pixels in self._worst:
            key = example_set, int(order[row])
            if key in self._encoded:
                continue
            images = as_images(pixels)
            if images is not None and (png := small_png(images[0], _SIDE)):
                self._encoded[key] = png[0]
        places = (int(order[row]) for _, row, _ in self._worst)
        return {place: self._encoded[example_set, place] for place in places if (example_set, place) in self._encoded}
