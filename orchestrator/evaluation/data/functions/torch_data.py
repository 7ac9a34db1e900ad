"""Reads PyTorch's `DataLoader` and `Dataset`, which are told by their classes' names so that nothing is imported."""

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


def _is_torch_instance(value: Any, name: str) -> bool:
    return any(kind.__name__ == name and kind.__module__.startswith("torch") for kind in type(value).__mro__)


def is_dataset(value: Any) -> bool:
    """Returns whether the value gives single examples, as a dataset of PyTorch or of Hugging Face does."""
    return _is_torch_instance(value, "Dataset") or hasattr(value, "column_names")


def require_real_weights(source: Any, weights: Any) -> None:
    """Raises JobError if a PyTorch batch's third item is not floats.

    Such an item is usually an index, a length or the labels, and not weights.
    """
    is_from_torch = is_dataset(source) or _is_torch_instance(source, "DataLoader")
    if is_from_torch and weights is not None and any(array.dtype.kind != "f" for array in leaves(weights)):
        raise JobError(
            "its batches have a third item, which would be taken for weights; give (x, y), or ((x1, x2), y) "
            "for several inputs, or weights as floats"
        )


def doubts_about(loader: Any) -> list[str]:
    """Returns warnings about how a loader is set up."""
    drops = _is_torch_instance(loader, "DataLoader") and loader.drop_last
    return ["its DataLoader has drop_last=True, so it leaves out a last batch that is not full"] if drops else []


def as_batch(value: Any) -> Any:
    """Returns a batch as plain tuples and dicts.

    A DataLoader makes a list of every tuple, and a tokeniser's batch is no real dict.
    """
    if isinstance(value, Mapping):
        return {key: as_batch(part) for key, part in value.items()}
    if not isinstance(value, list):
        return value
    first_leaves = leaves(tuple(map(as_batch, value[:3])))
    has_tensors = any(_is_torch_instance(leaf, "Tensor") for leaf in first_leaves)
    return tuple(map(as_batch, value)) if has_tensors else value


def _collated(examples: list[Any]) -> Any:
    """Joins single examples into a batch of the same structure."""
    first = examples[0]
    if isinstance(first, Mapping):
        return {key: _collated([example[key] for example in examples]) for key in first}
    if isinstance(first, tuple):
        return tuple(_collated(list(parts)) for parts in zip(*examples, strict=True))
    if hasattr(first, "getbands") and len({image.size for image in examples}) > 1:
        raise JobError("its images differ in size; give the dataset the trainer's `transform`")
    arrays = list(map(as_array, examples))
    return as_array(arrays) if arrays[0].ndim else np.array(arrays)


def batches_of(dataset: Any, job: DatasetJob, usual_size: int | None) -> Iterator[Any]:
    """Yields a dataset's examples in batches, whose size follows from the first example."""
    is_indexed = hasattr(dataset, "__len__") and not _is_torch_instance(dataset, "IterableDataset")
    examples: Iterable[Any] = (dataset[index] for index in range(len(dataset))) if is_indexed else dataset
    remaining = iter(examples)
    size = 0
    for first in remaining:
        if not size:
            values_per_example = sum(array.size for array in leaves(_collated([first])))
            size = batch_size(job, values_per_example, usual_size)
        yield _collated([first, *islice(remaining, size - 1)])


def has_indices(source: Any) -> bool:
    """Returns whether single examples can be picked from it without reading the others."""
    return is_dataset(source) or (_is_torch_instance(source, "DataLoader") and source.batch_size is not None)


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
    """The examples of a dataset at the given indices."""

    dataset: Any
    indices: list[int]

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, place: int) -> Any:
        return self.dataset[self.indices[place]]
