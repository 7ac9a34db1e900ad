"""Notices a model that oneDNN serves badly, so that its job can move to a worker without it.

TensorFlow gives a 2D convolution of a single example to oneDNN's reference code, which takes hundreds of times as long.
"""

import os

SWITCH = "TF_ENABLE_ONEDNN_OPTS"
# How many slow batches of one example this evaluation has run. None means that they are not counted.
_single_examples: int | None = None


class NeedsPlainKernels(Exception):
    """The evaluation should start again in a worker that has oneDNN switched off."""


def is_on() -> bool:
    return os.environ.get(SWITCH) == "1"


def is_slow_for_one_example(ops: set[str]) -> bool:
    return "Conv2D" in ops


def would_be_slow(ops: set[str], examples: int) -> bool:
    """Returns whether a batch of that many examples would get oneDNN's slow code in this worker."""
    return is_on() and examples == 1 and is_slow_for_one_example(ops)


def begin(*, may_move: bool) -> None:
    """Resets the count of slow batches. A worker calls this before each evaluation."""
    global _single_examples
    _single_examples = 0 if may_move and is_on() else None


def note_batch(ops: set[str], examples: int) -> None:
    """Counts a slow batch, and raises NeedsPlainKernels at the second.

    The first is allowed, since it may be the remainder of a large set.
    """
    global _single_examples
    if _single_examples is not None and examples == 1 and is_slow_for_one_example(ops):
        _single_examples += 1
        if _single_examples > 1:
            raise NeedsPlainKernels
