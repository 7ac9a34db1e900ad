"""What a job makes of its scores: the keys `best`, `early_stop` and `on`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Annotated

from pydantic import Field

from orchestrator.config.metric_names import Mode
from orchestrator.config.values import AnyCase, ConfigTable, Count, Hook

_FOR_CHOOSING = re.compile(r"valid|validation|val|dev|eval", re.IGNORECASE)
_NOT_FOR_CHOOSING = re.compile(r"train|test", re.IGNORECASE)


def set_to_rank_by(names: Sequence[str]) -> str:
    """Choosing by the training set rewards memorising, and choosing by the test set spoils it."""
    usual = filter(_FOR_CHOOSING.fullmatch, names)
    others = (name for name in names if not _NOT_FOR_CHOOSING.search(name))
    unseen = (name for name in names if "train" not in name.lower())
    return next(chain(usual, others, unseen, names))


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
