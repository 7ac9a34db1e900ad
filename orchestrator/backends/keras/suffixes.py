"""Gives libraries a checkpoint under a name that they accept."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from orchestrator.backends.shared import formats
from orchestrator.protocol.messages import CheckpointCopy

# TensorFlow reads a prefix as a glob, and only as UTF-8.
_AWKWARD = re.compile(r"[\[\]*?\\\ud800-\udfff]")


@contextmanager
def with_suffix(path: Path, suffix: str) -> Iterator[str]:
    """Yields a temporary link to the file that has this suffix.

    Keras picks its reader by the suffix, and a checkpoint's own may be wrong.
    """
    with tempfile.TemporaryDirectory() as folder:
        alias = Path(folder, f"model{suffix}")
        alias.symlink_to(path)
        yield str(alias)


@contextmanager
def plain_prefix(checkpoint: CheckpointCopy) -> Iterator[str]:
    """Yields the prefix under which TensorFlow's readers find the checkpoint's variables.

    If TensorFlow would misread the path, the prefix is that of temporary links with plain names.
    """
    prefix = checkpoint.path
    if checkpoint.format == formats.SAVED_MODEL:
        prefix = prefix / "variables" / "variables"
    is_sharded = checkpoint.format == formats.SAVER_V1 and not prefix.exists()
    pattern = "-?????-of-?????" if is_sharded else ""
    if not _AWKWARD.search(str(prefix)):
        yield f"{prefix}{pattern}"
        return
    with tempfile.TemporaryDirectory() as folder:
        for file in prefix.parent.iterdir():
            if file.name.startswith(prefix.name):
                Path(folder, "plain" + file.name.removeprefix(prefix.name)).symlink_to(file)
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            plain_folder = f"/proc/self/fd/{descriptor}" if _AWKWARD.search(folder) else folder
            yield f"{plain_folder}/plain{pattern}"
        finally:
            os.close(descriptor)
