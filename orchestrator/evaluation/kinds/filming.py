"""Draws one episode's frames, for `replay`."""

import inspect
import os
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from PIL import Image

from orchestrator.core.errors import JobError, describe
from orchestrator.protocol.animations import Animation

_MODE = "rgb_array"
_SIDE = 480
_MOST_FRAMES = 512
_USUAL_FRAMES_A_SECOND = 30
# Nothing is shown or heard, and nothing is drawn on a GPU.
_HEADLESS = {"SDL_VIDEODRIVER": "dummy", "SDL_AUDIODRIVER": "dummy", "LIBGL_ALWAYS_SOFTWARE": "1"}


def _cannot_render(why: str) -> JobError:
    return JobError(
        f"the environment cannot render: {why}; have `env` make one whose `render` returns a picture with "
        f'render_mode="{_MODE}"'
    )


def make_drawing(make: Callable[..., Any]) -> Any:
    """Returns a new environment that draws its frames as arrays, if it can be told to."""
    os.environ.update(_HEADLESS)
    if "render_mode" in inspect.signature(make).parameters:
        try:
            return make(render_mode=_MODE)
        except (TypeError, AssertionError, ValueError, gym.error.Error) as error:
            raise _cannot_render(describe(error, 200)) from None
    env = make()
    inner = getattr(env, "unwrapped", env)
    if isinstance(inner, gym.Env) and _MODE in inner.metadata.get("render_modes", ()):
        inner.render_mode = _MODE
    return env


class Film:
    """The frames of the episode with this index."""

    def __init__(self, index: int) -> None:
        self.index = index
        self._animation = Animation(_SIDE, _MOST_FRAMES)
        self._frames_a_second = _USUAL_FRAMES_A_SECOND

    def shoot(self, env: Any, *, is_last: bool = False) -> None:
        """Adds the environment's present frame. Raises JobError if it draws none."""
        # A vectorised environment has already begun its next episode.
        if is_last and hasattr(env.unwrapped, "num_envs"):
            return
        if not self._animation.wants_next() and not is_last:
            return
        try:
            frame = np.asarray(env.render())
        except gym.error.DependencyNotInstalled as error:
            raise JobError(f"the environment cannot render: {describe(error, 300)}") from None
        except Exception as error:
            raise _cannot_render(f"its `render` fails with {describe(error, 200)}") from None
        if frame.ndim not in (2, 3) or frame.dtype.kind not in "iu":
            raise _cannot_render("its `render` returns no array of pixels")
        self._animation.add(Image.fromarray(frame.astype(np.uint8)))
        metadata = getattr(env.unwrapped, "metadata", {})
        self._frames_a_second = metadata.get("render_fps") or _USUAL_FRAMES_A_SECOND

    def as_gif(self) -> bytes:
        return self._animation.as_gif(1000 / self._frames_a_second)
