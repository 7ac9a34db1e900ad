"""Restores Keras's weights into a built model, after comparing every array with its variable."""

from functools import cached_property
from importlib import import_module
from typing import Any

import keras
import numpy as np
from keras.src.saving.saving_lib import H5IOStore

from orchestrator.errors import EvaluationError
from orchestrator.models import layers
from orchestrator.models.differences import TRAINING_STATE, Differences
from orchestrator.models.keras_files import KerasFile, listed, member, read_array, text
from orchestrator.models.paths import with_suffix
from orchestrator.models.stored_variables import NO_AVERAGES
from orchestrator.protocol import Format

# Layers from these modules do nothing on loading but assign their variables.
_PLAIN_MODULES = ("layers.layer", "layers.core", "layers.convolutional", "engine.base_layer", "normalization")


class _Recorder(H5IOStore):
    """Stands in for a file, to learn where Keras would store each variable."""

    def __init__(self) -> None:
        self.groups: dict[str, dict[str, Any]] = {}

    def __bool__(self) -> bool:
        return True

    def make(self, path: str, metadata: Any = None) -> dict[str, Any]:
        return self.groups.setdefault(f"{path}/vars".lstrip("/"), {})


class KerasWeights:
    """`restore` returns whether it did more than assign variables, which makes compiled functions stale."""

    def __init__(self, model: Any, *, ema: bool, check_names: bool) -> None:
        if (package := layers.family(model)) is None:
            raise EvaluationError(f"a Keras file can only be restored into a Keras model, not a {type(model).__name__}")
        self._model, self._ema, self._check_names = model, ema, check_names
        self._package, self._saving = package, import_module(f"{package.__name__}.src.saving.saving_lib")
        self._owners = layers.owners(model)

    def restore(self, stored: KerasFile) -> bool:
        is_legacy = stored.legacy_group is not None
        pairs = self._pair_by_position(stored.legacy_group) if is_legacy else self._pair_by_path(stored)
        is_plain = is_legacy or self._is_plain
        if is_plain:
            for variable, dataset in pairs:
                layers.assign(variable, read_array(dataset))
        else:
            self._let_keras_load(stored)
        if self._ema:
            self._apply_averages(stored)
        return not is_plain

    @cached_property
    def _expected(self) -> dict[str, Any]:
        recorder, skipped = _Recorder(), {id(thing) for thing in self._training_objects()}
        self._saving._save_state(self._model, recorder, None, "", skipped)
        entries = {
            f"{group}/{key}": value for group, values in recorder.groups.items() for key, value in values.items()
        }
        entries = {path.replace("_layer_checkpoint_dependencies", "layers"): value for path, value in entries.items()}
        return {
            path: value
            for path, value in entries.items()
            if id(value) in self._owners or not TRAINING_STATE.search(path)
        }

    def _training_objects(self) -> list[Any]:
        return [value for value in vars(self._model).values() if layers.is_training_object(value)]

    @cached_property
    def _is_plain(self) -> bool:
        loaders = (type(layer).load_own_variables.__module__ for layer in layers.all_layers(self._model))
        return all(map(layers.is_variable, self._expected.values())) and all(
            module.startswith(("keras.", "tf_keras.")) and any(part in module for part in _PLAIN_MODULES)
            for module in loaders
        )

    def _pair_by_path(self, stored: KerasFile) -> list[tuple[Any, Any]]:
        arrays, differences, pairs = stored.arrays(), Differences(), []
        for path, variable in self._expected.items():
            layer = self._owners.get(id(variable))
            label = f"{path} ({layer.name}/{variable.name})" if layer else path
            if (dataset := arrays.get(path)) is None:
                differences.missing.append(label)
                continue
            differences.compare_shapes(
                label, dataset.shape, np.shape(variable) if not layers.is_variable(variable) else variable.shape
            )
            if layer and self._check_names and path.endswith("/0") and "layers/" in path:
                name = dataset.parent.attrs.get("name")
                differences.compare_names(None if name is None else text(name), layer.name, type(layer).__name__)
            pairs.append((variable, dataset))
        differences.unexpected = sorted(
            p for p in arrays.keys() - self._expected.keys() if not self._is_for_training(p, arrays[p])
        )
        differences.check()
        return pairs

    def _is_for_training(self, path: str, array: Any) -> bool:
        owner = getattr(self._model, path.partition("/")[0], None)
        is_kernel = array.ndim > 1 and "optimi" not in path and not path.startswith("metrics")
        return bool(TRAINING_STATE.search(path) and not is_kernel) or layers.is_training_object(owner)

    def _pair_by_position(self, group: Any) -> list[tuple[Any, Any]]:
        """The old layout lists the layers that have weights, in order, and then the model's own weights."""
        model, differences, pairs = self._model, Differences(), []
        theirs = [(name, member(group, name)) for name in listed(group, "layer_names")]
        theirs = [(name, layer) for name, layer in theirs if listed(layer, "weight_names")]
        ours = [
            (layer, layer.trainable_weights + layer.non_trainable_weights) for layer in model.layers if layer.weights
        ]
        differences.missing = [f"layer {layer.name}" for layer, _ in ours[len(theirs) :]]
        differences.unexpected = [f"layer {name}" for name, _ in theirs[len(ours) :]]
        for (name, stored_layer), (layer, weights) in zip(theirs, ours, strict=False):
            if self._check_names:
                differences.compare_names(name, layer.name, type(layer).__name__)
            pairs += _pair_in_order(layer.name, stored_layer, weights, differences)
        in_layers = {id(weight) for _, weights in ours for weight in weights}
        own = [w for w in model.trainable_weights + model.non_trainable_weights if id(w) not in in_layers]
        if "top_level_model_weights" in group:
            pairs += _pair_in_order(model.name, member(group, "top_level_model_weights"), own, differences)
        else:
            differences.missing += map(layers.variable_name, own)
        differences.check()
        refuse_theano_kernels(group, model)
        return pairs

    def _let_keras_load(self, stored: KerasFile) -> None:
        path, found = stored.checkpoint.path, stored.checkpoint.format
        options = {"objects_to_skip": self._training_objects()} if self._package is keras else {}
        if found is Format.KERAS_SHARDS or path.is_dir():
            self._saving.load_weights_only(
                self._model, str(path / "model.weights.h5" if path.is_dir() else path), **options
            )
            return
        with with_suffix(path, ".keras" if found is Format.KERAS_ARCHIVE else ".weights.h5") as alias:
            self._saving.load_weights_only(self._model, alias, **options)

    def _apply_averages(self, stored: KerasFile) -> None:
        weights = self._model.trainable_weights
        if stored.legacy_group is None:
            datasets = self._averages_by_position(stored)
        else:
            group = stored.roots[0].get("optimizer_weights")
            names = listed(group, "weight_names") if group else []
            datasets = [member(group, name) for name in names if name.endswith("_average") or "average/" in name]
        if not datasets:
            raise EvaluationError(NO_AVERAGES)
        if [dataset.shape for dataset in datasets] != [tuple(weight.shape) for weight in weights]:
            raise EvaluationError("the stored moving averages do not match the model's trainable weights")
        for weight, dataset in zip(weights, datasets, strict=True):
            layers.assign(weight, read_array(dataset))

    def _averages_by_position(self, stored: KerasFile) -> list[Any]:
        """Slots have no names here, and momenta look just like averages: only the optimiser can tell."""
        package, config = self._package, stored.compiled.get("optimizer")
        if not isinstance(config, dict):
            if (compiled := getattr(self._model, "optimizer", None)) is None:
                raise EvaluationError(
                    'with weights alone, weights = "ema" needs `model` to compile with the trainer\'s optimiser'
                )
            config = package.optimizers.serialize(compiled)
        optimiser = package.optimizers.deserialize(config)
        prefix = (
            "optimizer/inner_optimizer"
            if "optimizer/inner_optimizer/vars/0" in stored.arrays(training=True)
            else "optimizer"
        )
        optimiser = getattr(optimiser, "inner_optimizer", optimiser)
        if not getattr(optimiser, "use_ema", False):
            raise EvaluationError(NO_AVERAGES)
        optimiser.build(self._model.trainable_weights)
        arrays = {
            path: array for path, array in stored.arrays(training=True).items() if path.startswith(f"{prefix}/vars/")
        }
        slots = [arrays.get(f"{prefix}/vars/{index}") for index in range(len(arrays))]
        if [getattr(slot, "shape", None) for slot in slots] != [
            tuple(variable.shape) for variable in optimiser.variables
        ]:
            raise EvaluationError(f"{NO_AVERAGES}: its optimiser's state differs from that of the model's optimiser")
        position = {id(variable): index for index, variable in enumerate(optimiser.variables)}
        return [slots[position[id(average)]] for average in optimiser._model_variables_moving_average]


