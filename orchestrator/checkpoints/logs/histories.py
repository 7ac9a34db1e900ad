"""Reads the logs that are written anew each time: the Trainer's state, and Stable-Baselines3's `evaluations.npz`."""

import json
import math
import zipfile
from collections.abc import Iterator
from typing import IO, Any

import xxhash

from orchestrator.checkpoints.formats.base import as_step
from orchestrator.checkpoints.logs.base import Bookmark, LoggedValue, Piece
from orchestrator.core import limits
from orchestrator.core.formatting import size as format_size

_ENTRIES_AT_ONCE = 5_000
# `EvalCallback` logs the mean of each array's rows under these names.
_EVALUATION_NAMES = {
    "results": "eval/mean_reward",
    "ep_lengths": "eval/mean_ep_length",
    "successes": "eval/success_rate",
}


def _require_small(size: int) -> None:
    if size > limits.WHOLE_LOG_BYTES:
        raise ValueError(f"it is over {format_size(limits.WHOLE_LOG_BYTES)}")


def _fingerprint_before(entries: list[dict[str, Any]], position: int) -> str:
    first_and_last = [*entries[:1], *entries[position - 1 : position]] if position else []
    return xxhash.xxh3_64_hexdigest(json.dumps(first_and_last).encode())


def _values_in(entry: dict[str, Any]) -> Iterator[LoggedValue]:
    numbers = {name: value for name, value in entry.items() if type(value) in (int, float)}
    step = as_step(numbers.pop("step", None))
    epoch = numbers.pop("epoch", math.nan)
    for metric, value in numbers.items():
        yield LoggedValue(metric, float(value), step, float(epoch) if math.isfinite(epoch) else None)


def _new_entries(entries: list[dict[str, Any]], bookmark: Bookmark) -> Piece:
    """Returns the values of the next entries after the bookmark, or of the first ones if the history is another."""
    is_same = _fingerprint_before(entries, bookmark.position) == bookmark.fingerprint
    start = bookmark.position if is_same else 0
    end = min(len(entries), start + _ENTRIES_AT_ONCE)
    values = [value for entry in entries[start:end] for value in _values_in(entry)]
    return Piece(start, end, values, _fingerprint_before(entries, end), has_more=end < len(entries))


def read_trainer_state(file: IO[bytes], name: str, size: int, bookmark: Bookmark) -> Piece:
    """Reads the history in the Trainer's state, and the step at which training is to end."""
    _require_small(size)
    state = json.load(file)
    piece = _new_entries(state["log_history"], bookmark)
    control = (state.get("stateful_callbacks") or {}).get("TrainerControl", {})
    is_stopping = control.get("args", {}).get("should_training_stop")
    piece.planned_step = as_step(state.get("global_step" if is_stopping else "max_steps")) or None
    return piece


def read_evaluations(file: IO[bytes], name: str, size: int, bookmark: Bookmark) -> Piece:
    """Reads the mean reward, length and success of each evaluation that `EvalCallback` has made."""
    import numpy as np

    with zipfile.ZipFile(file) as archive:
        _require_small(sum(member.file_size for member in archive.infolist()))
    file.seek(0)
    with np.load(file, allow_pickle=False) as arrays:
        entries = [{"step": step} for step in arrays["timesteps"].tolist()]
        for key in _EVALUATION_NAMES.keys() & arrays.keys():
            for entry, mean in zip(entries, arrays[key].mean(axis=1).tolist(), strict=False):
                entry[_EVALUATION_NAMES[key]] = mean
    return _new_entries([dict(sorted(entry.items())) for entry in entries], bookmark)
