"""`.keras` files, and the folders that `model.save(zipped=False)` writes."""

import json
import struct
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from orchestrator.checkpoints.candidate import FILE, FOLDER, Candidate
from orchestrator.checkpoints.formats import hdf5, zips
from orchestrator.checkpoints.formats.base import TENSORFLOW, Format, Incomplete, Metadata, NotACheckpoint
from orchestrator.checkpoints.sources.base import SourcePath
from orchestrator.core import limits
from orchestrator.core.formatting import size

WEIGHTS = "model.weights.h5"
CONFIG = "config.json"


def starts_like_keras(head: bytes) -> bool:
    return head.startswith(zips.MAGIC) and head[zips.LOCAL_HEADER :].startswith(b"metadata.json")


@contextmanager
def open_weights(path: SourcePath | Path) -> Iterator[hdf5.Window]:
    """Yields a window on the HDF5 file of weights inside a `.keras` archive."""
    with path.open("rb") as file, zipfile.ZipFile(file) as archive:
        member = archive.getinfo(WEIGHTS)
        if member.compress_type != zipfile.ZIP_STORED:
            with archive.open(member) as stream:
                yield hdf5.Window(stream, 0, member.file_size)
            return
        # Seeking through zipfile would read the whole member.
        file.seek(member.header_offset + zips.LOCAL_HEADER - 4)
        name_length, extra_length = struct.unpack("<HH", file.read(4))
        start = member.header_offset + zips.LOCAL_HEADER + name_length + extra_length
        yield hdf5.Window(file, start, member.file_size)


def _read_archive(path: SourcePath, *, expected: bool) -> tuple[int | None, float | None]:
    """Returns an archive's step and learning rate.

    `expected` says that the name or the first bytes promise a Keras archive. A fault in its structure then raises
    Incomplete, and otherwise NotACheckpoint.
    """
    try:
        with path.open() as file, zipfile.ZipFile(file) as archive:
            if missing := [name for name in (CONFIG, WEIGHTS) if name not in archive.namelist()]:
                if not expected:
                    raise NotACheckpoint
                raise Incomplete(f"the archive lists no {missing[0]}")
            if problem := zips.excessive_expansion(archive):
                raise Incomplete(problem)
            if archive.getinfo(CONFIG).file_size > limits.HEADER_BYTES:
                raise Incomplete(f"its {CONFIG} is over the limit of {size(limits.HEADER_BYTES)}")
        with open_weights(path) as weights:
            return hdf5.read_optimiser_state(weights)
    except (*zips.ERRORS, struct.error) as error:
        if not expected:
            raise NotACheckpoint from None
        raise Incomplete(f"the zip archive is cut short or damaged ({error})") from None


def _read_folder(folder: SourcePath) -> tuple[int | None, float | None]:
    """Returns the step and the learning rate of an unzipped model. Raises Incomplete if a file is not whole."""
    try:
        for name in (CONFIG, "metadata.json"):
            json.loads((folder / name).read_bytes(limits.HEADER_BYTES))
    except (FileNotFoundError, ValueError):
        raise Incomplete(f"{name} is missing or cut short") from None
    return hdf5.read_state(folder / WEIGHTS)


class KerasArchive(Format):
    """A whole Keras model, zipped or in a folder."""

    name = "keras"
    backend = TENSORFLOW
    named_like = r"\.keras"
    suffixes = (".keras",)

    def claims_folder(self, folder: SourcePath) -> bool:
        # A lone `model.weights.h5` is an ordinary checkpoint, one level deeper.
        return (folder / WEIGHTS).exists() and (folder / "metadata.json").exists()

    def examine(self, directory: SourcePath, candidate: Candidate) -> Metadata | None:
        path = directory / candidate.name
        if candidate.grouping == FOLDER and (path / WEIGHTS).exists():
            return Metadata(self, *_read_folder(path), must_settle=(path / "assets").exists())
        if candidate.grouping != FILE:
            return None
        head = path.read_bytes(64)
        if not head.startswith(zips.MAGIC):
            return None
        expected = path.suffix == ".keras" or starts_like_keras(head)
        return Metadata(self, *_read_archive(path, expected=expected))

    def verify(self, directory: SourcePath, candidate: Candidate) -> None:
        if candidate.grouping != FOLDER:
            zips.verify(directory / candidate.name)
