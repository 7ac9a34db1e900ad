"""The variables in one of TensorFlow's own formats."""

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
        return internals.TrackableObjectGraph.FromString(self.object_graph_bytes).nodes

    def keys_by_name(self) -> dict[str, str]:
        if not self.has_objects:
            return {key: key for key in self.shapes}
        return {a.full_name: a.checkpoint_key for node in self.objects for a in node.attributes if a.full_name}

    def is_counter(self, key: str) -> bool:
        return not self.shapes[key] and self.dtypes[key].is_integer

    def unexpected(self, used: Iterable[str]) -> list[str]:
        """Without optimisers' slots, averages and counters, which no evaluation needs."""
        used, names = set(used), self.keys_by_name()

        def is_for_training(name: str, key: str) -> bool:
            owner = name.rpartition("/")[0]
            is_slot = owner in names or owner.rpartition("/")[0] in names or _OPTIMISER.search(name)
            return bool(is_slot or self.is_counter(key) or (not self.shapes[key] and _BOOKKEEPING.search(name)))

        return sorted(name for name, key in names.items() if key not in used and not is_for_training(name, key))

    def average_of(self, name: str) -> str | None:
        """An average made inside a scope has that scope in front."""
        names = self.keys_by_name()
        suffixes = (f"{name}/ExponentialMovingAverage", f"{name}/EMA")
        exact = [names[suffix] for suffix in suffixes if suffix in names]
        scoped = [key for other, key in names.items() if not exact and other.endswith(f"/{suffixes[0]}")]
        scoped = [key for key in scoped if key.rpartition("/")[0] not in names]
        return next(iter(exact or (scoped if len(scoped) == 1 else ())), None)


@contextmanager
def open_variables(checkpoint: CheckpointCopy) -> Iterator[StoredVariables]:
    with plain_prefix(checkpoint) as prefix:
        try:
            yield StoredVariables(prefix)
        except tf.errors.UnimplementedError as error:
            raise EvaluationError(
                "a Saver V1 checkpoint with partitioned variables restores only from its .meta graph"
            ) from error
        except tf.errors.DataLossError as error:
            raise EvaluationError(f"the checkpoint is damaged: {describe(error)}") from None
