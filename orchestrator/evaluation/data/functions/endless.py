"""Notices batches that never end, before they keep a worker for ever."""

import itertools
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


def has_length(batches: Any) -> bool:
    if hasattr(batches, "cardinality"):
        return int(batches.cardinality()) >= 0
    return isinstance(batches, Sized) and not any(kind.__name__ == "IterableDataset" for kind in _kinds_behind(batches))


def _kinds_behind(loader: Any) -> tuple[type, ...]:
    """A DataLoader always offers a length, which fails if its dataset is a stream."""
    return type(getattr(loader, "dataset", loader)).__mro__


def refuse_endless(batches: Any) -> None:
    if hasattr(batches, "cardinality") and int(batches.cardinality()) == -1:
        raise JobError(f"the dataset repeats without end; drop its repeat(), or {_ADVICE}")
    if isinstance(batches, itertools.cycle | itertools.count):
        raise JobError(f"its generator never ends; {_ADVICE}")


def watched(batches: Iterable[Parts]) -> Iterator[Parts]:
    """For what cannot be told beforehand: it shows by coming round to its first batch again and again."""
    first, rounds = None, list[int]()
    for count, parts in enumerate(batches):
        values = [values_of(array).ravel()[:4096] for array in leaves(parts)]
        look = list(map(paired.fingerprint, values))
        if first is None:
            # A batch of a few values may come again by chance.
            first = look if sum(map(len, values)) >= _FEWEST_VALUES else []
        rounds += [count] if look == first else []
        if len(rounds) > _MOST_ROUNDS and rounds[1] > 1 and rounds[-1] == rounds[1] * (len(rounds) - 1):
            raise JobError(f"its first batch has come round {_MOST_ROUNDS} times, so it seems never to end; {_ADVICE}")
        if count >= limits.BATCHES_OF_UNKNOWN_NUMBER:
            raise JobError(f"it has not ended after {count} batches; {_ADVICE}")
        yield parts
