"""Restores any checkpoint that fits into a Keras model or a `tf.Module`, again and again."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
import xxhash

from orchestrator.backends.keras import layers
from orchestrator.backends.keras.files import KerasFile, open_keras_file
from orchestrator.backends.keras.weights import KerasWeights
from orchestrator.backends.shared import formats
from orchestrator.backends.tensorflow import internals
from orchestrator.backends.tensorflow.graphs.sessions import restore_by_name
from orchestrator.backends.tensorflow.objects import checkpoints
from orchestrator.backends.tensorflow.randomness import generators_in, reset_generators
from orchestrator.backends.tensorflow.stored_variables import open_variables
from orchestrator.config.jobs import RestoringJob
from orchestrator.core.errors import EvaluationError
from orchestrator.protocol.messages import CheckpointCopy


class Restorer:
    """Restores checkpoints into one model, strictly.

    Each restore returns whether the functions that were compiled from the model have become stale.
    """

    def __init__(self, model: Any, job: RestoringJob, *, check_names: bool = True) -> None:
        if layers.family(model) and not model.built and not model.weights:
            raise EvaluationError("the model is not built, so it has no variables to restore; call it once first")
        self._model = model
        self._job = job
        self._check_names = check_names
        self._keras: KerasWeights | None = None
        # This holds the last checkpoint's layout, with the match and the assignments that serve for that layout.
        self._plan: tuple[bytes, checkpoints.Match, list[tuple[Any, str]]] | None = None
        # These layers, such as Normalization, copy their variables into constants.
        self._finalising_layers = [layer for layer in layers.all_layers(model) if layers.has_own_finaliser(layer)]
        self._constants_digest = b""

    def restore(self, checkpoint: CheckpointCopy) -> bool:
        """Restores a Keras file or a `tf.train.Checkpoint`. Raises EvaluationError if it does not fit."""
        if checkpoint.format in formats.KERAS_FILES:
            with open_keras_file(checkpoint) as stored:
                return self.restore_keras(stored)
        if checkpoint.format not in formats.OF_TENSORFLOW:
            raise EvaluationError(f"{checkpoint.path.name} is in no format that can be restored; load it in the job")
        with open_variables(checkpoint) as variables:
            if not variables.has_objects:
                raise EvaluationError("a TensorFlow 1 Saver wrote this checkpoint, so it restores only into a graph")
            layout = variables.object_graph_bytes + repr(sorted(variables.shapes.items())).encode()
            if self._plan is None or self._plan[0] != layout:
                match = checkpoints.find_match(self._model, variables, self._job.checkpoint_key)
                assignments = checkpoints.plan_assignments(match, variables, ema=self._job.weights == "ema")
                self._plan = layout, match, assignments
            _, match, assignments = self._plan
            if match.has_other_state:
                checkpoints.restore_other_state(self._model, match, variables)
            for variable, key in assignments:
                layers.assign(variable, variables.read(key))
        return self._finalise()

    def restore_keras(self, stored: KerasFile) -> bool:
        """Restores a Keras file that is already open."""
        if self._keras is None:
            self._keras = KerasWeights(self._model, ema=self._job.weights == "ema", check_names=self._check_names)
        is_stale = self._keras.restore(stored)
        have_constants_changed = self._finalise()
        return is_stale or have_constants_changed

    def _finalise(self) -> bool:
        """Refreshes the constants that layers copy from their variables, and returns whether they changed."""
        digest = xxhash.xxh3_128()
        for layer in self._finalising_layers:
            for weight in layer.weights:
                digest.update(np.asarray(weight.numpy()).tobytes())
        if digest.digest() == self._constants_digest:
            return False
        self._constants_digest = digest.digest()
        for layer in self._finalising_layers:
            layer.finalize_state()
        return bool(self._finalising_layers)


def restorer_for(target: Any, job: RestoringJob) -> Callable[[CheckpointCopy, int], None]:
    """Returns the function behind `ctx.restore`, which takes a checkpoint and a seed.

    The target is an object that TensorFlow can track, or a TensorFlow 1 session.
    """
    if isinstance(target, tf.compat.v1.Session):

        def into_session(checkpoint: CheckpointCopy, _: int) -> None:
            with open_variables(checkpoint) as stored:
                restore_by_name(target, stored, ema=job.weights == "ema")

        return into_session
    if not internals.is_trackable(target):
        raise EvaluationError(
            "ctx.restore takes a Keras model, a tf.Module, a tf.train.Checkpoint, a session, "
            f"a torch.nn.Module or a Flax NNX module, not a {type(target).__name__}"
        )
    restorer = Restorer(target, job)

    def into_object(checkpoint: CheckpointCopy, seed: int) -> None:
        if restorer.restore(checkpoint):
            # Keras's own compiled functions, behind `predict` and `evaluate`, hold the old constants.
            for layer in layers.all_layers(target):
                if hasattr(layer, "predict_function"):
                    layer.predict_function = layer.test_function = None
        reset_generators(generators_in(target), seed)

    return into_object
