"""What Keras 3, Keras 2 and `tf.Module` have in common. It imports no TensorFlow, since Keras may run without."""

import sys
from types import ModuleType
from typing import Any

import keras

from orchestrator.backends.keras import internals
from orchestrator.core.errors import EvaluationError


def family(model: Any) -> ModuleType | None:
    """The Keras that a layer belongs to, if any."""
    for package in (keras, sys.modules.get("tf_keras")):
        if package and isinstance(model, package.layers.Layer):
            return package
    return None


def _is_tensorflows(value: Any, kind: str) -> bool:
    return "tensorflow" in sys.modules and isinstance(value, getattr(sys.modules["tensorflow"], kind))


def all_layers(model: Any) -> list[Any]:
    if family(model):
        return internals.layers_within(model)
    if not _is_tensorflows(model, "Module"):
        return []
    from orchestrator.backends.tensorflow import internals as tensorflow_internals

    inner = tensorflow_internals.members_of(model, lambda member: family(member) is not None)
    return list({id(layer): layer for member in inner for layer in internals.layers_within(member)}.values())


def is_variable(value: Any) -> bool:
    return isinstance(value, internals.Variable) or _is_tensorflows(value, "Variable")


def is_training_object(value: Any) -> bool:
    bases = {base.__name__ for base in type(value).__mro__}
    return bool(bases & {"Optimizer", "BaseOptimizer", "_BaseOptimizer", "OptimizerV2", "Metric", "SeedGenerator"})


def variable_name(variable: Any) -> str:
    return getattr(variable, "path", None) or variable.name.removesuffix(":0")


def weights_of(model: Any) -> list[Any]:
    """Without the vocabularies that Keras 2 lists among them."""
    own = model.weights if family(model) else getattr(model, "variables", ())
    inner = [weight for layer in all_layers(model) for weight in layer.weights] if not family(model) else []
    return list({id(weight): weight for weight in (*own, *inner) if is_variable(weight)}.values())


def owners(model: Any) -> dict[int, Any]:
    """By the id of each weight, the innermost layer that holds it."""
    layers = sorted(all_layers(model), key=lambda layer: -len(internals.layers_within(layer)))
    return {id(weight): layer for layer in layers for weight in layer.weights}


def assign(variable: Any, value: Any) -> None:
    target = internals.backend_variable(variable) if isinstance(variable, internals.Variable) else variable
    if not _is_tensorflows(target, "Variable"):
        variable.assign(value)
        return
    target.assign(
        value.astype(target.dtype.as_numpy_dtype, copy=False) if hasattr(value, "astype") else value, read_value=False
    )


def require_vocabularies(model: Any) -> None:
    for layer in (layer for layer in all_layers(model) if hasattr(layer, "get_vocabulary")):
        table = internals.lookup_table(layer)
        if table is not None and not table.size():
            raise EvaluationError(
                f"the layer {layer.name!r} has no vocabulary, and this format stores none; have `model` build it with "
                "the trainer's `vocabulary`, or adapt it on the trainer's data. A .keras file needs no `model`"
            )


def has_own_finaliser(layer: Any) -> bool:
    finaliser = getattr(type(layer), "finalize_state", None)
    is_real = finaliser is not None and not finaliser.__module__.endswith("base_layer")
    return is_real and bool(layer.weights) and not hasattr(layer, "get_vocabulary")
