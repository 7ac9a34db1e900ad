"""A worker's evaluator inside the test's own process, which spares each case the start of a daemon."""

import tempfile
from pathlib import Path
from textwrap import dedent

import numpy as np

from orchestrator.backends.diagnostics import diagnose
from orchestrator.backends.registry import load_backend
from orchestrator.checkpoints.copies.copying import snapshot
from orchestrator.checkpoints.formats import DEFAULT_BACKEND
from orchestrator.config.loading import parse_job
from orchestrator.config.versions import Version
from orchestrator.core.formatting import metric_label
from orchestrator.evaluation.kinds import create_evaluator
from orchestrator.protocol.messages import LogLine, Request
from orchestrator.protocol.task import Settled
from orchestrator.runtime.attempt import Attempt


class Scorer:
    """Warm: it keeps its evaluator from call to call. Keys that hold arrays or source are written to files."""

    def __init__(self, folder, *, arrays=None, source=None, backend=DEFAULT_BACKEND, **keys):
        if arrays:
            np.savez(folder / "data.npz", **arrays)
            keys["data"] = "data.npz"
        if source:
            (folder / "own.py").write_text(
                "import keras, numpy as np, tensorflow as tf\nv1 = tf.compat.v1\n" + dedent(source)
            )
        self._folder, self._job = folder, parse_job({"watch": ".", **keys}, "test")
        self._evaluator, self.settled = create_evaluator(self._job, folder, backend), Settled()
        self.logs, self._backend = [], load_backend(backend)

    def __call__(self, path, seed=0, trial=False):
        self.artifacts = Path(tempfile.mkdtemp(dir=self._folder))
        with snapshot(self._folder / path, parent=self._folder) as (checkpoint, _, _):
            request = Request(
                1,
                "job",
                self._job,
                Version("", ()),
                self._folder,
                "run",
                checkpoint,
                1,
                seed,
                self.artifacts,
                self._folder,
                self.settled,
                trial=trial,
            )
            attempt = Attempt(
                request, lambda message: isinstance(message, LogLine) and self.logs.append(message.message)
            )
            with attempt.resources:
                self._evaluator(attempt)
                if attempt.wants_diagnostics:
                    diagnose(attempt, self._backend.probe)
        self.result, self.settled = attempt.result, attempt.result.settled or self.settled
        return {metric_label(*name): value for name, value in attempt.result.scores.items()}

    def artifact(self, name):
        return self.artifacts / self.result.artifacts[name]

    def outputs(self, path):
        self(path)
        return np.load(self.artifact("predictions"))
