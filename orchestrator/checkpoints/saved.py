"""A complete checkpoint, and the record of it that the database and each pin hold."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import xxhash

from orchestrator.checkpoints import formats, sources
from orchestrator.checkpoints.candidate import Candidate
from orchestrator.checkpoints.formats.base import Metadata
from orchestrator.checkpoints.sources.base import FileState
from orchestrator.protocol.hyperparameters import Hyperparameters
from orchestrator.protocol.messages import CheckpointCopy

# Each field of `Metadata`, by the key under which it is stored.
_METADATA = {key: key for key in ("stored_step", "learning_rate", "must_settle")} | {"lacks_graph": "lacks_companion"}


@dataclass(frozen=True, slots=True)
class SavedCheckpoint:
    """Its identity is its run, its name and its content."""

    run: str
    directory: Path
    candidate: Candidate
    metadata: Metadata
    digest: str

    @property
    def name(self) -> str:
        return self.candidate.name

    @property
    def key(self) -> str:
        return xxhash.xxh3_128_hexdigest(json.dumps([self.run, self.name, self.digest]).encode())

    @property
    def is_unchanged(self) -> bool:
        """Whether the trainer's own files are still as they were."""
        return self.candidate.is_unchanged(sources.locate(self.directory))

    def to_json(self) -> str:
        place = {"run": self.run, "directory": str(self.directory), "name": self.name, "digest": self.digest}
        files = {"grouping": self.candidate.grouping, "files": [file._asdict() for file in self.candidate.files]}
        if self.candidate.extras is not None:
            files["extras"] = sorted(self.candidate.extras)
        metadata = {"format": self.metadata.format.name} | {
            key: getattr(self.metadata, field) for key, field in _METADATA.items()
        }
        return json.dumps(place | files | metadata, separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str) -> Self:
        record = json.loads(text)
        record = _with_names(record) if isinstance(record, list) else record
        files = tuple(FileState(**file) for file in record["files"])
        lacks_subfolders = "extras" not in record and record["format"] in ("torch-folder", "transformers")
        extras = None if lacks_subfolders else frozenset(record.get("extras", ()))
        candidate = Candidate(record["name"], record["grouping"], files, extras=extras)
        metadata = Metadata(
            formats.by_name(record["format"]), **{field: record[key] for key, field in _METADATA.items()}
        )
        return cls(record["run"], Path(record["directory"]), candidate, metadata, record["digest"])


def _with_names(stored: list[Any]) -> dict[str, Any]:
    """The first release stored the same by position."""
    run, directory, candidate, metadata, digest = stored
    name, grouping, files = json.loads(candidate)
    states = [FileState(*file)._asdict() for file in files]
    return {
        "run": run,
        "directory": directory,
        "name": name,
        "digest": digest,
        "grouping": grouping,
        "files": states,
    } | metadata


def copy_in(
    folder: Path, candidate: Candidate, metadata: Metadata, hyperparameters: Hyperparameters | None = None
) -> CheckpointCopy:
    found = metadata.format
    return CheckpointCopy(folder / candidate.name, found.name, found.backend, hyperparameters, candidate.modified)
