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
_METADATA_FIELDS = {
    "stored_step": "stored_step",
    "learning_rate": "learning_rate",
    "must_settle": "must_settle",
    "lacks_graph": "lacks_companion",
    "planned_step": "planned_step",
}


@dataclass(frozen=True, slots=True)
class SavedCheckpoint:
    """A complete checkpoint. Its identity is its run, its name and the digest of its content."""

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
        """A hash of its identity, which also names its pin."""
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
        metadata = {"format": self.metadata.format.name}
        metadata |= {key: getattr(self.metadata, field) for key, field in _METADATA_FIELDS.items()}
        return json.dumps(place | files | metadata, separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str) -> Self:
        """Reads a record that `to_json` wrote, in this release or in an earlier one."""
        record = json.loads(text)
        if isinstance(record, list):
            record = _from_positional_record(record)
        files = tuple(FileState(**file) for file in record["files"])
        lacks_subfolders = "extras" not in record and record["format"] in ("torch-folder", "transformers")
        extras = None if lacks_subfolders else frozenset(record.get("extras", ()))
        candidate = Candidate(record["name"], record["grouping"], files, extras=extras)
        metadata = Metadata(
            formats.by_name(record["format"]), **{field: record.get(key) for key, field in _METADATA_FIELDS.items()}
        )
        return cls(record["run"], Path(record["directory"]), candidate, metadata, record["digest"])


def _from_positional_record(stored: list[Any]) -> dict[str, Any]:
    """Converts a record of the first release, which stored its fields by position, to one with keys."""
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


def describe_copy(
    folder: Path, candidate: Candidate, metadata: Metadata, hyperparameters: Hyperparameters | None = None
) -> CheckpointCopy:
    """Describes the copy of a checkpoint in that folder, in the form that a worker is given."""
    return CheckpointCopy(
        folder / candidate.name, metadata.format.name, metadata.format.backend, hyperparameters, candidate.modified
    )
