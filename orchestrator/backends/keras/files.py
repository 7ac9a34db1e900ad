"""Reads Keras's files: the architecture, if there is one, and the stored arrays."""

import json
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import xxhash

from orchestrator.backends.keras.orbax import KerasTree, read_keras_tree
from orchestrator.backends.shared import formats
from orchestrator.checkpoints.formats import keras_archive
from orchestrator.checkpoints.formats.keras_shards import read_manifest
from orchestrator.core import limits
from orchestrator.core.errors import EvaluationError, describe
from orchestrator.core.formatting import size
from orchestrator.protocol.messages import CheckpointCopy


def text(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


def listed(group: Any, name: str) -> list[str]:
    """Long lists are split over numbered attributes."""
    parts = (
        [name]
        if name in group.attrs
        else [f"{name}{i}" for i in range(len(group.attrs)) if f"{name}{i}" in group.attrs]
    )
    return [text(item) for part in parts for item in group.attrs[part]]


def member(group: Any, path: str) -> Any:
    """Refuses whatever would have HDF5 read another file."""
    for name in path.split("/"):
        if group.id.links.get_info(name.encode()).type != h5py.h5l.TYPE_HARD:
            raise EvaluationError(f"{path} in the checkpoint is a link, which Keras never writes")
        group = group[name]
    return group


def read_array(dataset: Any) -> np.ndarray:
    if isinstance(dataset, np.ndarray):
        return dataset
    if dataset.external or dataset.is_virtual:
        raise EvaluationError(f"{dataset.name} in the checkpoint points into another file, which Keras never writes")
    return np.asarray(dataset[()]).view("bfloat16") if dataset.dtype.kind == "V" else np.asarray(dataset[()])


@dataclass
class KerasFile:
    checkpoint: CheckpointCopy
    roots: list[Any]
    config: dict[str, Any] | None = None
    compiled: dict[str, Any] = field(default_factory=dict)
    version: str = ""
    assets: str = ""
    # For an Orbax folder, which has no HDF5 roots.
    tree: KerasTree | None = None

    @property
    def legacy_group(self) -> Any:
        """Where the layers are in the layout of `.h5` files; None for that of `.weights.h5`."""
        if self.tree:
            return None
        root = self.roots[0]
        if "layer_names" in root.attrs or "layer_names0" in root.attrs:
            return root
        return member(root, "model_weights") if "model_weights" in root and "vars" not in root else None

    def layer_name(self, path: str) -> str | None:
        """In the layout of `.weights.h5`. Keras 2 and the first releases of Keras 3 store none."""
        groups = (root.get(f"{path}/vars") for root in self.roots)
        return next((text(g.attrs["name"]) for g in groups if g is not None and "name" in g.attrs), None)

    def arrays(self, *, training: bool = False) -> dict[str, Any]:
        """The datasets by path, unread."""
        found: dict[str, Any] = {}
        groups = [("", root) for root in self.roots]
        while groups:
            prefix, group = groups.pop()
            for name in group:
                path = prefix + ("layers" if name == "_layer_checkpoint_dependencies" else name)
                if not training and path == "optimizer":
                    continue
                if isinstance(child := member(group, name), h5py.Dataset):
                    found[path] = child
                elif path.count("/") < 200:
                    groups.append((f"{path}/", child))
        return found


def _parse(content: str | bytes | None) -> Any:
    if content is not None and len(content) > limits.HEADER_BYTES:
        raise EvaluationError(f"the stored architecture is over the limit of {size(limits.HEADER_BYTES)}")
    return None if content is None else json.loads(content)


def _open_archive(checkpoint: CheckpointCopy, stack: ExitStack) -> KerasFile:
    path = checkpoint.path
    root: Path | zipfile.Path = path if path.is_dir() else zipfile.Path(stack.enter_context(zipfile.ZipFile(path)))
    config, metadata = _parse((root / keras_archive.CONFIG).read_bytes()), root / "metadata.json"
    assets, waiting = xxhash.xxh3_64(), [root / "assets"] if (root / "assets/").exists() else []
    while waiting:
        entry = waiting.pop()
        if entry.is_file():
            assets.update(entry.name.encode() + entry.read_bytes())
        else:
            waiting += sorted(entry.iterdir(), key=str)
    source = path / keras_archive.WEIGHTS if path.is_dir() else stack.enter_context(keras_archive.open_weights(path))
    version = _parse(metadata.read_bytes()).get("keras_version", "") if metadata.exists() else ""
    weights = stack.enter_context(h5py.File(source, "r"))
    return KerasFile(
        checkpoint, [weights], config, config.pop("compile_config", None) or {}, version, assets.hexdigest()
    )


def _open_orbax(checkpoint: CheckpointCopy) -> KerasFile:
    tree = read_keras_tree(checkpoint.path)
    config = _parse(tree.architecture)
    compiled = config.pop("compile_config", None) if config else None
    # It does not say which Keras wrote it. Taken for an earlier one, its augmenting layers are switched off.
    return KerasFile(checkpoint, [], config, compiled or {}, "3.13", tree=tree)


@contextmanager
def open_keras_file(checkpoint: CheckpointCopy) -> Iterator[KerasFile]:
    with ExitStack() as stack:
        try:
            if checkpoint.format == formats.KERAS_ARCHIVE:
                stored = _open_archive(checkpoint, stack)
            elif checkpoint.format == formats.KERAS_ORBAX:
                stored = _open_orbax(checkpoint)
            else:
                path = checkpoint.path
                shards = (
                    map(path.with_name, read_manifest(path)[0]) if checkpoint.format == formats.KERAS_SHARDS else [path]
                )
                roots = [stack.enter_context(h5py.File(shard, "r")) for shard in shards]
                attributes = roots[0].attrs
                config, compiled = (_parse(attributes.get("model_config")), _parse(attributes.get("training_config")))
                stored = KerasFile(checkpoint, roots, config, compiled or {}, text(attributes.get("keras_version", "")))
        except (OSError, ValueError, KeyError, zipfile.BadZipFile) as error:
            raise EvaluationError(f"the checkpoint is damaged: {describe(error)}") from None
        yield stored
