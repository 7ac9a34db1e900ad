"""The back end for Flax NNX."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from orchestrator.backends.interface import Backend, Contents, Log, ModelLoader, Restorer, SampleInputs
from orchestrator.backends.jax import restoring
from orchestrator.backends.model import Model, Prediction, digest_of
from orchestrator.backends.shared.builder import Builder
from orchestrator.backends.shared.eager import EagerModel
from orchestrator.backends.shared.inputs import ImageShape, Port
from orchestrator.backends.shared.preparing import Preparer
from orchestrator.backends.shared.probe import Probe, WeightsProbe
from orchestrator.config.jobs import ModelJob, PredictingJob, RestoringJob
from orchestrator.protocol.messages import CheckpointCopy
from orchestrator.runtime.attempt import Attempt

_NEEDS_CONCRETE_VALUES = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)


def _digest(module: Any) -> str | None:
    return digest_of(array for _, array, _ in restoring.arrays_of(module))


class FlaxModel(EagerModel):
    """A Flax NNX module. It runs under `jit`, unless its code needs concrete values."""

    has_usual_class_axis = True

    def __init__(self, module: Any, job: PredictingJob) -> None:
        super().__init__(module.__call__, job)
        self.module = module
        first_convolution = next((each for _, each in nnx.iter_graph(module) if isinstance(each, nnx.Conv)), None)
        channels = first_convolution.in_features if first_convolution else 3
        self.preparer = Preparer(getattr(job, "label", None), ImageShape(None, channels))
        self._forward: Callable[..., Any] = nnx.jit(self._call)

    def _call(self, module: Any, arguments: tuple, options: dict[str, Any]) -> Any:
        returned = module(*arguments, **self.switches, **options)
        nnx.pop(module, nnx.Intermediate)  # What `sow` records would pile up.
        return returned

    def as_tensor(self, array: np.ndarray) -> Any:
        return jnp.asarray(array)

    def as_array(self, tensor: Any) -> np.ndarray | None:
        if not isinstance(tensor, jax.Array | np.ndarray):
            return None
        is_half = tensor.dtype in (jnp.bfloat16, jnp.float16)
        return np.asarray(tensor, np.float32 if is_half else None)

    def run(self, staged: list[Any]) -> Prediction:
        try:
            return self.prediction(self._forward(self.module, *staged))
        except _NEEDS_CONCRETE_VALUES:
            self._forward = self._call
            return self.prediction(self._call(self.module, *staged))

    def begin(self, seed: int) -> None:
        streams = {node.tag for _, node in nnx.iter_graph(self.module) if isinstance(node, nnx.RngKey)}
        nnx.reseed(self.module, policy="match_shape", **dict.fromkeys(streams, seed))

    def weights_digest(self) -> str | None:
        return _digest(self.module)


class _Loader:
    """Keeps one module warm, and builds another only when the hyperparameters change."""

    def __init__(self, job: PredictingJob, base: Path) -> None:
        self._job = job
        self._builder = Builder(job, base)
        self._warm: tuple[str, FlaxModel] | None = None

    def load(self, checkpoint: CheckpointCopy, sample: SampleInputs, seed: int, log: Log) -> Model:
        key = self._builder.key(checkpoint)
        if self._warm is None or self._warm[0] != key:
            module = self._builder.build(checkpoint, nnx.Module, "a Flax NNX module")
            self._warm = key, FlaxModel(module, self._job)
        _, model = self._warm
        restoring.restore(model.module, checkpoint, self._job)
        return model


class Jax(Backend):
    """The back end for Orbax checkpoints of Flax NNX modules."""

    def loader(self, job: PredictingJob, base: Path) -> ModelLoader:
        return _Loader(job, base)

    def restorer(self, target: Any, job: RestoringJob) -> Restorer:
        def restore(checkpoint: CheckpointCopy, _seed: int) -> str | None:
            restoring.restore(target, checkpoint, job)
            return _digest(target)

        return restore

    def probe(self, attempt: Attempt) -> Probe:
        module = attempt.model.module if isinstance(attempt.model, FlaxModel) else attempt.model
        return WeightsProbe(restoring.arrays_of(module))

    def contents(self, checkpoint: CheckpointCopy, job: ModelJob, base: Path, *, lacks_graph: bool) -> Contents:
        leaves = restoring.stored_arrays(checkpoint)
        return Contents("Orbax", [Port(name, leaf.shape, leaf.dtype.name) for name, leaf in leaves.items()])


BACKEND = Jax()
