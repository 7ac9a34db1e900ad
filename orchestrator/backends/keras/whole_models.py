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
    """Classes and functions that `imports` define count even when they are not registered with Keras."""
    members = ((name, value, module) for module in modules for name, value in vars(module).items())
    return {
        name: value
        for name, value, module in members
        if (inspect.isfunction(value) and value.__module__ == module.__name__)
        or (inspect.isclass(value) and _is_custom(value))
    }


def _is_custom(kind: type) -> bool:
    packages = [base.__module__.partition(".")[0] in ("keras", "tf_keras") for base in kind.__mro__]
    return any(packages) and not packages[0]


def architecture_key(stored: KerasFile) -> str:
    """Equal for files that build the same model with the same loss."""
    numbers: dict[str, int] = {}
    loss = [stored.compiled.get("loss"), stored.compiled.get("loss_weights")]
    described = json.dumps([stored.config, loss, stored.version, stored.assets, stored.checkpoint.format])
    described = re.sub(
        r'(?<="shared_object_id": )\d+', lambda m: str(numbers.setdefault(m[0], len(numbers))), described
    )
    return xxhash.xxh3_128_hexdigest(described.encode())


def _keras_2() -> ModuleType:
    if find_spec("tf_keras") is None:
        raise EvaluationError(_NEEDS_KERAS_2)
    return import_module("tf_keras")


def _readers(version: str, config: Any) -> list[ModuleType]:
    if version.partition(".")[0] not in ("", "0", "1", "2"):
        return [keras]
    if _CHANGED_MEANING.search(json.dumps(config)):
        return [_keras_2()]
    return [_keras_2(), keras] if find_spec("tf_keras") else [keras]


def _known_names(custom: dict[str, Any], packages: list[ModuleType]) -> set[str]:
    registered = {name for package in packages for name in package.saving.get_custom_objects()}
    return {*custom, *registered, *(name.rpartition(">")[2] for name in registered)}


def _load(package: ModuleType, stored: KerasFile, config: Any, custom: dict[str, Any], trust: bool) -> Any:
    options = {"custom_objects": custom | upgrades.operations(), "compile": False, "safe_mode": not trust}
    if stored.tree:
        del options["compile"]
        with internals.ObjectSharingScope():
            return keras.saving.deserialize_keras_object(config, **options)
    with upgrades.with_architecture(stored, config) as path:
        if path.is_dir():
            return package.models.load_model(str(path), **options)
        with with_suffix(path, ".keras" if stored.checkpoint.format == formats.KERAS_ARCHIVE else ".h5") as alias:
            return package.models.load_model(alias, **options)


def load_whole(stored: KerasFile, custom: dict[str, Any], *, trust: bool) -> Any:
    config = upgrades.upgraded(stored)
    packages, errors = _readers(stored.version, config), []
    if not trust:
        require_no_code(stored.config, _known_names(custom, packages))
    # Keras 2 would follow links into other files.
    stored.arrays()
    for package in packages:
        try:
            model = _load(package, stored, config, custom, trust)
        except Exception as error:
            errors.append(error)
            continue
        if stored.legacy_group is not None:
            refuse_theano_kernels(stored.legacy_group, model)
        _make_names_usable(model)
        return model
    text = str(errors[0])
    if unknown := re.search(r"(?:Unknown [\w ]+:|Could not locate (?:class|function)) '?([\w>]+)", text):
        is_from_keras_2 = unknown[1] in ("TFOpLambda", "SlicingOpLambda", "TensorFlowOpLayer")
        if not is_from_keras_2:
            raise EvaluationError(
                f"the model uses {unknown[1]!r}; name the file that defines it in `imports`"
            ) from errors[0]
    is_old = packages == [keras] and not stored.version.startswith("3")
    problem = f"Keras cannot load it, so give the job `model`, a function that builds it: {describe(errors[0])}"
    raise EvaluationError(_NEEDS_KERAS_2 if is_old else problem) from errors[0]


def load_keras_saved_model(folder: Path, custom: dict[str, Any], *, trust: bool) -> Any:
    """Only Keras 2 knows the loss of a model that it saved this way."""
    from orchestrator.backends.tensorflow import internals as tensorflow_internals

    package = _keras_2()
    if not trust:
        nodes = tensorflow_internals.keras_metadata((folder / "keras_metadata.pb").read_bytes())
        require_no_code(nodes, _known_names(custom, [package]))
    return package.models.load_model(str(folder), custom_objects=custom)


def _make_names_usable(model: Any) -> None:
    """Old Keras allowed names that TensorFlow refuses as scopes."""
    for layer in layers.all_layers(model):
        if not re.fullmatch(r"[A-Za-z0-9.][\w.\-/>]*", layer.name, re.ASCII):
            usable = "x" + re.sub(r"[^\w.\-]", "_", layer.name, flags=re.ASCII)
            internals.rename(layer, usable)


def compile_loss(model: Any, stored: KerasFile, custom: dict[str, Any], *, trust: bool) -> None:
    """The loss alone: custom metrics and optimisers are no concern of ours, and need not be importable."""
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
        if isinstance(config, str) and config not in custom:
            return package.losses.get(config)
        settings = config["config"] if isinstance(config, dict) else None
        if package is keras and isinstance(settings, dict) and settings.get("reduction") == "auto":
            settings["reduction"] = "sum_over_batch_size"
        return custom[config] if isinstance(config, str) else config and package.losses.deserialize(config, custom)

    try:
        loss = _revived(stored.compiled.get("loss"), revive)
    except Exception as error:
        raise EvaluationError(
            f"cannot rebuild the model's loss; if it is custom, name its file in `imports`: {describe(error)}"
        ) from error
    if stored.compiled:
        model.compile(optimizer="sgd", loss=loss, loss_weights=stored.compiled.get("loss_weights"))


def compile_metrics(model: Any, compiled: dict[str, Any], custom: dict[str, Any], trust: bool) -> None:
    """As the trainer compiled it, for Keras's own `evaluate`. Raises whatever Keras does."""
    package = layers.family(model)
    assert package is not None
    if not trust:
        require_no_code(compiled, _known_names(custom, [package]) | {*vars(package.losses), *vars(package.metrics)})

    def revive(module: ModuleType, config: Any) -> Any:
        return _revived(config, lambda one: module.get(one) if isinstance(one, dict) else custom.get(one, one))

    with package.utils.custom_object_scope(custom):
        metrics = {key: revive(package.metrics, compiled.get(key)) for key in ("metrics", "weighted_metrics")}
        loss = revive(package.losses, compiled.get("loss"))
    model.compile("sgd", loss, loss_weights=compiled.get("loss_weights"), run_eagerly=True, **metrics)


def _revived(config: Any, revive: Callable[[Any], Any]) -> Any:
    """Losses or metrics in the lists and dicts that hold them. `revive` gets each one's name or config."""
    if isinstance(config, dict) and config.get("class_name") == "__tuple__":
        config = config.get("items") or config["config"]["value"]
    if isinstance(config, list):
        return [_revived(item, revive) for item in config]
    if isinstance(config, dict) and "class_name" not in config:
        return {name: _revived(item, revive) for name, item in config.items()}
    if isinstance(config, dict) and isinstance(config["config"], dict) and config["class_name"] != "MeanMetricWrapper":
        config = config | {"config": {key: value for key, value in config["config"].items() if key != "fn"}}
    return config and revive(config)
