"""Reads a CSV file's columns with PyArrow, which is many times quicker than reading them cell by cell."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from orchestrator.core.files.textfiles import open_bytes
from orchestrator.evaluation.data.files.csv_layout import Layout, NotPlain

_BLOCK_BYTES = 4_000_000


def blocks(path: Path, layout: Layout, encoding: str, types: Mapping[int, str]) -> Iterator[dict[int, np.ndarray]]:
    """Yields the columns with these indices, a block of rows at a time. Raises NotPlain for any cell that is odd.

    `types` has Arrow's name for each column's type. An empty cell among numbers becomes NaN.
    """
    names = {index: str(index) for index in types}
    options: dict[str, Any] = {
        "read_options": pyarrow.csv.ReadOptions(
            column_names=[str(index) for index in range(layout.width)],
            skip_rows=layout.lines_above,
            block_size=_BLOCK_BYTES,
            encoding=encoding,
        ),
        "parse_options": pyarrow.csv.ParseOptions(delimiter=layout.delimiter, newlines_in_values=True),
        "convert_options": pyarrow.csv.ConvertOptions(
            include_columns=list(names.values()),
            column_types={names[index]: kind for index, kind in types.items()},
        ),
    }
    try:
        with open_bytes(path) as file, pyarrow.csv.open_csv(file, **options) as reader:
            for block in reader:
                if block.num_rows:
                    yield {index: block[name].to_numpy(zero_copy_only=False) for index, name in names.items()}
    except (pa.ArrowException, UnicodeError) as error:
        raise NotPlain from error
