"""Rewrites a stored architecture where the installed Keras cannot read what an earlier one wrote."""

import inspect
import json
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

import h5py

from orchestrator.backends.keras import internals
from orchestrator.backends.keras.files import KerasFile
from orchestrator.backends.keras.safety import tables_in
from orchestrator.backends.shared import formats
from orchestrator.checkpoints.formats.keras_archive import CONFIG

_RENAMED = {"OrthogonalInitializer": "Orthogonal", "IdentityInitializer": "Identity", "STFTInitializer": "STFT"}
_DROPPED_ARGUMENTS = {"RandomRotation": "value_range"}
# These ran only on a GPU, and compute what the plain layers do with these settings.
_CUDNN = {"CuDNNLSTM": ("LSTM", {}), "CuDNNGRU": ("GRU", {"reset_after": True})}
_OPERATION = "keras.ops>"


def operations() -> dict[str, type]:
    """Returns the classes behind operations such as `keras.ops.relu`, under the names that `upgraded` gives them."""
    modules = internals.operation_modules()
    return {
        _OPERATION + name: value
        for module in modules
        for name, value in vars(module).items()
        if inspect.isclass(value) and value.__module__ == module.__name__
    }


def stale_training_flags(config: Any, version: str) -> list[dict[str, Any]]:
    """Returns the arguments of the calls that Keras 3 stored with `training=True`, as it did for augmenting layers.

    Before 3.16, the model's own `training` overrode them. From 3.16 on, they would stay on during evaluation.
    """
    release = re.match(r"3\.(\d+)", version)
    if not release or int(release[1]) >= 16:
        return []
    calls = (table["kwargs"] for table in tables_in(config) if table.keys() == {"args", "kwargs"})
    return [call for call in calls if call.get("training") is True]


def upgraded(stored: KerasFile) -> Any:
    """Returns a copy of the stored architecture that the installed Keras reads as it was meant."""
    config = deepcopy(stored.config)
    for call in stale_training_flags(config, stored.version):
        del call["training"]
    # Keras 3 writes bare operations into an `.h5` file without their module, and then takes them for layers.
    bare = operations() if stored.legacy_group is not None and stored.version.startswith("3") else {}
    for table in tables_in(config):
        kind = table.get("class_name")
        arguments = table.get("config")
        if not isinstance(kind, str) or not isinstance(arguments, dict):
            continue
        if kind in _RENAMED:
            table["class_name"] = _RENAMED[kind]
        elif kind in _DROPPED_ARGUMENTS:
            arguments.pop(_DROPPED_ARGUMENTS[kind], None)
        elif kind in _CUDNN:
            table["class_name"], settings = _CUDNN[kind]
            arguments |= {"activation": "tanh", "recurrent_activation": "sigmoid", **settings}
        elif _OPERATION + kind in bare and "inbound_nodes" in table and "trainable" not in arguments:
            table["class_name"] = _OPERATION + kind
    return config


@contextmanager
def with_architecture(stored: KerasFile, config: Any) -> Iterator[Path]:
    """Yields the checkpoint's path if it holds this architecture, and otherwise that of a temporary copy which does."""
    path = stored.checkpoint.path
    if config == stored.config:
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "model")
        if path.is_dir():
            shutil.copytree(path, copy, copy_function=shutil.copyfile)
            (copy / CONFIG).write_text(json.dumps(config))
        elif stored.checkpoint.format == formats.KERAS_ARCHIVE:
            with zipfile.ZipFile(path) as old, zipfile.ZipFile(copy, "w") as new:
                new.writestr(CONFIG, json.dumps(config))
                for name in old.namelist():
                    if name == CONFIG:
                        continue
                    with old.open(name) as source, new.open(name, "w", force_zip64=True) as target:
                        shutil.copyfileobj(source, target)
        else:
            with h5py.File(shutil.copyfile(path, copy), "a") as file:
                file.attrs["model_config"] = json.dumps(config)
        yield copy
