"""Notices batches that never end, before they keep a worker for ever."""

import itertools
import time
from collections.abc import Iterable, Iterator, Sized
from typing import Any

from orchestrator.analysis import paired
from orchestrator.core import limits
from orchestrator.core.errors import JobError
from orchestrator.evaluation.data.source import Parts
from orchestrator.runtime.arrays import leaves, values_of

_ADVICE = "set `max_examples` to the number of examples to score"
_MOST_ROUNDS = 20
_FEWEST_VALUES = 64
_FIRST_SECONDS = 0.3
_COUNTING_SECONDS = 30.0


def has_length(batches: Any) -> bool:
    """Returns whether the number of batches is known without reading them."""
    if hasattr(batches, "cardinality"):
        return int(batches.cardinality()) >= 0
    return isinstance(batches, Sized) and not _is_stream(batches)


def _is_stream(loader: Any) -> bool:
    """Returns whether this is, or loads, an IterableDataset. A DataLoader offers a length even then, which fails."""
    dataset = getattr(loader, "dataset", loader)
    return any(kind.__name__ == "IterableDataset" for kind in type(dataset).__mro__)


def refuse_endless(batches: Any) -> None:
    """Raises JobError if it can be told beforehand that the batches never end."""
    if hasattr(batches, "cardinality") and int(batches.cardinality()) == -1:
        raise JobError(f"the dataset repeats without end; drop its repeat(), or {_ADVICE}")
    if isinstance(batches, itertools.cycle | itertools.count):
        raise JobError(f"its generator never ends; {_ADVICE}")


def refuse_too_many(batches: Iterable[Any]) -> None:
    """Counts a generator's batches, and raises JobError at the limit, long before scoring them would reach it.

    It gives up at once on one that is too slow for that.
    """
    began = time.monotonic()
    for count, _ in enumerate(batches):
        if count >= limits.BATCHES_OF_UNKNOWN_NUMBER:
            raise JobError(f"it has not ended after {count} batches; {_ADVICE}")
        seconds_allowed = _FIRST_SECONDS + _COUNTING_SECONDS * count / limits.BATCHES_OF_UNKNOWN_NUMBER
        if time.monotonic() - began > seconds_allowed:
            return


def watched(batches: Iterable[Parts]) -> Iterator[Parts]:
    """Yields the batches. Raises JobError if the first comes round again and again, or there are too many."""
    first = None
    # The places at which the first batch has come.
    rounds: list[int] = []
    for count, parts in enumerate(batches):
        values = [values_of(array).ravel()[:4096] for array in leaves(parts)]
        fingerprints = list(map(paired.fingerprint, values))
        if first is None:
            # A batch of a few values may come again by chance.
            first = fingerprints if sum(map(len, values)) >= _FEWEST_VALUES else []
        if fingerprints == first:
            rounds.append(count)
        if len(rounds) > _MOST_ROUNDS and rounds[1] > 1 and rounds[-1] == rounds[1] * (len(rounds) - 1):
            raise JobError(f"its first batch has come round {_MOST_ROUNDS} times, so it seems never to end; {_ADVICE}")
        if count >= limits.BATCHES_OF_UNKNOWN_NUMBER:
            raise JobError(f"it has not ended after {count} batches; {_ADVICE}")
        yield parts
