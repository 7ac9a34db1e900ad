"""What the data says about each example besides its inputs and its label: its id, its slices and its group.

Columns that the job does not name are kept too, within bounds, so that a slice can be added later.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from orchestrator.config.jobs import DatasetJob
from orchestrator.core import limits
from orchestrator.core.errors import JobError
from orchestrator.core.formatting import storable

_SPARE_COLUMNS = 64
_SPARE_CELLS = 4_000_000
_LONGEST_SPARE_TEXT = 80
_LONGEST_TEXT = 500
# So many rows show whether a column has more values than a slice may.
TELLING_ROWS = 2 * limits.SLICES_PER_COLUMN


def room_for_spare_columns(rows: int | None) -> int:
    """Returns how many columns that the job does not name may be kept, for this many rows."""
    return min(_SPARE_COLUMNS, _SPARE_CELLS // max(rows or 1, 1))


def _as_text(cell: Any) -> str:
    if cell is None or cell != cell:
        return ""
    text = cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell)
    return storable(text)[:_LONGEST_TEXT]


def as_column(values: Any) -> np.ndarray | None:
    """Returns the values as one number or one text for each example, or None if they are anything else."""
    if not isinstance(values, np.ndarray) or values.size != len(values):
        return None
    values = values.reshape(len(values))
    if values.dtype.kind == "f":
        # They are converted through text, or 0.1 in single precision would become 0.10000000149.
        return values if values.dtype == np.float64 else values.astype(str).astype(float)
    if values.dtype.kind in "biu":
        return values
    return np.array(list(map(_as_text, values.tolist())), str)


def from_cells(cells: Sequence[str]) -> np.ndarray:
    """Returns cells as integers if all are and that keeps how they read, unlike 007. Otherwise they stay text."""
    is_whole = all(
        len(cell) < 19 and cell.removeprefix("-").isdecimal() and str(int(cell)) == cell for cell in set(cells)
    )
    return np.array(list(map(int, cells)), np.int64) if is_whole else np.array(cells, object)


def may_be_wanted(values: np.ndarray) -> bool:
    """Returns whether a column that the job does not name could serve as an id, a slice or a group."""
    if values.dtype.kind == "f":
        return bool((values == np.round(values)).all()) or len(np.unique(values)) <= limits.SLICES_PER_COLUMN
    return values.dtype.itemsize <= 4 * _LONGEST_SPARE_TEXT


def chosen(job: DatasetJob, offered: dict[str, Any]) -> dict[str, np.ndarray]:
    """Returns the columns to keep. Raises JobError if a named one has not one value for each example."""
    kept = {}
    for name, values in offered.items():
        is_named = name in job.example_columns or name.startswith(":")
        column = as_column(values)
        if column is None and is_named:
            raise JobError(
                f"{name!r} has shape {np.shape(values)}; `id`, `slices` and `group` need one value for each example"
            )
        if column is not None and (is_named or may_be_wanted(column)):
            kept[name] = column
    return kept
