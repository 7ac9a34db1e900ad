"""Reads the variables of a Saver checkpoint, a `tf.train.Checkpoint` or a SavedModel."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from orchestrator.backends.keras.suffixes import plain_prefix
from orchestrator.backends.tensorflow import internals
from orchestrator.core.errors import EvaluationError, describe
from orchestrator.protocol.messages import CheckpointCopy

_OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
_OPTIMISER = re.compile(
    r"(^|/)(Adam\w*|Momentum|RMSProp|RMSprop|Adagrad|Adadelta|Ftrl|SGD|Nadam|OptimizeLoss|training|optimizer"
    r"|ExponentialMovingAverage|EMA|adam_[mv]|\.OPTIMIZER_SLOT)(_\d+)?(/|$)"
)
_BOOKKEEPING = re.compile(
    r"(^|/)(beta\d_power|learning_rate|lr|\w*loss_scale\w*|\w*step\w*|\w*epoch\w*|avg)(_\d+)?(/|$)"
)


class StoredVariables:
    """The variables of one checkpoint, by their keys in it. Values are read on demand."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self._reader = tf.compat.v1.train.NewCheckpointReader(prefix)
        self.shapes: dict[str, list[int]] = self._reader.get_variable_to_shape_map()
        self.dtypes: dict[str, Any] = self._reader.get_variable_to_dtype_map()
        self.has_objects = self.shapes.pop(_OBJECT_GRAPH, None) is not None

    def read(self, key: str) -> np.ndarray:
        return self._reader.get_tensor(key)

    @cached_property
    def object_graph_bytes(self) -> bytes:
        return self._reader.get_tensor(_OBJECT_GRAPH)

    @cached_property
    def objects(self) -> Any:
        """Returns the nodes of the stored object graph, of which the first is the root."""
        return internals.TrackableObjectGraph.FromString(self.object_graph_bytes).nodes

    def keys_by_name(self) -> dict[str, str]:
        """Returns each variable's key by its name. The two are the same in a Saver's checkpoint."""
        if not self.has_objects:
            return {key: key for key in self.shapes}
        attributes = (attribute for node in self.objects for attribute in node.attributes)
        return {attribute.full_name: attribute.checkpoint_key for attribute in attributes if attribute.full_name}

    def is_counter(self, key: str) -> bool:
        """Returns whether the variable is a single integer."""
        return not self.shapes[key] and self.dtypes[key].is_integer

    def unexpected(self, used: Iterable[str]) -> list[str]:
        """Returns the names of the variables whose keys are not in `used`.

        Optimisers' slots, averages and counters are left out, since no evaluation needs them.
        """
        used = set(used)
        names = self.keys_by_name()

        def is_for_training(name: str, key: str) -> bool:
            owner = name.rpartition("/")[0]
            is_slot = owner in names or owner.rpartition("/")[0] in names or _OPTIMISER.search(name)
            return bool(is_slot or self.is_counter(key) or (not self.shapes[key] and _BOOKKEEPING.search(name)))

        return sorted(name for name, key in names.items() if key not in used and not is_for_training(name, key))

    def average_of(self, name: str) -> str | None:
        """Returns the key of a variable's moving average, or None if there is none or it is ambiguous."""
        keys = self.keys_by_name()
        average_name = f"{name}/ExponentialMovingAverage"
        for exact_name in (average_name, f"{name}/EMA"):
            if exact_name in keys:
                return keys[exact_name]
        # An average that was made inside a scope has that scope in front.
        scoped = [key for other_name, key in keys.items() if other_name.endswith(f"/{average_name}")]
        scoped = [key for key in scoped if key.rpartition("/")[0] not in keys]
        return scoped[0] if len(scoped) == 1 else None


@contextmanager
def open_variables(checkpoint: CheckpointCopy) -> Iterator[StoredVariables]:
    """Opens a checkpoint's variables. Raises EvaluationError if they are damaged or cannot be read."""
    with plain_prefix(checkpoint) as prefix:
        try:
            yield StoredVariables(prefix)
        except tf.errors.UnimplementedError as error:
            raise EvaluationError(
                "a Saver V1 checkpoint with partitioned variables restores only from its .meta graph"
            ) from error
        except tf.errors.DataLossError as error:
            raise EvaluationError(f"the checkpoint is damaged: {describe(error)}") from None
