"""The back end for everything that TensorFlow and Keras write."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from orchestrator.backends.interface import Backend, Contents, ModelLoader, Restorer
from orchestrator.backends.keras import averaging
from orchestrator.backends.shared.probe import Probe
from orchestrator.backends.tensorflow.loader import TensorFlowLoader
from orchestrator.backends.tensorflow.objects.restoring import restorer_for
from orchestrator.backends.tensorflow.randomness import reset_global_generators
from orchestrator.backends.tensorflow.tensors import digest_of_weights
from orchestrator.config.jobs import GraphJob, ModelJob, PredictingJob, RestoringJob
from orchestrator.protocol.messages import CheckpointCopy
from orchestrator.runtime.attempt import Attempt


class TensorFlow(Backend):
    """The back end's entry points. What few workers need is imported late, so that the others start sooner."""

    def loader(self, job: PredictingJob, base: Path) -> ModelLoader:
        return TensorFlowLoader(job, base)

    def restorer(self, target: Any, job: RestoringJob) -> Restorer:
        restore = restorer_for(target, job)

        def restore_and_digest(checkpoint: CheckpointCopy, seed: int) -> str | None:
            restore(checkpoint, seed)
            return digest_of_weights(target)

        return restore_and_digest

    def average(self, target: CheckpointCopy, others: Iterable[CheckpointCopy], *, trust: bool) -> None:
        averaging.average(target, others)

    def probe(self, attempt: Attempt) -> Probe:
        from orchestrator.backends.tensorflow.diagnostics.graph_probe import probe_graph
        from orchestrator.backends.tensorflow.diagnostics.keras_probe import ObjectProbe

        return probe_graph(attempt) or ObjectProbe(attempt)

    def contents(self, checkpoint: CheckpointCopy, job: ModelJob, base: Path, *, lacks_graph: bool) -> Contents:
        from orchestrator.backends.tensorflow.contents import read_contents

        return read_contents(checkpoint, job, base, lacks_graph=lacks_graph)

    def graph_runner(self, job: GraphJob, base: Path) -> Callable[[Attempt], dict[str, Any]]:
        from orchestrator.backends.tensorflow.graphs.job import graph_runner

        return graph_runner(job, base)

    def image_decoder(self) -> Any:
        from orchestrator.backends.tensorflow import images

        return images

    def record_reader(self) -> Any:
        from orchestrator.backends.tensorflow import records

        return records

    def reset_generators(self, seed: int) -> None:
        reset_global_generators(seed)


BACKEND = TensorFlow()
