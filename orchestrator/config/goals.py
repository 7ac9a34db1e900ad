"""What a job makes of its scores: the keys `best`, `early_stop` and `on`."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from orchestrator.config.metric_names import Mode
from orchestrator.config.values import AnyCase, ConfigTable, Count, Hook


class Best(ConfigTable):
    metric: str
    mode: Annotated[Mode, AnyCase] | None = None
    keep: Count = 3
    dataset: str | None = None


class EarlyStopKeys(ConfigTable):
    patience: Count = 5
    min_delta: Annotated[float, Field(ge=0)] = 0.0


class Hooks(ConfigTable):
    result: Hook | None = None
    best: Hook | None = None
    failure: Hook | None = None
    early_stop: Hook | None = None


@dataclass(frozen=True)
class Goal:
    """`best` with its defaults filled in."""

    dataset: str
    metric: str
    mode: Mode
    keep: int

    def merit(self, value: float) -> float:
        """Higher is better, whatever the mode."""
        return value if self.mode == "max" else -value
