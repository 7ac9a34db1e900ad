"""What `max_examples` takes: a seeded sample where the data's size is known, and otherwise the first so many."""

from collections.abc import Iterator

import numpy as np

from orchestrator.config.jobs import DatasetJob
from orchestrator.evaluation.data.batch import Batch
from orchestrator.protocol.records import ROW
from orchestrator.runtime.arrays import joined, leaves, sliced


def chosen_rows(size: int, job: DatasetJob) -> np.ndarray:
    """They keep the data's order. NumPy promises that this generator gives the same in every release."""
    return np.sort(np.random.RandomState(job.seed).permutation(size)[: job.max_examples])


def _as_batch(pieces: list[tuple]) -> Batch:
    *parts, columns = pieces[0] if len(pieces) == 1 else joined(pieces)
    return Batch.of(*parts).with_columns(columns)


def _layout(piece: tuple) -> list[tuple] | None:
    """Pieces can be joined if this is equal, and not None."""
    arrays = leaves(piece)
    return [each.shape[1:] for each in arrays] if all(isinstance(each, np.ndarray) for each in arrays) else None


def _sample(batches: Iterator[Batch], rows: np.ndarray) -> Iterator[Batch]:
    """The few rows that each batch gives are gathered, up to the size of the first."""
    start, largest, gathered = 0, 0, 0
    pieces: list[tuple] = []
    for batch in batches:
        largest = largest or batch.size
        own = rows[slice(*np.searchsorted(rows, [start, start + batch.size]))]
        x, y, weights, columns = sliced((batch.x, batch.y, batch.weights, batch.columns), own - start)
        piece, start = (x, y, weights, columns | {ROW: own}), start + batch.size
        if not len(own):
            continue
        if pieces and (gathered + len(own) > largest or not _layout(piece) or _layout(piece) != _layout(pieces[0])):
            yield _as_batch(pieces)
            pieces, gathered = [], 0
        pieces.append(piece)
        gathered += len(own)
    if pieces:
        yield _as_batch(pieces)


def _first(batches: Iterator[Batch], count: int) -> Iterator[Batch]:
    for batch in batches:
        yield batch.head(count)
        if (count := count - batch.size) <= 0:
            return


def within_limit(batches: Iterator[Batch], size: int | None, job: DatasetJob) -> Iterator[Batch]:
    if job.max_examples is None or (size is not None and size <= job.max_examples):
        return batches
    return _first(batches, job.max_examples) if size is None else _sample(batches, chosen_rows(size, job))
