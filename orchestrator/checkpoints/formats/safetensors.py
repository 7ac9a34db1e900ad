"""Safetensors files, and weights in shards with an index."""

import json
import re
from collections.abc import Collection
from pathlib import PurePosixPath
from typing import Any

from orchestrator.checkpoints.candidate import FILE, Candidate
from orchestrator.checkpoints.formats import torch_file
from orchestrator.checkpoints.formats.base import STEP_KEYS, TORCH, Format, Incomplete, Metadata, NotACheckpoint
from orchestrator.checkpoints.sources.base import SourcePath
from orchestrator.core import limits

INDEX = ".index.json"
SHARD = re.compile(r"(.+)-\d{5}-of-\d{5}(\.safetensors|\.bin)", re.DOTALL)


def read_header(path: SourcePath) -> dict[str, Any] | None:
    """Returns a safetensors file's header, or None for a file of another kind.

    Raises Incomplete for a file that is shorter than its header says.
    """
    with path.open() as file:
        head = file.read(10)
        length = int.from_bytes(head[:8], "little")
        if head[8:] not in (b'{"', b"{}", b"{ ", b"{\n") or not 2 <= length <= limits.HEADER_BYTES:
            return None
        try:
            header = json.loads(head[8:] + file.read(length - 2))
            ends = [entry["data_offsets"][1] for name, entry in header.items() if name != "__metadata__"]
            expected = 8 + length + max(ends, default=0)
        except (ValueError, LookupError, TypeError):
            raise Incomplete(f"the header of {path.name} is cut short or damaged") from None
    size = path.state().size
    if size < expected:
        raise Incomplete(f"{path.name} has {size} of {expected} bytes")
    return header


def read_json(path: SourcePath) -> dict[str, Any]:
    """Returns the object in a JSON file. Raises Incomplete if the file is missing, cut short or damaged."""
    try:
        return dict(json.loads(path.read_bytes(limits.HEADER_BYTES)))
    except FileNotFoundError:
        raise Incomplete(f"{path.name} is missing") from None
    except (ValueError, TypeError):
        raise Incomplete(f"{path.name} is cut short or damaged") from None


def weight_files(directory: SourcePath, name: str) -> list[str]:
    """Returns the shards that an index lists, or the file itself if it is no index."""
    if not name.endswith(INDEX):
        return [name]
    places = read_json(directory / name).get("weight_map")
    if not isinstance(places, dict) or not places or not all(isinstance(each, str) for each in places.values()):
        raise Incomplete(f"{name} lists no shards")
    return [str(PurePosixPath(name).parent / shard) for shard in sorted(set(places.values()))]


def require_whole(directory: SourcePath, candidate: Candidate, name: str) -> None:
    """Raises Incomplete unless all the weights are whole, whether safetensors or PyTorch wrote them."""
    for part in weight_files(directory, name):
        # That also keeps an index from leading out of the checkpoint.
        if candidate.file(part) is None:
            raise Incomplete(f"{part} is missing")
        if read_header(directory / part) is None and not torch_file.read_saved(directory / part):
            raise Incomplete(f"{part} is cut short or damaged")


def verify_weights(directory: SourcePath, name: str) -> None:
    """Checks each file of the weights against its checksums, if it has any. Raises Incomplete."""
    for part in weight_files(directory, name):
        torch_file.verify_saved(directory / part)


def _stored_step(header: dict[str, Any]) -> int | None:
    """Returns the step in a header's free-form metadata, if it has one."""
    notes = header.get("__metadata__")
    if not isinstance(notes, dict):
        return None
    for key in STEP_KEYS:
        count = str(notes.get(key))
        if count.isdecimal() and len(count) < 19:
            return int(count)
    return None


class Safetensors(Format):
    """A lone safetensors file."""

    name = "safetensors"
    backend = TORCH
    named_like = r"\.safetensors"
    shares_its_names = True

    def examine(self, directory: SourcePath, candidate: Candidate) -> Metadata | None:
        if candidate.grouping != FILE:
            return None
        if SHARD.fullmatch(candidate.name):
            raise NotACheckpoint
        header = read_header(directory / candidate.name)
        if header is None:
            return None
        return Metadata(self, _stored_step(header))


class TorchShards(Format):
    """Weights in several safetensors or PyTorch files, which are known by the name of their index."""

    name = "torch-shards"
    backend = TORCH
    suffixes = (INDEX,)

    def group_of(self, name: str, others: Collection[str]) -> tuple[str, str] | None:
        shard = SHARD.fullmatch(name) if "-of-" in name else None
        if shard:
            return shard[1] + shard[2] + INDEX, self.name
        return (name, self.name) if name.endswith((f".safetensors{INDEX}", f".bin{INDEX}")) else None

    def examine(self, directory: SourcePath, candidate: Candidate) -> Metadata | None:
        if candidate.grouping != self.name:
            return None
        index = candidate.file(candidate.name)
        if index is None and candidate.name.endswith(f".bin{INDEX}"):
            raise NotACheckpoint  # Data comes in shards that are named alike.
        require_whole(directory, candidate, candidate.name)
        may_mix_two_saves = index is not None and any(file.mtime_ns > index.mtime_ns for file in candidate.files)
        return Metadata(self, must_settle=may_mix_two_saves)

    def verify(self, directory: SourcePath, candidate: Candidate) -> None:
        verify_weights(directory, candidate.name)

    def stable_names(self, candidate: Candidate, stem: str) -> dict[str, str]:
        return super().stable_names(candidate, stem) | files_beside(candidate)


def files_beside(candidate: Candidate) -> dict[str, str]:
    """Returns the paths of a candidate's files other than its main one, by their last parts."""
    return {file.name.rpartition("/")[2]: file.name for file in candidate.files if file.name != candidate.name}
