"""Data sources. Each yields `(x, y, weights)` in batches, as often as it is asked."""

from collections.abc import Iterator
from pathlib import Path

from orchestrator.config.schema import Job
from orchestrator.config.versions import expand
from orchestrator.errors import JobError, OrchestratorError
from orchestrator.evaluators.data import callables, csv_files, numpy_files, records
from orchestrator.evaluators.data.batch import Batch, Source
from orchestrator.usercode import is_reference, located

_NUMPY_MARKS = (b"PK\x03\x04", b"PK\x05\x06", b"\x93NUMPY")


def _open_source(text: str, job: Job, base: Path) -> Source:
    if is_reference(text):
        return callables.open_source(text, job, base)
    paths = [path for path in expand(text, base) if path.is_file()]
    if not paths:
        hint = f'; for a function, write "{text}:name"' if text.endswith(".py") else "; create it or correct `data`"
        raise JobError(f"there is no such file in {base}{hint}")
    with paths[0].open("rb") as file:
        head = file.read(12)
    if not head:
        raise JobError("it is empty")
    if records.is_tfrecord(paths[0]):
        return records.open_source(paths, job)
    if len(paths) > 1:
        raise JobError(
            f"it matches {len(paths)} files, and only TFRecord data may be several; name each in a table of sets"
        )
    if head.startswith(_NUMPY_MARKS):
        return numpy_files.open_source(paths[0], job)
    if paths[0].suffix.lower() in (".npz", ".npy", ".pkl", ".pickle", ".py") or head.startswith(b"\x80"):
        raise JobError(
            "it is not a NumPy file, and pickles are never loaded; save it with numpy.savez, or name a function"
        )
    return csv_files.open_source(paths[0], job)


class Dataset:
    """Kept in memory, as the model takes it, if it fits the budget. Otherwise read anew for each checkpoint."""

    def __init__(self, name: str, text: str, job: Job, base: Path, budget: int) -> None:
        self.name, self.source, self._limit = name, text, job.max_examples
        self._job, self._base = job, base
        self._source: Source | None = None
        self._cached: list[Batch] | None = []
        self.bytes = 0
        for batch in self._read():
            if not self._cached:
                self.first = batch
            self._cached.append(batch)
            self.bytes += batch.bytes_when_staged
            size = self._source.size if self._source else None
            expected = self.first.bytes_when_staged / self.first.size * min(size or 0, self._limit or size or 0)
            if max(self.bytes, expected) > budget:
                self._cached, self.bytes = None, 0
                break
        size = self._source.size if self._source else None
        self.size = (
            sum(batch.size for batch in self._cached) if self._cached else size and min(size, self._limit or size)
        )

    def _read(self) -> Iterator[Batch]:
        left, count = self._limit, 0
        try:
            self._source = self._source or _open_source(self.source, self._job, self._base)
            for parts in self._source.read():
                batch = Batch.of(*parts)
                if batch.size:
                    count += 1
                    yield batch if left is None else batch.head(left)
                if left is not None and (left := left - batch.size) <= 0:
                    break
            if not count:
                raise JobError("it holds no examples")
        except Exception as error:
            cause = None if isinstance(error, OrchestratorError) else error
            raise JobError(f"{self.source}: {located(error) if cause else error}") from cause

    def batches(self) -> Iterator[Batch]:
        return iter(self._cached) if self._cached else self._read()


def open_datasets(job: Job, base: Path) -> list[Dataset]:
    budget = min(job.cache, job.memory_limit // 8) if job.memory_limit else job.cache
    datasets: list[Dataset] = []
    for name, text in job.data.items():
        datasets.append(Dataset(name, text, job, base, budget - sum(dataset.bytes for dataset in datasets)))
    return datasets
