"""What the daemon and a worker say to each other. Only built-in types travel inside these."""

from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.protocol.hyperparameters import Hyperparameters
from orchestrator.protocol.records import Record
from orchestrator.protocol.task import Settled

if TYPE_CHECKING:
    from orchestrator.config.jobs import Job
    from orchestrator.config.versions import Version

_ROW_BYTES = 100
# A digest of weights starts with this if some of them are NaN or infinite.
BROKEN_WEIGHTS = "not-finite:"
REPLAY = "replay.gif"


@dataclass(frozen=True)
class CheckpointCopy:
    """A copy that libraries may open: a file, a folder or a prefix."""

    path: Path
    format: str
    # The module of the back end that reads it, if any does.
    backend: str | None
    # The hyperparameters of its run, for a `model` function that takes them.
    hyperparameters: Hyperparameters | None = None
    # When its original was last written, in seconds since the epoch.
    saved_at: float | None = None


@dataclass(frozen=True)
class WorkerStart:
    """How a job's worker starts. The usual one is forked from a server that has imported its back end."""

    # The job's code sets variables that a framework reads on import, so it must be imported before the framework.
    imports_first: bool = False
    # Its model has turned out to be slow with oneDNN, which can be switched off only before the import.
    plain_kernels: bool = False


@dataclass(frozen=True)
class Replay:
    """Asks for the episode with this index as the artifact `REPLAY`, in place of scores."""

    index: int


@dataclass(frozen=True)
class Averaging:
    """Asks for the request's checkpoint to be overwritten with the mean of itself and these, in place of scores."""

    others: tuple[CheckpointCopy, ...]


@dataclass(frozen=True)
class Request:
    """Everything that a worker needs for one evaluation."""

    evaluation_id: int
    job_name: str
    job: "Job"
    version: "Version"
    base: Path
    run: str
    checkpoint: CheckpointCopy
    step: int | None
    seed: int
    artifacts: Path
    scratch: Path
    # What the job's earlier evaluations settled, which this one must agree with.
    earlier: Settled = field(default_factory=Settled)
    # For each set, a digest of the examples that the job's scores so far were taken on.
    examples: dict[str, str] = field(default_factory=dict)
    # Where to copy the checkpoint for a job whose own code gets its path, and may write to it.
    private_copy: Path | None = None
    # On a disk that is nearly full, the size that no file may pass.
    largest_file: int | None = None
    # The room that is set apart for data from a bucket, which a new worker downloads. None where no daemon counts.
    room_for_data: int | None = None
    # The data is not the job's own, and may lack the columns that describe its examples.
    has_other_data: bool = False
    # A trial runs only one batch or one episode, and warns about likely mistakes.
    trial: bool = False
    # A trial of a job that has no checkpoint yet.
    setup_only: bool = False
    start: WorkerStart = WorkerStart()
    errand: Replay | Averaging | None = None


@dataclass(frozen=True)
class Episode:
    """How one episode in an environment went."""

    reward: float
    length: int | None
    seed: int | None = None
    seconds: float | None = None
    terminated: bool | None = None
    truncated: bool | None = None


@dataclass(frozen=True)
class Outcomes:
    """One metric's value for each example, packed by `analysis.paired`."""

    # This digest is equal for two evaluations only when they saw the same examples in the same order.
    examples: str
    count: int
    values: bytes
    weights: bytes | None = None


@dataclass(frozen=True)
class VariableStats:
    """The diagnostic figures of one of a model's variables."""

    name: str
    norm: float
    gradient_norm: float | None
    non_finite: int


@dataclass(frozen=True)
class SecondOpinion:
    """The framework's own figure for a metric, on the same examples."""

    dataset: str
    metric: str
    ours: float
    # What gave `value`, such as "Keras's evaluate".
    judge: str
    value: float
    # Why ours differs, or None where they agree.
    explanation: str | None


