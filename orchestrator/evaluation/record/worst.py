"""Pictures of the examples with the highest loss, since a report cannot read the data."""

import numpy as np

from orchestrator.core import limits
from orchestrator.evaluation.data.batch import Batch
from orchestrator.protocol.pictures import as_images, small_png
from orchestrator.runtime.arrays import leaves

_SIDE = 96
_REMEMBERED = 1000


class WorstPictures:
    def __init__(self, encoded: dict[tuple[str, int], bytes]) -> None:
        """`encoded` outlives it: the same examples are the worst again and again."""
        self._encoded = encoded
        # Each one's loss, its row in the whole pass, and its input.
        self._worst: list[tuple[float, int, np.ndarray]] = []
        self._input: int | None = -1

    def add(self, batch: Batch, start: int, losses: np.ndarray) -> None:
        inputs = leaves(batch.x)
        if self._input == -1:
            are_images = (isinstance(each, np.ndarray) and as_images(each[:1]) is not None for each in inputs)
            self._input = next((index for index, is_image in enumerate(are_images) if is_image), None)
        if self._input is None:
            return
        least = self._worst[-1][0] if len(self._worst) == limits.PICTURES else -np.inf
        rows = np.flatnonzero(losses > least)
        rows = rows[np.argsort(-losses[rows], kind="stable")[: limits.PICTURES]]
        self._worst += [
            (float(losses[row]), start + int(row), inputs[self._input][row : row + 1].copy()) for row in rows
        ]
        self._worst = sorted(self._worst, key=lambda each: -each[0])[: limits.PICTURES]

    def encoded(self, order: np.ndarray, example_set: str) -> dict[int, bytes]:
        if len(self._encoded) > _REMEMBERED:
            self._encoded.clear()
        for _, row, pixels in self._worst:
            key = example_set, int(order[row])
            if (
                key not in self._encoded
                and (image := as_images(pixels)) is not None
                and (png := small_png(image[0], _SIDE))
            ):
                self._encoded[key] = png[0]
        places = (int(order[row]) for _, row, _ in self._worst)
        return {place: self._encoded[example_set, place] for place in places if (example_set, place) in self._encoded}
