"""Decodes and resizes image files in parallel, with the very ops that Keras's own loader uses."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from orchestrator.backends.shared.inputs import ImageShape
from orchestrator.backends.shared.pipelines import iterate_without_shutdown_wait
from orchestrator.core.errors import JobError


def _decode(path: Any, channels: int) -> Any:
    return tf.io.decode_image(tf.io.read_file(path), channels, expand_animations=False)


def size_of(path: str, channels: int = 3) -> tuple[int, int]:
    """Returns an image's height and width. Raises JobError if the file cannot be decoded."""
    try:
        return tuple(_decode(path, channels).shape[:2])
    except tf.errors.OpError:
        raise JobError(f"{path} is damaged, or no BMP, GIF, JPEG or PNG image; remove or convert it") from None


def batches(paths: list[str], shape: ImageShape, rows: int) -> Iterator[np.ndarray]:
    """Yields batches of `rows` images with values from 0 to 255, in the order of `paths`."""

    def load(path: Any) -> Any:
        image = _decode(path, shape.channels)
        image = tf.image.resize(image, shape.size) if shape.size else tf.cast(image, tf.float32)
        if shape.is_integer:
            image = tf.cast(image, tf.uint8)
        return tf.transpose(image, (2, 0, 1)) if shape.is_channels_first else image

    images = tf.data.Dataset.from_tensor_slices(paths).map(load, num_parallel_calls=tf.data.AUTOTUNE)
    done = 0
    try:
        for batch in iterate_without_shutdown_wait(images.batch(rows).prefetch(1)):
            yield batch.numpy()
            done += len(batch)
    except tf.errors.OpError:
        # Decoding the batch again, file by file, names a damaged one.
        sizes = {size_of(path, shape.channels) for path in paths[done : done + rows]}
        if len(sizes) == 1 or shape.size:
            raise
        raise JobError("the images differ in size, and the model has none; set image_size = [height, width]") from None
