"""Opens a job's data. Each source yields `(x, y, weights)` in batches, as often as it is asked."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from copy import deepcopy
from pathlib import Path
from typing import Any

from orchestrator.backends.registry import seed_libraries
from orchestrator.backends.shared.preparing import Preparer
from orchestrator.config.jobs import DatasetJob
from orchestrator.config.versions import expand
from orchestrator.core.errors import EvaluationError, JobError, OrchestratorError
from orchestrator.core.files.textfiles import is_gzipped, open_bytes, open_text
from orchestrator.core.usercode import describe_with_location, is_reference, load_callable
from orchestrator.evaluation.data import columns, sampling
from orchestrator.evaluation.data.batch import Batch, as_arrays, is_several_arrays
from orchestrator.evaluation.data.files import csv_files, image_folders, numpy_files, saved_datasets, tfrecord_files
from orchestrator.evaluation.data.files.tables import TableOpener
from orchestrator.evaluation.data.functions import callables
from orchestrator.evaluation.data.functions.opened_files import OpenedFiles
from orchestrator.evaluation.data.source import DOWNLOADED, DataSource, DependsOnModel, ModelNeeds, Opener
from orchestrator.runtime.arrays import leaves, sliced
from orchestrator.runtime.attempt import seed_everything

# The first bytes of bzip2, xz and Zstandard.
_COMPRESSION_MARKS = (b"BZh91AY", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")
_NUMPY_MARKS = (b"PK\x03\x04", b"PK\x05\x06", b"\x93NUMPY")
_BINARY_MARKS = (*_NUMPY_MARKS, b"PAR1", b"\x80")
_TAR_HEADER_BYTES = 512


def _opener(text: str, job: DatasetJob, base: Path) -> Opener:
    """Returns the opener for what an entry of `data` names. Raises JobError if that cannot be read as data."""
    if is_reference(text):
        return callables.opener(text, job, base)
    matches = expand(DOWNLOADED.get(text, text), base)
    paths = [path for path in matches if path.is_file()]
    if len(matches) == 1 and matches[0].is_dir():
        if saved_datasets.is_saved_dataset(matches[0]):
            return saved_datasets.opener(matches[0], job)
        paths = sorted(matches[0].glob("[!._]*.parquet"))
        if not paths:
            return image_folders.opener(matches[0], job)
    if not paths:
        hint = f'; for a function, write "{text}:name"' if text.endswith(".py") else "; create it or correct `data`"
        raise JobError(f"there is no such file in {base}{hint}")
    return _file_opener(paths, job)


def table_names(text: str, job: DatasetJob, base: Path) -> list[str]:
    """Returns the names of the columns of what an entry of `data` names, or none if it is no table with names."""
    opener = _opener(text, job, base)
    return opener.table.names or [] if isinstance(opener, TableOpener) else []


def _is_json(path: Path, job: DatasetJob) -> bool:
    """Returns whether a file of text is named as JSON, or starts with an object or with a list of them."""
    if {".json", ".jsonl", ".ndjson"}.intersection(suffix.lower() for suffix in path.suffixes[-2:]):
        return True
    with suppress(UnicodeError), open_text(path, job.encoding) as file:
        return bool(re.match(r'\s*(\[\s*)?\{\s*"', file.read(_TAR_HEADER_BYTES)))
    return False


def _file_opener(paths: list[Path], job: DatasetJob) -> Opener:
    """Returns the opener for the format that the first file's first bytes show."""
    with paths[0].open("rb") as file:
        head = file.read(12)
    if not head:
        raise JobError("it is empty")
    if tfrecord_files.is_tfrecord(paths[0]):
        return tfrecord_files.opener(paths, job)
    with open_bytes(paths[0]) as file:
        unpacked_head = file.read(_TAR_HEADER_BYTES)
    is_packed_binary = is_gzipped(paths[0]) and (unpacked_head.startswith(_BINARY_MARKS) or b"\0ustar" in unpacked_head)
    if head.startswith(_COMPRESSION_MARKS) or is_packed_binary:
        raise JobError("it is compressed, and only gzipped tables of text can be read so; name the unpacked file")
    if head.startswith(b"PAR1\x15"):
        # Arrow takes time and memory to load, which other jobs are spared.
        from orchestrator.evaluation.data.files import parquet_files

        return parquet_files.opener(paths, job)
    if len(paths) > 1:
        raise JobError(
            f"it matches {len(paths)} files, and only TFRecord and Parquet data may be several; "
            "name each in a table of sets"
        )
    if head.startswith(_NUMPY_MARKS):
        return numpy_files.opener(paths[0], job)
    if paths[0].suffix.lower() in (".npz", ".npy", ".pkl", ".pickle", ".py") or head.startswith(b"\x80"):
        raise JobError(
            "it is not a NumPy file, and pickles are never loaded; save it with numpy.savez, or name a function"
        )
    if _is_json(paths[0], job):
        from orchestrator.evaluation.data.files import json_files

        return json_files.opener(paths[0], job)
    return csv_files.opener(paths[0], job)


