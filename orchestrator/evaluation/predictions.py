"""Writes outputs to an `.npy` file as they come."""

import time

import numpy as np

from orchestrator.core.errors import EvaluationError
from orchestrator.core.formatting import duration
from orchestrator.runtime.attempt import Attempt

_LOG_SECONDS = 10.0


class PredictionWriter:
    """Streams one output's predictions into an artifact, and logs the progress from time to time."""

    def __init__(self, attempt: Attempt, name: str) -> None:
        self._attempt = attempt
        self._name = name
        self._file = attempt.resources.enter_context(attempt.artifact(name, ".npy").open("wb"))
        # An array of no rows with the outputs' type and shape, once there has been a batch.
        self._template: np.ndarray | None = None
        self._texts: list[np.ndarray] = []
        self._count = 0
        self._began = self._logged_at = time.monotonic()

    def _write_header(self, like: np.ndarray) -> None:
        """Writes the header for the rows so far. NumPy pads it, so it can be written again in place."""
        header = {"descr": np.lib.format.dtype_to_descr(like.dtype), "fortran_order": False}
        np.lib.format.write_array_header_1_0(self._file, header | {"shape": (self._count, *like.shape[1:])})

    def add(self, outputs: np.ndarray) -> None:
        """Appends a batch. Raises EvaluationError if its rows differ in shape from the earlier ones."""
        began = time.monotonic()
        if self._template is not None and outputs.shape[1:] != self._template.shape[1:]:
            raise EvaluationError(
                f"predictions of shapes {self._template.shape[1:]} and {outputs.shape[1:]} do not fit one array; "
                "pad the batches alike"
            )
        if outputs.dtype.kind in "OSU":
            # Text has no width until its longest line is known.
            self._texts.append(outputs.astype(bytes) if outputs.dtype == object else outputs)
        else:
            if self._template is None:
                self._write_header(outputs)
            self._file.write(np.ascontiguousarray(outputs).data)
        self._template = outputs[:0]
        self._count += len(outputs)
        self._attempt.meter.move(time.monotonic() - began, "save")
        if began - self._logged_at >= _LOG_SECONDS:
            self._log()

    def _log(self) -> None:
        self._logged_at = time.monotonic()
        memory = self._attempt.meter.measure_memory()
        self._attempt.log(
            f"{self._name}: {self._count} rows in {duration(self._logged_at - self._began)}, memory {memory:.0f} MB"
        )

    def finish(self) -> None:
        """Writes the texts that were held back, or the final header, and closes the file."""
        self._file.seek(0)
        if self._texts:
            np.save(self._file, np.concatenate(self._texts), allow_pickle=False)
        elif self._template is not None:
            self._write_header(self._template)
        self._file.close()
        self._log()
