"""Reads TFRecord files of `tf.train.Example`s."""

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
from orchestrator.evaluation.data.source import DataSource, ModelNeeds, Opener, Parts, batch_size, output_names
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
    """Returns "GZIP", "ZLIB", or "" for a plain TFRecord file, and None for any other file.

    It is told by the start of the first record, which is its length and that length's checksum.
    """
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
    """Parses one entry of `features` into its type and its shape, with -1 for a length that varies."""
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


def _label_and_weight(job: DatasetJob, needs: ModelNeeds, features: dict[str, Any]) -> tuple[Any, Any]:
    """Returns the features that are the labels and the weights. Raises JobError if one is not listed."""
    by_output = {name: name for name in output_names(job, needs) if name in features}
    label: Any = job.label
    if label is None:
        label = next((name for name in ("y", "label") if name in features), by_output or None)
    weight = job.weight
    if weight is None and "weight" in features and "x" in features:
        weight = "weight"
    for key, names in (("label", leaves(label)), ("weight", [weight])):
        for name in names:
            if name is not None and (not isinstance(name, str) or name not in features):
                raise JobError(f"`{key}` is {name!r}, which is not among `features`")
    return label, weight


def _source(paths: list[Path], job: DatasetJob, needs: ModelNeeds) -> DataSource:
    if find_spec("tensorflow") is None:
        raise JobError(
            "TFRecord files need TensorFlow, which never runs beside PyTorch; save the data as .npz or Parquet"
        )
    records = load_backend(TENSORFLOW).record_reader()
    if not isinstance(job.features, dict) or not job.features:
        raise JobError(f"TFRecord data needs `features`, as in {_EXAMPLE}")
    features = {name: records.Feature(*_kind_and_shape(name, spec)) for name, spec in job.features.items()}
    label, weight = _label_and_weight(job, needs, features)
    ports = [port.name for port in needs.inputs]
    described = [name for name in job.example_columns if name not in (*ports, *job.inputs)]
    inputs = [name for name in features if name not in (*leaves(label), weight, *described)]
    step = batch_size(job, sum(abs(math.prod(features[name].shape)) for name in inputs))

    def read() -> Iterator[Parts]:
        for serialised, arrays in records.batches(list(map(str, paths)), _compression(paths[0]), features, step):
            x = {name: arrays[name] for name in inputs}
            is_named = len(x) > 1 or (isinstance(job.inputs, dict) and job.inputs)
            given: Any
            if not x:
                # An Estimator's export parses the records itself.
                given = serialised
            elif is_named:
                given = x
            else:
                (given,) = x.values()
            yield given, mapped(arrays.get, label), mapped(arrays.get, weight), dict(arrays)

    return DataSource(
        read, plan=repr((label, inputs)), label_advice="list their feature in `features`, and set `label` to it"
    )