class Dataset:
    """One named set of a job's data.

    It is kept in memory, as the model takes it, if it fits the budget. Otherwise it is read anew for each checkpoint.
    """

    first: Batch
    size: int | None

    def __init__(self, name: str, text: str, job: DatasetJob, base: Path) -> None:
        self.name = name
        # The set's entry in `data`, by which messages name it.
        self.text = text
        self._job = job
        self._preparer: Preparer | None = None
        self._keeps_order = False
        self._most_rows: int | None = None
        self._transform = load_callable(job.transform, base) if job.transform else None
        self._base = base
        self.is_function = is_reference(text)
        self._open_afresh()
        self._cached: list[Batch] | None = None
        self.bytes = 0
        self._columns: dict[str, Any] = {}
        # What the records of its evaluations have in common, kept so that each is packed once.
        self.pictures: dict[tuple[str, int], bytes] = {}
        self._packed: tuple[str, dict[str, bytes]] = ("", {})

    def _open_afresh(self) -> None:
        self._needs: ModelNeeds | None = None
        self._source: DataSource | None = None
        self._opened = OpenedFiles()
        with self.blamed(), self._noting_opened_files():
            self._open = _opener(self.text, self._job, self._base)

    def _noting_opened_files(self) -> AbstractContextManager[None]:
        """Notes the files that a data function opens. Files that the job names are part of its version already."""
        return self._opened.noting() if self.is_function else nullcontext()

    def reopen_if_files_changed(self) -> None:
        """Opens the data afresh if a file that its function has read has changed."""
        if self._opened.have_changed:
            self._open_afresh()

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Turns an error in the block into a JobError that starts with the data's name."""
        try:
            yield
        except Exception as error:
            if self._preparer and isinstance(error, EvaluationError):
                raise  # The checkpoint lacks what would prepare the data.
            cause = None if isinstance(error, OrchestratorError) else error
            kind = DependsOnModel if isinstance(error, DependsOnModel) else JobError
            raise kind(f"{self.text}: {describe_with_location(error) if cause else error}") from cause

    @property
    def source(self) -> DataSource:
        assert self._source is not None
        return self._source

    @property
    def warnings(self) -> list[str]:
        return [*self.source.warnings, *(self._preparer.warnings.values() if self._preparer else ())]

    def fit(self, needs: ModelNeeds, budget: int) -> None:
        """Opens the data for a model's needs. It is read again only if they pick other parts of it than the last."""
        if needs == self._needs:
            return
        with self.blamed():
            source = self._open(needs)
        keeps_order = needs.keeps_order and self._job.max_examples is not None
        most_rows = None if source.has_own_batches else needs.most_rows
        has_same_rows = self._source is not None and (source.plan, keeps_order, most_rows) == (
            self._source.plan,
            self._keeps_order,
            self._most_rows,
        )
        if not has_same_rows or needs.preparer != self._preparer:
            # A table's batches are the same for any preparer that leaves their size alone.
            is_reusable = has_same_rows and source.columns and not self._preparer and not needs.batch_size
            unprepared = self._cached if is_reusable else None
            self._source = None
            self._needs = None
            self._preparer = needs.preparer
            self._keeps_order = keeps_order
            self._most_rows = most_rows
            with self._noting_opened_files():
                self._load(source, budget, unprepared)
            self._source = source
        self._needs = needs

    def _load(self, source: DataSource, budget: int, unprepared: list[Batch] | None) -> None:
        """Reads the first batch, and caches all batches unless they would exceed the budget.

        If `unprepared` is given, it has the source's batches, which then need only be prepared.
        """
        self.size = source.size
        if source.size and self._job.max_examples:
            self.size = min(source.size, self._job.max_examples)
        self._cached = []
        self.bytes = 0
        if not unprepared:
            with self.blamed():
                self._columns = columns.chosen(self._job, source.read_columns())
        for batch in self._prepared(unprepared or self._read(source)):
            if not self._cached:
                self.first = batch
            self._cached.append(batch)
            self.bytes += batch.bytes_when_staged
            expected_bytes = self.first.bytes_when_staged / self.first.size * (self.size or 0)
            if max(self.bytes, expected_bytes) > budget:
                self._cached = None
                self.bytes = 0
                return
        self.size = sum(batch.size for batch in self._cached)

    def _transformed(self, x: Any) -> Any:
        """Returns the inputs after the job's `transform`."""
        assert self._transform is not None
        # It may well work in place, and the arrays may be read-only or kept by their source.
        changed = self._transform(deepcopy(x))
        if changed is None:
            raise JobError(f"{self._job.transform} returned nothing; it must return the batch of inputs")
        if is_several_arrays(changed, len(leaves(x)[0])):
            changed = tuple(changed)
        return as_arrays(changed)

    def _batches_of(self, source: DataSource) -> Iterator[Batch]:
        """Yields the source's batches with their columns, but no empty one. Raises JobError if there are none."""
        count = 0
        for x, y, weights, *own_columns in source.read():
            batch = Batch.of(x, y, weights)
            rows = slice(count, count + batch.size)
            count += batch.size
            known = columns.chosen(self._job, *own_columns) if own_columns else sliced(self._columns, rows)
            if batch.with_columns(known).size:
                yield batch
        if not count:
            raise JobError("it holds no examples")

    def _read(self, source: DataSource) -> Iterator[Batch]:
        """Yields the source's batches, sampled and transformed."""
        with self.blamed():
            if self._transform:
                seed_everything(self._job.seed)
                seed_libraries(self._job.seed)
            size = None if self._keeps_order else source.size
            sample = sampling.within_limit(self._batches_of(source), size, self._job)
            for batch in (piece for whole in sample for piece in whole.in_pieces(self._most_rows)):
                if self._transform:
                    x = self._transformed(batch.x)
                    y = x if source.labels_are_inputs else batch.y
                    batch = Batch.of(x, y, batch.weights).with_columns(batch.columns)
                yield batch

    def _prepared(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Yields the batches as the model takes them."""
        for batch in batches:
            with self.blamed():
                pieces = list(batch.prepared(self._preparer)) if self._preparer else [batch]
            yield from pieces

    def packed_columns(self, key: str, arrays: dict[str, Any], pack: Callable[[Any], bytes]) -> dict[str, bytes]:
        """Returns the columns packed for a record. They are packed again only if the key or their names change."""
        if self._packed[0] != key or self._packed[1].keys() != arrays.keys():
            self._packed = key, {name: pack(values) for name, values in arrays.items()}
        return self._packed[1]

    def batches(self) -> Iterator[Batch]:
        return iter(self._cached) if self._cached else self._prepared(self._read(self.source))


class Datasets:
    """A job's named sets, which share one budget of memory."""

    def __init__(self, job: DatasetJob, base: Path) -> None:
        self._budget = min(job.cache, job.memory_limit // 8) if job.memory_limit else job.cache
        self._all = [Dataset(name, text, job, base) for name, text in job.data.items()]
        # Faults in the data show now, before there is a checkpoint, unless they depend on the model.
        with suppress(DependsOnModel):
            self.fit(ModelNeeds(is_known=False))

    def __iter__(self) -> Iterator[Dataset]:
        return iter(self._all)

    @property
    def first(self) -> Dataset:
        return self._all[0]

    def fit(self, needs: ModelNeeds) -> None:
        """Fits each set to a model's needs, with the budget that the sets before it have left."""
        for place, dataset in enumerate(self._all):
            dataset.fit(needs, self._budget - sum(earlier.bytes for earlier in self._all[:place]))
