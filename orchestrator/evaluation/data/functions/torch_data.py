"""PyTorch's `DataLoader` and `Dataset`, taken by what they have, so that nothing need be imported."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from orchestrator.config.jobs import DatasetJob
from orchestrator.core.errors import JobError
from orchestrator.evaluation.data.batch import as_array
from orchestrator.evaluation.data.sampling import chosen_rows
from orchestrator.evaluation.data.source import batch_size
from orchestrator.runtime.arrays import leaves


def _is_torchs(value: Any, name: str) -> bool:
    return any(kind.__name__ == name and kind.__module__.startswith("torch") for kind in type(value).__mro__)


def is_dataset(value: Any) -> bool:
    """It gives single examples. That of Hugging Face's `datasets` does too."""
    return _is_torchs(value, "Dataset") or hasattr(value, "column_names")


def require_real_weights(source: Any, weights: Any) -> None:
    """In PyTorch, a third item of whole numbers is usually an index, a length or the labels."""
    is_torchs = is_dataset(source) or _is_torchs(source, "DataLoader")
    if is_torchs and weights is not None and any(each.dtype.kind != "f" for each in leaves(weights)):
        raise JobError(
            "its batches have a third item, which would be taken for weights; give (x, y), or ((x1, x2), y) "
            "for several inputs, or weights as floats"
        )


def doubts_about(loader: Any) -> list[str]:
    drops = _is_torchs(loader, "DataLoader") and loader.drop_last
    return ["its DataLoader has drop_last=True, so it leaves out a last batch that is not full"] if drops else []


def as_batch(value: Any) -> Any:
    """A DataLoader makes a list of every tuple, and a tokeniser's batch is no real dict."""
    if isinstance(value, Mapping):
        return {key: as_batch(each) for key, each in value.items()}
    is_tuple = isinstance(value, list) and any(
        _is_torchs(leaf, "Tensor") for leaf in leaves(tuple(map(as_batch, value[:3])))
    )
    return tuple(map(as_batch, value)) if is_tuple else value


def _collated(examples: list[Any]) -> Any:
    first = examples[0]
    if isinstance(first, Mapping):
        return {key: _collated([each[key] for each in examples]) for key in first}
    if isinstance(first, tuple):
        return tuple(_collated(list(parts)) for parts in zip(*examples, strict=True))
    if hasattr(first, "getbands") and len({each.size for each in examples}) > 1:
        raise JobError("its images differ in size; give the dataset the trainer's `transform`")
    arrays = list(map(as_array, examples))
    return as_array(arrays) if arrays[0].ndim else np.array(arrays)


def batches_of(dataset: Any, job: DatasetJob, usual_size: int | None) -> Iterator[Any]:
    is_indexed = hasattr(dataset, "__len__") and not _is_torchs(dataset, "IterableDataset")
    examples: Iterable[Any] = (dataset[index] for index in range(len(dataset))) if is_indexed else dataset
    remaining, size = iter(examples), 0
    for first in remaining:
        size = size or batch_size(job, sum(each.size for each in leaves(_collated([first]))), usual_size)
        yield _collated([first, *islice(remaining, size - 1)])


def has_indices(source: Any) -> bool:
    """Returns whether single examples can be picked from it without reading the others."""
    return is_dataset(source) or (_is_torchs(source, "DataLoader") and source.batch_size is not None)


def sample_of(source: Any, job: DatasetJob) -> Any:
    """Returns the job's sample of a dataset as a list-like, or a loader like the given one over that sample."""
    if is_dataset(source):
        return _Picked(source, chosen_rows(len(source), job).tolist())
    indices = list(source.sampler)
    return sys.modules["torch.utils.data"].DataLoader(
        source.dataset,
        source.batch_size,
        sampler=[indices[row] for row in chosen_rows(len(indices), job)],
        collate_fn=source.collate_fn,
        num_workers=source.num_workers,
        worker_init_fn=source.worker_init_fn,
    )


@dataclass(frozen=True)
class _Picked:
    dataset: Any
    indices: list[int]

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, place: int) -> Any:
        return self.dataset[self.indices[place]]
