"""Reads the places where runs lie. A source lists names, opens files and tells their versions, and never writes."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

from orchestrator.checkpoints.sources.base import Source, SourcePath, Traits
from orchestrator.checkpoints.sources.local import LocalSource
from orchestrator.core.paths import is_in_bucket

DISK = Traits()
BUCKET = Traits(is_remote=True, share_of_the_quiet=0.1, longest_pause=60.0)


@cache
def _bucket_source(directory: Path) -> Source:
    """Returns the one source of a run in a bucket, so that all callers share its last listing."""
    from orchestrator.checkpoints.sources.bucket import BucketSource

    return BucketSource(directory)


class _Kind(NamedTuple):
    """One kind of source: which directories are its own, what it is like, and how to connect to it."""

    claims: Callable[[Path], bool]
    traits: Traits
    connect: Callable[[Path], Source]


# The first kind that claims a directory reads it.
_KINDS = (
    _Kind(is_in_bucket, BUCKET, _bucket_source),
    _Kind(lambda _: True, DISK, LocalSource),
)


def _kind_of(directory: Path) -> _Kind:
    return next(kind for kind in _KINDS if kind.claims(directory))


def traits_of(directory: Path) -> Traits:
    """Returns what the source of that directory is like, without connecting to it."""
    return _kind_of(directory).traits


def locate(directory: Path) -> SourcePath:
    """Returns the directory as a path within its source."""
    return SourcePath(_kind_of(directory).connect(directory))
