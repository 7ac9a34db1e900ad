"""Decodes and resizes images as PyTorch's trainers do, or as TensorFlow does for workers that do not have it."""

from collections.abc import Iterator

import numpy as np
from PIL import Image

from orchestrator.backends.shared.inputs import ImageShape
from orchestrator.core.errors import JobError

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


def _decoded(path: str, shape: ImageShape) -> np.ndarray:
    """Returns an image as floats of shape (height, width, channels). Raises JobError if it cannot be read."""
    try:
        with Image.open(path) as stored:
            # Pillow would clip 16 bits to white.
            is_deep = stored.mode.startswith("I")
            image = Image.fromarray((np.asarray(stored) >> 8).astype(np.uint8)) if is_deep else stored
            image = image.convert(_MODES[shape.channels])
            if shape.size and shape.is_antialiased:
                image = image.resize(shape.size[::-1], Image.Resampling.BILINEAR)
            return np.atleast_3d(np.asarray(image, np.float32))
    except OSError:
        raise JobError(f"{path} is damaged, or no BMP, GIF, JPEG or PNG image; remove or convert it") from None


def size_of(path: str) -> tuple[int, int]:
    """Returns an image's height and width."""
    height, width, _ = _decoded(path, ImageShape(None, 3)).shape
    return height, width


def _resized(pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Resizes bilinearly between the pixels' centres. Pillow's own resizing would also blur what it shrinks."""
    for axis, wanted in enumerate(size):
        if (length := pixels.shape[axis]) != wanted:
            places = np.clip((np.arange(wanted) + 0.5) * length / wanted - 0.5, 0, length - 1)
            before = places.astype(int)
            share = np.expand_dims((places - before).astype(np.float32), (1 - axis, 2))
            low = pixels.take(before, axis)
            high = pixels.take(np.minimum(before + 1, length - 1), axis)
            pixels = low + (high - low) * share
    return pixels


def batches(paths: list[str], shape: ImageShape, rows: int) -> Iterator[np.ndarray]:
    """Yields the images in batches of `rows`, with values from 0 to 255, in the order of `paths`."""
    for start in range(0, len(paths), rows):
        decoded = (_decoded(path, shape) for path in paths[start : start + rows])
        images = [_resized(image, shape.size) if shape.size else image for image in decoded]
        if len({image.shape for image in images}) > 1:
            raise JobError("the images differ in size, and the model has none; set image_size = [height, width]")
        batch = np.stack(images).astype(np.uint8 if shape.is_integer else np.float32)
        yield batch.transpose(0, 3, 1, 2) if shape.is_channels_first else batch
