"""Parses TFRecord files of `tf.train.Example`s."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from orchestrator.backends.shared.pipelines import iterate_without_shutdown_wait
from orchestrator.backends.tensorflow.graphs.sessions import first_cause
from orchestrator.core.errors import JobError
from orchestrator.runtime.arrays import Ragged, Sparse
from orchestrator.runtime.images import require_bearable_size


class Feature(NamedTuple):
    """The type and shape of one feature of a record."""

    # This is "float32", "int64" or "string" as stored, or else "uint8" or "image", which are stored as strings.
    kind: str
    # -1 is a varying length.
    shape: list[int]


def _parsing_spec(feature: Feature) -> Any:
    """Returns the description of a feature that `tf.io.parse_example` takes."""
    if feature.kind in ("uint8", "image"):
        return tf.io.FixedLenFeature([], tf.string)
    dtype = tf.as_dtype(feature.kind)
    return tf.io.VarLenFeature(dtype) if -1 in feature.shape else tf.io.FixedLenFeature(feature.shape, dtype)


def _decode(feature: Feature, value: Any) -> Any:
    """Turns a batch of one parsed feature into an array, which is ragged if its length varies."""
    if feature.kind == "uint8":
        return tf.reshape(tf.io.decode_raw(value, tf.uint8), [len(value), *(feature.shape or [-1])]).numpy()
    if feature.kind == "image":
        channels = feature.shape[2] if len(feature.shape) == 3 else 0
        for item in value.numpy():
            require_bearable_size(item, "an image")
        images = [tf.io.decode_image(item, channels, "uint8", expand_animations=False) for item in value]
        return tf.stack(images).numpy() / 255
    if isinstance(value, tf.SparseTensor):
        rows = Sparse.of(value.indices.numpy(), value.values.numpy(), value.dense_shape.numpy())
        return Ragged(rows.values, rows.starts, may_be_padded=True)
    return value.numpy()


def batches(
    paths: list[str], compression: str | None, features: dict[str, Feature], rows: int
) -> Iterator[tuple[np.ndarray, dict[str, Any]]]:
    """Yields each batch's serialised records and their features. Raises JobError if they cannot be parsed."""
    specs = {name: _parsing_spec(feature) for name, feature in features.items()}
    try:
        for serialised in iterate_without_shutdown_wait(tf.data.TFRecordDataset(paths, compression).batch(rows)):
            parsed = tf.io.parse_example(serialised, specs)
            yield serialised.numpy(), {name: _decode(features[name], value) for name, value in parsed.items()}
    except tf.errors.OpError as error:
        raise JobError(f"its records are damaged or differ from `features`: {first_cause(error)}") from None
