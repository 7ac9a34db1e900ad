"""Checkpoints that go by a prefix: Saver V1, Saver V2 and `tf.train.Checkpoint`."""

import re
import struct
from collections.abc import Collection
from contextlib import suppress
from typing import TYPE_CHECKING

from orchestrator.checkpoints.candidate import FILE, Candidate
from orchestrator.checkpoints.formats.base import TENSORFLOW, Format, Incomplete, Metadata, NotACheckpoint, as_step
from orchestrator.checkpoints.formats.bundle import Bundle
from orchestrator.checkpoints.parsers import wire
from orchestrator.checkpoints.sources.base import SourcePath

if TYPE_CHECKING:
    from orchestrator.config.jobs import Job

# The groupings of a V2 checkpoint's files, and of a V1 checkpoint's shards.
_BUNDLE = "bundle"
_SHARDS = "saver-shards"
_BUNDLE_PART = re.compile(r"(.+)\.(?:index|data-\d{5}-of-\d{5})", re.DOTALL)
_SHARD = re.compile(r"(.+)-\d{5}-of-\d{5}", re.DOTALL)
_GLOBAL_STEP_KEY = b"\x00global_step\x00\x01"
# The numbers of two fields of a MetaGraphDef.
_GRAPH = 2
_COLLECTION = 4


def starts_like_table(head: bytes) -> bool:
    """Returns whether bytes start like a Saver's table.

    Both versions begin with an empty key, whose value is a protocol buffer.
    """
    with suppress(ValueError, IndexError):
        return head.startswith(b"\0\0") and head[wire.varint(head, 2)[1]] in b"\x08\x0a"
    return False


def is_whole_text_graph(content: bytes) -> bool:
    """Returns whether a graph in text form ends with a top-level message, the only kind to close at a line's start."""
    return content.rstrip().endswith(b"\n}")


def _check_graph(path: SourcePath) -> None:
    """Raises Incomplete unless a `.meta` file holds a whole graph, in text or in binary form."""
    content = path.read_bytes()
    if content.startswith(b"meta_info_def {") and b"\ncollection_def {" in content and is_whole_text_graph(content):
        return
    with suppress(ValueError):
        if {number for number, _ in wire.fields(content)} >= {_GRAPH, _COLLECTION}:
            return
    raise Incomplete(f"{path.name} is cut short or damaged")


def _metadata_with_graph(
    directory: SourcePath, candidate: Candidate, saver_format: Format, step: int | None, rate: float | None
) -> Metadata:
    """Checks a checkpoint's `.meta` graph, and returns metadata that says whether it is missing or may follow."""
    graph = candidate.file(f"{candidate.name}.meta")
    if graph:
        _check_graph(directory / graph.name)
    # The graph comes last, so one that is older than the variables may be the previous save's.
    may_follow = graph is None or any(file.mtime_ns > graph.mtime_ns for file in candidate.files)
    return Metadata(saver_format, step, rate, must_settle=may_follow, lacks_companion=graph is None)


def _is_foreign(path: SourcePath) -> bool:
    """Returns whether a file is long enough to judge, and does not start like a Saver's table."""
    with path.open() as file:
        head = file.read(16)
    return len(head) == 16 and not starts_like_table(head)


def _is_table(path: SourcePath) -> bool:
    with path.open() as file:
        return starts_like_table(file.read(64)) or wire.ends_like_table(file)


def _v1_step(table: wire.SortedTable) -> int | None:
    """Returns the `global_step` that a V1 table holds, if it holds one."""
    with suppress(ValueError, IndexError, struct.error):
        saved = wire.repeated(table.first_with_prefix(_GLOBAL_STEP_KEY) or b"", 2)[0]
        for number, value in wire.fields(wire.repeated(saved, 3)[0]):
            if number in (7, 10):
                return as_step(value if isinstance(value, int) else wire.varint(value)[0])
            if number == 5:
                return as_step(struct.unpack("<f", value)[0])
    return None


def _shard_names(candidate: Candidate) -> list[str]:
    return [file.name for file in candidate.files if file.name != f"{candidate.name}.meta"]


