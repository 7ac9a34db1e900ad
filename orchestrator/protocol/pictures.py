"""Turns inputs that are images into bytes that can be shown."""

import io
from pathlib import Path

import numpy as np

_CHANNELS = (1, 3, 4)
_LEAST_SIDE = 4


def as_images(array: np.ndarray) -> np.ndarray | None:
    """Returns a batch as images with their channels last and values from 0 to 255, or None if it holds no images."""
    images = array[..., None] if array.ndim == 3 else array
    if images.ndim != 4 or images.dtype.kind not in "fiub":
        return None
    if images.shape[-1] not in _CHANNELS and images.shape[1] in _CHANNELS:
        images = images.transpose(0, 2, 3, 1)
    if images.shape[-1] not in _CHANNELS or min(images.shape[1:3]) < _LEAST_SIDE:
        return None
    if images.dtype == np.uint8:
        return images
    images = np.nan_to_num(images.astype(float), posinf=0, neginf=0)
    low = min(images.min(), 0)
    high = max(images.max(), 1)
    return np.round((images - low) / (high - low) * 255).astype(np.uint8)


def small_png(source: np.ndarray | Path, side: int) -> tuple[bytes, int, int] | None:
    """Shrinks an image to fit a square of this side, and returns it as a PNG with its width and height.

    Returns None for a file that is no image.
    """
    from PIL import Image

    opened: Image.Image
    output = io.BytesIO()
    try:
        if isinstance(source, Path):
            opened = Image.open(source)
        else:
            pixels = source.squeeze(-1) if source.shape[-1] == 1 else source
            opened = Image.fromarray(pixels)
        with opened:
            image = opened.copy() if opened.mode in ("L", "RGB", "RGBA") else opened.convert("RGBA")
        image.thumbnail((side, side))
        image.save(output, "PNG", compress_level=3)
    except (OSError, ValueError, Image.DecompressionBombError):
        return None
    return output.getvalue(), *image.size
