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
        """Returns the dict into which Keras puts the variables of the layer at that path."""
        path = path.replace("_layer_checkpoint_dependencies", "layers")
        if metadata:
            self.names[path] = metadata["name"]
        return self._groups.setdefault(f"{path}/vars".lstrip("/"), {})

    @cached_property
    def variables(self) -> dict[str, Any]:
        return {f"{group}/{key}": value for group, values in self._groups.items() for key, value in values.items()}


def _is_in_nested_list(path: str) -> bool:
    return any(pairing.split_number(part)[0] == "container" for part in path.split("/")[1:])


def _is_plain_module(module: str) -> bool:
    return module.startswith(("keras.", "tf_keras.")) and any(part in module for part in _PLAIN_MODULES)


class KerasWeights:
    """Restores the weights of Keras's files into one model, as often as needed."""

    def __init__(self, model: Any, *, ema: bool, check_names: bool) -> None:
        if (package := layers.family(model)) is None:
            raise EvaluationError(f"a Keras file can only be restored into a Keras model, not a {type(model).__name__}")
        self._model = model
        self._ema = ema
        self._check_names = check_names
        self._package = package
        self._owners = layers.owners(model)

    def restore(self, stored: KerasFile) -> bool:
        """Restores the file's weights, or raises EvaluationError if they do not fit the model.

        Returns whether it did more than assign variables, which makes compiled functions stale.
        """
        if stored.tree:
            for variable, leaf in pair_by_path(self._model.weights, stored.tree, ema=self._ema):
                layers.assign(variable, leaf.read())
            internals.load_assets(self._model, stored.tree.assets)
            return bool(stored.tree.assets)
        if stored.legacy_group is not None:
            legacy = LegacyPairing(self._model, stored.legacy_group, check_names=self._check_names)
            pairs = legacy.pairs
            needs_keras = False
        else:
            pairs, has_moved = self._pair_by_path(stored)
            needs_keras = not self._is_plain and not has_moved
        if needs_keras:
            self._let_keras_load(stored)
        else:
            for variable, dataset in pairs:
                layers.assign(variable, read_array(dataset))
        if self._ema:
            self._apply_averages(stored)
        return stored.legacy_group is None and not self._is_plain

    def _record_layout(self, *, as_older_keras: bool) -> _Layout:
        """Returns where Keras would store each of the model's variables, without those that only training needs."""
        layout = _Layout()
        skipped = {id(value) for value in self._training_objects()}
        with internals.without_nested_lists(self._package) if as_older_keras else nullcontext():
            internals.save_state(self._package, self._model, layout, skipped)
        for path, value in list(layout.variables.items()):
            if id(value) not in self._owners and TRAINING_STATE.search(path):
                del layout.variables[path]
        return layout

    @cached_property
    def _layout(self) -> _Layout:
        return self._record_layout(as_older_keras=False)

    @cached_property
    def _old_layout(self) -> _Layout:
        """The layout in which an older Keras stored the model.

        It is the same as `_layout`, unless the model has nested lists and the older Keras stored all of its variables.
        """
        if not any(map(_is_in_nested_list, self._layout.variables)):
            return self._layout
        old = self._record_layout(as_older_keras=True)
        return old if len(old.variables) == len(self._layout.variables) else self._layout

    def _training_objects(self) -> list[Any]:
        return [value for value in vars(self._model).values() if layers.is_training_object(value)]

    @cached_property
    def _is_plain(self) -> bool:
        """Whether loading the model would only assign variables, so that we can do it without Keras."""
        loader_modules = (type(layer).load_own_variables.__module__ for layer in layers.all_layers(self._model))
        if not all(map(layers.is_variable, self._layout.variables.values())):
            return False
        return all(map(_is_plain_module, loader_modules))

    def _stored_layer_names(self, stored: KerasFile, layout: _Layout) -> dict[str, str]:
        """Returns the names that the file has for the layers, by path. Returns none if names are not checked."""
        if not self._check_names:
            return {}
        return {path: name for path in layout.names if (name := stored.layer_name(path))}

    def _pair_by_path(self, stored: KerasFile) -> tuple[list[tuple[Any, Any]], bool]:
        """Returns each variable with its dataset, and whether a layer was found by its name in another place.

        Raises EvaluationError unless they fit exactly.
        """
        arrays = stored.arrays()
        differences = Differences()
        pairs = []
        layout = self._layout if any(map(_is_in_nested_list, arrays)) else self._old_layout
        names = self._stored_layer_names(stored, layout)
        # Only Keras can load what is not a variable, and it does so only by position.
        can_move = names and all(map(layers.is_variable, layout.variables.values()))
        moved = pairing.moved_groups(layout.names, names) if can_move else {}
        expected = {pairing.relocated(path, moved): variable for path, variable in layout.variables.items()}
        for path, variable in expected.items():
            layer = self._owners.get(id(variable))
            label = f"{path} ({layer.name}/{variable.name})" if layer else path
            if (dataset := arrays.get(path)) is None:
                differences.missing.append(label)
                continue
            shape = variable.shape if layers.is_variable(variable) else np.shape(variable)
            differences.compare_shapes(label, dataset.shape, shape)
            if layer and path.endswith("/0") and "layers/" in path:
                stored_name = names.get(path.removesuffix("/vars/0"))
                pairing.compare_names(differences, stored_name, layer.name, type(layer).__name__)
            pairs.append((variable, dataset))
        unused = arrays.keys() - expected.keys()
        differences.unexpected = sorted(path for path in unused if not self._is_for_training(path, arrays[path]))
        differences.check()
        return pairs, bool(moved)

    def _is_for_training(self, path: str, array: Any) -> bool:
        """Returns whether a stored array is state that only training needs."""
        owner = getattr(self._model, path.partition("/")[0], None)
        is_kernel = array.ndim > 1 and "optimi" not in path and not path.startswith("metrics")
        return bool(TRAINING_STATE.search(path) and not is_kernel) or layers.is_training_object(owner)

    def _let_keras_load(self, stored: KerasFile) -> None:
        path = stored.checkpoint.path
        file_format = stored.checkpoint.format
        options = {"objects_to_skip": self._training_objects()} if self._package is keras else {}
        if file_format == formats.KERAS_SHARDS or path.is_dir():
            weights_file = path / "model.weights.h5" if path.is_dir() else path
            internals.load_weights_only(self._package, self._model, str(weights_file), **options)
            return
        suffix = ".keras" if file_format == formats.KERAS_ARCHIVE else ".weights.h5"
        with with_suffix(path, suffix) as alias:
            internals.load_weights_only(self._package, self._model, alias, **options)

    def _apply_averages(self, stored: KerasFile) -> None:
        """Replaces the trainable weights with the moving averages that the optimiser stored."""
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

    def _rebuild_optimiser(self, stored: KerasFile) -> Any:
        """Returns a new optimiser like the one that the file describes, or else like the model's own."""
        config = stored.compiled.get("optimizer")
        if not isinstance(config, dict):
            compiled = getattr(self._model, "optimizer", None)
            if compiled is None:
                raise EvaluationError(
                    'with weights alone, weights = "ema" needs `model` to compile with the trainer\'s optimiser'
                )
            config = self._package.optimizers.serialize(compiled)
        optimiser = self._package.optimizers.deserialize(config)
        return getattr(optimiser, "inner_optimizer", optimiser)

    def _averages_by_position(self, stored: KerasFile) -> list[Any]:
        """Returns the datasets of the moving averages, in the layout of `.weights.h5`.

        Slots have no names there, and momenta look just like averages, so only the optimiser can tell them apart.
        """
        optimiser = self._rebuild_optimiser(stored)
        arrays = stored.arrays(training=True)
        prefix = "optimizer/inner_optimizer" if "optimizer/inner_optimizer/vars/0" in arrays else "optimizer"
        if not getattr(optimiser, "use_ema", False):
            raise EvaluationError(NO_AVERAGES)
        optimiser.build(self._model.trainable_weights)
        slot_paths = [path for path in arrays if path.startswith(f"{prefix}/vars/")]
        slots = [arrays.get(f"{prefix}/vars/{index}") for index in range(len(slot_paths))]
        stored_shapes = [getattr(slot, "shape", None) for slot in slots]
        if stored_shapes != [tuple(variable.shape) for variable in optimiser.variables]:
            raise EvaluationError(f"{NO_AVERAGES}: its optimiser's state differs from that of the model's optimiser")
        position = {id(variable): index for index, variable in enumerate(optimiser.variables)}
        return [slots[position[id(average)]] for average in internals.moving_averages(optimiser)]
