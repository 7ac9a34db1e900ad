"""What the rules on a run's health take, and what they find."""

from dataclasses import dataclass
from typing import NamedTuple


class Entry(NamedTuple):
    """One checkpoint on a run's line of training, with what its evaluation by one job came to."""

    evaluation_id: int
    checkpoint: str
    step: int | None
    state: str
    reason: str | None
    # These are in seconds since the epoch. The second is 0 while the evaluation is open.
    saved_at: float
    ended_at: float
    # Its score for the metric that is watched, or None without one.
    value: float | None
    # This is equal for the same weights.
    weights: str
    has_broken_weights: bool
    # It was gone before its turn.
    is_lost: bool
    # Its file is still the one that was scored.
    is_present: bool = True

    @property
    def title(self) -> str:
        """Its name, with the id by which a kept copy can be exported once that name no longer leads to it."""
        return self.checkpoint if self.is_present else f"{self.checkpoint} as evaluation {self.evaluation_id} saw it"

    @property
    def moment(self) -> str:
        """The words that follow "since" in a message."""
        return self.title if self.step is None else f"step {self.step}"


@dataclass(frozen=True)
class Finding:
    """Something that is wrong with a run."""

    kind: str
    what: str
    # Where it began, the newest checkpoint that shows it, and the last one before it that was good.
    since: Entry
    newest: Entry
    last_good: Entry | None
    # When it began, if that was not when `since` was saved.
    began_later_at: float | None = None

    @property
    def began_at(self) -> float:
        return self.began_later_at or self.since.saved_at

    @property
    def message(self) -> str:
        if self.last_good is None:
            return f"{self.what}; no checkpoint is known to be good"
        return f"{self.what}; the last good checkpoint is {self.last_good.title}"
