"""What Keras 3, Keras 2 and `tf.Module` have in common. It imports no TensorFlow, since Keras may run without."""

import sys
from types import ModuleType
from typing import Any

import keras

from orchestrator.backends.keras import internals
from orchestrator.core.errors import EvaluationError


def family(model: Any) -> ModuleType | None:
    """Returns the package that a layer belongs to, which is `keras` or `tf_keras`. Returns None for anything else."""
    for package in (keras, sys.modules.get("tf_keras")):
        if package and isinstance(model, package.layers.Layer):
            return package
    return None


def _is_tensorflows(value: Any, kind: str) -> bool:
    """Returns whether the value is an instance of TensorFlow's class of that name, without importing TensorFlow."""
    return "tensorflow" in sys.modules and isinstance(value, getattr(sys.modules["tensorflow"], kind))


def all_layers(model: Any) -> list[Any]:
    """Returns each Keras layer in a layer or a `tf.Module` once, at any depth. A layer counts as one of its own."""
    if family(model):
        return internals.layers_within(model)
    if not _is_tensorflows(model, "Module"):
        return []
    members = internals.members_of(model, lambda member: family(member) is not None)
    by_id = {id(layer): layer for member in members for layer in internals.layers_within(member)}
    return list(by_id.values())


def is_variable(value: Any) -> bool:
    return isinstance(value, internals.Variable) or _is_tensorflows(value, "Variable")


def is_training_object(value: Any) -> bool:
    """Returns whether the value is an optimiser, a metric or a seed generator."""
    bases = {base.__name__ for base in type(value).__mro__}
    return bool(bases & {"Optimizer", "BaseOptimizer", "_BaseOptimizer", "OptimizerV2", "Metric", "SeedGenerator"})


def variable_name(variable: Any) -> str:
    return getattr(variable, "path", None) or variable.name.removesuffix(":0")


def weights_of(model: Any) -> list[Any]:
    """Returns each of the model's variables once, without the vocabularies that Keras 2 lists among them."""
    if family(model):
        weights = list(model.weights)
    else:
        weights = list(getattr(model, "variables", ()))
        weights += [weight for layer in all_layers(model) for weight in layer.weights]
    by_id = {id(weight): weight for weight in weights if is_variable(weight)}
    return list(by_id.values())


def owners(model: Any) -> dict[int, Any]:
    """Returns the innermost layer that holds each weight, by the weight's id."""
    layers = sorted(all_layers(model), key=lambda layer: -len(internals.layers_within(layer)))
    return {id(weight): layer for layer in layers for weight in layer.weights}


def assign(variable: Any, value: Any) -> None:
    """Sets a variable's value. A TensorFlow variable is set directly, without reading the value back."""
    target = internals.backend_variable(variable) if isinstance(variable, internals.Variable) else variable
    if not _is_tensorflows(target, "Variable"):
        variable.assign(value)
        return
    if hasattr(value, "astype"):
        value = value.astype(target.dtype.as_numpy_dtype, copy=False)
    target.assign(value, read_value=False)


def require_vocabularies(model: Any) -> None:
    """Raises EvaluationError if a layer that looks words up has an empty vocabulary."""
    for layer in all_layers(model):
        if not hasattr(layer, "get_vocabulary"):
            continue
        table = internals.lookup_table(layer)
        if table is not None and not table.size():
            raise EvaluationError(
                f"the layer {layer.name!r} has no vocabulary, and this format stores none; have `model` build it with "
                "the trainer's `vocabulary`, or adapt it on the trainer's data. A .keras file needs no `model`"
            )


def has_own_finaliser(layer: Any) -> bool:
    """Returns whether the layer derives state from its weights in a `finalize_state` of its own."""
    finaliser = getattr(type(layer), "finalize_state", None)
    is_overridden = finaliser is not None and not finaliser.__module__.endswith("base_layer")
    return is_overridden and bool(layer.weights) and not hasattr(layer, "get_vocabulary")
