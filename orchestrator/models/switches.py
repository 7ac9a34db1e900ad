"""Keeps a TensorFlow 1 graph from being scored in training mode."""

import re
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from orchestrator.errors import EvaluationError
from orchestrator.models import protos
from orchestrator.models.sessions import VARIABLE_OPS

_MODE = re.compile(r"train|learning_phase", re.IGNORECASE)


def _doubt(tensor: Any, value: object, example: str) -> EvaluationError:
    return EvaluationError(
        f"{tensor.name} is {value}, which may be training mode; "
        f'say what it is for evaluation, as in feed = {{ "{tensor.name}" = {example} }}'
    )


def inference_switches(path: set[Any], fed: Iterable[Any]) -> dict[Any, bool]:
    """Switches off what is named for training, and refuses the other defaults that look like it."""
    taken, switches = {tensor.name for tensor in fed}, {}
    is_random = any(op.type in protos.RANDOM_OPS for op in path)
    for op in (op for op in path if op.type == "PlaceholderWithDefault" and op.outputs[0].name not in taken):
        tensor, default = op.outputs[0], tf.get_static_value(op.inputs[0])
        if tensor.dtype == tf.bool and _MODE.search(op.name):
            switches[tensor] = False
        elif default is None or getattr(default, "size", 1) != 1:
            continue
        elif tensor.dtype == tf.bool and default:
            raise _doubt(tensor, "true by default", "false")
        elif tensor.dtype.is_floating and is_random and 0 < default < 1:
            raise _doubt(tensor, f"{float(default):g} by default", "0.0" if "rate" in op.name else "1.0")
    return switches


def refuse_training_variables(session: Any, path: set[Any]) -> None:
    """Some libraries keep the mode in a variable, which the checkpoint then restores."""
    for op in (op for op in path if op.type in VARIABLE_OPS and op.get_attr("dtype") == tf.bool):
        reads = [
            user for user in op.outputs[0].consumers() if user in path and user.type in ("Identity", "ReadVariableOp")
        ]
        for tensor in (read.outputs[0] for read in reads if read.outputs[0].shape.rank == 0):
            if session.graph.is_fetchable(tensor.op) and session.run(tensor):
                raise _doubt(tensor, "true in the checkpoint", "false")
