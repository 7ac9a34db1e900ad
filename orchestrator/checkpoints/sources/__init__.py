"""Reads the places where runs lie. A source lists names, opens files and tells their versions, and never writes."""

from functools import cache
from pathlib import Path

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


def traits_of(directory: Path) -> Traits:
    """Returns what the source of that directory is like, without connecting to it."""
    return BUCKET if is_in_bucket(directory) else DISK


def locate(directory: Path) -> SourcePath:
    """Returns the directory as a path within its source. This is the one place that chooses a source."""
    return SourcePath(_bucket_source(directory) if is_in_bucket(directory) else LocalSource(directory))
