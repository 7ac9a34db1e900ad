"""Refuses an image that would take too much memory, before it is decoded."""

import io
import warnings
from contextlib import suppress
from pathlib import Path

from PIL import Image

from orchestrator.core import limits
from orchestrator.core.errors import JobError


def require_bearable_size(image: Path | bytes, name: object) -> None:
    """Raises JobError if the image's header shows too many pixels. Any other fault is left for its decoder to name."""
    is_too_large = False
    with suppress(OSError, ValueError), warnings.catch_warnings(action="ignore"):
        try:
            with Image.open(io.BytesIO(image) if isinstance(image, bytes) else image) as opened:
                is_too_large = opened.width * opened.height > limits.IMAGE_PIXELS
        except Image.DecompressionBombError:
            is_too_large = True
    if is_too_large:
        raise JobError(f"{name} is over the limit of {limits.IMAGE_PIXELS:,} pixels; shrink or remove it")
