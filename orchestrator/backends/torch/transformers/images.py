"""Puts images through the checkpoint's own processor."""

import io
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from PIL import Image, ImageOps

from orchestrator.backends.shared.preparing import Piece, Preparer
from orchestrator.core.errors import EvaluationError, JobError, short_list
from orchestrator.runtime.arrays import is_text
from orchestrator.runtime.images import require_bearable_size

SETTINGS = "preprocessor_config.json"
_USUAL_COLUMNS = ("pixel_values", "image", "img", "path", "file", "file_name", "filename")


def load_processor(place: Path | str, **options: Any) -> Any:
    """Returns the image processor of a folder or a named model, or None if the folder has none."""
    if isinstance(place, Path) and not any((place / name).exists() for name in (SETTINGS, "processor_config.json")):
        return None
    return transformers.AutoImageProcessor.from_pretrained(place, **options)


@dataclass(frozen=True, kw_only=True)
class ImagePreparer(Preparer):
    """Turns image files and arrays of pixels into the `pixel_values` that the model takes."""

    # The processor's settings as JSON. Preparers are compared by these.
    settings: str | None
    processor: Any = field(compare=False)
    base: Path
    is_grey: bool

    def columns(self, texts: list[str], others: list[str], *, are_listed: bool) -> list[str]:
        offered = [*texts, *others]
        candidates = offered if len(offered) == 1 else [name for name in _USUAL_COLUMNS if name in offered]
        if candidates and candidates[0]:
            return [candidates[0]]
        raise JobError(f"the model reads images; name their column in `features`, one of: {short_list(offered, 12)}")

    def _open(self, given: Any) -> Image.Image:
        """Returns the image that is given as an array, as the bytes of a file, or as a path."""
        if isinstance(given, np.ndarray):
            is_channels_first = given.ndim == 3 and given.shape[0] in (1, 3) and given.shape[-1] not in (1, 3, 4)
            pixels = np.moveaxis(given, 0, -1) if is_channels_first else given
            if pixels.shape[2:] == (1,):
                pixels = pixels[..., 0]
            image = Image.fromarray(pixels.astype(np.uint8))
        else:
            stored = given if isinstance(given, bytes) else self.base / given
            require_bearable_size(stored, "an image" if isinstance(given, bytes) else stored)
            source = io.BytesIO(stored) if isinstance(stored, bytes) else stored
            try:
                with Image.open(source) as opened:
                    image = ImageOps.exif_transpose(opened)
            except OSError:
                raise JobError(f"{given!r:.80} is missing, damaged or no image; remove or convert it") from None
        return image.convert("L" if self.is_grey else "RGB")

    def _process(self, images: Any) -> np.ndarray:
        """Returns the `pixel_values` that the processor makes of the images."""
        if self.processor is None:
            raise EvaluationError(
                f"the data is images, but the checkpoint has no {SETTINGS}; give the Trainer the image processor "
                "as `processing_class`, or give pixel_values from a function in `data`"
            )
        if is_text(images):
            images = images.ravel()
        opened: list[Any] = [self._open(image) for image in images]
        options = {}
        if self.is_grey:
            opened = [np.asarray(image)[..., None] for image in opened]
            options["input_data_format"] = "channels_last"
        return np.asarray(self.processor(opened, return_tensors="pt", **options)["pixel_values"])

    def __call__(self, x: Any, y: Any) -> Iterator[Piece]:
        x, y = self.split(x, y)
        images = x
        if isinstance(x, dict):
            column = self.columns([], list(x), are_listed=False)[0]
            images = x[column]
        # Floats have been through a processor already.
        if is_text(images) or images.dtype.kind in "iu":
            images = self._process(images)
        yield slice(None), {"pixel_values": images}, y
