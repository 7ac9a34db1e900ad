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

SETTINGS = "preprocessor_config.json"
_USUAL_COLUMNS = ("pixel_values", "image", "img", "path", "file", "file_name", "filename")


def load_processor(place: Path | str, **options: Any) -> Any:
    if isinstance(place, Path) and not any((place / name).exists() for name in (SETTINGS, "processor_config.json")):
        return None
    return transformers.AutoImageProcessor.from_pretrained(place, **options)


@dataclass(frozen=True, kw_only=True)
class ImagePreparer(Preparer):
    settings: str | None
    processor: Any = field(compare=False)
    base: Path
    is_grey: bool

    def columns(self, texts: list[str], others: list[str], *, are_listed: bool) -> list[str]:
        offered = [*texts, *others]
        if (
            name := offered[0]
            if len(offered) == 1
            else next((each for each in _USUAL_COLUMNS if each in offered), None)
        ):
            return [name]
        raise JobError(f"the model reads images; name their column in `features`, one of: {short_list(offered, 12)}")

    def _opened(self, given: Any) -> Image.Image:
        if isinstance(given, np.ndarray):
            is_channels_first = given.ndim == 3 and given.shape[0] in (1, 3) and given.shape[-1] not in (1, 3, 4)
            pixels = np.moveaxis(given, 0, -1) if is_channels_first else given
            image = Image.fromarray((pixels[..., 0] if pixels.shape[2:] == (1,) else pixels).astype(np.uint8))
        else:
            try:
                with Image.open(io.BytesIO(given) if isinstance(given, bytes) else self.base / given) as opened:
                    image = ImageOps.exif_transpose(opened)
            except OSError:
                raise JobError(f"{given!r:.80} is missing, damaged or no image; remove or convert it") from None
        return image.convert("L" if self.is_grey else "RGB")

    def __call__(self, x: Any, y: Any) -> Iterator[Piece]:
        x, y = self.split(x, y)
        images = x[self.columns([], list(x), are_listed=False)[0]] if isinstance(x, dict) else x
        # Floats have been through a processor already.
        if is_text(images) or images.dtype.kind in "iu":
            if self.processor is None:
                raise EvaluationError(
                    f"the data is images, but the checkpoint has no {SETTINGS}; give the Trainer the image processor "
                    "as `processing_class`, or give pixel_values from a function in `data`"
                )
            opened = [self._opened(each) for each in (images.ravel() if is_text(images) else images)]
            grey = {"input_data_format": "channels_last"} if self.is_grey else {}
            arrays = [np.asarray(each)[..., None] for each in opened] if self.is_grey else opened
            images = np.asarray(self.processor(arrays, return_tensors="pt", **grey)["pixel_values"])
        yield slice(None), {"pixel_values": images}, y
