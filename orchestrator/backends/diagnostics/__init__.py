"""Looks inside a model after its scores are safe with the daemon. Whatever fails here is only logged."""

import math
import re
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np
from tensorboard.compat.proto.summary_pb2 import Summary

from orchestrator.backends.diagnostics import summaries
from orchestrator.backends.shared.probe import Probe, Unsupported
from orchestrator.core import limits
from orchestrator.core.errors import describe, short_list
from orchestrator.core.formatting import size
from orchestrator.protocol.messages import VariableStats
from orchestrator.runtime.attempt import Attempt
from orchestrator.runtime.dumps import write_dump

# A worker says only once that a diagnostic is not supported. These are the messages that it has logged.
_explained: set[str] = set()


def _norm(array: np.ndarray) -> float:
    return float(np.linalg.norm(np.asarray(array, np.float64).ravel()))


def _count_non_finite(array: np.ndarray) -> int:
    return int(array.size - np.isfinite(array).sum())


class _Diagnostics:
    """Makes the summaries and dumps of one attempt."""

    def __init__(self, attempt: Attempt, probe_of: Callable[[Attempt], Probe]) -> None:
        self._attempt = attempt
        self._job = attempt.request.job
        self._probe_of = probe_of
        self._batches: dict[str, Any] = attempt.fixed_batches or {"default": None}
        self._summaries = {dataset: Summary() for dataset in self._batches}
        self._gradient_norms: dict[str, float] = {}

    @cached_property
    def _probe(self) -> Probe:
        attempt = self._attempt
        if attempt.model is None:
            raise Unsupported("the job restored no model")
        return self._probe_of(attempt)

    @property
    def _first_batch(self) -> Any:
        return next(iter(self._batches.values()))

    def _try(self, what: str, action: Callable[[], None]) -> None:
        """Runs one diagnostic, and logs its failure instead of raising it."""
        try:
            with np.errstate(all="ignore"):
                action()
        except Unsupported as reason:
            message = f"no {what} for this job: {reason}"
            if message not in _explained:
                _explained.add(message)
                self._attempt.log(message)
        except Exception as error:
            self._attempt.log(f"the {what} failed, and the scores stand: {describe(error)}", "warning")

    def run(self) -> None:
        """Runs the diagnostics that the job asks for, and looks for the cause of any score that is not finite."""
        wanted = self._job.summaries
        is_suspect = not all(map(math.isfinite, self._attempt.result.scores.values()))
        if self._job.kind == "graph" and wanted:
            self._try("summaries of the graph's own", lambda: self._probe.add_own_summaries(self._summaries["default"]))
        for name, add in (
            ("images", self._add_images),
            ("activations", self._add_activations),
            ("gradients", self._add_gradients),
        ):
            if name in wanted:
                for dataset in self._batches:
                    self._try(f'"{name}" summaries', partial(add, dataset))
        if {"weights", "gradients"} & set(wanted) or is_suspect:
            self._try('"weights" summaries', self._add_weights)
        if "graph" in wanted:
            self._try('"graph" summary', self._add_graph)
        if self._job.dump:
            self._try("dump", self._write_dump)
        if is_suspect:
            self._try("search for the first value that is not finite", self._find_first_non_finite)
        self._try("saving of summaries", self._save_summaries)

    def _add_images(self, dataset: str) -> None:
        batch = self._batches[dataset]
        if batch is None or not summaries.add_images(self._summaries[dataset], batch.x):
            raise Unsupported("its inputs are not images")

    def _add_activations(self, dataset: str) -> None:
        for name, values in self._probe.activations(self._batches[dataset]).items():
            summaries.add_activation(self._summaries[dataset], name, values)

    def _add_gradients(self, dataset: str) -> None:
        for name, values in self._probe.gradients(self._batches[dataset]).items():
            summaries.add_statistics(self._summaries[dataset], f"gradients/{name}", values)
            self._gradient_norms.setdefault(name, _norm(values))

    def _add_weights(self) -> None:
        """Summarises the trainable variables, records their norms, and warns of any values that are not finite."""
        wanted = self._job.summaries
        for name, values, is_trainable in self._probe.variables():
            if is_trainable and "weights" in wanted:
                for summary in self._summaries.values():
                    summaries.add_statistics(summary, f"weights/{name}", values)
            broken = _count_non_finite(values)
            if broken or (is_trainable and {"weights", "gradients"} & set(wanted)):
                self._attempt.result.variables.append(
                    VariableStats(name, _norm(values), self._gradient_norms.get(name), broken)
                )
            if broken:
                self._attempt.log(f"{name} has {broken} values that are NaN or infinite", "warning")

    def _add_graph(self) -> None:
        content = self._probe.graph_def(self._first_batch).SerializeToString()
        self._attempt.artifact("summaries/graph", ".pb").write_bytes(content)

    def _write_dump(self) -> None:
        """Stores the tensors whose names match the job's `dump`, for the first fixed batch."""

        def is_wanted(name: str) -> bool:
            return any(re.search(pattern, name) for pattern in self._job.dump)

        tensors = self._probe.record(self._first_batch, is_wanted)
        if not tensors:
            raise Unsupported("`dump` matches no node or layer that ran; `orchestrator graph` shows their names")
        if left_out := write_dump(self._attempt.artifact("dump", ".npz"), tensors):
            self._attempt.log(
                f"a dump holds {size(limits.DUMP_BYTES)} at most, so it lacks {short_list(left_out)}", "warning"
            )

    def _find_first_non_finite(self) -> None:
        """Stores and logs where in the model a NaN or an infinity first appears."""
        batch = self._attempt.suspect_batch or self._first_batch
        if culprit := self._probe.first_non_finite(batch):
            name, values = culprit
            finding = (
                f"{name} is the first whose output is not finite: "
                f"{int(np.isnan(values).sum())} NaN and {int(np.isinf(values).sum())} infinite of {values.size} values"
            )
        else:
            finding = (
                "every output in the model is finite, so the metric or the loss itself is not defined on this data"
            )
        self._attempt.artifact("first_non_finite", ".txt").write_text(finding + "\n", encoding="utf-8")
        self._attempt.log(finding, "warning")

    def _save_summaries(self) -> None:
        for dataset, summary in self._summaries.items():
            if summary.value:
                self._attempt.artifact(f"summaries/of/{dataset}", ".pb").write_bytes(summary.SerializeToString())


def diagnose(attempt: Attempt, probe_of: Callable[[Attempt], Probe]) -> None:
    """Adds the summaries and dumps that the job asks for."""
    _Diagnostics(attempt, probe_of).run()
