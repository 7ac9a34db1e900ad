"""Restores an Orbax checkpoint into a Flax NNX module."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx

from orchestrator.backends.shared import formats, named_weights
from orchestrator.backends.shared.named_weights import Stored, Wanted
from orchestrator.backends.shared.orbax_files import Leaf, Place, read_items
from orchestrator.config.jobs import RestoringJob
from orchestrator.core.errors import EvaluationError
from orchestrator.protocol.messages import CheckpointCopy

# What a state that was split by kind is usually saved under.
_COLLECTIONS = ("params", "batch_stats")


def _is_numeric(value: Any) -> bool:
    return hasattr(value, "shape") or isinstance(value, int | float)


def variables_of(module: Any) -> dict[str, Any]:
    """Without the state of random generators, and what a forward pass records."""
    found = ((".".join(map(str, path)), node) for path, node in nnx.iter_graph(module))
    transient = (nnx.RngState, nnx.Intermediate, nnx.Cache, nnx.Perturbation)
    return {
        name: node
        for name, node in found
        if isinstance(node, nnx.Variable) and not isinstance(node, transient) and _is_numeric(node.get_value())
    }


def stored_arrays(checkpoint: CheckpointCopy, dropped: tuple[str, ...] = ()) -> dict[str, Leaf]:
    def name_of(place: Place) -> str:
        return ".".join(part for part in place if part not in dropped).removesuffix(".value").removesuffix(".raw_value")

    leaves = read_items(checkpoint.path)
    named = {name_of(place): leaf for place, leaf in leaves.items()}
    return named if len(named) == len(leaves) or not dropped else stored_arrays(checkpoint)


def restore(module: Any, checkpoint: CheckpointCopy, job: RestoringJob) -> None:
    if checkpoint.format != formats.ORBAX:
        raise EvaluationError(f"a Flax module is restored from Orbax's checkpoints, and this is {checkpoint.format}")
    variables = variables_of(module)
    kept = {part for name in (*variables, job.checkpoint_key or "") for part in name.replace("/", ".").split(".")}
    leaves = stored_arrays(checkpoint, tuple(set(_COLLECTIONS) - kept))
    shapes = {name: leaf.shape for name, leaf in leaves.items() if not name.startswith("opt_state.")}
    # Lone numbers at the top, such as a best score, unless they were variables.
    boxed = {place[-2] for place in read_items(checkpoint.path) if place[1:] and place[-1] in ("value", "raw_value")}
    lone = (name for name, shape in shapes.items() if not shape and name.count(".") < 2)
    counters = {name for name in lone if name.rpartition(".")[2] not in boxed}
    wanted = Wanted({name: np.shape(variable.get_value()) for name, variable in variables.items()})
    for name, stored in named_weights.match(Stored(shapes, counters), wanted, job).items():
        variables[name].set_value(jnp.asarray(leaves[stored].read(), jnp.result_type(variables[name].get_value())))
    module.eval()


def arrays_of(module: Any) -> list[tuple[str, np.ndarray, bool]]:
    """Each variable's name and value, and whether it is trainable."""
    return [
        (name, np.asarray(each.get_value()), isinstance(each, nnx.Param)) for name, each in variables_of(module).items()
    ]