@dataclass
class Result:
    """What a successful evaluation found.

    Scores and outcomes are keyed by dataset and metric. Artifacts are keyed by name, and their paths are relative to
    their folder.
    """

    scores: dict[tuple[str, str], float] = field(default_factory=dict)
    outcomes: dict[tuple[str, str], Outcomes] = field(default_factory=dict)
    records: dict[str, Record] = field(default_factory=dict)
    episodes: list[Episode] = field(default_factory=list)
    artifacts: dict[str, str] = field(default_factory=dict)
    variables: list[VariableStats] = field(default_factory=list)
    settled: Settled | None = None
    # A digest that is equal for the same weights in any format, where the back end can tell.
    weights: str | None = None
    # For each set that a function gave, a digest that is equal for the same examples in any order.
    examples: dict[str, str] = field(default_factory=dict)
    second_opinions: list[SecondOpinion] = field(default_factory=list)

    @property
    def has_broken_weights(self) -> bool:
        return bool(self.weights and self.weights.startswith(BROKEN_WEIGHTS))

    @property
    def stored_bytes(self) -> int:
        """Estimates the bytes that its rows take in the database."""
        packed = sum(len(outcomes.values) + len(outcomes.weights or b"") for outcomes in self.outcomes.values())
        packed += sum(len(record.answers or b"") for record in self.records.values())
        return packed + _ROW_BYTES * (len(self.scores) + len(self.episodes) + len(self.variables))


class Fault(StrEnum):
    """What is to blame for a failed evaluation, which decides what happens next."""

    CHECKPOINT = "checkpoint"  # Trying again would not help.
    CRASH = "crash"  # It is tried again, up to `retries` times.
    JOB = "job"  # The job is held.
    STALE = "stale"  # The job's files changed under it, so a new version is on its way.
    INTERRUPTED = "interrupted"  # Nothing was wrong with it, so it is queued again.


@dataclass(frozen=True)
class Failure:
    """Why an evaluation gave no result."""

    fault: Fault
    reason: str
    # It failed before the job was loaded, so no checkpoint can be to blame.
    in_setup: bool = False
    # Whether we ourselves have refused to score a model that had loaded its job, as we do in doubt.
    is_refusal: bool = False
    # If this is set, the evaluation must run again in a worker that starts this way.
    needs_start: WorkerStart | None = None
    # The digests of the examples that the data gave, if the job's scores so far were taken on others.
    other_examples: dict[str, str] | None = None


@dataclass
class Usage:
    """The time and memory that an evaluation used. Each phase maps to its seconds and its peak memory in MB."""

    phases: dict[str, tuple[float, float]] = field(default_factory=dict)
    cpu_seconds: float = 0.0
    rss_mb: float = 0.0


@dataclass(frozen=True)
class LogLine:
    """One line of an evaluation's log."""

    at: str
    level: str
    message: str


@dataclass(frozen=True)
class ResourceSample:
    """A worker's use of memory and CPU at one moment."""

    at: str
    phase: str
    rss_mb: float
    cpu_percent: float


@dataclass(frozen=True)
class Ready:
    """A worker's word that it has set its job up, so that `timeout` starts to count."""

    # Whether the job's `model` function takes hyperparameters. Only a trial sets it.
    takes_hyperparameters: bool | None = None


@dataclass(frozen=True)
class Phase:
    """A worker's word that its evaluation has entered this phase."""

    name: str


@dataclass(frozen=True)
class Progress:
    """A worker's word of how far its evaluation has come. `total` is None if it is not known."""

    done: float
    total: float | None


@dataclass(frozen=True)
class WorkerReply:
    """A worker's answer to a request. One that is not final secures the scores before diagnostics run."""

    outcome: Result | Failure
    usage: Usage
    final: bool = True


@dataclass
class Report:
    """An executor's news of a running evaluation. The last report has its outcome."""

    evaluation_id: int
    host: str
    phase: str = "start"
    progress: Progress | None = None
    logs: list[LogLine] = field(default_factory=list)
    samples: list[ResourceSample] = field(default_factory=list)
    outcome: Result | Failure | None = None
    usage: Usage = field(default_factory=Usage)
    seconds: float = 0.0
    peak_rss_mb: float | None = None
    # Its worker had served an evaluation before.
    warm: bool = False
    # Its job had to be loaded again, since its last worker had made room for another's.
    was_pushed_out: bool = False
    takes_hyperparameters: bool | None = None
