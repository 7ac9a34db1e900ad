"""Builds a Keras model from the architecture that a checkpoint stores."""

import inspect
import json
import re
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import keras
import xxhash

from orchestrator.backends.keras import internals, layers, upgrades
from orchestrator.backends.keras.files import KerasFile
from orchestrator.backends.keras.legacy_h5 import refuse_theano_kernels
from orchestrator.backends.keras.safety import require_no_code, tables_in
from orchestrator.backends.keras.suffixes import with_suffix
from orchestrator.backends.shared import formats
from orchestrator.core.errors import EvaluationError, describe, missing_extra

_NEEDS_KERAS_2 = missing_extra("keras2", "tf-keras", "this Keras 2 model")
# Keras 3 reads these without a word, and computes something else.
_CHANGED_MEANING = re.compile(r'"hard_sigmoid"|"class_name": "GRU"')


def custom_objects(modules: list[ModuleType]) -> dict[str, Any]:
    """Returns the functions and Keras subclasses of a job's `imports` by name, whether or not they are registered."""
    objects = {}
    for module in modules:
        for name, value in vars(module).items():
            is_own_function = inspect.isfunction(value) and value.__module__ == module.__name__
            if is_own_function or (inspect.isclass(value) and _is_custom(value)):
                objects[name] = value
    return objects


def _is_custom(kind: type) -> bool:
    """Returns whether the class derives from one of Keras's, without being one of Keras's itself."""
    is_from_keras = [base.__module__.partition(".")[0] in ("keras", "tf_keras") for base in kind.__mro__]
    return any(is_from_keras) and not is_from_keras[0]


def architecture_key(stored: KerasFile) -> str:
    """Returns a text that is equal for files that build the same model with the same loss."""
    numbers: dict[str, int] = {}
    loss = [stored.compiled.get("loss"), stored.compiled.get("loss_weights")]
    described = json.dumps([stored.config, loss, stored.version, stored.assets, stored.checkpoint.format])

    def renumber(match: re.Match[str]) -> str:
        return str(numbers.setdefault(match[0], len(numbers)))

    # The ids of shared objects differ from process to process.
    described = re.sub(r'(?<="shared_object_id": )\d+', renumber, described)
    return xxhash.xxh3_128_hexdigest(described.encode())


def _import_keras_2() -> ModuleType:
    if find_spec("tf_keras") is None:
        raise EvaluationError(_NEEDS_KERAS_2)
    return import_module("tf_keras")


def _packages_to_try(version: str, config: Any) -> list[ModuleType]:
    """Returns the Keras packages that may read a file of that version, the best first."""
    if version.partition(".")[0] not in ("", "0", "1", "2"):
        return [keras]
    if _CHANGED_MEANING.search(json.dumps(config)):
        return [_import_keras_2()]
    return [_import_keras_2(), keras] if find_spec("tf_keras") else [keras]


def _known_names(custom: dict[str, Any], packages: list[ModuleType]) -> set[str]:
    """Returns the names of the job's custom objects, and of those that are registered with these packages."""
    registered = {name for package in packages for name in package.saving.get_custom_objects()}
    return {*custom, *registered, *(name.rpartition(">")[2] for name in registered)}


def _load_with(package: ModuleType, stored: KerasFile, config: Any, custom: dict[str, Any], trust: bool) -> Any:
    """Loads the model with one Keras package, with `config` in place of the stored architecture."""
    options = {"custom_objects": custom | upgrades.operations(), "compile": False, "safe_mode": not trust}
    if stored.tree:
        del options["compile"]
        with internals.ObjectSharingScope():
            return keras.saving.deserialize_keras_object(config, **options)
    with upgrades.with_architecture(stored, config) as path:
        if path.is_dir():
            return package.models.load_model(str(path), **options)
        suffix = ".keras" if stored.checkpoint.format == formats.KERAS_ARCHIVE else ".h5"
        with with_suffix(path, suffix) as alias:
            return package.models.load_model(alias, **options)


def _explain_failure(error: Exception, packages: list[ModuleType], version: str) -> str:
    """Returns the message for a model that none of the packages could load."""
    unknown = re.search(r"(?:Unknown [\w ]+:|Could not locate (?:class|function)) '?([\w>]+)", str(error))
    keras_2_layers = ("TFOpLambda", "SlicingOpLambda", "TensorFlowOpLayer")
    if unknown and unknown[1] not in keras_2_layers:
        return f"the model uses {unknown[1]!r}; name the file that defines it in `imports`"
    if packages == [keras] and not version.startswith("3"):
        return _NEEDS_KERAS_2
    return f"Keras cannot load it, so give the job `model`, a function that builds it: {describe(error)}"


