"""A model that is a graph in a session: Saver V1 and V2, and SavedModels old and new."""

from typing import Any

import numpy as np
import tensorflow as tf

from orchestrator.config.schema import Job
from orchestrator.errors import EvaluationError
from orchestrator.models import protos
from orchestrator.models.base import Ending, Model, arrange, in_fixed_batches, port_of
from orchestrator.models.endpoints import find_endpoints
from orchestrator.models.sessions import StoredGraph, first_cause, upstream
from orchestrator.models.switches import refuse_training_variables
from orchestrator.protocol import Checkpoint


class GraphModel(Model):
    def __init__(self, stored: StoredGraph, job: Job) -> None:
        self.stored, self._job = stored, job
        self.endpoints = find_endpoints(stored, job)
        self.inputs = [port_of(name, tensor) for name, tensor in self.endpoints.inputs.items()]
        self.path = upstream([self.endpoints.output.op], [*self.endpoints.inputs.values(), *self.endpoints.constants])
        self.ops = protos.reachable_ops(stored.graph_def, [op.node_def for op in self.path])
        if any(op.startswith(("QueueDequeue", "IteratorGetNext")) for op in self.ops):
            raise EvaluationError(
                "the output reads from an input pipeline; "
                'name the tensor that it yields in `inputs`, or use kind = "graph"'
            )
        self._fixed_batch = self.inputs[0].shape[0] if self.inputs[0].shape else None
        self._keeps_state = bool(stored.start_ops())
        self.session: Any = None

    @property
    def is_pure(self) -> bool:
        return protos.is_pure(self.ops)

    def restore(self, checkpoint: Checkpoint) -> None:
        # A new session starts its random numbers, its tables and its local variables afresh.
        is_new = self.session is None or self._keeps_state or not self.is_pure
        if is_new:
            self.close()
            self.session = self.stored.session()
        self.stored.restore(self.session, checkpoint)
        if is_new and self._keeps_state:
            self.stored.start(self.session, checkpoint, self.endpoints.constants)
        refuse_training_variables(self.session, self.path)

    def close(self) -> None:
        if self.session is not None:
            self.session.close()

    def stage(self, x: Any) -> list[Any]:
        return arrange(x, self.inputs, self._job.inputs, ordered=self.stored.built is not None)

    def feeds(self, staged: list[Any]) -> dict[Any, Any]:
        return dict(zip(self.endpoints.inputs.values(), staged, strict=True)) | self.endpoints.constants

    def predict(self, staged: list[Any]) -> np.ndarray:
        if self._fixed_batch and self._fixed_batch != len(staged[0]):
            return in_fixed_batches(self.predict, staged, self._fixed_batch)
        try:
            return np.asarray(self.session.run(self.endpoints.output, self.feeds(staged)))
        except tf.errors.FailedPreconditionError as error:
            raise EvaluationError(
                f"the graph reads state that is missing from the checkpoint: {first_cause(error)}"
            ) from error
        except tf.errors.OpError as error:
            raise EvaluationError(f"the graph failed on the data: {first_cause(error)}") from error

    def _find_ending(self) -> Ending:
        return protos.ending(self.stored.graph_def, self.endpoints.output.name)
