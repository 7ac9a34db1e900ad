"""What every format offers, and its verdicts."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import TYPE_CHECKING

from orchestrator.checkpoints.candidate import FOLDER, Candidate
from orchestrator.checkpoints.sources.base import SourcePath

if TYPE_CHECKING:
    from orchestrator.config.jobs import Job

TENSORFLOW = "orchestrator.backends.tensorflow.backend"
TORCH = "orchestrator.backends.torch.backend"
# What people call the step where no library does it for them.
STEP_KEYS = ("global_step", "step", "steps", "iteration", "iter", "iter_num", "num_updates")
# The files in which PyTorch's trainers keep what only they need.
FOR_TRAINING = re.compile(r"(optimi[sz]er|scheduler|scaler|rng_state|random_states|training_args)([-_]\d+)*\.\w+")


class Incomplete(Exception):
    """Still being written, or damaged. Only time tells which."""


class NotACheckpoint(Exception):
    """Some other file. A message is given only where a user might expect otherwise."""


@dataclass(frozen=True, slots=True)
class Metadata:
    """What a complete checkpoint says about itself."""

    format: "Format"
    stored_step: int | None = None
    learning_rate: float | None = None
    # Complete by its structure, yet a writer may still be at work on it.
    must_settle: bool = False
    # Such as a graph. Its weights are whole, and some jobs can do without.
    lacks_companion: bool = False

    @property
    def is_foreign(self) -> bool:
        """No back end reads it, so only a job's own code can."""
        return self.format.backend is None


class Format(ABC):
    """A format of lone files needs only `name`, `backend` and `examine`."""

    # Stored with each checkpoint, so it never changes.
    name: str
    # The module whose `BACKEND` reads it.
    backend: str | None
    # How its checkpoints' names end, as a regex. That only says what an unreadable file was meant to be.
    named_like: str | None = None
    shares_its_names = False
    # Files under a checkpoint's name with these endings go with it, but are no part of its identity.
    companions: tuple[str, ...] = ()
    # What its loader needs a name to end in.
    suffixes: tuple[str, ...] = ()

    def companions_of(self, name: str, others: Collection[str]) -> list[str]:
        """Files under other names that go with this one if they are there."""
        return []

    def needs(self, name: str) -> bool:
        """Whether this file of a folder that the format claims is copied. Only known training state is not."""
        return True

    def identifies(self, name: str) -> bool:
        """Whether a change in this file of such a folder makes it another checkpoint."""
        return True

    def tells_apart(self, name: str) -> bool:
        """Whether this file's version says which checkpoint it is. In a bucket, the others may come much later."""
        return True

    def why_companion_is_needed(self, job: "Job") -> str | None:
        """Of a checkpoint that lacks one. None if this job can do without."""
        return None

    def group_of(self, name: str, others: Collection[str]) -> tuple[str, str] | None:
        """For a file that is one of several: its checkpoint's name, and a word for this way of grouping."""
        return None

    def claims_folder(self, folder: SourcePath) -> bool:
        """Whether the folder as a whole is a checkpoint, or the start of one."""
        return False

    def names_its_folder(self, name: str) -> bool:
        """Whether a user who gives this file means the folder that it lies in."""
        return False

    def remark_on_run(self, directory: SourcePath) -> str | None:
        """What is amiss when a watched directory is itself a checkpoint."""
        return None

    def checkpoint_named_by(self, name: str) -> str | None:
        return name if self.named_like and re.search(f"{self.named_like}$", name, re.IGNORECASE) else None

    @abstractmethod
    def examine(self, directory: SourcePath, candidate: Candidate) -> Metadata | None:
        """None if it is not of this format. Raises Incomplete, or NotACheckpoint to end the search."""

    def verify(self, directory: SourcePath, candidate: Candidate) -> None:  # noqa: B027
        """Reads a whole copy against the checksums that the format has. Raises Incomplete."""

    def seconds_to_settle(self, candidate: Candidate, earlier: Candidate | None) -> float | None:
        """If that takes longer than usual. `earlier` is the checkpoint that it was written over."""
        return None

    def stable_names(self, candidate: Candidate, stem: str) -> dict[str, str]:
        """The links by which a loader finds it under `stem`, whatever it is called."""
        own = "" if candidate.grouping == FOLDER else PurePosixPath(candidate.name).suffix
        return {
            stem + next((suffix for suffix in self.suffixes if candidate.name.endswith(suffix)), own): candidate.name
        }


def as_step(value: float | None) -> int | None:
    """Old Keras counted in floats."""
    is_count = value is not None and 0 <= value < 2**63 and value == int(value)
    return int(value) if value is not None and is_count else None
