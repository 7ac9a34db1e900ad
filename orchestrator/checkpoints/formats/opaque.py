"""Files in formats that we cannot load, which `include` hands to a `command` or `python` job."""

import json
import zipfile

from orchestrator.checkpoints.candidate import FILE, Candidate
from orchestrator.checkpoints.formats import zips
from orchestrator.checkpoints.formats.base import Format, Incomplete, Metadata
from orchestrator.checkpoints.sources.base import SourcePath
from orchestrator.core import limits


def _safetensors_length(path: SourcePath) -> int:
    """Returns the least length that a safetensors file's header calls for, or 0 if it has no plausible header."""
    with path.open() as file:
        header = int.from_bytes(file.read(8), "little")
        try:
            tensors = json.loads(file.read(min(header, limits.HEADER_BYTES)))
            ends = [entry["data_offsets"][1] for name, entry in tensors.items() if name != "__metadata__"]
            return 8 + header + max(ends, default=0)
        except (ValueError, LookupError, TypeError, AttributeError):
            return 8 + header if header <= limits.HEADER_BYTES else 0


def _shows_its_end(path: SourcePath, size: int) -> bool:
    """Returns whether a file's structure shows that it is whole.

    Raises Incomplete if it shows that its end is missing.
    """
    with path.open() as file:
        is_zip = file.read(4) == zips.MAGIC
        if is_zip and not zipfile.is_zipfile(file):
            raise Incomplete(f"{path.name} is a zip archive without its end")
    length = _safetensors_length(path) if path.suffix == ".safetensors" and size >= 8 else 0
    if length > size:
        raise Incomplete(f"{path.name} has {size} of {length} bytes")
    return is_zip or length == size


class Opaque(Format):
    """Any file or folder that a job reads with its own code."""

    name = "opaque"
    backend = None

    def examine(self, directory: SourcePath, candidate: Candidate) -> Metadata:
        if not candidate.size:
            raise Incomplete("it is empty")
        ended = [_shows_its_end(directory / file.name, file.size) for file in candidate.files]
        return Metadata(self, must_settle=candidate.grouping != FILE or not all(ended))
