"""Builds a model with the function that a job names in `model`."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from orchestrator.config.jobs import ModelJob
from orchestrator.core.errors import EvaluationError, JobError
from orchestrator.core.usercode import describe_with_location, import_module, load_callable, module_of
from orchestrator.protocol.hyperparameters import hyperparameter_argument, with_hyperparameters
from orchestrator.protocol.messages import CheckpointCopy

NO_ARCHITECTURE = 'the checkpoint holds weights but no architecture; add model = "file.py:build" to the job'


class Builder:
    """Imports a job's `imports`, and calls its `model`. It is false for a job that has no `model`."""

    def __init__(self, job: ModelJob, base: Path) -> None:
        self.modules = [import_module(module_of(name), base) for name in job.imports]
        self.name = job.builder
        self.function = load_callable(job.builder, base) if job.builder else None

    def __bool__(self) -> bool:
        return self.function is not None

    @property
    def takes_hyperparameters(self) -> bool:
        return self.function is not None and hyperparameter_argument(self.function) is not None

    def key(self, checkpoint: CheckpointCopy) -> str:
        """Returns a text that is equal for the checkpoints that get the same model."""
        if not self.takes_hyperparameters:
            return ""
        return checkpoint.hyperparameters.to_json() if checkpoint.hyperparameters else "none"

    def function_for(self, checkpoint: CheckpointCopy) -> Callable[..., Any]:
        """Returns the function with the run's hyperparameters filled in, if it takes them."""
        if self.function is None:
            raise EvaluationError(NO_ARCHITECTURE)
        return with_hyperparameters(self.function, checkpoint.hyperparameters)

    def call(self, checkpoint: CheckpointCopy, arguments: Mapping[str, Any] = {}) -> Any:
        """Calls the function and returns its result. Raises JobError if it would fail for every checkpoint."""
        function = self.function_for(checkpoint)
        try:
            return function(**arguments)
        except Exception as error:
            # With a run's own hyperparameters, the other runs may fare better.
            error_class = EvaluationError if self.takes_hyperparameters or arguments else JobError
            raise error_class(f"{self.name} failed: {describe_with_location(error)}") from error

    def build(self, checkpoint: CheckpointCopy, kind: type, kind_name: str, arguments: Mapping[str, Any] = {}) -> Any:
        """Returns the model. Raises EvaluationError if it is not of that kind."""
        built = self.call(checkpoint, arguments)
        if not isinstance(built, kind):
            raise EvaluationError(
                f"{self.name} returned a {type(built).__name__}, but this checkpoint needs {kind_name}"
            )
        return built
