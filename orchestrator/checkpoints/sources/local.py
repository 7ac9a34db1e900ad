"""Reads a directory on a local or mounted file system."""

import errno
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from orchestrator.checkpoints.sources.base import Entry, FileState, Permissions


def _leads_back_up(link: str) -> bool:
    """Returns whether a link leads to a folder that holds it, which would make a loop."""
    return Path(os.path.realpath(os.path.dirname(link))).is_relative_to(os.path.realpath(link))


class LocalSource:
    """The `Source` of a run on a disk."""

    failure: OSError | None = None

    def __init__(self, directory: Path) -> None:
        self._root = f"{directory}/"

    def refresh(self) -> None:
        pass

    def entries(self, folder: str) -> Iterator[Entry]:
        with os.scandir(self._root + folder) as entries:
            for entry in entries:
                try:
                    if entry.is_symlink():
                        entry.stat()
                        if _leads_back_up(entry.path):
                            continue
                    is_folder = entry.is_dir()
                    if is_folder or entry.is_file():
                        yield Entry(entry.name, is_folder, entry.is_symlink())
                except OSError as error:
                    if os.path.islink(entry.path):
                        yield Entry(entry.name, False, True, f"the link cannot be followed: {error.strerror}")
                    elif not isinstance(error, FileNotFoundError):
                        yield Entry(entry.name, False, problem=error.strerror)

    def open(self, name: str) -> IO[bytes]:
        return open(self._root + name, "rb")

    def state(self, name: str) -> FileState:
        status = os.stat(self._root + name)
        if stat.S_ISDIR(status.st_mode):
            raise IsADirectoryError(name)
        if not stat.S_ISREG(status.st_mode):  # Reading a pipe or a device may never end.
            raise FileNotFoundError(errno.ENOENT, "it is no plain file", name)
        return FileState(name, status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)

    def refusal_of(self, name: str) -> OSError | None:
        path = self._root + name
        is_refused = not os.access(path, os.R_OK) and os.path.exists(path)
        return PermissionError(errno.EACCES, os.strerror(errno.EACCES), name) if is_refused else None

    def permissions(self, name: str, copy: Path) -> Permissions:
        original = Path(os.path.realpath(self._root + name))
        copy = Path(os.path.realpath(copy))
        status = original.stat()
        mode = status.st_mode & 0o666 | 0o600
        # A closed folder guards the original too. Those that also hold the copy guard both.
        for parent in original.parents:
            if copy.is_relative_to(parent):
                continue
            folder = parent.stat()
            lets_group_in = stat.S_IXGRP if folder.st_gid == status.st_gid else stat.S_IXOTH
            if not folder.st_mode & lets_group_in:
                mode &= ~stat.S_IRWXG
            if not folder.st_mode & stat.S_IXOTH:
                mode &= ~stat.S_IRWXO
        return Permissions(mode, status.st_gid)

    def shares_disk_with(self, path: Path) -> bool:
        return os.stat(self._root).st_dev == path.stat().st_dev
