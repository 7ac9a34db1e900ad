"""What an evaluation leaves of each example, as it travels from a worker to the database."""

import json
from dataclasses import dataclass, field
from typing import NamedTuple

from orchestrator.protocol.task import Kind, Label

# Among an example set's columns, ours have names that no table's header is likely to have.
LABEL = ":label"
INPUT = ":input"
WEIGHT = ":weight"
POSITION = ":position"
# The column that names each example of a folder of images.
IMAGE_PATH = "path"
# Where an example stands in its data, if only a sample of that is scored, or the id that its job gave it.
ROW = ":row"
# The names of a record's answers start with these if a job has given them to `ctx.example`.
OWN_NUMBER = "number:"
OWN_TEXT = "text:"


@dataclass(frozen=True)
class RecordHeader:
    """How many examples a record has, and what its answers mean."""

    count: int
    # These describe the output whose answers were recorded.
    output: str = ""
    kind: Kind | None = None
    class_count: int | None = None
    classes: list[Label] = field(default_factory=list)


class SliceScore(NamedTuple):
    """One metric's score on the examples that share a value in a column, with its interval."""

    column: str
    slice: str
    metric: str
    value: float
    examples: int
    low: float | None
    high: float | None


@dataclass
class Record:
    """What is kept of the examples of one dataset. Its arrays are packed by `analysis.examples`."""

    about: RecordHeader
    # What every checkpoint shares is stored once, under this key.
    example_set: str | None = None
    columns: dict[str, bytes] = field(default_factory=dict)
    answers: bytes | None = None
    # Small PNG files of the worst examples, by their place in the example set.
    pictures: dict[int, bytes] = field(default_factory=dict)
    # Each class with its weight as a label, as a prediction and as both.
    classes: list[tuple[Label, float, float, float]] = field(default_factory=list)
    # Each pair of classes that occurs, with its weight.
    confusion: list[tuple[Label, Label, float]] = field(default_factory=list)
    slices: list[SliceScore] = field(default_factory=list)
    # The job's `slices` and `group` when the slices' scores were worked out.
    sliced_by: str = ""


def slicing_signature(columns: list[str], group: str | None) -> str:
    """Returns the value of `Record.sliced_by` for a job's `slices` and `group`."""
    return json.dumps([sorted(columns), group]) if columns else ""
