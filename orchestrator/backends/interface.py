"""What a back end offers. Only `loader` is required."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from orchestrator.backends.model import Model
from orchestrator.backends.shared.inputs import Port
from orchestrator.backends.shared.probe import Probe, Unsupported
from orchestrator.config.jobs import GraphJob, ModelJob, PredictingJob, RestoringJob
from orchestrator.core.errors import EvaluationError, JobError
from orchestrator.protocol.messages import CheckpointCopy
from orchestrator.protocol.outline import Node
from orchestrator.runtime.attempt import Attempt

# A few inputs for that model, or for None, inputs as the data has them.
SampleInputs = Callable[[Model | None], Any]


class Log(Protocol):
    def __call__(self, message: object, level: str = "info") -> None: ...


# Is given a checkpoint and a seed, again and again. Where it can, it returns a digest that is equal for the same
# weights, whatever file they came from.
Restorer = Callable[[CheckpointCopy, int], str | None]


class ModelLoader(Protocol):
    """One serves all of a job's checkpoints in a worker, so it may keep models warm."""

    def load(self, checkpoint: CheckpointCopy, sample: SampleInputs, seed: int, log: Log) -> Model:
        """Restores strictly. Raises EvaluationError for a checkpoint that does not fit."""


@dataclass
class Contents:
    """What `inspect` and `init` show of a checkpoint."""

    format: str
    variables: list[Port]
    inputs: list[Port] = field(default_factory=list)
    outputs: list[Port] = field(default_factory=list)
    signatures: list[str] = field(default_factory=list)
    has_architecture: bool = False
    has_loss: bool = False
    # Why a stored architecture could not be loaded.
    problem: str | None = None
    # Those of a job that would usually score it, where its outputs do not tell.
    usual_keys: dict[str, Any] = field(default_factory=dict)

    def unclear_ends(self) -> str | None:
        """Why a job would have to set `inputs` or `output`, in a message that names the key."""
        names = ", ".join(port.name for port in self.outputs[:6])
        return f"set `output` to one of: {names}" if len(self.outputs) > 1 else None

    def outline(self) -> list[Node]:
        return [
            Node(port.name.replace(".", "/"), "×".join(map(str, port.shape or ())) or "scalar")
            for port in self.variables
        ]


class Backend(ABC):
    @abstractmethod
    def loader(self, job: PredictingJob, base: Path) -> ModelLoader:
        """Imports what the job names, and raises JobError if that fails."""

    def restorer(self, target: Any, job: RestoringJob) -> Restorer:
        """For `ctx.restore`, into an object of the user's own."""
        raise EvaluationError("this format cannot be restored into an object; load it in the job")

    def probe(self, attempt: Attempt) -> Probe:
        """For looking inside `attempt.model`."""
        raise Unsupported("this format gives no diagnostics")

    def contents(self, checkpoint: CheckpointCopy, job: ModelJob, base: Path, *, lacks_graph: bool) -> Contents:
        return Contents(checkpoint.format, [])

    def graph_runner(self, job: GraphJob, base: Path) -> Callable[[Attempt], dict[str, Any]]:
        """Returns the function that evaluates a `graph` job's checkpoint, and gives the values of its `final_ops`."""
        raise JobError('kind "graph" is for TensorFlow 1 graphs')

    def image_decoder(self) -> Any:
        """Returns a module with `size_of` and `batches` that decodes images as its trainers do. None means Pillow."""
        return None

    def record_reader(self) -> Any:
        """Returns a module with `Feature` and `batches` that parses TFRecord files."""
        raise JobError("TFRecord files need TensorFlow")

    def reset_generators(self, seed: int) -> None:  # noqa: B027
        """Makes a job's own code draw the same random numbers from the framework for each checkpoint."""
