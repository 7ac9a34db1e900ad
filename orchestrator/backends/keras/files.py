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
    """Returns the texts in a group's list attribute. Keras splits a long list over numbered attributes."""
    if name in group.attrs:
        parts = [name]
    else:
        parts = [f"{name}{i}" for i in range(len(group.attrs)) if f"{name}{i}" in group.attrs]
    return [text(item) for part in parts for item in group.attrs[part]]


def member(group: Any, path: str) -> Any:
    """Returns the member at that path. Raises EvaluationError for a link, which could make HDF5 read another file."""
    for name in path.split("/"):
        if group.id.links.get_info(name.encode()).type != h5py.h5l.TYPE_HARD:
            raise EvaluationError(f"{path} in the checkpoint is a link, which Keras never writes")
        group = group[name]
    return group


def read_array(dataset: Any) -> np.ndarray:
    """Returns a dataset's values. Raises EvaluationError if they lie in another file."""
    if isinstance(dataset, np.ndarray):
        return dataset
    if dataset.external or dataset.is_virtual:
        raise EvaluationError(f"{dataset.name} in the checkpoint points into another file, which Keras never writes")
    array = np.asarray(dataset[()])
    # HDF5 has no type for bfloat16, so it is stored as opaque bytes.
    return array.view("bfloat16") if dataset.dtype.kind == "V" else array


@dataclass
class KerasFile:
    """An open checkpoint in any of Keras's formats."""

    checkpoint: CheckpointCopy
    # The open HDF5 files. A sharded checkpoint has several.
    roots: list[Any]
    config: dict[str, Any] | None = None
    compiled: dict[str, Any] = field(default_factory=dict)
    version: str = ""
    # A digest of an archive's assets, such as vocabularies.
    assets: str = ""
    # This is set only for an Orbax folder, which has no HDF5 roots.
    tree: KerasTree | None = None

    @property
    def legacy_group(self) -> Any:
        """The group that holds the layers in the layout of `.h5` files. It is None for any other layout."""
        if self.tree:
            return None
        root = self.roots[0]
        if "layer_names" in root.attrs or "layer_names0" in root.attrs:
            return root
        if "model_weights" in root and "vars" not in root:
            return member(root, "model_weights")
        return None

    def layer_name(self, path: str) -> str | None:
        """Returns the name of the layer at that path in the layout of `.weights.h5`, or None.

        Keras 2 and the first releases of Keras 3 store no names.
        """
        for root in self.roots:
            group = root.get(f"{path}/vars")
            if group is not None and "name" in group.attrs:
                return text(group.attrs["name"])
        return None

    def arrays(self, *, training: bool = False) -> dict[str, Any]:
        """Returns the datasets by path, without reading them. The optimiser's are left out unless `training` is set."""
        datasets: dict[str, Any] = {}
        groups = [("", root) for root in self.roots]
        while groups:
            prefix, group = groups.pop()
            for name in group:
                path = prefix + ("layers" if name == "_layer_checkpoint_dependencies" else name)
                if not training and path == "optimizer":
                    continue
                child = member(group, name)
                if isinstance(child, h5py.Dataset):
                    datasets[path] = child
                elif path.count("/") < 200:
                    groups.append((f"{path}/", child))
        return datasets


def _parse_json(content: str | bytes | None) -> Any:
    if content is not None and len(content) > limits.HEADER_BYTES:
        raise EvaluationError(f"the stored architecture is over the limit of {size(limits.HEADER_BYTES)}")
    return None if content is None else json.loads(content)


def _digest_of_assets(root: Path | zipfile.Path) -> str:
    """Returns a digest of the names and contents of the files in an archive's folder of assets."""
    digest = xxhash.xxh3_64()
    waiting = [root / "assets"] if (root / "assets/").exists() else []
    while waiting:
        entry = waiting.pop()
        if entry.is_file():
            digest.update(entry.name.encode() + entry.read_bytes())
        else:
            waiting += sorted(entry.iterdir(), key=str)
    return digest.hexdigest()


def _open_archive(checkpoint: CheckpointCopy, stack: ExitStack) -> KerasFile:
    """Opens a `.keras` archive, whether it is a zip file or a folder."""
    path = checkpoint.path
    root: Path | zipfile.Path = path if path.is_dir() else zipfile.Path(stack.enter_context(zipfile.ZipFile(path)))
    config = _parse_json((root / keras_archive.CONFIG).read_bytes())
    assets = _digest_of_assets(root)
    source = path / keras_archive.WEIGHTS if path.is_dir() else stack.enter_context(keras_archive.open_weights(path))
    metadata = root / "metadata.json"
    version = _parse_json(metadata.read_bytes()).get("keras_version", "") if metadata.exists() else ""
    weights = stack.enter_context(h5py.File(source, "r"))
    compiled = config.pop("compile_config", None)
    return KerasFile(checkpoint, [weights], config, compiled or {}, version, assets)


def _open_hdf5(checkpoint: CheckpointCopy, stack: ExitStack) -> KerasFile:
    """Opens one HDF5 file, or all the shards that a manifest lists."""
    path = checkpoint.path
    is_sharded = checkpoint.format == formats.KERAS_SHARDS
    shards = map(path.with_name, read_manifest(path)[0]) if is_sharded else [path]
    roots = [stack.enter_context(h5py.File(shard, "r")) for shard in shards]
    attributes = roots[0].attrs
    config = _parse_json(attributes.get("model_config"))
    compiled = _parse_json(attributes.get("training_config"))
    return KerasFile(checkpoint, roots, config, compiled or {}, text(attributes.get("keras_version", "")))


def _open_orbax(checkpoint: CheckpointCopy) -> KerasFile:
    tree = read_keras_tree(checkpoint.path)
    config = _parse_json(tree.architecture)
    compiled = config.pop("compile_config", None) if config else None
    # The folder does not say which Keras wrote it. We assume an early one, so augmenting layers are switched off.
    return KerasFile(checkpoint, [], config, compiled or {}, "3.13", tree=tree)


@contextmanager
def open_keras_file(checkpoint: CheckpointCopy) -> Iterator[KerasFile]:
    """Opens the checkpoint for the length of the block. Raises EvaluationError if it is damaged."""
    with ExitStack() as stack:
        try:
            if checkpoint.format == formats.KERAS_ARCHIVE:
                stored = _open_archive(checkpoint, stack)
            elif checkpoint.format == formats.KERAS_ORBAX:
                stored = _open_orbax(checkpoint)
            else:
                stored = _open_hdf5(checkpoint, stack)
        except (OSError, ValueError, KeyError, zipfile.BadZipFile) as error:
            raise EvaluationError(f"the checkpoint is damaged: {describe(error)}") from None
        yield stored
