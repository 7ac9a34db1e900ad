"""Reads Parquet files as tables."""

from collections.abc import Generator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from orchestrator.config.jobs import DatasetJob
from orchestrator.core.errors import JobError, describe
from orchestrator.evaluation.data.files.arrow_tables import ArrowTable, Chunk
from orchestrator.evaluation.data.files.tables import Column, TableOpener
from orchestrator.evaluation.data.source import Opener

_BUFFER_BYTES = 1_000_000


class ParquetTable(ArrowTable):
    """One or more Parquet files, all read by the first one's column names."""

    def __init__(self, paths: list[Path]) -> None:
        super().__init__(pq.read_schema(paths[0]))
        self._paths = paths

    def count_rows(self, columns: frozenset[Column]) -> int:
        return sum(pq.read_metadata(path).num_rows for path in self._paths)

    def chunks(self, names: list[str], rows: int, *, may_lack: bool = False) -> Generator[Chunk, None, None]:
        for path in self._paths:
            with pq.ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file:
                missing = set(names) - set(file.schema_arrow.names)
                if missing and not may_lack:
                    raise JobError(f"{path.name} has no column {min(missing)!r}, which {self._paths[0].name} has")
                present = [name for name in names if name not in missing]
                first_row = 0
                for piece in file.iter_batches(rows, columns=present, use_threads=False):
                    yield Chunk(piece, first_row, path.name if len(self._paths) > 1 else "")
                    first_row += piece.num_rows


def opener(paths: list[Path], job: DatasetJob) -> Opener:
    try:
        return TableOpener(ParquetTable(paths), job)
    except pa.ArrowException as error:
        raise JobError(f"it is no whole Parquet file; save it again: {describe(error)}") from None
