"""The interface of a format, and its verdicts."""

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
    """A checkpoint is still being written, or is damaged. Only time tells which."""


class NotACheckpoint(Exception):
    """A candidate is some other file. A message is given only where a user might expect otherwise."""


@dataclass(frozen=True, slots=True)
class Metadata:
    """What a complete checkpoint says about itself."""

    format: "Format"
    stored_step: int | None = None
    learning_rate: float | None = None
    # It is complete by its structure, yet a writer may still be at work on it.
    must_settle: bool = False
    # It lacks a companion file, such as a graph. Its weights are whole, and some jobs can do without.
    lacks_companion: bool = False
    # The step at which its trainer means to end.
    planned_step: int | None = None

    @property
    def is_foreign(self) -> bool:
        """Whether no back end reads it, so that only a job's own code can."""
        return self.format.backend is None


class Format(ABC):
    """One way of saving a checkpoint. A format of lone files needs only `name`, `backend` and `examine`."""

    # The name is stored with each checkpoint, so it never changes.
    name: str
    # The module whose `BACKEND` reads it.
    backend: str | None
    # How its checkpoints' names end, as a regex. That only says what an unreadable file was meant to be.
    named_like: str | None = None
    # Whether foreign files may have such names too.
    shares_its_names = False
    # Files under a checkpoint's name with these endings go with it, but are no part of its identity.
    companions: tuple[str, ...] = ()
    # What its loader needs a name to end in.
    suffixes: tuple[str, ...] = ()

    def companions_of(self, name: str, others: Collection[str]) -> list[str]:
        """Returns the names of other files that belong with this one if they are there."""
        return []

    def needs(self, name: str) -> bool:
        """Returns whether this file of a claimed folder is copied. Only known training state is not."""
        return True

    def identifies(self, name: str) -> bool:
        """Returns whether a change in this file of a claimed folder makes it another checkpoint."""
        return True

    def tells_apart(self, name: str) -> bool:
        """Returns whether this file's version says which checkpoint it is.

        In a bucket, the other files may come much later.
        """
        return True

    def why_companion_is_needed(self, job: "Job") -> str | None:
        """Returns why a job cannot score a checkpoint that lacks its companion, or None if it can."""
        return None

    def group_of(self, name: str, others: Collection[str]) -> tuple[str, str] | None:
        """Returns the checkpoint's name and a word for the grouping, if this file is one of a checkpoint's several."""
        return None

    def claims_folder(self, folder: SourcePath) -> bool:
        """Returns whether the folder as a whole is a checkpoint, or the start of one."""
        return False

    def names_its_folder(self, name: str) -> bool:
        """Returns whether a user who gives this file means the folder that it lies in."""
        return False

    def remark_on_run(self, directory: SourcePath) -> str | None:
        """Returns what is amiss if a watched directory is itself a checkpoint, and otherwise None."""
        return None

    def checkpoint_named_by(self, name: str) -> str | None:
        """Returns the name of the checkpoint of this format that a file's name suggests, or None."""
        return name if self.named_like and re.search(f"{self.named_like}$", name, re.IGNORECASE) else None

    @abstractmethod
    def examine(self, directory: SourcePath, candidate: Candidate) -> Metadata | None:
        """Returns the metadata of a complete checkpoint, or None if the candidate is not of this format.

        Raises Incomplete, or NotACheckpoint to end the search.
        """

    def verify(self, directory: SourcePath, candidate: Candidate) -> None:  # noqa: B027
        """Reads a whole copy against the checksums that the format has. Raises Incomplete."""

    def seconds_to_settle(self, candidate: Candidate, earlier: Candidate | None) -> float | None:
        """Returns how long a checkpoint must stand unchanged, if that is longer than usual.

        `earlier` is the checkpoint that it was written over.
        """
        return None

    def stable_names(self, candidate: Candidate, stem: str) -> dict[str, str]:
        """Returns the links by which a loader finds a checkpoint under `stem`, whatever it is called.

        Each link's name maps to its target.
        """
        own_suffix = "" if candidate.grouping == FOLDER else PurePosixPath(candidate.name).suffix
        suffix = next((needed for needed in self.suffixes if candidate.name.endswith(needed)), own_suffix)
        return {stem + suffix: candidate.name}


def as_step(value: float | None) -> int | None:
    """Returns a value as a step, or None if it is no whole number in range. Old Keras counted in floats."""
    if value is not None and 0 <= value < 2**63 and value == int(value):
        return int(value)
    return None
