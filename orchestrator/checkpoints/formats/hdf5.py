"""Keras's HDF5 files: whole models and weights, in the old layout and in the new.

They are read with pyfive, which is plain Python: it takes no lock, and damage cannot crash it.
"""

import io
import re
import struct
from typing import IO, Any

from orchestrator.checkpoints.candidate import FILE, Candidate
from orchestrator.checkpoints.formats.base import TENSORFLOW, Format, Incomplete, Metadata, NotACheckpoint, as_step
from orchestrator.checkpoints.sources.base import SourcePath
from orchestrator.core import limits

MAGIC = b"\x89HDF\r\n\x1a\n"
# By superblock version: the flags' position and type, and the end-of-file address's position.
_SUPERBLOCKS = {0: (20, "<I", 40), 1: (20, "<I", 44), 2: (11, "<B", 28), 3: (11, "<B", 28)}
_KERAS_ROOTS = {"model_weights", "layers", "vars", "layer_names", "layer_names0", "model_config"}
SHARD = re.compile(r"(.+)_\d{5}\.weights\.h5", re.DOTALL)
_LEAST_CHARGE = 256


class Window(io.RawIOBase):
    """A part of a file, whose `read` has a budget so that a damaged structure cannot be followed for ever."""

    def __init__(self, file: IO[bytes], start: int, length: int) -> None:
        self._file = file
        self._start = start
        self._length = length
        self._position = 0
        self._budget = limits.HEADER_BYTES

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = int(offset) + (0, self._position, self._length)[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def read(self, size: int = -1) -> bytes:
        left = max(self._length - self._position, 0)
        size = left if size < 0 else min(int(size), left)
        self._budget -= max(size, _LEAST_CHARGE)
        if self._budget < 0:
            raise ValueError("the file's structure is too large")
        self._file.seek(self._start + self._position)
        self._position += size
        return self._file.read(size)

    def readinto(self, buffer: Any) -> int:
        """Fills a buffer, with no budget. This is how h5py reads in a worker, where whole arrays are wanted."""
        self._file.seek(self._start + self._position)
        count = self._file.readinto(memoryview(buffer)[: max(self._length - self._position, 0)])  # type: ignore[attr-defined]
        self._position += count
        return count


def require_closed(path: SourcePath) -> int:
    """Returns a file's size, and raises Incomplete unless its writer has closed it.

    The writer clears the superblock's flags, and states the final size, only as it closes the file.
    """
    with path.open() as file:
        head = file.read(52)
        size = file.seek(0, io.SEEK_END)
    if len(head) < 52:
        raise Incomplete(f"{path.name} has only {size} bytes")
    if not head.startswith(MAGIC) or head[8] not in _SUPERBLOCKS:
        raise Incomplete(f"{path.name} has no HDF5 superblock")
    flags_at, flags_type, end_at = _SUPERBLOCKS[head[8]]
    if struct.unpack_from(flags_type, head, flags_at)[0]:
        raise Incomplete(f"its writer has not closed {path.name}")
    end = struct.unpack_from("<Q", head, end_at)[0]
    if end != size:
        raise Incomplete(f"{path.name} has {size} bytes, but its header says {end}")
    return size


def open_root(window: Window) -> Any:
    """Returns the root group of the HDF5 file in a window."""
    import pyfive  # Brings NumPy, which a daemon that watches other formats does without.

    return pyfive.File(window)


def _scalar(group: Any, name: str, kinds: str) -> float | None:
    """Returns the value of a scalar dataset whose dtype is of one of those NumPy kinds, and otherwise None."""
    dataset = group.get(name)
    is_scalar = getattr(dataset, "shape", None) == () and dataset.dtype.kind in kinds
    return dataset[()].item() if is_scalar else None


def _old_optimiser_state(group: Any) -> tuple[int | None, float | None]:
    """Returns the step and the learning rate from the old layout, in which each variable has a name."""
    stored_names = group.attrs.get("weight_names", [])
    names = [name.decode() if isinstance(name, bytes) else str(name) for name in stored_names]
    # Under mixed precision a wrapper comes first, whose own count and rate stay 0.
    names.sort(key=lambda name: name.startswith("loss_scale_optimizer"))

    def value_named(pattern: str) -> float | None:
        match = next((name for name in names if re.search(rf"(^|/)({pattern})(_\d+)?(:0)?$", name)), None)
        return _scalar(group, match, "iuf") if match else None

    return as_step(value_named("iterations?|iter")), value_named("learning_rate")


def optimiser_state(root: Any) -> tuple[int | None, float | None]:
    """Returns the optimiser's step and its learning rate, from either layout."""
    if "optimizer_weights" in root:
        return _old_optimiser_state(root["optimizer_weights"])
    if "optimizer" not in root:
        return None, None
    optimiser = root["optimizer"]
    if "inner_optimizer" in optimiser:
        optimiser = optimiser["inner_optimizer"]
    if "vars" not in optimiser:
        return None, None
    values = optimiser["vars"]
    # Under a schedule the second variable is a slot, which is next to never a scalar.
    return as_step(_scalar(values, "0", "iu")), _scalar(values, "1", "f")


def read_optimiser_state(window: Window) -> tuple[int | None, float | None]:
    """Returns the step and the learning rate of the file in a window, or Nones if they cannot be read."""
    try:
        return optimiser_state(open_root(window))
    except Exception:  # The worker's own reader has the last word on a file that this one cannot follow.
        return None, None


def _is_foreign(window: Window) -> bool:
    """Returns whether a file can be read, and has none of Keras's groups or attributes at its root."""
    try:
        root = open_root(window)
        return not _KERAS_ROOTS & {*root, *root.attrs}
    except Exception:
        return False


def read_state(path: SourcePath) -> tuple[int | None, float | None]:
    """Returns a file's step and learning rate. Raises Incomplete, or NotACheckpoint if it has no Keras weights."""
    size = require_closed(path)
    with path.open() as file:
        if not path.name.endswith(".weights.h5") and _is_foreign(Window(file, 0, size)):
            raise NotACheckpoint(f"{path.name} is an HDF5 file without Keras weights")
        return read_optimiser_state(Window(file, 0, size))


def _is_later_shard(path: SourcePath) -> bool:
    """Returns whether a file is a shard other than the first. Only the first has the model's own group."""
    if not SHARD.fullmatch(path.name) or not path.exists():
        return False
    with path.open() as file:
        root = open_root(Window(file, 0, require_closed(path)))
        return "vars" not in set(root) and not set(root.attrs)


class KerasHdf5(Format):
    """A whole Keras model, or its weights, in one HDF5 file."""

    name = "hdf5"
    backend = TENSORFLOW
    named_like = r"\.(h5|hdf5)"
    suffixes = (".weights.h5",)

    def examine(self, directory: SourcePath, candidate: Candidate) -> Metadata | None:
        path = directory / candidate.name
        if candidate.grouping != FILE or path.read_bytes(len(MAGIC)) != MAGIC:
            return None
        second = directory / candidate.name.replace("_00000.weights.h5", "_00001.weights.h5")
        if candidate.has_exact_versions and _is_later_shard(second):
            raise Incomplete("it is a shard, and its .weights.json is missing")
        # A first shard looks like a whole file until its `.weights.json` follows.
        return Metadata(self, *read_state(path), must_settle=path.name.endswith("_00000.weights.h5"))

    def verify(self, directory: SourcePath, candidate: Candidate) -> None:
        require_closed(directory / candidate.name)
