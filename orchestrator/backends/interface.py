"""The interface that a back end implements. Only `Backend.loader` is required."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from orchestrator.backends.model import Model
from orchestrator.backends.shared.averaging import cannot_average
from orchestrator.backends.shared.inputs import Port
from orchestrator.backends.shared.probe import Probe, Unsupported
from orchestrator.config.jobs import GraphJob, ModelJob, PredictingJob, RestoringJob
from orchestrator.core.errors import EvaluationError, JobError
from orchestrator.protocol.messages import CheckpointCopy
from orchestrator.protocol.outline import Node
from orchestrator.runtime.attempt import Attempt

# Returns a few inputs that are prepared for the given model. For None, it returns them as the data has them.
SampleInputs = Callable[[Model | None], Any]


class Log(Protocol):
    """Adds a message to the evaluation's log."""

    def __call__(self, message: object, level: str = "info") -> None: ...


# Is called with each checkpoint in turn, and a seed. Where it can, it returns a digest that is equal for the same
# weights, whatever file they came from.
Restorer = Callable[[CheckpointCopy, int], str | None]


class ModelLoader(Protocol):
    """Turns checkpoints into models.

    One loader serves all of a job's checkpoints in a worker, so it may keep models warm.
    """

    def load(self, checkpoint: CheckpointCopy, sample: SampleInputs, seed: int, log: Log) -> Model:
        """Returns a model with the checkpoint's weights. Raises EvaluationError unless they fit it exactly."""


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
    # The config keys of a job that would usually score it, where its outputs do not suggest them.
    usual_keys: dict[str, Any] = field(default_factory=dict)
    # For a language model: "causal", "masked", or "pair" for an encoder-decoder.
    language_task: str | None = None

    def explain_unclear_endpoints(self) -> str | None:
        """Returns a message that says why a job would have to set `inputs` or `output`, or None if it need not."""
        names = ", ".join(port.name for port in self.outputs[:6])
        return f"set `output` to one of: {names}" if len(self.outputs) > 1 else None

    def outline(self) -> list[Node]:
        """Returns the model's parts for display. By default, these are its variables with their shapes."""
        nodes = []
        for port in self.variables:
            shape = "×".join(map(str, port.shape or ()))
            nodes.append(Node(port.name.replace(".", "/"), shape or "scalar"))
        return nodes


class Backend(ABC):
    """Drives one framework. A back end's module holds its instance in `BACKEND`."""

    @abstractmethod
    def loader(self, job: PredictingJob, base: Path) -> ModelLoader:
        """Returns the loader of the job's models. Raises JobError if the code that the job names cannot be imported."""

    def restorer(self, target: Any, job: RestoringJob) -> Restorer:
        """Returns the function that restores checkpoints into an object of the user's own, for `ctx.restore`."""
        raise EvaluationError("this format cannot be restored into an object; load it in the job")

    def probe(self, attempt: Attempt) -> Probe:
        """Returns a probe that looks inside `attempt.model`. Raises Unsupported if this back end has none."""
        raise Unsupported("this format gives no diagnostics")

    def contents(self, checkpoint: CheckpointCopy, job: ModelJob, base: Path, *, lacks_graph: bool) -> Contents:
        """Returns what the checkpoint holds, for `inspect` and `init`."""
        return Contents(checkpoint.format, [])

    def average(self, target: CheckpointCopy, others: Iterable[CheckpointCopy], *, trust: bool) -> None:
        """Overwrites the target's weights with the mean of its own and the others'. Raises EvaluationError if not."""
        raise cannot_average(f"their format is {target.format}, and only those of Keras, PyTorch and Transformers can")

    def graph_runner(self, job: GraphJob, base: Path) -> Callable[[Attempt], dict[str, Any]]:
        """Returns the function that evaluates a `graph` job's checkpoint and returns the values of its `final_ops`."""
        raise JobError('kind "graph" is for TensorFlow 1 graphs')

    def image_decoder(self) -> Any:
        """Returns a module with `size_of` and `batches` that decodes images as its trainers do. None means Pillow."""
        return None

    def record_reader(self) -> Any:
        """Returns a module with `Feature` and `batches` that parses TFRecord files."""
        raise JobError("TFRecord files need TensorFlow")

    def reset_generators(self, seed: int) -> None:  # noqa: B027
        """Makes a job's own code draw the same random numbers from the framework for each checkpoint."""
