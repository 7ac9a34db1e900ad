"""Takes the entries of each episode's last `info` that a job records."""

import math
from contextlib import suppress
from typing import Any

import numpy as np

from orchestrator.backends.interface import Log
from orchestrator.config.jobs import EpisodesJob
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
        entries[SUCCESS_RATE] = math.nan
        with suppress(EvaluationError):
            entries[SUCCESS_RATE] = as_number(info[_SUCCESS], _SUCCESS)
    info = {_SUCCESS: False} | info
    for name in names:
        if name not in info:
            known = [str(key) for key in info if key != _SUCCESS]
            hint = did_you_mean(name, known) or f"; it has {short_list(known, 12) or 'no entries'}"
            raise EvaluationError(f"`info` lists {name!r}, which the last step of seed {seed} does not give{hint}")
        entries[f"{name}_mean"] = as_number(info[name], f"the `info` entry {name!r}")
    return entries


def by_name(entries: list[dict[str, float]], job: EpisodesJob, log: Log) -> dict[str, np.ndarray]:
    """Returns each entry's value in every episode.

    An episode that does not report success has not succeeded, if others report it or the job expects it.
    """
    names = dict.fromkeys(name for each in entries for name in each)
    expects_success = _SUCCESS in job.info or (job.ranking is not None and job.ranking.metric == SUCCESS_RATE)
    if expects_success and SUCCESS_RATE not in names:
        log(f"no episode's last `info` has {_SUCCESS}, so none counts as a success")
        names[SUCCESS_RATE] = None
    values = {name: np.array([each.get(name, 0.0) for each in entries]) for name in names}
    if np.isnan(values.get(SUCCESS_RATE, 0)).any():
        log(f"{_SUCCESS} is not one number in every episode, so there is no {SUCCESS_RATE}")
        del values[SUCCESS_RATE]
    return values
