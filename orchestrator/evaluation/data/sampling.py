"""Applies `max_examples`: it takes a seeded sample if the data's size is known, and otherwise the first so many."""

from collections.abc import Iterator

import numpy as np

from orchestrator.config.jobs import DatasetJob
from orchestrator.evaluation.data.batch import Batch
from orchestrator.protocol.records import ROW
from orchestrator.runtime.arrays import joined, leaves, sliced


def chosen_rows(size: int, job: DatasetJob) -> np.ndarray:
    """Returns the rows of the job's sample, in the data's order."""
    # NumPy promises that this generator gives the same numbers in every release.
    return np.sort(np.random.RandomState(job.seed).permutation(size)[: job.max_examples])


def _as_batch(pieces: list[tuple]) -> Batch:
    *parts, columns = pieces[0] if len(pieces) == 1 else joined(pieces)
    return Batch.of(*parts).with_columns(columns)


def _layout(piece: tuple) -> list[tuple] | None:
    """Returns the shapes of a piece's rows, or None unless all are dense. Pieces of equal layout can be joined."""
    arrays = leaves(piece)
    if not all(isinstance(array, np.ndarray) for array in arrays):
        return None
    return [array.shape[1:] for array in arrays]


def _sample(batches: Iterator[Batch], rows: np.ndarray) -> Iterator[Batch]:
    """Yields the given rows, gathered into batches of up to the size of the first."""
    start = largest = gathered = 0
    pieces: list[tuple] = []
    for batch in batches:
        largest = largest or batch.size
        low, high = np.searchsorted(rows, [start, start + batch.size])
        picked = rows[low:high]
        x, y, weights, columns = sliced((batch.x, batch.y, batch.weights, batch.columns), picked - start)
        piece = (x, y, weights, columns | {ROW: picked})
        start += batch.size
        if not len(picked):
            continue
        if pieces and (gathered + len(picked) > largest or not _layout(piece) or _layout(piece) != _layout(pieces[0])):
            yield _as_batch(pieces)
            pieces = []
            gathered = 0
        pieces.append(piece)
        gathered += len(picked)
    if pieces:
        yield _as_batch(pieces)


def _first(batches: Iterator[Batch], count: int) -> Iterator[Batch]:
    """Yields batches until they hold `count` examples."""
    for batch in batches:
        yield batch.head(count)
        count -= batch.size
        if count <= 0:
            return


def within_limit(batches: Iterator[Batch], size: int | None, job: DatasetJob) -> Iterator[Batch]:
    """Returns the batches cut down to `max_examples`. `size` is their number of examples, if that is known."""
    if job.max_examples is None or (size is not None and size <= job.max_examples):
        return batches
    if size is None:
        return _first(batches, job.max_examples)
    return _sample(batches, chosen_rows(size, job))
