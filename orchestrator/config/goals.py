"""What a job makes of its scores: the keys `best`, `early_stop` and `on`."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from orchestrator.config.metric_names import Mode
from orchestrator.config.values import AnyCase, ConfigTable, Count, Hook


class Best(ConfigTable):
    """The table `best`: which metric ranks a run's checkpoints, and how many of them are kept."""

    metric: str
    mode: Annotated[Mode, AnyCase] | None = None
    keep: Count = 3
    dataset: str | None = None


class EarlyStopKeys(ConfigTable):
    """The table `early_stop`: when a run that has stopped improving is told to stop."""

    patience: Count = 5
    min_delta: Annotated[float, Field(ge=0)] = 0.0


class Hooks(ConfigTable):
    """The table `on`: the command or URL that is called for each kind of event."""

    result: Hook | None = None
    best: Hook | None = None
    failure: Hook | None = None
    early_stop: Hook | None = None
    alert: Hook | None = None


@dataclass(frozen=True)
class Goal:
    """`best` with its defaults filled in."""

    dataset: str
    metric: str
    mode: Mode
    keep: int

    def merit(self, value: float) -> float:
        """Returns a number that is higher for a better score, whatever the mode."""
        return value if self.mode == "max" else -value
