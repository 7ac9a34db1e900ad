"""All that we use of Keras 2 and 3 that they do not make public. `test_internals.py` tries each."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType
from typing import Any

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
    """Such as vocabularies, as Keras's Orbax callback stores them."""
    if assets:
        import_module("keras.src.saving.saving_lib")._load_assets_from_dict(model, assets)


@contextmanager
def without_nested_lists(package: ModuleType) -> Iterator[None]:
    """Up to 3.12 at least, Keras passed over a list in a list, and met its layers later, in the model's `layers`."""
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
    """Where the classes behind the likes of `keras.ops.relu` are."""
    return [import_module(f"keras.src.ops.{name}") for name in ("core", "image", "linalg", "math", "nn", "numpy")]


def layers_within(layer: Any) -> list[Any]:
    """Itself included."""
    return list(layer._flatten_layers())


def operations_within(layer: Any) -> list[Any]:
    """Of a functional model: its layers, and the bare ops between them."""
    return list(getattr(layer, "_operations", ()))


def inner_functional(model: Any) -> Any:
    """The functional model behind a Sequential, or None."""
    return getattr(model, "_functional", None)


def nodes_in_order(functional: Any) -> list[Any]:
    by_depth = functional._nodes_by_depth
    return [node for depth in sorted(by_depth, reverse=True) for node in by_depth[depth]]


def producer_of(tensor: Any) -> Any:
    return tensor._keras_history[0]


def rename(layer: Any, name: str) -> None:
    object.__setattr__(layer, "_name" if hasattr(layer, "_name") else "name", name)


def backend_variable(variable: Any) -> Any:
    """The `tf.Variable` inside a Keras 3 variable, or None."""
    return getattr(variable, "_value", None)


def seed_generators(layer: Any) -> list[Any]:
    """A Keras 3 layer's own, or the `tf.random.Generator` of a Keras 2 layer."""
    inner = getattr(getattr(layer, "_random_generator", None), "_generator", None)
    return [*getattr(layer, "_seed_generators", ()), *([] if inner is None else [inner])]


def lookup_table(layer: Any) -> Any:
    return getattr(getattr(layer, "_lookup_layer", layer), "lookup_table", None)


def moving_averages(optimiser: Any) -> list[Any]:
    return optimiser._model_variables_moving_average


def mask_of(tensor: Any) -> Any:
    """JAX's arrays take no attributes, so Keras keeps their masks elsewhere."""
    return get_keras_mask(tensor) if keras.backend.backend() == "jax" else getattr(tensor, "_keras_mask", None)


def set_mask(tensor: Any, mask: Any) -> None:
    tensor._keras_mask = mask


def is_compiled(model: Any) -> bool:
    return bool(getattr(model, "compiled", False) or getattr(model, "_is_compiled", False))


def inference_loss(model: Any, x: Any, y: Any, outputs: Any, weights: Any) -> Any:
    """Keras 3's, which also serves a `compute_loss` that takes no `training`."""
    return model._compute_loss(x=x, y=y, y_pred=outputs, sample_weight=weights, training=False)


def has_loss_weights(model: Any) -> bool:
    compiled = getattr(model, "_compile_loss", None) or getattr(model, "compiled_loss", None)
    return getattr(compiled, "_user_loss_weights", None) is not None


def weighted_metric_names(model: Any) -> set[str]:
    if compiled := getattr(model, "_compile_metrics", None):
        return {metric.name for each in compiled._flat_weighted_metrics if each for metric in each.metrics}
    return {metric.name for metric in getattr(model.compiled_metrics, "weighted_metrics", None) or () if metric}


def function_of(metric: Any) -> Any:
    """Returns the function that a metric takes the mean of, or None."""
    return getattr(metric, "_fn", None)
