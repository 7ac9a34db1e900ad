"""Keeps a TensorFlow 1 graph from being scored in training mode."""

import re
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from orchestrator.backends.model import Model
from orchestrator.backends.tensorflow import internals
from orchestrator.backends.tensorflow.graphs import protos
from orchestrator.backends.tensorflow.graphs.sessions import VARIABLE_OPS, upstream
from orchestrator.core.errors import EvaluationError
from orchestrator.runtime.arrays import leaves, sliced

_MODE = re.compile(r"train|learning_phase", re.IGNORECASE)
_PROBE_ROWS = 4


def _training_mode_error(tensor: Any, value: object, example: str) -> EvaluationError:
    return EvaluationError(
        f"{tensor.name} is {value}, which may be training mode; "
        f'say what it is for evaluation, as in feed = {{ "{tensor.name}" = {example} }}'
    )


def inference_switches(path: set[Any], fed: Iterable[Any]) -> dict[Any, bool]:
    """Returns feeds that switch off the placeholders with a default that are named for training.

    Raises EvaluationError if another default that is not fed looks like training mode.
    """
    fed_names = {tensor.name for tensor in fed}
    switches = {}
    is_random = any(op.type in protos.RANDOM_OPS for op in path)
    for op in path:
        if op.type != "PlaceholderWithDefault" or op.outputs[0].name in fed_names:
            continue
        tensor = op.outputs[0]
        default = tf.get_static_value(op.inputs[0])
        if tensor.dtype == tf.bool and _MODE.search(op.name):
            switches[tensor] = False
        elif default is None or getattr(default, "size", 1) != 1:
            continue
        elif tensor.dtype == tf.bool and default:
            raise _training_mode_error(tensor, "true by default", "false")
        elif tensor.dtype.is_floating and is_random and 0 < default < 1:
            raise _training_mode_error(tensor, f"{float(default):g} by default", "0.0" if "rate" in op.name else "1.0")
    return switches


def refuse_training_variables(session: Any, path: set[Any]) -> None:
    """Raises EvaluationError if the path reads a boolean variable that is true.

    Some libraries keep the training mode in a variable, which the checkpoint then restores.
    """
    flags = [op for op in path if op.type in VARIABLE_OPS and op.get_attr("dtype") == tf.bool]
    for flag in flags:
        for consumer in flag.outputs[0].consumers():
            if consumer not in path or consumer.type not in ("Identity", "ReadVariableOp"):
                continue
            tensor = consumer.outputs[0]
            if tensor.shape.rank == 0 and session.graph.is_fetchable(tensor.op) and session.run(tensor):
                raise _training_mode_error(tensor, "true in the checkpoint", "false")


def _fixed_normalisation_error(consequence: str) -> EvaluationError:
    return EvaluationError(
        f"the graph's batch normalisation is fixed in training mode, so {consequence}; "
        "have `model` or `build` make the graph with training off, or export it that way"
    )


def refuse_batch_statistics(model: Model, sample: Any, log: Callable[[str], None], *, is_chosen: bool) -> None:
    """Raises EvaluationError if an example's output depends on the rest of its batch.

    If the job chose that with its `feed`, it is only logged. The model is run to find out, since layer normalisation
    has the same ops as batch normalisation.
    """
    first_repeated = sliced(sample, np.zeros(_PROBE_ROWS, int))
    mixed = sliced(sample, np.arange(_PROBE_ROWS) % len(leaves(sample)[0]))
    alone = model.predict(model.stage(first_repeated))
    again = model.predict(model.stage(first_repeated))
    among_others = model.predict(model.stage(mixed))
    if alone.dtype.kind != "f" or alone.shape != among_others.shape or not alone.ndim:
        return
    tolerance = 1e-3 * (np.ptp(among_others) + 1e-2 * np.abs(among_others).max())
    is_repeatable = np.abs(alone - again).max() <= tolerance
    if is_repeatable and np.abs(alone[0] - among_others[0]).max() > tolerance:
        if not is_chosen:
            raise _fixed_normalisation_error("an example's output depends on the others in its batch")
        log("with this `feed`, an example's output depends on the others in its batch")


def may_use_batch_statistics(op_types: set[str]) -> bool:
    """Returns whether these op types include those that batch normalisation is made of."""
    is_fused = any(op.startswith("FusedBatchNorm") for op in op_types)
    return is_fused or ("Mean" in op_types and bool(op_types & {"Rsqrt", "Sqrt"}))


def _takes_batch_statistics(op: Any) -> bool:
    """Returns whether an op computes the statistics of a batch for batch normalisation."""
    if op.type.startswith("FusedBatchNorm"):
        # Layer normalisation borrows the op, with a scale that is made on the spot.
        return bool(op.get_attr("is_training")) and op.inputs[1].op.type not in ("Fill", "Const")
    if op.type != "Mean" or not op.name.endswith("moments/mean"):
        return False
    axes = tf.get_static_value(op.inputs[1])
    return axes is not None and 0 in np.ravel(axes) and any(each.type in VARIABLE_OPS for each in upstream([op]))


def refuse_fixed_batch_normalisation(path: set[Any]) -> None:
    """Raises EvaluationError if a batch normalisation has no switch out of training mode in its layer's scope.

    This is for a graph that brings its own input, and so cannot be tried on batches of our choice.
    """
    switches = [op.name for op in path if op.type in ("Switch", "If", "StatelessIf")]
    for op in internals.in_order_of_creation(filter(_takes_batch_statistics, path)):
        scope = re.split(r"(?:cond|moments|FusedBatchNorm)[^/]*(?:/|$)", op.name)[0]
        if not any(name.startswith(scope) for name in switches):
            raise _fixed_normalisation_error(f"{op.name} uses each batch's own statistics")
