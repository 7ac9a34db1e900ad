"""Streaming metrics. A job's are looked up once, and each pass over a dataset gets new ones."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from orchestrator.config import metric_names
from orchestrator.config.schema import Job
from orchestrator.evaluators.metrics import classification, custom, regression, text
from orchestrator.evaluators.metrics.base import Metric
from orchestrator.usercode import is_reference, load_callable


class MetricSet:
    def __init__(self, job: Job, base: Path) -> None:
        built_in = classification.METRICS | regression.METRICS | text.metrics_for(job, base)
        self._makers: dict[str, Callable[[], Metric]] = {}
        for name in job.metrics:
            if is_reference(name):
                maker: Callable[[], Metric] = partial(custom.WholeSet, name, load_callable(name, base))
            else:
                maker = built_in.get(name) or custom.keras_metric(name)
            self._makers[metric_names.stored_name(name)] = maker
        # A model's own loss may need none, as an autoencoder's does.
        exempt = (*metric_names.UNLABELLED, "loss")
        self.needing_labels = [name for name in job.metrics if name not in exempt and not is_reference(name)]

    def start(self) -> dict[str, Metric]:
        return {name: make() for name, make in self._makers.items()}
