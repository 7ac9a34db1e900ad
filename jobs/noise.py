"""A `python` job: how the digit classifier holds up under noise."""

from collections.abc import Callable
from typing import Any

import digits
import numpy as np


def factory(levels: list[float]) -> Callable[[Any], dict[str, float]]:
    model, (images, labels) = digits.build(), digits.validation()

    def evaluate(ctx: Any) -> dict[str, float]:
        ctx.restore(model)
        random, scores = np.random.default_rng(ctx.seed), {}
        for done, level in enumerate(levels, start=1):
            noisy = images + random.normal(0, level, images.shape)
            scores[f"accuracy_at_{level}"] = np.mean(np.argmax(model(noisy, training=False), 1) == labels)
            ctx.progress(done, len(levels))
        return scores

    return evaluate
