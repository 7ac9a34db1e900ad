"""TFRecord files of `tf.train.Example`s."""

import math
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import google_crc32c

from orchestrator.backends.registry import TENSORFLOW, load_backend
from orchestrator.checkpoints.parsers.wire import masked
from orchestrator.config.jobs import DatasetJob
from orchestrator.core.errors import JobError
from orchestrator.evaluation.data.source import DataSource, Needs, Opener, Parts, batch_size, output_names
from orchestrator.runtime.arrays import leaves, mapped

_FEATURE = re.compile(r"\s*(\w+)\s*(?:\[([\d\s,?-]*)\])?\s*")
_STORED_TYPES = {
    "float": "float32",
    "float32": "float32",
    "int": "int64",
    "int64": "int64",
    "string": "string",
    "bytes": "string",
}
_EXAMPLE = 'features = { x = "float32[28,28]", y = "int64" }'


def _compression(path: Path) -> str | None:
    """A record starts with its length and that length's checksum."""
    with path.open("rb") as file:
        head = file.read(4096)
    for name, window in (("", None), ("GZIP", 31), ("ZLIB", 15)):
        with suppress(zlib.error):
            start = zlib.decompressobj(window).decompress(head, 12) if window else head
            if len(start) >= 12 and masked(google_crc32c.value(start[:8])) == int.from_bytes(start[8:12], "little"):
                return name
    return None


def is_tfrecord(path: Path) -> bool:
    return _compression(path) is not None


def _kind_and_shape(name: str, spec: str | dict[str, Any]) -> tuple[str, list[int]]:
    if isinstance(spec, dict):
        spec = f"{spec.get('dtype', spec.get('type'))}{list(spec.get('shape', []))}"
    match = _FEATURE.fullmatch(spec.lower())
    if not match or match[1] not in (*_STORED_TYPES, "image", "uint8"):
        raise JobError(
            f"the feature {name!r} is {spec!r}; write float32, int64, string, uint8 or image, with a shape: {_EXAMPLE}"
        )
    shape = [int(size) if size.isdecimal() else -1 for size in re.findall(r"[^\s,]+", match[2] or "")]
    return _STORED_TYPES.get(match[1], match[1]), shape


def opener(paths: list[Path], job: DatasetJob) -> Opener:
    return partial(_source, paths, job)


def _source(paths: list[Path], job: DatasetJob, needs: Needs) -> DataSource:
    if find_spec("tensorflow") is None:
        raise JobError(
            "TFRecord files need TensorFlow, which never runs beside PyTorch; save the data as .npz or Parquet"
        )
    records = load_backend(TENSORFLOW).record_reader()
    if not isinstance(job.features, dict) or not job.features:
        raise JobError(f"TFRecord data needs `features`, as in {_EXAMPLE}")
    features = {name: records.Feature(*_kind_and_shape(name, spec)) for name, spec in job.features.items()}
    by_output = {name: name for name in output_names(job, needs) if name in features}
    default = next((name for name in ("y", "label") if name in features), by_output or None)
    label: Any = default if job.label is None else job.label
    weight = job.weight if job.weight is not None else "weight" if "weight" in features and "x" in features else None
    for key, name in (*(("label", name) for name in leaves(label)), ("weight", weight)):
        if name is not None and (not isinstance(name, str) or name not in features):
            raise JobError(f"`{key}` is {name!r}, which is not among `features`")
    ports = [port.name for port in needs.inputs]
    described = [name for name in job.example_columns if name not in (*ports, *job.inputs)]
    inputs = [name for name in features if name not in (*leaves(label), weight, *described)]
    step = batch_size(job, sum(abs(math.prod(features[name].shape)) for name in inputs))

    def read() -> Iterator[Parts]:
        for serialised, arrays in records.batches(list(map(str, paths)), _compression(paths[0]), features, step):
            x = {name: arrays[name] for name in inputs}
            is_named = len(x) > 1 or (isinstance(job.inputs, dict) and job.inputs)
            # An Estimator's export parses the records itself.
            given = x if x and is_named else next(iter(x.values()), serialised)
            yield given, mapped(arrays.get, label), mapped(arrays.get, weight), dict(arrays)

    return DataSource(
        read, plan=repr((label, inputs)), label_advice="list their feature in `features`, and set `label` to it"
    )
