"""Chooses the metric, set and direction that rank a job. Readers get them from `store.read.leaderboard.ranking_of`."""

import re
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple

from orchestrator.config.metric_names import Mode, natural_mode

_FOR_CHOOSING = re.compile(r"valid|validation|val|dev|eval", re.IGNORECASE)
_NOT_FOR_CHOOSING = re.compile(r"train|test", re.IGNORECASE)


class Ranking(NamedTuple):
    """What a job's runs are ranked by."""

    dataset: str
    metric: str
    mode: Mode

    def merit(self, value: float) -> float:
        """Returns a number that is higher for a better score, whatever the mode."""
        return value if self.mode == "max" else -value


def is_for_choosing(name: str) -> bool:
    """Returns whether a set has one of the usual names of a validation set."""
    return bool(_FOR_CHOOSING.fullmatch(name))


def choose_ranking_set(names: Sequence[str]) -> str:
    """Picks the validation set. Choosing by the training set rewards memorising, and the test set would be spoilt."""
    usual = filter(is_for_choosing, names)
    others = (name for name in names if not _NOT_FOR_CHOOSING.search(name))
    unseen = (name for name in names if "train" not in name.lower())
    return next(chain(usual, others, unseen, names))


def by_first_metric(names: Iterable[tuple[str, str]]) -> Ranking | None:
    """Ranks a job whose metrics only a result tells. `names` has the set and the metric of each of its scores."""
    dataset, metric = next(iter(names), ("", ""))
    mode = natural_mode(metric)
    return Ranking(dataset, metric, mode) if mode else None
