"""`PREFIX.index` with `PREFIX.data-*`: what Saver V2, `tf.train.Checkpoint` and SavedModels store."""

import re
import struct
from collections import deque
from typing import NamedTuple

from orchestrator.checkpoints.formats.base import Incomplete, as_step
from orchestrator.checkpoints.parsers import wire
from orchestrator.checkpoints.sources.base import SourcePath
from orchestrator.core import limits

OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
_SCALAR_TYPES = {1: "<f", 2: "<d", 3: "<i", 9: "<q", 22: "<I", 23: "<Q"}
# Strings and variants are summed in another way, which TensorFlow checks as it reads them.
_OWN_CHECKSUM_TYPES = (7, 21)
_COUNTERS = ("_iterations", "iterations", "iter")
_OPTIMISER_DEPTH = 3


class BundleEntry(NamedTuple):
    """Where one tensor is stored, with its type and its checksum."""

    dtype: int
    shard: int
    offset: int
    size: int
    crc: int


def _parse_entry(data: bytes) -> BundleEntry:
    fields = dict(wire.fields(data))
    crc = int.from_bytes(fields.get(6, b""), "little")
    return BundleEntry(
        dtype=fields.get(1, 0), shard=fields.get(3, 0), offset=fields.get(4, 0), size=fields.get(5, 0), crc=crc
    )


class Bundle:
    """An index of tensors with its data shards. Opening it raises Incomplete unless all of them are whole."""

    def __init__(self, prefix: SourcePath) -> None:
        self._prefix = prefix
        try:
            with prefix.with_ending(".index").open() as file:
                items = dict(wire.SortedTable(file).items())
            self._shard_count = dict(wire.fields(items.pop(b"")))[1]
            self._entries = {wire.text(key): _parse_entry(value) for key, value in items.items()}
        except FileNotFoundError:
            raise Incomplete(f"{prefix.name}.index is missing") from None
        except (ValueError, KeyError) as error:
            raise Incomplete(f"{prefix.name}.index is cut short or damaged ({error})") from None
        self._require_shards()

    def _require_shards(self) -> None:
        """Raises Incomplete unless every shard is there, and as long as the index needs."""
        ends: dict[int, int] = {}
        for entry in self._entries.values():
            ends[entry.shard] = max(ends.get(entry.shard, 0), entry.offset + entry.size)
        for shard, end in ends.items():
            path = self._shard(shard)
            if not path.exists():
                raise Incomplete(f"{path.name} is missing")
            size = path.state().size
            if size < end:
                raise Incomplete(f"{path.name} has {size} of {end} bytes")

    @property
    def has_objects(self) -> bool:
        """Whether it has an object graph, as `tf.train.Checkpoint` writes."""
        return OBJECT_GRAPH in self._entries

    def _shard(self, number: int) -> SourcePath:
        return self._prefix.with_ending(f".data-{number:05}-of-{self._shard_count:05}")

    def _read(self, entry: BundleEntry) -> bytes:
        with self._shard(entry.shard).open() as file:
            file.seek(entry.offset)
            return file.read(min(entry.size, limits.HEADER_BYTES))

    def _scalar(self, key: str | None) -> float | None:
        """Returns the number that is stored under a key, or None if that is no single number."""
        entry = self._entries.get(key or "")
        layout = _SCALAR_TYPES.get(entry.dtype) if entry else None
        if entry is None or layout is None or entry.size != struct.calcsize(layout):
            return None
        return struct.unpack(layout, self._read(entry))[0]

    def _scalar_named(self, pattern: str) -> float | None:
        """Returns the number under the shortest key whose last part matches the pattern."""
        matches = [key for key in self._entries if re.fullmatch(rf"(.*/)?({pattern})", key)]
        return self._scalar(min(matches, key=len, default=None))

    def step_and_rate(self) -> tuple[int | None, float | None]:
        """Returns the stored step and learning rate, each None if it is not there."""
        try:
            if self.has_objects:
                return self._step_and_rate_from_objects()
            step = self._scalar_named("global_step")
            if step is None:
                step = self._scalar("step")
            return as_step(step), self._scalar_named("learning_rate|lr")
        except (ValueError, IndexError, struct.error) as error:
            raise Incomplete(f"its list of objects is damaged ({error})") from None

    def _step_and_rate_from_objects(self) -> tuple[int | None, float | None]:
        """Returns the step and the learning rate by following the object graph.

        A variable's key is only one of the paths that lead to it.
        """
        stored = self._read(self._entries[OBJECT_GRAPH])
        # A stored string starts with its length and a checksum of four bytes.
        _, after_length = wire.varint(stored)
        nodes = wire.repeated(stored[after_length + 4 :], 1)

        def children(node: int) -> dict[str, int]:
            edges = (dict(wire.fields(edge)) for edge in wire.repeated(nodes[node], 1))
            return {wire.text(edge.get(2, b"")): edge.get(1, 0) for edge in edges}

        def value(edges: dict[str, int], *names: str) -> float | None:
            """Returns the value of the first of these children that is a variable."""
            present = (nodes[edges[name]] for name in names if name in edges)
            attributes = (attribute for node in present for attribute in wire.repeated(node, 2))
            keys = (wire.text(key) for attribute in attributes for key in wire.repeated(attribute, 3))
            return self._scalar(next(keys, None))

        # The optimiser is the node nearest to the root that has a counter.
        optimiser: dict[str, int] = {}
        queue = deque([(0, 0)])
        seen = {0}
        while queue and not optimiser:
            node, depth = queue.popleft()
            edges = children(node)
            if "inner_optimizer" in edges:
                edges = children(edges["inner_optimizer"])
            if value(edges, *_COUNTERS) is not None:
                optimiser = edges
            for name in sorted(edges, key=lambda name: name != "optimizer"):
                if depth < _OPTIMISER_DEPTH and edges[name] not in seen:
                    seen.add(edges[name])
                    queue.append((edges[name], depth + 1))
        step = value(children(0), "global_step", "step")
        if step is None:
            step = value(optimiser, *_COUNTERS)
        return as_step(step), value(optimiser, "_learning_rate", "learning_rate")

    def verify(self) -> None:
        """Raises Incomplete if a tensor's checksum does not match.

        That also catches an old index beside new data, as an overwrite leaves for a moment.
        """
        for key, entry in self._entries.items():
            if entry.size and entry.dtype not in _OWN_CHECKSUM_TYPES:
                with self._shard(entry.shard).open() as file:
                    if wire.checksum(file, entry.offset, entry.size) != entry.crc:
                        raise Incomplete(f"the checksum of {key} does not match")
