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
        self._file, self._start, self._length = file, start, length
        self._position, self._budget = 0, limits.HEADER_BYTES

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
        """h5py's way to read, in a worker, where whole arrays are wanted and no budget applies."""
        self._file.seek(self._start + self._position)
        count = self._file.readinto(memoryview(buffer)[: max(self._length - self._position, 0)])  # type: ignore[attr-defined]
        self._position += count
        return count


def require_closed(path: SourcePath) -> int:
    """The writer clears the superblock's flags, and states the final size, only as it closes the file."""
    with path.open() as file:
        head, size = file.read(52), file.seek(0, io.SEEK_END)
    if len(head) < 52:
        raise Incomplete(f"{path.name} has only {size} bytes")
    if not head.startswith(MAGIC) or head[8] not in _SUPERBLOCKS:
        raise Incomplete(f"{path.name} has no HDF5 superblock")
    flags_at, flags_type, end_at = _SUPERBLOCKS[head[8]]
    if struct.unpack_from(flags_type, head, flags_at)[0]:
        raise Incomplete(f"its writer has not closed {path.name}")
    if (end := struct.unpack_from("<Q", head, end_at)[0]) != size:
        raise Incomplete(f"{path.name} has {size} bytes, but its header says {end}")
    return size


def open_root(window: Window) -> Any:
    import pyfive  # Brings NumPy, which a daemon that watches other formats does without.

    return pyfive.File(window)


def _scalar(group: Any, name: str, kinds: str) -> float | None:
    dataset = group.get(name)
    is_scalar = getattr(dataset, "shape", None) == () and dataset.dtype.kind in kinds
    return dataset[()].item() if is_scalar else None


def optimiser_state(root: Any) -> tuple[int | None, float | None]:
    """The optimiser's count and its learning rate."""
    if "optimizer_weights" in root:
        group = root["optimizer_weights"]
        names = [n.decode() if isinstance(n, bytes) else str(n) for n in group.attrs.get("weight_names", [])]
        # Under mixed precision a wrapper comes first, whose own count and rate stay 0.
        names.sort(key=lambda name: name.startswith("loss_scale_optimizer"))

        def named(pattern: str) -> float | None:
            name = next((n for n in names if re.search(rf"(^|/)({pattern})(_\d+)?(:0)?$", n)), None)
            return _scalar(group, name, "iuf") if name else None

        return as_step(named("iterations?|iter")), named("learning_rate")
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
    try:
        return optimiser_state(open_root(window))
    except Exception:  # The worker's own reader has the last word on a file that this one cannot follow.
        return None, None


def _is_foreign(window: Window) -> bool:
    try:
        root = open_root(window)
        return not _KERAS_ROOTS & {*root, *root.attrs}
    except Exception:
        return False


def read_state(path: SourcePath) -> tuple[int | None, float | None]:
    """The step and the learning rate of a file that must be whole."""
    size = require_closed(path)
    with path.open() as file:
        if not path.name.endswith(".weights.h5") and _is_foreign(Window(file, 0, size)):
            raise NotACheckpoint(f"{path.name} is an HDF5 file without Keras weights")
        return read_optimiser_state(Window(file, 0, size))


def _is_later_shard(path: SourcePath) -> bool:
    """Only the first has the model's own group."""
    if not SHARD.fullmatch(path.name) or not path.exists():
        return False
    with path.open() as file:
        root = open_root(Window(file, 0, require_closed(path)))
        return "vars" not in set(root) and not set(root.attrs)


class KerasHdf5(Format):
    name, backend, named_like, suffixes = "hdf5", TENSORFLOW, r"\.(h5|hdf5)", (".weights.h5",)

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
