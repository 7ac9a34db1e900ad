"""Where things are: inside the state directory, and inside the installed package."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path, PurePosixPath

from orchestrator.core.formatting import storable

DEFAULT_STATE_DIR = ".orchestrator"
# `Path` makes one slash of two, so `s3://bucket/key` goes about as the absolute path `/s3:/bucket/key`.
_URL = re.compile(r"/?(s3|gs):/+(?=[^/])")


def shipped(name: str) -> Path:
    """These lie beside the package, except that a wheel has `jobs` and `migrations` inside it."""
    package = Path(__file__).resolve().parents[1]
    return package / name if (package / name).exists() else package.parent / name


def is_url(text: str) -> bool:
    return bool(_URL.match(text))


def is_in_bucket(path: Path) -> bool:
    return is_url(str(path))


def bucket_parts(path: Path) -> tuple[str, str, str]:
    """The scheme, the bucket and the key."""
    _, scheme, bucket, *key = path.parts
    return scheme.removesuffix(":"), bucket, "/".join(key)


def shown(path: str | os.PathLike[str]) -> str:
    """As its user would write it."""
    text = os.path.normpath(path)
    return _URL.sub(r"\1://", text, count=1) if is_url(text) else text


def absolute(path: str | os.PathLike[str], base: Path | None = None) -> Path:
    """Leaves symbolic links alone, so that names stay as the user typed them."""
    if is_url(text := os.fspath(path)):
        return Path(os.path.normpath("/" + text.lstrip("/")))
    return Path(os.path.abspath((base or Path()) / os.path.expanduser(path)))


@lru_cache(maxsize=10_000)
def run_name(directory: Path, base: Path) -> str:
    is_inside = directory.is_relative_to(base) and not is_in_bucket(directory)
    return storable(shown(directory.relative_to(base) if is_inside else directory))


def path_part(name: str) -> str:
    """A user's name as one path component, which cannot lead out of its folder."""
    part = name.replace("%", "%25").replace("/", "%2F").replace("\0", "%00")
    return part.replace(".", "%2E") if part in (".", "..") else part


def _run_folder(run: str) -> Path:
    return Path(*(path_part(part) for part in PurePosixPath(run).parts if part != "/"))


@dataclass(frozen=True)
class StateDir:
    root: Path
    database: Path
    # Where `database` is only this machine's working copy: the one on the shared disk, which lasts.
    snapshot: Path | None = None

    @property
    def lock(self) -> Path:
        return self.root / "daemon.lock"

    @property
    def lease(self) -> Path:
        return self.root / "lease"

    @property
    def results(self) -> Path:
        """The database that users know of."""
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
        """The files that we write over without looking, once the folder is a state directory."""
        logs = [self.log, self.log.with_suffix(".log.1")]
        return [self.lock, self.identity, self.digests, self.bucket_data, self.reserve, self.previous_snapshot, *logs]

    def best_link(self, run: str, job: str) -> Path:
        return self.best / _run_folder(run) / path_part(job)

    def signal(self, run: str, job: str) -> Path:
        return self.signals / _run_folder(run) / f"{path_part(job)}.json"

    def tensorboard(self, run: str, job: str) -> Path:
        return self.events / _run_folder(run) / path_part(job)


def size_of(path: Path, seen: set[int] | None = None) -> int:
    """Of a file or a folder. `seen` has the inodes that were counted before, since hard links share their space."""
    seen = set() if seen is None else seen
    files = (os.path.join(parent, name) for parent, _, names in os.walk(path) for name in names)
    total = 0
    for file in files if path.is_dir() else [str(path)]:
        with suppress(OSError):
            status = os.lstat(file)
            total += 0 if status.st_ino in seen else status.st_size
            seen.add(status.st_ino)
    return total