def load_whole(stored: KerasFile, custom: dict[str, Any], *, trust: bool) -> Any:
    """Returns the model that the file stores, not compiled.

    Raises EvaluationError if no Keras can load it, or if it holds code and `trust` is not set.
    """
    config = upgrades.upgraded(stored)
    packages = _packages_to_try(stored.version, config)
    errors = []
    if not trust:
        require_no_code(stored.config, _known_names(custom, packages))
    # Listing the arrays refuses links, which Keras 2 would follow into other files.
    stored.arrays()
    for package in packages:
        try:
            model = _load_with(package, stored, config, custom, trust)
        except Exception as error:
            errors.append(error)
            continue
        if stored.legacy_group is not None:
            refuse_theano_kernels(stored.legacy_group, model)
        _make_names_usable(model)
        return model
    raise EvaluationError(_explain_failure(errors[0], packages, stored.version)) from errors[0]


def load_keras_saved_model(folder: Path, custom: dict[str, Any], *, trust: bool) -> Any:
    """Loads a SavedModel with Keras 2, which alone knows the loss of a model that it saved this way."""
    package = _import_keras_2()
    if not trust:
        nodes = internals.saved_model_metadata((folder / "keras_metadata.pb").read_bytes())
        require_no_code(nodes, _known_names(custom, [package]))
    return package.models.load_model(str(folder), custom_objects=custom)


def _make_names_usable(model: Any) -> None:
    """Renames the layers whose names TensorFlow refuses as scopes. Old releases of Keras allowed such names."""
    for layer in layers.all_layers(model):
        if not re.fullmatch(r"[A-Za-z0-9.][\w.\-/>]*", layer.name, re.ASCII):
            usable = "x" + re.sub(r"[^\w.\-]", "_", layer.name, flags=re.ASCII)
            internals.rename(layer, usable)


def compile_loss(model: Any, stored: KerasFile, custom: dict[str, Any], *, trust: bool) -> None:
    """Compiles the model with its stored loss alone, so that custom metrics and optimisers need not be importable."""
    package = layers.family(model)
    assert package is not None
    known = _known_names(custom, [package])
    # Keras 2, and Keras 3 up to 3.14 at least, store their own functions as if they were a user's.
    if stored.version.startswith("2") or any(each.get("module") == "builtins" for each in tables_in(stored.compiled)):
        known |= set(vars(package.losses))
    if not trust:
        require_no_code(stored.compiled.get("loss"), known)

    def revive(config: Any) -> Any:
        if isinstance(config, dict) and config.get("class_name") == "function" and config["config"] in known:
            config = config["config"]
        if isinstance(config, str):
            return custom[config] if config in custom else package.losses.get(config)
        settings = config["config"] if isinstance(config, dict) else None
        if package is keras and isinstance(settings, dict) and settings.get("reduction") == "auto":
            settings["reduction"] = "sum_over_batch_size"
        return package.losses.deserialize(config, custom) if config else config

    try:
        loss = _revive_each(stored.compiled.get("loss"), revive)
    except Exception as error:
        raise EvaluationError(
            f"cannot rebuild the model's loss; if it is custom, name its file in `imports`: {describe(error)}"
        ) from error
    if stored.compiled:
        model.compile(optimizer="sgd", loss=loss, loss_weights=stored.compiled.get("loss_weights"))


def compile_metrics(model: Any, compiled: dict[str, Any], custom: dict[str, Any], trust: bool) -> None:
    """Compiles the model with the trainer's loss and metrics, for Keras's `evaluate`. Raises whatever Keras does."""
    package = layers.family(model)
    assert package is not None
    if not trust:
        require_no_code(compiled, _known_names(custom, [package]) | {*vars(package.losses), *vars(package.metrics)})

    def revive(module: ModuleType, config: Any) -> Any:
        return _revive_each(config, lambda one: module.get(one) if isinstance(one, dict) else custom.get(one, one))

    with package.utils.custom_object_scope(custom):
        metrics = {key: revive(package.metrics, compiled.get(key)) for key in ("metrics", "weighted_metrics")}
        loss = revive(package.losses, compiled.get("loss"))
    model.compile("sgd", loss, loss_weights=compiled.get("loss_weights"), run_eagerly=True, **metrics)


def _revive_each(config: Any, revive: Callable[[Any], Any]) -> Any:
    """Rebuilds stored losses or metrics, within the lists and dicts that hold them.

    `revive` gets the name or the config of each, and returns the object.
    """
    if isinstance(config, dict) and config.get("class_name") == "__tuple__":
        config = config.get("items") or config["config"]["value"]
    if isinstance(config, list):
        return [_revive_each(item, revive) for item in config]
    if isinstance(config, dict) and "class_name" not in config:
        return {name: _revive_each(item, revive) for name, item in config.items()}
    if isinstance(config, dict) and isinstance(config["config"], dict) and config["class_name"] != "MeanMetricWrapper":
        config = config | {"config": {key: value for key, value in config["config"].items() if key != "fn"}}
    return revive(config) if config else config
