"""Takes the entries of each episode's last `info` that a job records."""

from typing import Any

import numpy as np

from orchestrator.config.metric_names import SUCCESS_RATE
from orchestrator.core.errors import EvaluationError, did_you_mean, short_list
from orchestrator.evaluation.returned import as_number

_SUCCESS = "is_success"


def read_entries(info: dict[str, Any], names: list[str], seed: int) -> dict[str, float]:
    """Returns the wanted entries of an episode's last `info` and its success, each under the name of its mean.

    Raises EvaluationError if a wanted entry is missing or no number, since a mean of the others would mislead.
    """
    entries = {}
    if info.get(_SUCCESS) is not None:
        entries[SUCCESS_RATE] = as_number(info[_SUCCESS], f"the `info` entry {_SUCCESS!r}")
    for name in names:
        if name not in info:
            known = list(map(str, info))
            hint = did_you_mean(name, known) or f"; it has {short_list(known, 12) or 'no entries'}"
            raise EvaluationError(f"`info` lists {name!r}, which the last step of seed {seed} does not give{hint}")
        entries[f"{name}_mean"] = as_number(info[name], f"the `info` entry {name!r}")
    return entries


def by_name(entries: list[dict[str, float]]) -> dict[str, np.ndarray]:
    """Returns each entry's value in every episode. Where others report success, one that does not has not succeeded."""
    names = dict.fromkeys(name for each in entries for name in each)
    return {name: np.array([each.get(name, 0.0) for each in entries]) for name in names}
