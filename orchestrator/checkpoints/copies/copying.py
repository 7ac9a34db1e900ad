"""Copies a checkpoint and computes the digest of its content, in one pass."""

import io
import json
import os
import stat
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import xxhash

from orchestrator.checkpoints import formats, sources
from orchestrator.checkpoints.candidate import Candidate
from orchestrator.checkpoints.copies.space import require_room
from orchestrator.checkpoints.formats.base import Incomplete, Metadata, NotACheckpoint
from orchestrator.checkpoints.listing import list_candidates
from orchestrator.checkpoints.saved import SavedCheckpoint, describe_copy
from orchestrator.checkpoints.sources.base import Permissions, Source, SourcePath
from orchestrator.core.errors import OrchestratorError, short_list
from orchestrator.core.paths import absolute, shown
from orchestrator.protocol.messages import CheckpointCopy

_CHUNK = 1 << 20
# In a copy from a bucket: the digest of its content, and that of the versions which it was made from.
RECEIPT = ".downloaded"


class Changed(Exception):
    """The files have changed since the candidate was listed."""


class Stopped(Exception):
    """The daemon is stopping, and must not wait for a large file."""


class _InterruptibleFile(io.BufferedIOBase):
    """A file whose `read` raises Stopped once the daemon is stopping."""

    def __init__(self, file: IO[bytes], stopping: Callable[[], bool]) -> None:
        self._file = file
        self._stopping = stopping

    def read(self, size: int | None = -1) -> bytes:
        if self._stopping():
            raise Stopped
        return self._file.read(-1 if size is None else size)

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def close(self) -> None:
        self._file.close()


@dataclass(frozen=True)
class _InterruptibleSource:
    """A source that opens its files as `_InterruptibleFile` ones."""

    source: Source
    stopping: Callable[[], bool]

    def open(self, name: str) -> Any:
        return _InterruptibleFile(self.source.open(name), self.stopping)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.source, name)


def until_stopped(directory: Path, stopping: Callable[[], bool]) -> SourcePath:
    """Returns the directory as a path whose files raise Stopped at the next read once `stopping` is true."""
    return SourcePath(_InterruptibleSource(sources.locate(directory).source, stopping))


def _restrict(copy: Path, permissions: Permissions) -> None:
    """Removes any access to a copy that goes beyond the permissions."""
    status = copy.stat()
    mode = permissions.mode
    has_other_group = permissions.group not in (None, status.st_gid)
    # The group matters only where its members have other rights than everyone else.
    group_matters = (mode >> 3 ^ mode) & stat.S_IRWXO
    if has_other_group and group_matters:
        try:
            os.chown(copy, -1, permissions.group or 0)
        except OSError:
            mode &= stat.S_IRWXU
    if stat.S_IMODE(status.st_mode) & ~mode:
        copy.chmod(status.st_mode & mode)


def _create_copy(directory: SourcePath, name: str, target: Path) -> IO[bytes]:
    """Opens a new copy for writing. It is never more open than its original, not even while it is written."""
    copy = target / name
    permissions = directory.source.permissions((directory / name).relative, copy)
    os.close(os.open(copy, os.O_WRONLY | os.O_CREAT, permissions.mode))
    _restrict(copy, permissions)
    return copy.open("wb")


def restrict_to_originals(folder: Path, checkpoint: SavedCheckpoint) -> None:
    """Removes any access to a copy that its originals have lost since it was made."""
    source = sources.locate(checkpoint.directory).source
    for file in checkpoint.candidate.files:
        with suppress(OSError):
            if not (folder / file.name).is_symlink():
                _restrict(folder / file.name, source.permissions(file.name, folder / file.name))


def names_in_copy(candidate: Candidate) -> list[str]:
    """Returns the names of all the files that a copy of the candidate may have."""
    return [*(file.name for file in candidate.files), RECEIPT]


def digest_and_copy(
    directory: SourcePath, candidate: Candidate, target: Path | None, held: Mapping[str, Path] = {}
) -> str:
    """Reads a candidate's files, returns the digest of their content, and copies them into `target` if it is given.

    Raises Changed if the files have changed. A hard link would be no copy, since Keras truncates and rewrites the same
    inode.
    """
    if candidate.has_exact_versions and not candidate.is_unchanged(directory):
        raise Changed
    digest = xxhash.xxh3_128()
    identifying = set(formats.identifying_files(candidate))
    for file in candidate.files:
        if file in identifying:
            digest.update(b"%b\0%d\0" % (os.fsencode(file.name.removeprefix(candidate.name)), file.size))
        if target:
            (target / file.name).parent.mkdir(parents=True, exist_ok=True)
        try:
            with (
                held.get(file.name, directory / file.name).open("rb") as source,
                _create_copy(directory, file.name, target) if target else nullcontext() as copy,
            ):
                left = file.size
                while left and (chunk := source.read(min(left, _CHUNK))):
                    left -= len(chunk)
                    if file in identifying:
                        digest.update(chunk)
                    if copy:
                        copy.write(chunk)
        except (FileNotFoundError, NotADirectoryError):
            if target and not (target / file.name).parent.is_dir():
                raise
            if file.name not in (candidate.extras or ()):
                raise Changed from None
    # A bucket gives the version that was asked for or nothing, so what has happened there since does not matter.
    if not candidate.has_exact_versions and not candidate.is_unchanged(directory):
        raise Changed
    return digest.hexdigest()


