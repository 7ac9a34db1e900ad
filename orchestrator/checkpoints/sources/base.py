"""The interface of a source, and a path within one."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple, Protocol


class FileState(NamedTuple):
    """A file's version. A writer that changes the file changes at least one of these."""

    name: str
    size: int
    mtime_ns: int
    # When it arrived where it is, which a preserved modification time would hide.
    ctime_ns: int
    # Opaque, and the same after a rename: on a disk the inode, and in a bucket a text.
    token: int | str

    @property
    def is_exact(self) -> bool:
        """Whether the token alone tells its content, as in a bucket. Times are too coarse for that."""
        return isinstance(self.token, str)


class Entry(NamedTuple):
    """A file or a folder in a listing."""

    name: str
    is_folder: bool
    is_link: bool = False
    # Why nothing can be told of it, as for a link that leads nowhere.
    problem: str | None = None


class Permissions(NamedTuple):
    """The most access that a copy of a file may allow."""

    mode: int = 0o600
    # The group that the mode's middle digit is meant for.
    group: int | None = None


@dataclass(frozen=True)
class Traits:
    """What a kind of source is like. Everything outside `sources/` goes by these, and never by the kind itself."""

    # Whether each read costs money or may hang. Such a source is never asked on the daemon's own thread, its files
    # are copied only when they are likely to be scored, and they cannot be opened by their paths.
    is_remote: bool = False
    # The pause between two scans is this share of the time for which nothing has changed, up to the longest pause.
    # A source that is cheap to list has 0, and is scanned at `scan_interval`.
    share_of_the_quiet: float = 0.0
    longest_pause: float = 0.0

    def pause_after(self, quiet_seconds: float, least: float) -> float:
        """Returns the seconds until the next scan of a run that has not changed for `quiet_seconds`."""
        return max(least, min(quiet_seconds * self.share_of_the_quiet, self.longest_pause))


class Source(Protocol):
    """One run's directory. Names are relative to it, with slashes. Any thread may call it, and faults are OSErrors."""

    # A fault of the source itself since the last `refresh`. Libraries that read through it may take one for damage.
    failure: OSError | None

    def refresh(self) -> None:
        """Prepares for a scan. A source may answer later calls from what it lists here."""

    def entries(self, folder: str) -> Iterator[Entry]:
        """Yields the files and folders directly in a folder.

        Only FileNotFoundError and NotADirectoryError mean that the folder is gone.
        """

    def open(self, name: str) -> IO[bytes]:
        """Opens a file for reading and seeking, and takes no lock."""

    def state(self, name: str) -> FileState:
        """Returns a file's version. Raises IsADirectoryError for a folder."""

    def refusal_of(self, name: str) -> OSError | None:
        """Returns why this one file could not be read since the last `refresh`, or None.

        A library that read the file may have swallowed the error.
        """

    def permissions(self, name: str, copy: Path) -> Permissions:
        """Returns the most that a copy at that path may allow, so that it is no more open than the file."""

    def shares_disk_with(self, path: Path) -> bool:
        """Returns whether writing at that path takes space from the trainer."""


@dataclass(frozen=True, slots=True)
class SourcePath:
    """A path within a source, with as much of `pathlib.Path` as formats need."""

    source: Source
    relative: str = ""

    def __truediv__(self, name: str) -> "SourcePath":
        return SourcePath(self.source, f"{self.relative}/{name}" if self.relative else name)

    def with_ending(self, ending: str) -> "SourcePath":
        """Returns this path with the ending appended to its name."""
        return SourcePath(self.source, self.relative + ending)

    @property
    def name(self) -> str:
        return self.relative.rpartition("/")[2]

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.relative).suffix

    def entries(self) -> Iterator[Entry]:
        return self.source.entries(self.relative)

    def state(self) -> FileState:
        return self.source.state(self.relative)

    def open(self, _mode: str = "rb") -> IO[bytes]:
        return self.source.open(self.relative)

    def read_bytes(self, most: int = -1) -> bytes:
        with self.open() as file:
            return file.read(most)

    def exists(self) -> bool:
        try:
            self.state()
        except OSError as error:
            return isinstance(error, IsADirectoryError)
        return True
