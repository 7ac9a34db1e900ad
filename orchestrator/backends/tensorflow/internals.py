"""Wraps everything that we use of TensorFlow's private API. `test_internals.py` tests each function."""

from collections.abc import Iterable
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
    """Returns `tuple(tensor.shape)`, but several times as quickly, which counts in every step of an episode."""
    return tensor._shape_tuple()


def slice_info(variable: Any) -> Any:
    """Returns where a part of a partitioned variable lies in the whole, or None for a whole variable."""
    return variable._save_slice_info


def is_trackable(thing: Any) -> bool:
    """Returns whether a `tf.train.Checkpoint` can hold this object."""
    return hasattr(thing, "_trackable_children")


def frozen_graph(function: Any) -> Any:
    """Returns a concrete function's graph, with its calls inlined and its variables turned into constants."""
    converting = import_module("tensorflow.python.framework.convert_to_constants")
    return converting.convert_variables_to_constants_v2(function, lower_control_flow=False).graph


def debugging(name: str) -> ModuleType:
    """Imports `debug_data` or `debug_utils` from the debugger that watches a session's tensors."""
    return import_module(f"tensorflow.python.debug.lib.{name}")
