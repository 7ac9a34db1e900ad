"""Reads a `tf.data` pipeline without waiting for it to shut down."""

import threading
from collections.abc import Iterable, Iterator
from typing import Any


def iterate_without_shutdown_wait(pipeline: Iterable[Any]) -> Iterator[Any]:
    """Yields the pipeline's elements, and then deletes its iterator in another thread.

    Deleting the iterator waits for a tuning thread, which may sleep for as long again as the pass has taken. An
    iterator that is left half read is deleted at once, since it may hold the lock of a cache file.
    """
    held = [iter(pipeline)]
    yield from held[0]
    threading.Thread(target=held.clear).start()
