"""A model that is a graph in a session: Saver V1 and V2, and SavedModels old and new."""

from typing import Any

import numpy as np
import tensorflow as tf

from orchestrator.backends.model import Ending, Model, Output, Padding, Prediction, in_fixed_batches
from orchestrator.backends.shared import onednn
from orchestrator.backends.shared.inputs import arrange, fit, port_of
from orchestrator.backends.tensorflow.graphs import protos
from orchestrator.backends.tensorflow.graphs.endings import ending_of
from orchestrator.backends.tensorflow.graphs.endpoints import find_endpoints, refuse_pipeline
from orchestrator.backends.tensorflow.graphs.sessions import StoredGraph, first_cause, upstream
from orchestrator.backends.tensorflow.graphs.switches import refuse_training_variables
from orchestrator.config.jobs import PredictingJob
from orchestrator.core.errors import EvaluationError
from orchestrator.protocol.messages import CheckpointCopy


class GraphModel(Model):
    """Runs a stored graph from its inputs to the outputs that the job scores."""

    def __init__(self, stored: StoredGraph, job: PredictingJob) -> None:
        self.stored = stored
        self._job = job
        self.endpoints = find_endpoints(stored, job)
        output_names = dict.fromkeys([*self.endpoints.output_names.values(), *self.endpoints.other_outputs])
        inputs = [port_of(name, tensor) for name, tensor in self.endpoints.inputs.items()]
        super().__init__(inputs, [Output((name,)) for name in output_names])
        fed = [*self.endpoints.inputs.values(), *self.endpoints.constants]
        # The path is the set of ops that run for the scored outputs.
        self.path = upstream([tensor.op for tensor in self.endpoints.outputs.values()], fed)
        self._ops = protos.reachable_ops(stored.graph_def, [op.node_def for op in self.path])
        refuse_pipeline(self.path, self.ops)
        self._fixed_batch = self.inputs[0].shape[0] if self.inputs[0].shape else None
        self._keeps_state = bool(stored.start_ops())
        self.session: Any = None

    @property
    def ops(self) -> set[str]:
        return self._ops

    @property
    def is_pure(self) -> bool:
        return protos.is_pure(self.ops)

    def restore(self, checkpoint: CheckpointCopy) -> None:
        """Restores a checkpoint into the session, which is replaced first if the graph has state or randomness."""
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
        arrays = arrange(x, self.inputs, self._job.inputs, ordered=self.stored.built is not None)
        return list(map(fit, arrays, self.inputs))

    def feeds(self, staged: list[Any]) -> dict[Any, Any]:
        """Returns the session's feeds for a staged batch, with the constants."""
        return dict(zip(self.endpoints.inputs.values(), staged, strict=True)) | self.endpoints.constants

    def run(self, staged: list[Any]) -> Prediction:
        if self._fixed_batch and self._fixed_batch != len(staged[0]):
            return in_fixed_batches(self.run, staged, self._fixed_batch)
        onednn.note_batch(self.ops, len(staged[0]))
        try:
            values = self.session.run(self.endpoints.outputs, self.feeds(staged))
            return Prediction({key: np.asarray(value) for key, value in values.items()})
        except tf.errors.FailedPreconditionError as error:
            raise EvaluationError(
                f"the graph reads state that is missing from the checkpoint: {first_cause(error)}"
            ) from error
        except tf.errors.OpError as error:
            raise EvaluationError(f"the graph failed on the data: {first_cause(error)}") from error

    def scored(self, key: str) -> Output:
        return Output((self.endpoints.output_names[key],))

    @property
    def padding(self) -> Padding:
        if "NotEqual" not in self.ops:
            return Padding()
        return Padding(protos.compared_values(self.stored.graph_def))

    def ending(self, key: str) -> Ending:
        return ending_of(self.stored.graph_def, self.endpoints.outputs[key].name)
