"""Makes animated GIFs of a bounded size, however many frames there are."""

import io
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from PIL.Image import Image

# Browsers slow down a GIF whose frames are shorter than this.
_LEAST_MILLISECONDS = 20
_USUAL_MILLISECONDS = 100
# A page takes a GIF of up to this size as it is, and a larger one with fewer and smaller frames.
_SMALL_BYTES = 500_000
_SMALL_SIDE = 192
_SMALL_FRAMES = 64


class Animation:
    """Collects frames. When there are too many it keeps every other one, and shows each for twice as long."""

    def __init__(self, side: int, most_frames: int) -> None:
        self._side = side
        self._most_frames = most_frames
        self._frames: list[Image] = []
        self._stride = 1
        self._offered = 0

    def wants_next(self) -> bool:
        """Counts a frame, and returns whether to `add` it. Those that are not wanted need not be drawn."""
        if len(self._frames) >= self._most_frames:
            self._frames = self._frames[::2]
            self._stride *= 2
        self._offered += 1
        return (self._offered - 1) % self._stride == 0

    def add(self, frame: "Image") -> None:
        small = frame.convert("RGB")
        small.thumbnail((self._side, self._side))
        self._frames.append(small)

    def as_gif(self, milliseconds: float) -> bytes:
        """Returns a GIF that loops. `milliseconds` is the time between two of the frames that were offered."""
        output = io.BytesIO()
        first, *rest = self._frames
        duration = max(_LEAST_MILLISECONDS, round(milliseconds * self._stride))
        first.save(output, "GIF", save_all=True, append_images=rest, duration=duration, loop=0)
        return output.getvalue()


def small_gif(path: Path) -> bytes | None:
    """Returns an image that moves as a GIF that suits a page, or None for a still or a file that is no image."""
    from PIL import Image, ImageSequence

    try:
        with Image.open(path) as image:
            if not getattr(image, "is_animated", False):
                return None
            if image.format == "GIF" and path.stat().st_size <= _SMALL_BYTES:
                return path.read_bytes()
            animation = Animation(_SMALL_SIDE, _SMALL_FRAMES)
            for frame in ImageSequence.Iterator(image):
                if animation.wants_next():
                    animation.add(frame)
            return animation.as_gif(image.info.get("duration") or _USUAL_MILLISECONDS)
    except (OSError, ValueError, EOFError, Image.DecompressionBombError):
        return None