def digest_of_versions(candidate: Candidate, metadata: Metadata) -> str:
    """Returns the digest of a checkpoint in a bucket from its files' versions, without downloading it."""
    files = (file for file in formats.identifying_files(candidate) if metadata.format.tells_apart(file.name))
    versions = [(file.name.removeprefix(candidate.name), file.size, file.token) for file in files]
    return xxhash.xxh3_128_hexdigest(json.dumps(versions).encode())


def make_copy(
    directory: SourcePath, candidate: Candidate, metadata: Metadata, target: Path, held: Mapping[str, Path] = {}
) -> str:
    """Copies a checkpoint into `target` and returns its digest.

    `held` has local copies of files that need no download.
    """
    content = digest_and_copy(directory, candidate, target, held)
    if not candidate.has_exact_versions:
        return content
    digest = digest_of_versions(candidate, metadata)
    sizes = {file.name: file.size for file in candidate.files}
    (target / RECEIPT).write_text(json.dumps({"content": content, "digest": digest, "sizes": sizes}))
    return digest


def _expected_sizes(folder: SourcePath, candidate: Candidate) -> dict[str, int]:
    """Returns the size that each essential file of a copy should have.

    For a copy from a bucket they come from its receipt, since the checkpoint may have gained a file since.
    """
    if candidate.has_exact_versions:
        sizes = json.loads((folder / RECEIPT).read_bytes())["sizes"]
        return {name: size for name, size in sizes.items() if name not in (candidate.extras or ())}
    return {file.name: file.size for file in candidate.essentials}


def has_files_of(folder: Path, candidate: Candidate) -> bool:
    """Returns whether a copy has all the essential files at their right sizes. It does not read their content."""
    try:
        sizes = _expected_sizes(sources.locate(folder), candidate)
        return all((folder / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError):
        return False


def digest_of_copy(folder: SourcePath, candidate: Candidate) -> str | None:
    """Reads a copy and returns its digest, or None if a file is missing or does not match the receipt."""
    try:
        files = tuple((folder / name).state() for name in _expected_sizes(folder, candidate))
        content = digest_and_copy(folder, replace(candidate, files=files), None)
        if not candidate.has_exact_versions:
            return content
        receipt = json.loads((folder / RECEIPT).read_bytes())
        return receipt["digest"] if receipt["content"] == content else None
    except (OSError, ValueError, Changed):
        return None


def find_candidate(path: Path) -> Candidate:
    """Finds a checkpoint by its name, its prefix, or any of its files. Raises OrchestratorError if there is none."""
    directory = sources.locate(path.parent)
    try:
        directory.source.refresh()
        candidates, folders, _ = list_candidates(directory)
        inside = None
        if path.name in folders:
            inside = list_candidates(directory, folder=path.name).candidates
    except OSError as error:
        raise OrchestratorError(f"cannot read {shown(path.parent)}: {error.strerror}") from None
    owners = (candidate for candidate in candidates.values() if candidate.file(path.name))
    if found := candidates.get(path.name) or next(owners, None):
        return found
    if inside is not None:
        names = sorted(name.rpartition("/")[2] for name in inside)
        raise OrchestratorError(f"{shown(path)} is a directory; name a checkpoint in it ({short_list(names)})")
    raise OrchestratorError(f"there is no checkpoint {shown(path)}; beside it are: {short_list(sorted(candidates))}")


@contextmanager
def snapshot(
    path: Path, *, accept_foreign: bool = False, parent: Path | None = None
) -> Iterator[tuple[CheckpointCopy, Candidate, Metadata]]:
    """Yields a verified, temporary copy of one checkpoint, for the commands that work without a daemon."""
    path = absolute(path)
    if any(each.names_its_folder(path.name) for each in formats.FORMATS):
        path = path.parent
    candidate = find_candidate(path)
    directory = sources.locate(path.parent)
    with tempfile.TemporaryDirectory(prefix="orchestrator-", dir=parent) as folder:
        try:
            metadata = formats.examine(directory, candidate, accept_foreign=accept_foreign)
            require_room(Path(folder), candidate.size, "set TMPDIR to a folder on another disk")
            digest_and_copy(directory, candidate, Path(folder))
            metadata.format.verify(sources.locate(Path(folder)), candidate)
        except Incomplete as error:
            if failure := directory.source.failure:
                raise OrchestratorError(f"cannot copy {shown(path)}: {failure}") from None
            raise OrchestratorError(f"{shown(path)} is incomplete or damaged: {error}") from None
        except NotACheckpoint:
            raise OrchestratorError(f"{shown(path)} is in no checkpoint format that can be read") from None
        except Changed:
            raise OrchestratorError(f"{shown(path)} changed while it was copied; try again") from None
        except OSError as error:
            raise OrchestratorError(f"cannot copy {shown(path)}: {error.strerror}") from None
        yield describe_copy(Path(folder), candidate, metadata), candidate, metadata
