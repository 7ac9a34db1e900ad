"""Orbax's folders. Each holds one tree of arrays, or several items of which some are such trees."""

import math
import re

from orchestrator.checkpoints.candidate import FOLDER, Candidate
from orchestrator.checkpoints.formats.base import TENSORFLOW, Format, Incomplete, Metadata, NotACheckpoint, as_step
from orchestrator.checkpoints.formats.safetensors import read_json
from orchestrator.checkpoints.parsers import ocdbt
from orchestrator.checkpoints.sources.base import SourcePath

TREE = "_METADATA"
KERAS_ITEM = "pytree"
_ROOT = "_CHECKPOINT_METADATA"
_OPTIMISER = re.compile(r"(\w+_)?opt(im|imi[sz]er)?s?(_state)?/")
_NEVER_READ = re.compile(
    r"/(commit_success\.txt|_sharding|_CHECKPOINT_METADATA|orbax\.checkpoint|metrics|metadata)$|/array_metadatas/|/ocdbt\.process_"
)
_HOLDS_A_TREE = re.compile(r"(Standard|PyTree)(Checkpoint)?Handler$")


def _require_store(directory: SourcePath, tree: str, sizes: dict[str, int]) -> None:
    """Raises Incomplete unless every byte that a tree's OCDBT store refers to is there."""
    try:
        for span in ocdbt.spans_in_use(directory / tree):
            if sizes.get(f"{tree}/{span.file}", -1) < span.offset + span.length:
                raise Incomplete(f"{tree}/{span.file} is missing or cut short")
    except FileNotFoundError:
        raise Incomplete(f"{tree}/{ocdbt.MANIFEST} is missing") from None
    except (ValueError, IndexError) as error:
        raise Incomplete(f"the arrays' index in {tree} is cut short or damaged ({error})") from None


def _require_chunks(directory: SourcePath, array: str, sizes: dict[str, int], description: dict) -> None:
    """Raises Incomplete if an array in a folder of its own lacks chunks. Nothing states a chunk's length."""
    index_name = "zarr.json" if description.get("use_zarr3") else ".zarray"
    index = f"{array}/{index_name}"
    layout = read_json(directory / index)
    chunk = layout.get("chunks") or layout.get("chunk_grid", {}).get("configuration", {}).get("chunk_shape", ())
    expected = math.prod(math.ceil(whole / part) for whole, part in zip(layout["shape"], chunk, strict=True))
    found = sum(name.startswith(f"{array}/") and name != index and size > 0 for name, size in sizes.items())
    if found < expected and description.get("store_array_data_equal_to_fill_value"):
        raise Incomplete(f"{array} has {found} of its {expected} chunks")


def _require_tree(directory: SourcePath, tree: str, sizes: dict[str, int]) -> bool:
    """Raises Incomplete if a tree lacks a part, and returns whether its structure proves that it is whole."""
    description = read_json(directory / tree / TREE)
    leaves = [leaf for leaf in description["tree_metadata"].values() if not leaf["value_metadata"]["skip_deserialize"]]
    arrays = [leaf for leaf in leaves if leaf["value_metadata"]["value_type"] != "string"]
    if len(arrays) < len(leaves):
        read_json(directory / tree / "_strings.json")
    if arrays and description.get("use_ocdbt", f"{tree}/{ocdbt.MANIFEST}" in sizes):
        _require_store(directory, tree, sizes)
        return True
    for leaf in arrays:
        name = ".".join(str(key["key"]) for key in leaf["key_metadata"])
        _require_chunks(directory, f"{tree}/{name}", sizes, description)
    return not arrays


class Orbax(Format):
    """A folder that Orbax wrote."""

    name = "orbax"
    backend = "orchestrator.backends.jax.backend"

    def claims_folder(self, folder: SourcePath) -> bool:
        marks = [_ROOT, TREE]
        if folder.name[-1:].isdecimal():
            marks += [f"default/{TREE}", f"{KERAS_ITEM}/{TREE}"]
        return any((folder / name).exists() for name in marks)

    def needs(self, name: str) -> bool:
        return not _OPTIMISER.match(name)

    def tells_apart(self, name: str) -> bool:
        return not _NEVER_READ.search(name)

    def _find_trees(self, directory: SourcePath, candidate: Candidate) -> set[str]:
        """Returns the folders of the candidate that hold trees. Raises Incomplete if Orbax has not committed it."""
        trees = {file.name.removesuffix(f"/{TREE}") for file in candidate.files if file.name.endswith(f"/{TREE}")}
        if candidate.file(f"{candidate.name}/{_ROOT}"):
            description = read_json(directory / candidate.name / _ROOT)
            if description.get("commit_timestamp_nsecs") is None:
                raise Incomplete("Orbax has not committed it")
            handlers = description.get("item_handlers") or {}
            if not isinstance(handlers, dict):  # The folder is itself the only item.
                handlers = {"": handlers}
            for item, handler in handlers.items():
                if _HOLDS_A_TREE.search(handler) and self.needs(f"{item}/"):
                    trees.add(f"{candidate.name}/{item}".rstrip("/"))
        return trees

    def examine(self, directory: SourcePath, candidate: Candidate) -> Metadata | None:
        if candidate.grouping != FOLDER or not Orbax.claims_folder(self, directory / candidate.name):
            return None
        trees = self._find_trees(directory, candidate)
        if not trees:
            raise NotACheckpoint
        sizes = {file.name: file.size for file in candidate.files}
        are_whole = [_require_tree(directory, tree, sizes) for tree in sorted(trees)]
        is_closed = all(are_whole) and f"{candidate.name}/{_ROOT}" in sizes
        own_name = candidate.name.rpartition("/")[2]
        step = as_step(int(own_name)) if own_name.isdecimal() else None
        return Metadata(self, step, must_settle=not is_closed)


class KerasOrbax(Orbax):
    """An Orbax folder as `keras.callbacks.OrbaxCheckpoint` writes it."""

    name = "keras-orbax"
    backend = TENSORFLOW

    def claims_folder(self, folder: SourcePath) -> bool:
        return False  # `Orbax` claims the folders of both formats.

    def examine(self, directory: SourcePath, candidate: Candidate) -> Metadata | None:
        tree = f"{candidate.name}/{KERAS_ITEM}/{TREE}"
        is_from_keras = candidate.file(tree) and b"('trainable_variables', " in (directory / tree).read_bytes()
        return super().examine(directory, candidate) if is_from_keras else None
