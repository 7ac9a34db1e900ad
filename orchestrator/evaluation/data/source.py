"""What every source of data offers."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

from orchestrator.backends.shared.inputs import Port
from orchestrator.backends.shared.preparing import Preparer
from orchestrator.config.jobs import DatasetJob
from orchestrator.core.errors import JobError

# Inputs, labels and weights, and perhaps a dict of other columns.
Parts = tuple[Any, ...]
# For data in a bucket: where this worker has its copy.
DOWNLOADED: dict[str, str] = {}
_DEFAULT_BATCH_SIZE = 512
_DEFAULT_BATCH_VALUES = 4_000_000
_MOST_OUTPUT_VALUES = 8_000_000


@dataclass(frozen=True)
class ModelNeeds:
    """What a model asks of the data. `inputs` and `outputs` are empty for a model that declares nothing."""

    inputs: tuple[Port, ...] = ()
    outputs: tuple[str, ...] = ()
    # False before there is a model.
    is_known: bool = True
    preparer: Preparer | None = None
    # Whether each batch carries on from the one before, so that no example may be left out between them.
    keeps_order: bool = False
    # The most examples in a batch, where the model's outputs call for fewer than the data would.
    most_rows: int | None = None

    @property
    def batch_size(self) -> int | None:
        return self.preparer.batch_size if self.preparer else None


class DependsOnModel(JobError):
    """A fault in the data as it stands, which a model may well not meet, since it picks what it needs by name."""


@dataclass(frozen=True)
class DataSource:
    """Data that has been opened for one model's needs. Each call of `read` starts a new pass over it."""

    read: Callable[[], Iterator[Parts]]
    size: int | None = None
    # Two sources from one opener have equal plans when they give the same batches.
    plan: Hashable = None
    # A table's columns, where only their order in the file says which is which.
    columns: list[str] = field(default_factory=list)
    # Where a file has other columns that say something of each example, reads them whole.
    read_columns: Callable[[], dict[str, Any]] = dict
    # Where the data names its classes, as folders of images do.
    classes: list[str] = field(default_factory=list)
    # Says where the first gap that has been read is, if there was one.
    first_gap: Callable[[], str | None] = lambda: None
    # What to do if the inputs do not have the model's shape.
    shape_advice: str | None = None
    label_advice: str = "have it give `(x, y)`"
    # As for an autoencoder, whose labels `transform` then changes too.
    labels_are_inputs: bool = False
    # Whether the user's own code has decided which examples share a batch.
    has_own_batches: bool = False
    warnings: list[str] = field(default_factory=list)


Opener = Callable[[ModelNeeds], DataSource]


def batch_size(job: DatasetJob, values_per_example: int, usual: int | None = None) -> int:
    """Returns the job's batch size, or else the usual one, halved until a batch is small enough.

    The default follows from the data alone, never from timing, so that every run batches alike.
    """
    size = usual or _DEFAULT_BATCH_SIZE
    while size > 1 and size * values_per_example > _DEFAULT_BATCH_VALUES:
        size //= 2
    return job.batch_size or size


def rows_for_outputs(values_per_example: int) -> int | None:
    """Returns the usual batch size, halved until its outputs are small enough, or None if they are already."""
    rows = _DEFAULT_BATCH_SIZE
    while rows > 1 and rows * values_per_example > _MOST_OUTPUT_VALUES:
        rows //= 2
    return rows if rows < _DEFAULT_BATCH_SIZE else None


def output_names(job: DatasetJob, needs: ModelNeeds) -> list[str]:
    """Returns the names under which labels are looked for when the job has no `label`."""
    has_use = job.metrics_needing_labels or job.wants_loss or isinstance(job.metrics, dict)
    if not has_use:
        return []
    names = dict.fromkeys([*job.scored_outputs, job.output, *needs.outputs])
    return [name for name in names if name and not name.isdecimal()]
