"""Restores Keras's weights into a built model, after comparing every array with its variable."""

from contextlib import nullcontext
from functools import cached_property
from typing import Any

import keras
import numpy as np

from orchestrator.backends.keras import internals, layers, pairing
from orchestrator.backends.keras.files import KerasFile, listed, member, read_array
from orchestrator.backends.keras.legacy_h5 import LegacyPairing
from orchestrator.backends.keras.orbax import pair_by_path
from orchestrator.backends.keras.suffixes import with_suffix
from orchestrator.backends.shared import formats
from orchestrator.backends.shared.differences import NO_AVERAGES, TRAINING_STATE, Differences
from orchestrator.core.errors import EvaluationError

# Layers from these modules do nothing on loading but assign their variables.
_PLAIN_MODULES = ("layers.layer", "layers.core", "layers.convolutional", "engine.base_layer", "normalization")


class _Layout(internals.H5IOStore):
    """Stands in for a file, to learn where Keras would store each variable and what it calls each layer."""

    def __init__(self) -> None:
        self._groups: dict[str, dict[str, Any]] = {}
        self.names: dict[str, str] = {}

    def __bool__(self) -> bool:
        return True

    def make(self, path: str, metadata: Any = None) -> dict[str, Any]:
        path = path.replace("_layer_checkpoint_dependencies", "layers")
        if metadata:
            self.names[path] = metadata["name"]
        return self._groups.setdefault(f"{path}/vars".lstrip("/"), {})

    @cached_property
    def variables(self) -> dict[str, Any]:
        return {f"{group}/{key}": value for group, values in self._groups.items() for key, value in values.items()}


def _is_in_nested_list(path: str) -> bool:
    return any(pairing.split_number(part)[0] == "container" for part in path.split("/")[1:])


class KerasWeights:
    """`restore` returns whether it did more than assign variables, which makes compiled functions stale."""

    def __init__(self, model: Any, *, ema: bool, check_names: bool) -> None:
        if (package := layers.family(model)) is None:
            raise EvaluationError(f"a Keras file can only be restored into a Keras model, not a {type(model).__name__}")
        self._model, self._ema, self._check_names = model, ema, check_names
        self._package = package
        self._owners = layers.owners(model)

    def restore(self, stored: KerasFile) -> bool:
        if stored.tree:
            for variable, leaf in pair_by_path(self._model.weights, stored.tree, ema=self._ema):
                layers.assign(variable, leaf.read())
            internals.load_assets(self._model, stored.tree.assets)
            return bool(stored.tree.assets)
        if stored.legacy_group is not None:
            legacy = LegacyPairing(self._model, stored.legacy_group, check_names=self._check_names)
            pairs, by_keras = legacy.pairs, False
        else:
            pairs, has_moved = self._pair_by_path(stored)
            by_keras = not self._is_plain and not has_moved
        if by_keras:
            self._let_keras_load(stored)
        else:
            for variable, dataset in pairs:
                layers.assign(variable, read_array(dataset))
        if self._ema:
            self._apply_averages(stored)
        return stored.legacy_group is None and not self._is_plain

    def _record(self, *, as_of_old: bool) -> _Layout:
        layout, skipped = _Layout(), {id(thing) for thing in self._training_objects()}
        with internals.without_nested_lists(self._package) if as_of_old else nullcontext():
            internals.save_state(self._package, self._model, layout, skipped)
        for path, value in list(layout.variables.items()):
            if id(value) not in self._owners and TRAINING_STATE.search(path):
                del layout.variables[path]
        return layout

    @cached_property
    def _layout(self) -> _Layout:
        return self._record(as_of_old=False)

    @cached_property
    def _old_layout(self) -> _Layout:
        """Today's, unless the model has nested lists and an older Keras stored all of its variables."""
        if not any(map(_is_in_nested_list, self._layout.variables)):
            return self._layout
        old = self._record(as_of_old=True)
        return old if len(old.variables) == len(self._layout.variables) else self._layout

    def _training_objects(self) -> list[Any]:
        return [value for value in vars(self._model).values() if layers.is_training_object(value)]

    @cached_property
    def _is_plain(self) -> bool:
        loaders = (type(layer).load_own_variables.__module__ for layer in layers.all_layers(self._model))
        return all(map(layers.is_variable, self._layout.variables.values())) and all(
            module.startswith(("keras.", "tf_keras.")) and any(part in module for part in _PLAIN_MODULES)
            for module in loaders
        )

    def _pair_by_path(self, stored: KerasFile) -> tuple[list[tuple[Any, Any]], bool]:
        """Also returns whether a layer was found by its name in another place."""
        arrays, differences, pairs = stored.arrays(), Differences(), []
        layout = self._layout if any(map(_is_in_nested_list, arrays)) else self._old_layout
        names = {path: name for path in layout.names if self._check_names and (name := stored.layer_name(path))}
        # What is no variable, only Keras can load, and only by position.
        can_move = names and all(map(layers.is_variable, layout.variables.values()))
        moved = pairing.moved_groups(layout.names, names) if can_move else {}
        expected = {pairing.relocated(path, moved): variable for path, variable in layout.variables.items()}
        for path, variable in expected.items():
            layer = self._owners.get(id(variable))
            label = f"{path} ({layer.name}/{variable.name})" if layer else path
            if (dataset := arrays.get(path)) is None:
                differences.missing.append(label)
                continue
            differences.compare_shapes(
                label, dataset.shape, np.shape(variable) if not layers.is_variable(variable) else variable.shape
            )
            if layer and path.endswith("/0") and "layers/" in path:
                pairing.compare_names(
                    differences, names.get(path.removesuffix("/vars/0")), layer.name, type(layer).__name__
                )
            pairs.append((variable, dataset))
        differences.unexpected = sorted(
            p for p in arrays.keys() - expected.keys() if not self._is_for_training(p, arrays[p])
        )
        differences.check()
        return pairs, bool(moved)

    def _is_for_training(self, path: str, array: Any) -> bool:
        owner = getattr(self._model, path.partition("/")[0], None)
        is_kernel = array.ndim > 1 and "optimi" not in path and not path.startswith("metrics")
        return bool(TRAINING_STATE.search(path) and not is_kernel) or layers.is_training_object(owner)

    def _let_keras_load(self, stored: KerasFile) -> None:
        path, found = stored.checkpoint.path, stored.checkpoint.format
        options = {"objects_to_skip": self._training_objects()} if self._package is keras else {}
        if found == formats.KERAS_SHARDS or path.is_dir():
            internals.load_weights_only(
                self._package, self._model, str(path / "model.weights.h5" if path.is_dir() else path), **options
            )
            return
        with with_suffix(path, ".keras" if found == formats.KERAS_ARCHIVE else ".weights.h5") as alias:
            internals.load_weights_only(self._package, self._model, alias, **options)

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
        return [slots[position[id(average)]] for average in internals.moving_averages(optimiser)]
