"""All that we use of TensorFlow that it does not make public. `test_internals.py` tries each."""

from collections.abc import Callable, Iterable
from importlib import import_module
from types import ModuleType
from typing import Any

from tensorflow.core.protobuf.meta_graph_pb2 import AssetFileDef, MetaGraphDef
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel
from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph

__all__ = ["AssetFileDef", "MetaGraphDef", "SavedModel", "TrackableObjectGraph"]


def in_order_of_creation(ops: Iterable[Any]) -> list[Any]:
    return sorted(ops, key=lambda op: op._id)


def is_in_branch_or_loop(op: Any) -> bool:
    return op._get_control_flow_context() is not None


def shape_tuple(tensor: Any) -> tuple:
    """Several times as quick as `tuple(tensor.shape)`, which counts in an episode's every step."""
    return tensor._shape_tuple()


def slice_info(variable: Any) -> Any:
    """Where a part of a partitioned variable lies in the whole, or None."""
    return variable._save_slice_info


def members_of(module: Any, predicate: Callable[[Any], bool]) -> Iterable[Any]:
    return module._flatten(predicate=predicate)


def is_trackable(thing: Any) -> bool:
    return hasattr(thing, "_trackable_children")


def frozen_graph(function: Any) -> Any:
    converting = import_module("tensorflow.python.framework.convert_to_constants")
    return converting.convert_variables_to_constants_v2(function, lower_control_flow=False).graph


def keras_metadata(content: bytes) -> list[str]:
    """The JSON of each layer that Keras 2 put into a SavedModel."""
    message = import_module("tensorflow.python.keras.protobuf.saved_metadata_pb2").SavedMetadata
    return [node.metadata for node in message.FromString(content).nodes]


def debugging(name: str) -> ModuleType:
    """`debug_data` or `debug_utils`, of the debugger that watches a session's tensors."""
    return import_module(f"tensorflow.python.debug.lib.{name}")
