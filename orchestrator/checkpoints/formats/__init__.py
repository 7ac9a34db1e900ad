"""The registry of formats. They are told apart by content, in this order."""

import re
from dataclasses import replace

from orchestrator.checkpoints.candidate import FILE, FOLDER, Candidate
from orchestrator.checkpoints.formats import (
    hdf5,
    keras_archive,
    keras_shards,
    opaque,
    orbax,
    safetensors,
    saved_model,
    saver,
    sb3,
    torch_file,
    transformers,
)
from orchestrator.checkpoints.formats.base import TENSORFLOW, Format, Incomplete, Metadata, NotACheckpoint
from orchestrator.checkpoints.sources.base import FileState, SourcePath

FORMATS: list[Format] = [
    hdf5.KerasHdf5(),
    keras_shards.KerasShards(),
    saver.ObjectCheckpoint(),
    saver.SaverV2(),
    saver.SaverV1(),
    saved_model.SavedModel(),
    orbax.KerasOrbax(),
    orbax.Orbax(),
    transformers.Transformers(),
    transformers.PlainFolder(),
    safetensors.TorchShards(),
    safetensors.Safetensors(),
    torch_file.TorchFile(),
    sb3.AgentZip(),
    # Last, since it ends the search for any other zip.
    keras_archive.KerasArchive(),
]
# Names that writers use before they rename a file into place, and files that are never checkpoints.
PASSED_OVER = re.compile(
    r"^(\.|temp-\d+$|tmp[a-z0-9_]{8}$|checkpoint$|events\.out\.|tmp-checkpoint-\d)|_temp(_[0-9a-f]{32})?$"
    r"|\.(tmp\w*|tempstate\d*|part|partial)(\.|$)|\.orbax-checkpoint-tmp"
)
# This takes whatever no other format does, and only where a job asks for it.
_FOREIGN = opaque.Opaque()
# The back end of a job that has no checkpoint yet, or whose own code reads them.
DEFAULT_BACKEND = TENSORFLOW
COMPANIONS = tuple({ending for each in FORMATS for ending in each.companions})
_SHORTEST_FILE = 64


def by_name(name: str) -> Format:
    return {each.name: each for each in (*FORMATS, _FOREIGN)}[name]


def identifying_files(candidate: Candidate) -> list[FileState]:
    """Returns the files whose content makes the candidate this checkpoint, and not another."""
    if candidate.grouping == FILE:
        return [file for file in candidate.files if file.name == candidate.name]
    if candidate.grouping == FOLDER:
        inner = {file: file.name.removeprefix(f"{candidate.name}/").split("/") for file in candidate.essentials}
        return [file for file, parts in inner.items() if not any(map(PASSED_OVER.search, parts))]
    companions = {candidate.name + ending for ending in COMPANIONS}
    others = (file for file in candidate.files if file.name not in companions)
    return [file for file in others if not file.name.endswith(transformers.NOT_IDENTIFYING)]


def named_like(name: str) -> list[Format]:
    """Returns the formats whose checkpoints have names like this one."""
    return [each for each in FORMATS if each.checkpoint_named_by(name) == name]


def _examine_known(directory: SourcePath, candidate: Candidate, accept_foreign: bool) -> Metadata:
    """Returns the metadata from the first format that recognises a candidate.

    If none does, it raises Incomplete for a file that looks like a checkpoint, and otherwise NotACheckpoint.
    """
    for known_format in FORMATS:
        if metadata := known_format.examine(directory, candidate):
            return metadata
    suggested_formats = named_like(candidate.name)
    may_be_foreign = accept_foreign and all(each.shares_its_names for each in suggested_formats)
    has_graph = any(candidate.file(candidate.name + ending) for ending in COMPANIONS)
    if candidate.grouping == FILE and not may_be_foreign and (suggested_formats or has_graph):
        size = len((directory / candidate.name).read_bytes(_SHORTEST_FILE))
        raise Incomplete(f"it has only {size} bytes" if size < _SHORTEST_FILE else "its content is in no known format")
    raise NotACheckpoint


def examine(directory: SourcePath, candidate: Candidate, *, accept_foreign: bool = False) -> Metadata:
    """Returns the metadata of a complete checkpoint.

    Raises Incomplete or NotACheckpoint, or OSError when the files cannot be read.
    """
    try:
        metadata = _examine_known(directory, candidate, accept_foreign)
    except NotACheckpoint:
        if not accept_foreign:
            raise
        metadata = _FOREIGN.examine(directory, candidate)
    if candidate.has_exact_versions:
        # The files of a folder may be uploaded in any order, and some of these formats do not list them all.
        return replace(metadata, must_settle=metadata.must_settle or candidate.grouping == FOLDER)
    # Where times are whole seconds, a rewrite within that second would look like no change.
    if all(file.ctime_ns % 10**9 == 0 for file in candidate.files):
        return replace(metadata, must_settle=True)
    return metadata
