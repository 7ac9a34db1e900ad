"""A group of files that may be a checkpoint."""

import time
from dataclasses import dataclass, field, replace

from orchestrator.checkpoints.sources.base import FileState, SourcePath

# The groupings that need no format's help.
FILE, FOLDER = "file", "folder"
# An extra file that changes, such as a log, is copied again only once it has been unchanged for this long.
_REST_SECONDS = 60.0


@dataclass(frozen=True, slots=True)
class Candidate:
    """A named group of files, each with its version. Two candidates are equal if no file was touched in between."""

    name: str
    # FILE, FOLDER, or the word of the format that grouped its files.
    grouping: str
    files: tuple[FileState, ...]
    # The training state that its trainer saves with it, and that is not copied.
    left_out: tuple[FileState, ...] = field(default=(), compare=False)
    # The files of a folder that are copied with it, but say nothing of which checkpoint it is, such as a log.
    # None in a record of format 0004 or earlier, whose copies lacked them.
    extras: frozenset[str] | None = field(default=frozenset(), compare=False)

    @property
    def folder(self) -> str:
        """The subfolder of its run that it lies in, or "" if there is none."""
        return self.name.rpartition("/")[0]

    @property
    def essentials(self) -> tuple[FileState, ...]:
        """The files without which it is not this checkpoint."""
        return tuple(file for file in self.files if file.name not in (self.extras or ()))

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def modified(self) -> float:
        """The latest modification time of its essential files, in seconds since the epoch."""
        return max((file.mtime_ns for file in self.essentials), default=0) / 1e9

    @property
    def changed(self) -> float:
        """The time at which it arrived, which a preserved modification time would hide."""
        return max((file.ctime_ns for file in self.essentials), default=0) / 1e9

    @property
    def has_exact_versions(self) -> bool:
        """Whether its source names each version of a file, so that no read can mix two and no change goes unseen."""
        return bool(self.files) and self.files[0].is_exact

    def file(self, name: str) -> FileState | None:
        return next((file for file in self.files if file.name == name), None)

    def identified_like(self, earlier: "Candidate") -> "Candidate":
        """Returns this candidate with its files divided into essentials and extras as they were in `earlier`.

        Each file then counts for the digest as it did before, so that the same checkpoint is never scored again.
        """
        if self.grouping != FOLDER or self.extras is None:
            return self
        known = {file.name for file in earlier.files}
        extras = earlier.extras
        if extras is None:
            new_names = (file.name for file in self.files if file.name not in known)
            extras = frozenset(name for name in new_names if "/" in name.removeprefix(f"{self.name}/"))
        # Earlier releases copied the training state too, for a job that named the folder in `include`.
        files = [*self.files, *(file for file in self.left_out if file.name in known)]
        # An extra that is still being written keeps its earlier state.
        rested_before_ns = (time.time() - _REST_SECONDS) * 1e9
        changing = {file.name for file in files if file.name in extras & known and file.mtime_ns > rested_before_ns}
        files = [file for file in files if file.name not in changing]
        files += [file for file in earlier.files if file.name in changing]
        left_out = tuple(file for file in self.left_out if file.name not in known)
        return replace(self, files=tuple(sorted(files)), left_out=left_out, extras=(self.extras - known) | extras)

    def is_unchanged(self, directory: SourcePath) -> bool:
        """Returns whether all its essential files are still there in the versions that were listed."""
        try:
            return all((directory / file.name).state() == file for file in self.essentials)
        except OSError:
            return False
