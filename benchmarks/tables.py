"""The first score on a large table, against PyArrow's bare reading of the same rows as CSV."""

import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from safetensors.numpy import save_file

from benchmarks.rig import REPEATS, Row, at_most, new_project

_ROWS = 1_000_000
_FEATURES = 20


def _seconds_to_read(path: Path) -> float:
    began = time.perf_counter()
    pyarrow.csv.read_csv(path)
    return time.perf_counter() - began


def _seconds_to_first_score(folder: Path, data: Path, accuracy: float) -> float:
    """Returns how long a new worker takes, from loading the data to the result, without importing its framework."""
    with new_project(folder) as project:
        project.write("model.py", f"import torch\n\ndef build():\n    return torch.nn.Linear({_FEATURES}, 2)\n")
        (project.root / "run").mkdir()
        weights = {"weight": np.eye(2, _FEATURES, dtype="f"), "bias": np.zeros(2, "f")}
        save_file(weights, project.root / "run/step-1.safetensors")
        project.config(f'[jobs.j]\nwatch = "run"\nmodel = "model.py:build"\ndata = "{data}"\nmetrics = ["accuracy"]')
        project.once()
        np.testing.assert_allclose(project.column("SELECT value FROM results"), [accuracy], atol=1e-5)
        return project.column("SELECT sum(seconds) FROM phases WHERE phase != 'start'")[0]


def tables(folder: Path) -> Iterator[Row]:
    random = np.random.default_rng(0)
    x = random.normal(size=(_FEATURES, _ROWS))
    y = (x[1] + random.normal(size=_ROWS) > x[0]).astype(int)
    table = pa.table({f"x{index}": column for index, column in enumerate(x)} | {"y": y})
    pyarrow.csv.write_csv(table, folder / "table.csv")
    pyarrow.parquet.write_table(table, folder / "table.parquet")
    bare = [_seconds_to_read(folder / "table.csv") for _ in range(REPEATS)]
    accuracy = np.mean((x[1] > x[0]) == y)
    for name in ("CSV", "Parquet"):
        data = folder / f"table.{name.lower()}"
        ours = [_seconds_to_first_score(folder, data, accuracy) for _ in range(REPEATS)]
        yield at_most(
            f"the first score on a million rows of {name}, against PyArrow's reading of the CSV", ours, bare, 3
        )
