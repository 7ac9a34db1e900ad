"""Wraps everything that we use of the private API of Keras 2 and 3. `test_internals.py` tests each function."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

import keras
from keras.src.backend.common.masking import get_keras_mask
from keras.src.random.seed_generator import global_seed_generator
from keras.src.saving.saving_lib import H5IOStore
from keras.src.saving.serialization_lib import ObjectSharingScope

__all__ = ["H5IOStore", "ObjectSharingScope", "global_seed_generator"]
# Up to 3.6, `keras.Variable` was not the class of a layer's weights.
Variable = import_module("keras.src.backend.common").KerasVariable


def _saving(package: ModuleType) -> Any:
    return import_module(f"{package.__name__}.src.saving.saving_lib")


def save_state(package: ModuleType, model: Any, store: Any, skipped_ids: set[int]) -> None:
    """Walks a model as saving does, and hands each layer's variables to `store`."""
    _saving(package)._save_state(model, store, None, "", skipped_ids)


def load_weights_only(package: ModuleType, model: Any, path: str, **options: Any) -> None:
    _saving(package).load_weights_only(model, path, **options)


def load_assets(model: Any, assets: dict[str, Any]) -> None:
    """Loads assets, such as vocabularies, in the form in which Keras's Orbax callback stores them."""
    if assets:
        import_module("keras.src.saving.saving_lib")._load_assets_from_dict(model, assets)


@contextmanager
def without_nested_lists(package: ModuleType) -> Iterator[None]:
    """Makes `save_state` skip lists within lists, for the length of the block.

    Up to 3.12 at least, Keras passed over a list in a list, and met its layers later, in the model's `layers`.
    """
    saving = _saving(package)
    current = saving._save_container_state

    def without_nested(container: Any, *arguments: Any, **options: Any) -> None:
        members = container.values() if isinstance(container, dict) else container
        current([each for each in members if not isinstance(each, list | tuple | dict)], *arguments, **options)

    saving._save_container_state = without_nested
    try:
        yield
    finally:
        saving._save_container_state = current


def operation_modules() -> list[ModuleType]:
    """Returns the modules that define the classes behind operations such as `keras.ops.relu`."""
    return [import_module(f"keras.src.ops.{name}") for name in ("core", "image", "linalg", "math", "nn", "numpy")]


def layers_within(layer: Any) -> list[Any]:
    """Returns the layer itself and all the layers inside it, at any depth."""
    return list(layer._flatten_layers())


def operations_within(layer: Any) -> list[Any]:
    """Returns a functional model's layers and the bare ops between them. Any other layer has none."""
    return list(getattr(layer, "_operations", ()))


def inner_functional(model: Any) -> Any:
    """Returns the functional model behind a Sequential, or None."""
    return getattr(model, "_functional", None)


def nodes_in_order(functional: Any) -> list[Any]:
    """Returns a functional model's calls of its layers, from the inputs to the outputs."""
    by_depth = functional._nodes_by_depth
    return [node for depth in sorted(by_depth, reverse=True) for node in by_depth[depth]]


def producer_of(tensor: Any) -> Any:
    """Returns the layer or operation whose output is this symbolic tensor."""
    return tensor._keras_history[0]


class Origin(NamedTuple):
    """The call that gave a symbolic tensor: its layer, its tensor arguments, and the tensor's place in its outputs."""

    layer: Any
    arguments: list[Any]
    position: int


def origin_of(tensor: Any) -> Origin:
    layer, call, position = tensor._keras_history
    node = layer._inbound_nodes[call]
    arguments = node.keras_inputs if hasattr(node, "keras_inputs") else node.input_tensors
    return Origin(layer, list(arguments), position)


def rename(layer: Any, name: str) -> None:
    object.__setattr__(layer, "_name" if hasattr(layer, "_name") else "name", name)


def backend_variable(variable: Any) -> Any:
    """Returns the framework's variable, such as a `tf.Variable`, inside a Keras 3 variable, or None."""
    return getattr(variable, "_value", None)


def seed_generators(layer: Any) -> list[Any]:
    """Returns a Keras 3 layer's seed generators, or the `tf.random.Generator` of a Keras 2 layer."""
    generators = list(getattr(layer, "_seed_generators", ()))
    of_keras_2 = getattr(getattr(layer, "_random_generator", None), "_generator", None)
    if of_keras_2 is not None:
        generators.append(of_keras_2)
    return generators


def lookup_table(layer: Any) -> Any:
    """Returns the table that holds a layer's vocabulary, or None."""
    return getattr(getattr(layer, "_lookup_layer", layer), "lookup_table", None)


def moving_averages(optimiser: Any) -> list[Any]:
    """Returns the variables in which the optimiser keeps the moving averages of the model's weights."""
    return optimiser._model_variables_moving_average


def mask_of(tensor: Any) -> Any:
    """Returns the tensor's mask, or None. JAX's arrays take no attributes, so Keras keeps their masks elsewhere."""
    return get_keras_mask(tensor) if keras.backend.backend() == "jax" else getattr(tensor, "_keras_mask", None)


def set_mask(tensor: Any, mask: Any) -> None:
    tensor._keras_mask = mask


def is_compiled(model: Any) -> bool:
    return bool(getattr(model, "compiled", False) or getattr(model, "_is_compiled", False))


def inference_loss(model: Any, x: Any, y: Any, outputs: Any, weights: Any) -> Any:
    """Returns a Keras 3 model's loss in inference mode, even if its `compute_loss` takes no `training`."""
    return model._compute_loss(x=x, y=y, y_pred=outputs, sample_weight=weights, training=False)


def has_loss_weights(model: Any) -> bool:
    compiled = getattr(model, "_compile_loss", None) or getattr(model, "compiled_loss", None)
    return getattr(compiled, "_user_loss_weights", None) is not None


def weighted_metric_names(model: Any) -> set[str]:
    """Returns the names of the metrics that the model was compiled with as `weighted_metrics`."""
    if compiled := getattr(model, "_compile_metrics", None):
        return {metric.name for each in compiled._flat_weighted_metrics if each for metric in each.metrics}
    return {metric.name for metric in getattr(model.compiled_metrics, "weighted_metrics", None) or () if metric}


def function_of(metric: Any) -> Any:
    """Returns the function that a metric takes the mean of, or None."""
    return getattr(metric, "_fn", None)


def members_of(module: Any, predicate: Callable[[Any], bool]) -> Iterable[Any]:
    """Returns the attributes of a `tf.Module` and of its submodules that satisfy the predicate."""
    return module._flatten(predicate=predicate)


def saved_model_metadata(content: bytes) -> list[str]:
    """Returns the JSON of each layer that Keras 2 put into a SavedModel."""
    message = import_module("tensorflow.python.keras.protobuf.saved_metadata_pb2").SavedMetadata
    return [node.metadata for node in message.FromString(content).nodes]
