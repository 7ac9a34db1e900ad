"""One evaluation as a worker sees it: the request, the result so far, and the way back to the daemon."""

import math
import random
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from orchestrator.core import limits
from orchestrator.core.formatting import storable, timestamp
from orchestrator.core.paths import path_part
from orchestrator.protocol.messages import LogLine, Phase, Progress, Request, Result, Usage
from orchestrator.runtime.meter import Meter

_PROGRESS_SECONDS = 0.1
_ARTIFACTS_LISTED = 10_000


def seed_everything(seed: int) -> None:
    """Seeds Python's and NumPy's generators.

    TensorFlow is left to the models, since seeding it throws away its compiled functions.
    """
    random.seed(seed)
    np.random.seed(seed % 2**32)


class Attempt:
    """One evaluation in a worker. It gathers the result, and sends the daemon its logs, phases and progress."""

    def __init__(self, request: Request, send: Callable[[object], None]) -> None:
        self.request = request
        self._send = send
        self.result = Result()
        self.meter = Meter(lambda name: send(Phase(name)))
        self.phase = self.meter.phase
        # For diagnostics: the restored model, each dataset's fixed batch, and a batch whose output was not finite.
        self.model: Any = None
        self.fixed_batches: dict[str, Any] = {}
        self.suspect_batch: Any = None
        # This sets a batch's labels beside the first scored output for it, as the metrics see them.
        self.view_of: Callable[[Any, np.ndarray], Any] | None = None
        self.resources = ExitStack()
        self._progress_at = -math.inf

    @property
    def wants_diagnostics(self) -> bool:
        """Returns whether diagnostics follow, because the job asks for some or because a score is not finite."""
        job = self.request.job
        has_own_summaries = job.kind == "graph" and bool(job.summaries)
        is_suspect = self.model is not None and not all(map(math.isfinite, self.result.scores.values()))
        return bool(set(job.summaries) - {"metrics"} or job.dump or has_own_summaries or is_suspect)

    def log(self, message: object, level: str = "info") -> None:
        self._send(LogLine(timestamp(), level, storable(str(message)[: limits.LOG_LINE_CHARACTERS])))

    def progress(self, done: float, total: float | None) -> None:
        """Tells the daemon how far the evaluation has come, unless it has just been told."""
        now = time.monotonic()
        if now - self._progress_at >= _PROGRESS_SECONDS:
            self._progress_at = now
            self._send(Progress(float(done), None if total is None else float(total)))

    def artifact(self, name: str, suffix: str = "") -> Path:
        """Adds an artifact to the result, and returns the path to write it to."""
        relative = "/".join(path_part(part or "_") for part in name.split("/")) + suffix
        self.result.artifacts[name] = relative
        path = self.request.artifacts / relative
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def list_artifacts(self) -> None:
        """Adds the files that the job wrote by itself to the result's artifacts, named by their paths."""
        named = set(self.result.artifacts.values())
        for path in sorted(self.request.artifacts.rglob("*"))[:_ARTIFACTS_LISTED]:
            relative = str(path.relative_to(self.request.artifacts))
            if relative not in named and path.is_file():
                self.result.artifacts[relative] = relative

    def usage(self) -> Usage:
        return self.meter.usage()

    def close(self) -> None:
        self.resources.close()
