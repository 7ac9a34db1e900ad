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

# A state that was split by kind is usually saved under these names.
_COLLECTIONS = ("params", "batch_stats")


def _is_numeric(value: Any) -> bool:
    return hasattr(value, "shape") or isinstance(value, int | float)


def variables_of(module: Any) -> dict[str, Any]:
    """Returns the module's variables by dotted name, without random state or what a forward pass records."""
    transient = (nnx.RngState, nnx.Intermediate, nnx.Cache, nnx.Perturbation)
    variables = {}
    for path, node in nnx.iter_graph(module):
        if isinstance(node, nnx.Variable) and not isinstance(node, transient) and _is_numeric(node.get_value()):
            variables[".".join(map(str, path))] = node
    return variables


def stored_arrays(checkpoint: CheckpointCopy, dropped: tuple[str, ...] = ()) -> dict[str, Leaf]:
    """Returns the checkpoint's arrays by dotted name.

    The parts in `dropped` are left out of the names, unless two arrays would then have the same name.
    """

    def name_of(place: Place) -> str:
        return ".".join(part for part in place if part not in dropped).removesuffix(".value").removesuffix(".raw_value")

    leaves = read_items(checkpoint.path)
    named = {name_of(place): leaf for place, leaf in leaves.items()}
    if dropped and len(named) != len(leaves):
        return stored_arrays(checkpoint)
    return named


def _lone_numbers(checkpoint: CheckpointCopy, shapes: dict[str, tuple[int, ...]]) -> set[str]:
    """Returns the names of the scalars near the top, such as a best score, that were not saved as variables."""
    places = read_items(checkpoint.path)
    variable_names = {place[-2] for place in places if len(place) > 1 and place[-1] in ("value", "raw_value")}
    scalars = [name for name, shape in shapes.items() if not shape and name.count(".") < 2]
    return {name for name in scalars if name.rpartition(".")[2] not in variable_names}


def restore(module: Any, checkpoint: CheckpointCopy, job: RestoringJob) -> None:
    """Restores the checkpoint into the module, and leaves it in inference mode. It must fit exactly."""
    if checkpoint.format != formats.ORBAX:
        raise EvaluationError(f"a Flax module is restored from Orbax's checkpoints, and this is {checkpoint.format}")
    variables = variables_of(module)
    own_names = [*variables, job.checkpoint_key or ""]
    own_parts = {part for name in own_names for part in name.replace("/", ".").split(".")}
    leaves = stored_arrays(checkpoint, dropped=tuple(set(_COLLECTIONS) - own_parts))
    shapes = {name: leaf.shape for name, leaf in leaves.items() if not name.startswith("opt_state.")}
    stored = Stored(shapes, optional=_lone_numbers(checkpoint, shapes))
    wanted = Wanted({name: np.shape(variable.get_value()) for name, variable in variables.items()})
    for name, stored_name in named_weights.match(stored, wanted, job).items():
        variable = variables[name]
        array = leaves[stored_name].read()
        variable.set_value(jnp.asarray(array, jnp.result_type(variable.get_value())))
    module.eval()


def arrays_of(module: Any) -> list[tuple[str, np.ndarray, bool]]:
    """Returns each variable's name and value, and whether it is trainable."""
    return [
        (name, np.asarray(each.get_value()), isinstance(each, nnx.Param)) for name, each in variables_of(module).items()
    ]