class _Prefixed(Format):
    """The base of the formats whose files share a prefix."""

    backend = TENSORFLOW
    # A Saver writes `.meta` last or never, so the graph is no part of a checkpoint's identity.
    companions = (".meta",)

    def why_companion_is_needed(self, job: "Job") -> str | None:
        advice = "its .meta graph is missing; if it was saved without one, give the job `model` or `build`"
        return advice if job.loads_models and not job.builder else None

    def stable_names(self, candidate: Candidate, stem: str) -> dict[str, str]:
        return {stem + file.name.removeprefix(candidate.name): file.name for file in candidate.files}


class _Bundled(_Prefixed):
    """The base of the formats that store a `Bundle`."""

    def group_of(self, name: str, others: Collection[str]) -> tuple[str, str] | None:
        match = _BUNDLE_PART.fullmatch(name) if "-of-" in name or name.endswith(".index") else None
        return (match[1], _BUNDLE) if match else None

    def checkpoint_named_by(self, name: str) -> str | None:
        return name.removesuffix(".index") if name.endswith(".index") else None

    def _open(self, directory: SourcePath, candidate: Candidate) -> Bundle:
        """Opens the candidate's bundle. Raises NotACheckpoint for a lone `.index` file of some other program."""
        names = [file.name for file in candidate.files]
        if names == [f"{candidate.name}.index"] and _is_foreign(directory / names[0]):
            raise NotACheckpoint
        return Bundle(directory / candidate.name)

    def verify(self, directory: SourcePath, candidate: Candidate) -> None:
        Bundle(directory / candidate.name).verify()


class ObjectCheckpoint(_Bundled):
    """A checkpoint that `tf.train.Checkpoint` wrote."""

    name = "tf-checkpoint"

    def examine(self, directory: SourcePath, candidate: Candidate) -> Metadata | None:
        if candidate.grouping != _BUNDLE or candidate.file(f"{candidate.name}.meta"):
            return None
        bundle = self._open(directory, candidate)
        return Metadata(self, *bundle.step_and_rate()) if bundle.has_objects else None


class SaverV2(_Bundled):
    """A checkpoint that a Saver wrote as an index and data files."""

    name = "saver-v2"

    def examine(self, directory: SourcePath, candidate: Candidate) -> Metadata | None:
        if candidate.grouping != _BUNDLE:
            return None
        step, rate = self._open(directory, candidate).step_and_rate()
        return _metadata_with_graph(directory, candidate, self, step, rate)


class SaverV1(_Prefixed):
    """A checkpoint that a Saver wrote as one table, or as one table for each shard."""

    name = "saver-v1"
    named_like = r"\.ckpt(-\d+)?"
    shares_its_names = True

    def group_of(self, name: str, others: Collection[str]) -> tuple[str, str] | None:
        match = _SHARD.fullmatch(name) if "-of-" in name else None
        return (match[1], _SHARDS) if match else None

    def examine(self, directory: SourcePath, candidate: Candidate) -> Metadata | None:
        shards = _shard_names(candidate)
        step = None
        if candidate.grouping == _SHARDS:
            if len(shards) == len(candidate.files) and _is_foreign(directory / shards[0]):
                raise NotACheckpoint  # TFRecord shards are named alike.
            expected = int(shards[0][-5:])
            if len(shards) != expected:
                raise Incomplete(f"{len(shards)} of its {expected} shards are there")
        elif candidate.grouping != FILE or not _is_table(directory / candidate.name):
            return None
        for shard in shards:
            with (directory / shard).open() as file:
                try:
                    table = wire.SortedTable(file)
                except ValueError as error:
                    raise Incomplete(f"{shard} is cut short or damaged ({error})") from None
                if step is None:
                    step = _v1_step(table)
        return _metadata_with_graph(directory, candidate, self, step, None)

    def verify(self, directory: SourcePath, candidate: Candidate) -> None:
        for shard in _shard_names(candidate):
            with (directory / shard).open() as file:
                try:
                    wire.SortedTable(file).verify()
                except ValueError as error:
                    raise Incomplete(f"{shard} is damaged ({error})") from None