def _role(name: str) -> str:
    return name.removesuffix(":0").rpartition("/")[2]


def _pair_in_order(layer: str, group: Any, weights: list[Any], differences: Differences) -> list[tuple[Any, Any]]:
    names = listed(group, "weight_names")
    differences.missing += [f"{layer}/{_role(weight.name)}" for weight in weights[len(names) :]]
    differences.unexpected += names[len(weights) :]
    stored_roles, roles = [_role(name) for name in names], [_role(weight.name) for weight in weights]
    # Freezing a part of a nested model reorders its weights, and those of normalisation all look alike.
    if stored_roles != roles and sorted(stored_roles) == sorted(roles):
        differences.renamed.append(f"{layer} has its weights in another order; make the same layers trainable")
    pairs = [(weight, member(group, name)) for weight, name in zip(weights, names, strict=False)]
    for weight, dataset in pairs:
        differences.compare_shapes(f"{layer}/{_role(weight.name)}", dataset.shape, weight.shape)
    return pairs


def refuse_theano_kernels(group: Any, model: Any) -> None:
    is_theano = text(group.attrs.get("backend", group.file.attrs.get("backend", ""))) == "theano"
    if is_theano and any("Conv" in type(layer).__name__ for layer in layers.all_layers(model)):
        raise EvaluationError("Theano wrote this file, and its convolution kernels are mirrored; convert it first")
