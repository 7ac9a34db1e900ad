"""Reads Orbax's arrays through TensorStore. That needs none of the devices that saved them, and writes nothing."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from orchestrator.checkpoints.formats.orbax import TREE
from orchestrator.checkpoints.parsers.ocdbt import MANIFEST
from orchestrator.core.errors import EvaluationError, JobError, describe, missing_extra
from orchestrator.core.processes import own_threads

# The keys that lead to an array in a checkpoint's tree.
Place = tuple[str, ...]


@dataclass
class Leaf:
    """An array that is opened and read only on demand."""

    name: str
    specification: dict[str, Any]
    context: Any

    @cached_property
    def _opened(self) -> Any:
        import tensorstore

        return self._wait_for(lambda: tensorstore.open(self.specification, read=True, open=True, context=self.context))

    def _wait_for(self, start: Any) -> Any:
        """Starts an operation of TensorStore and returns its result. Raises EvaluationError for damaged data."""
        try:
            return start().result()
        except ValueError as error:
            raise EvaluationError(f"{self.name} in the checkpoint is damaged: {describe(error, 200)}") from None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._opened.shape)

    @property
    def dtype(self) -> np.dtype:
        return self._opened.dtype.numpy_dtype

    def read(self) -> np.ndarray:
        return self._wait_for(self._opened.read)


def _make_context() -> Any:
    """Returns a TensorStore context that keeps to this worker's threads. Raises JobError if it is not installed."""
    try:
        import tensorstore
    except ModuleNotFoundError:
        raise JobError(missing_extra("orbax", "tensorstore", "an Orbax checkpoint")) from None
    limit = {"limit": own_threads()}
    return tensorstore.Context({"data_copy_concurrency": limit, "file_io_concurrency": limit})


def read_tree(folder: Path) -> dict[Place, Leaf]:
    """Returns the arrays of one saved tree by their places, without reading their values."""
    metadata = json.loads((folder / TREE).read_bytes())
    context = _make_context()
    leaves = {}
    files = {"driver": "file", "path": f"{folder}/"}
    is_one_store = metadata.get("use_ocdbt", (folder / MANIFEST).exists())
    for entry in metadata["tree_metadata"].values():
        if entry["value_metadata"]["skip_deserialize"] or entry["value_metadata"]["value_type"] == "string":
            continue
        place = tuple(str(key["key"]) for key in entry["key_metadata"])
        specification = {
            "driver": "zarr3" if metadata.get("use_zarr3") else "zarr",
            "kvstore": {"driver": "ocdbt", "base": files} if is_one_store else files,
            "path": ".".join(place),
            # Otherwise a chunk that is missing reads as zeros.
            "fill_missing_data_reads": not metadata.get("store_array_data_equal_to_fill_value"),
        }
        leaves[place] = Leaf(".".join(place), specification, context)
    return leaves


def read_items(checkpoint: Path) -> dict[Place, Leaf]:
    """Returns the arrays of all the checkpoint's trees. An array's place starts with its item, if it is in one."""
    if (checkpoint / TREE).exists():
        return read_tree(checkpoint)
    trees = sorted(path.parent for path in checkpoint.glob(f"*/{TREE}"))
    return {(tree.name, *place): leaf for tree in trees for place, leaf in read_tree(tree).items()}
