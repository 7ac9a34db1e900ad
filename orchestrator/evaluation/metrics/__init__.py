"""Streaming metrics. A job's are looked up once, and each pass over a dataset gets new ones."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from orchestrator.config import metric_names
from orchestrator.config.jobs import DatasetJob
from orchestrator.config.metric_names import MetricEntry
from orchestrator.core.usercode import is_reference, load_callable
from orchestrator.evaluation.metrics import (
    classification,
    confusion,
    functions,
    keras_classes,
    ranking,
    regression,
    text,
)
from orchestrator.evaluation.metrics.base import Metric


class MetricSet:
    """A job's metrics, each looked up as a user's function, a built-in metric or a Keras class."""

    def __init__(self, job: DatasetJob, base: Path) -> None:
        built_in = classification.METRICS | confusion.METRICS | ranking.METRICS | regression.METRICS
        built_in |= text.metrics_for(job, base)
        self._makers: list[tuple[MetricEntry, Callable[[], Metric]]] = []
        # The outputs that some metric takes for a classifier's.
        self.classifying: set[str] = set()
        for entry in job.metric_entries:
            maker: Callable[[], Metric]
            if is_reference(entry.name):
                function = load_callable(entry.name, base)
                maker = partial(functions.WholeSet, entry, function)
                classifies = functions.wants_probabilities(function)
            elif entry.name in built_in:
                maker = partial(built_in[entry.name], **entry.arguments)
                classifies = entry.name in metric_names.CLASSIFICATION
            else:
                maker = keras_classes.maker(entry, job.for_output("threshold", entry.output))
                classifies = keras_classes.is_for_classes(entry.name)
            self._makers.append((entry, maker))
            if classifies:
                self.classifying.add(entry.output)

    def start(self) -> list[tuple[MetricEntry, Metric]]:
        """Returns a new metric for each of the job's entries, ready for one pass over a dataset."""
        return [(entry, make()) for entry, make in self._makers]
