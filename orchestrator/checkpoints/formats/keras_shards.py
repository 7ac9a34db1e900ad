"""Keras 3 weights in shards: `NAME.weights.json` and `NAME_00000.weights.h5` onward.

The writer rewrites the JSON after every shard, so a JSON that parses proves nothing. It does count
each value before it starts the shard that will hold it, so until the end it claims more than is stored.
"""

import json
import math
from collections.abc import Collection
from pathlib import Path, PurePosixPath
from typing import Any

from orchestrator.checkpoints.candidate import Candidate
from orchestrator.checkpoints.formats import hdf5
from orchestrator.checkpoints.formats.base import TENSORFLOW, Format, Incomplete, Metadata
from orchestrator.checkpoints.formats.safetensors import files_beside
from orchestrator.checkpoints.sources.base import SourcePath
from orchestrator.core import limits


def _stored_bytes(node: Any) -> int:
    """Returns the bytes of all the values in an HDF5 dataset, or below a group."""
    if hasattr(node, "shape"):
        return math.prod(node.shape) * node.dtype.itemsize
    return sum(_stored_bytes(node[name]) for name in node)


def read_manifest(path: SourcePath | Path) -> tuple[list[str], float]:
    """Returns the shards' names, and the bytes of all their values. Raises Incomplete if the JSON is not whole."""
    try:
        with path.open("rb") as file:
            manifest = json.loads(file.read(limits.HEADER_BYTES))
        shards: set[str] = set()
        for entry in manifest["weight_map"].values():
            names = [entry] if isinstance(entry, str) else entry
            shards.update(map(str, names))
        return sorted(shards), float(manifest["metadata"]["total_size"])
    except (ValueError, KeyError, TypeError, AttributeError):
        raise Incomplete(f"{path.name} is cut short or damaged") from None


def _read_state(directory: SourcePath, candidate: Candidate) -> tuple[int | None, float | None]:
    """Returns the step and the learning rate. Raises Incomplete unless the shards hold all that the JSON claims."""
    shards, claimed = read_manifest(directory / candidate.name)
    stored = 0
    step = rate = None
    for name in shards:
        shard = str(PurePosixPath(candidate.folder, name))
        if candidate.file(shard) is None:
            raise Incomplete(f"the shard {shard} is missing")
        size = hdf5.require_closed(directory / shard)
        with (directory / shard).open() as file:
            try:
                stored += _stored_bytes(hdf5.open_root(hdf5.Window(file, 0, size)))
            except Exception as error:
                raise Incomplete(f"the shard {shard} is damaged ({error})") from None
            found_step, found_rate = hdf5.read_optimiser_state(hdf5.Window(file, 0, size))
        if step is None:
            step = found_step
        if rate is None:
            rate = found_rate
    if not shards or stored < claimed:
        raise Incomplete(f"its shards hold {stored} of {claimed:.0f} bytes")
    return step, rate


class KerasShards(Format):
    """Keras weights in several HDF5 files, which are known by the name of their JSON file."""

    name = "keras-shards"
    backend = TENSORFLOW
    suffixes = (".weights.json",)

    def group_of(self, name: str, others: Collection[str]) -> tuple[str, str] | None:
        shard = hdf5.SHARD.fullmatch(name) if name.endswith(".weights.h5") else None
        manifest = f"{shard[1]}.weights.json" if shard else name
        return (manifest, self.name) if manifest.endswith(".weights.json") and manifest in others else None

    def examine(self, directory: SourcePath, candidate: Candidate) -> Metadata | None:
        if candidate.grouping != self.name:
            return None
        manifest = candidate.file(candidate.name)
        may_mix_two_saves = manifest is not None and any(file.mtime_ns > manifest.mtime_ns for file in candidate.files)
        return Metadata(self, *_read_state(directory, candidate), must_settle=may_mix_two_saves)

    def stable_names(self, candidate: Candidate, stem: str) -> dict[str, str]:
        """Adds a link to each shard, since the loader looks for them beside the name that it is given."""
        return super().stable_names(candidate, stem) | files_beside(candidate)
