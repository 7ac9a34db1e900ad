"""A toy format with its own back end: the step and the matrix of a linear model, as text."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from orchestrator.backends.interface import Backend
from orchestrator.backends.model import Model, Output, Prediction
from orchestrator.backends.shared.inputs import Port, fit
from orchestrator.checkpoints.candidate import FILE
from orchestrator.checkpoints.formats.base import Format, Incomplete, Metadata

MAGIC = b"LINEAR"


class Linear(Format):
    name, backend = "linear", __name__

    def examine(self, directory, candidate):
        path = directory / candidate.name
        if candidate.grouping != FILE or path.read_bytes(len(MAGIC)) != MAGIC:
            return None
        try:
            return Metadata(self, json.loads(path.read_bytes().removeprefix(MAGIC))["step"])
        except ValueError:
            raise Incomplete("it is cut short") from None


class LinearModel(Model):
    def __init__(self, matrix: np.ndarray) -> None:
        super().__init__([Port("x", (None, len(matrix)), "float64")], [Output(("y",))])
        self._matrix = matrix

    def stage(self, x: Any) -> list[Any]:
        return [fit(x, self.inputs[0])]

    def run(self, staged: list[Any]) -> Prediction:
        return Prediction({"": staged[0] @ self._matrix})


class NumPy(Backend):
    def loader(self, job, base):
        return self

    def load(self, checkpoint, sample, seed, log):
        return LinearModel(np.array(json.loads(Path(checkpoint.path).read_bytes().removeprefix(MAGIC))["matrix"]))


BACKEND = NumPy()
