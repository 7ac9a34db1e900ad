"""Where things are: inside the state directory, and inside the installed package."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path, PurePosixPath

from orchestrator.core.formatting import storable

DEFAULT_STATE_DIR = ".orchestrator"
# `Path` collapses two slashes into one, so `s3://bucket/key` is passed around as the absolute path `/s3:/bucket/key`.
_URL = re.compile(r"/?(s3|gs):/+(?=[^/])")


def shipped_path(name: str) -> Path:
    """Returns the path of a file or folder that ships with the package.

    These lie beside the package, except that a wheel has `jobs` and `migrations` inside it.
    """
    package = Path(__file__).resolve().parents[1]
    return package / name if (package / name).exists() else package.parent / name


def is_url(text: str) -> bool:
    """Returns whether the text is an address in a bucket, written as a URL or as a path."""
    return bool(_URL.match(text))


def is_in_bucket(path: Path) -> bool:
    return is_url(str(path))


def bucket_parts(path: Path) -> tuple[str, str, str]:
    """Splits a path in a bucket into its scheme, its bucket and its key."""
    _, scheme, bucket, *key = path.parts
    return scheme.removesuffix(":"), bucket, "/".join(key)


def shown(path: str | os.PathLike[str]) -> str:
    """Returns a path as its user would write it, so that one in a bucket is a URL."""
    text = os.path.normpath(path)
    return _URL.sub(r"\1://", text, count=1) if is_url(text) else text


def absolute(path: str | os.PathLike[str], base: Path | None = None) -> Path:
    """Makes a path absolute, starting from `base` or else from the current directory.

    Symbolic links are not resolved, so that names stay as the user typed them.
    """
    text = os.fspath(path)
    if is_url(text):
        return Path(os.path.normpath("/" + text.lstrip("/")))
    return Path(os.path.abspath((base or Path()) / os.path.expanduser(path)))


@lru_cache(maxsize=10_000)
def run_name(directory: Path, base: Path) -> str:
    """Returns a run's name, which is its path from `base`, or its whole path if it lies elsewhere."""
    is_inside = directory.is_relative_to(base) and not is_in_bucket(directory)
    return storable(shown(directory.relative_to(base) if is_inside else directory))


def path_part(name: str) -> str:
    """Escapes a user's name as one path component, which cannot lead out of its folder."""
    part = name.replace("%", "%25").replace("/", "%2F").replace("\0", "%00")
    return part.replace(".", "%2E") if part in (".", "..") else part


def _run_folder(run: str) -> Path:
    """Returns the relative path under which the state directory keeps a run's files."""
    return Path(*(path_part(part) for part in PurePosixPath(run).parts if part != "/"))


@dataclass(frozen=True)
class StateDir:
    """The paths of everything in a state directory."""

    root: Path
    database: Path
    # On a shared disk, this is the database that lasts, and `database` is only this machine's working copy.
    snapshot: Path | None = None

    @property
    def lock(self) -> Path:
        return self.root / "daemon.lock"

    @property
    def lease(self) -> Path:
        return self.root / "lease"

    @property
    def results(self) -> Path:
        """Returns the database that users open, which on a shared disk is the snapshot."""
        return self.snapshot or self.database

    @property
    def bucket_data(self) -> Path:
        return self.root / "bucket-data.json"

    @property
    def log(self) -> Path:
        return self.root / "daemon.log"

    @property
    def pins(self) -> Path:
        return self.root / "pins"

    @property
    def scratch(self) -> Path:
        return self.root / "scratch"

    @property
    def artifacts(self) -> Path:
        return self.root / "artifacts"

    @property
    def kept(self) -> Path:
        return self.root / "kept"

    @property
    def signals(self) -> Path:
        return self.root / "signals"

    @property
    def best(self) -> Path:
        return self.root / "best"

    @property
    def events(self) -> Path:
        return self.root / "tensorboard"

    @property
    def set_aside(self) -> Path:
        return self.root / "set-aside"

    @property
    def identity(self) -> Path:
        return self.root / "identity.json"

    @property
    def digests(self) -> Path:
        return self.root / "digests.json"

    @property
    def reserve(self) -> Path:
        return self.root / "reserve"

    @property
    def previous_snapshot(self) -> Path:
        return self.root / ".previous.db"

    @property
    def bookkeeping(self) -> list[Path]:
        """Lists the files that we overwrite without checking, once the folder is a state directory."""
        logs = [self.log, self.log.with_suffix(".log.1")]
        return [self.lock, self.identity, self.digests, self.bucket_data, self.reserve, self.previous_snapshot, *logs]

    def best_link(self, run: str, job: str) -> Path:
        """Returns the path of the link to a job's best checkpoint of a run."""
        return self.best / _run_folder(run) / path_part(job)

    def signal(self, run: str, job: str) -> Path:
        """Returns the path of the file that tells a run's trainer to stop."""
        return self.signals / _run_folder(run) / f"{path_part(job)}.json"

    def tensorboard(self, run: str, job: str) -> Path:
        """Returns the folder of TensorBoard's event files for a job on a run."""
        return self.events / _run_folder(run) / path_part(job)


def size_of(path: Path, seen: set[int] | None = None) -> int:
    """Returns the bytes that a file or a folder takes.

    Hard links share their space, so the inodes in `seen` are skipped, and each one that is counted is added to it.
    """
    if seen is None:
        seen = set()
    files: Iterable[str]
    if path.is_dir():
        files = (os.path.join(parent, name) for parent, _, names in os.walk(path) for name in names)
    else:
        files = [str(path)]
    total = 0
    for file in files:
        with suppress(OSError):
            status = os.lstat(file)
            if status.st_ino not in seen:
                total += status.st_size
                seen.add(status.st_ino)
    return total
