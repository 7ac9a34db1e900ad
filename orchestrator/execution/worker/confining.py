"""Keeps what a job writes from harming the checkpoint that jobs share, and from filling the disk."""

import fcntl
import resource
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from orchestrator.core.files.own_files import LIST
from orchestrator.protocol.messages import Request

_FICLONE = 0x40049409


def _clone_or_copy(source: str, target: str) -> None:
    """Copies a file, as a clone where the file system can. A clone takes no time or space until one side writes."""
    try:
        with open(source, "rb") as original, open(target, "wb") as copy:
            fcntl.ioctl(copy, _FICLONE, original.fileno())
    except OSError:
        shutil.copyfile(source, target)


def with_private_copy(request: Request) -> Request:
    """Copies the checkpoint to the request's private folder, and returns a request that points at the copy."""
    assert request.private_copy is not None
    shared = request.checkpoint.path
    request.private_copy.mkdir(mode=0o700, parents=True)
    folder = request.private_copy / "files"
    shutil.copytree(shared.parent, folder, copy_function=_clone_or_copy, ignore=shutil.ignore_patterns(LIST))
    return replace(request, checkpoint=replace(request.checkpoint, path=folder / shared.name))


@contextmanager
def limit_file_size(largest: int | None) -> Iterator[None]:
    """Keeps any file from growing past this size inside the block, unless a stricter limit is set already.

    One write can fill a small disk before the daemon next looks at it.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    if largest is not None and not 0 <= soft <= largest:
        resource.setrlimit(resource.RLIMIT_FSIZE, (largest, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))
