"""Holds what readers need to know of a job's keys, since they do not read the config."""

import json
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from orchestrator.store.connection.reader import Reader


@dataclass(frozen=True)
class JobSummary:
    """The keys of a job that readers need. Each field is the key of the same name, unless a comment says otherwise."""

    kind: str = ""
    repeat: bool = False
    summaries: list[str] = field(default_factory=list)
    hyperparameters: str | None = None
    setting: list[str] = field(default_factory=list)
    keras_backend: str | None = None
    select: str | None = None
    every: int | None = None
    max_evaluations: int | None = None
    step: str | None = None
    id: str | None = None
    slices: list[str] = field(default_factory=list)
    group: str | None = None
    # The names under which its metrics are stored.
    metrics: list[str] = field(default_factory=list)
    # For each of those: the metric's own name, its `average` and its output.
    measures: dict[str, Any] = field(default_factory=dict)
    # The version of the rules by which steps were read from the checkpoints' names.
    naming: int | None = None

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "JobSummary":
        stored = json.loads(text)
        names = [known.name for known in fields(cls)]
        return cls(**{name: stored[name] for name in names if name in stored})


def summary_of(db: Reader, job: str) -> JobSummary:
    """Returns the job's summary, which is empty for a job that the database does not have."""
    return JobSummary.from_json(db.value("SELECT summary FROM _jobs WHERE name = ?", job) or "{}")
