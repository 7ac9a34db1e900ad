"""Lists and downloads a job's data in a bucket.

The daemon only lists it, for the job's version, and each worker downloads its own copy.
"""

import json
import shutil
import threading
import time
from contextlib import suppress
from pathlib import Path

from orchestrator.config.jobs import Job
from orchestrator.config.versions import Listing
from orchestrator.core.errors import JobError
from orchestrator.core.files.drafts import write_atomically
from orchestrator.core.paths import StateDir, absolute, bucket_parts, is_url, shown

_SECONDS_BETWEEN_LISTINGS = 60.0
_SECONDS_AFTER_A_FAILURE = 5.0
# How long a start waits for a listing, with and without an earlier one to fall back on.
_WAIT_SECONDS_IF_REMEMBERED = 2.0
_WAIT_SECONDS_IF_NEW = 10.0


def urls_of(job: Job) -> list[str]:
    """Returns the job's data patterns that point into a bucket."""
    return list(filter(is_url, job.data_patterns))


def _as_listing(objects: dict) -> Listing:
    """Returns each object's URL with its version, which is its size and its token."""
    return tuple(sorted((shown(path), f"{item.size} {item.token}") for path, item in objects.items()))


def list_now(url: str) -> Listing:
    """Asks the server for the objects that a URL matches. Raises JobError if they cannot be listed."""
    from orchestrator.checkpoints.sources.bucket_globs import matching_objects

    try:
        return _as_listing(matching_objects(url))
    except OSError as error:
        raise JobError(f"{url} cannot be listed ({error})") from None


class DataListings:
    """Keeps the latest listing of each data URL, and renews it in the background.

    The listings are remembered in a file, so that an outage at a start makes no new version of a job.
    """

    def __init__(self, state: StateDir) -> None:
        self._path = state.bucket_data
        self._lock = threading.Lock()
        self._listings: dict[str, Listing] = {}
        self._due_at: dict[str, float] = {}
        with suppress(OSError, ValueError, TypeError, AttributeError):
            stored = json.loads(self._path.read_bytes())
            self._listings = {url: tuple((name, token) for name, token in each) for url, each in stored.items()}

    def of(self, url: str) -> Listing:
        """Returns the latest listing of a URL, and starts a new one if it is due. Only the first call waits."""
        is_first = url not in self._due_at
        if time.monotonic() >= self._due_at.get(url, 0):
            self._due_at[url] = float("inf")
            thread = threading.Thread(target=self._update_listing, args=[url], daemon=True)
            thread.start()
            if is_first:
                thread.join(_WAIT_SECONDS_IF_REMEMBERED if url in self._listings else _WAIT_SECONDS_IF_NEW)
        return self._listings.get(url, ())

    def look_again(self) -> None:
        """Makes a new listing due for every URL that is not being listed already."""
        self._due_at = {url: 0 if due_at < float("inf") else due_at for url, due_at in self._due_at.items()}

    def _update_listing(self, url: str) -> None:
        """Lists a URL, stores the listing if it has changed, and schedules the next one."""
        pause = _SECONDS_AFTER_A_FAILURE
        with suppress(OSError, JobError):
            listing = list_now(url)
            if listing:
                pause = _SECONDS_BETWEEN_LISTINGS
            with self._lock:
                if listing != self._listings.get(url):
                    self._listings[url] = listing
                    if self._path.parent.is_dir():
                        write_atomically(self._path, json.dumps(self._listings).encode())
        self._due_at[url] = time.monotonic() + pause


def bytes_in(listings: dict[str, Listing] | None) -> int:
    """Returns the total size of the listed objects."""
    return sum(int(version.partition(" ")[0]) for listing in (listings or {}).values() for _, version in listing)


class Download:
    """The download of one data URL, which is listed first so that its size is known. Its methods raise JobError."""

    def __init__(self, url: str) -> None:
        from orchestrator.checkpoints.sources.bucket_globs import matching_objects

        self.url = url
        try:
            self._objects = matching_objects(url)
        except OSError as error:
            raise JobError(f"cannot download {url}: {error.strerror}") from None
        if not self._objects:
            raise JobError(f"{url}: there is no such object; upload it or correct `data`")
        self.listing = _as_listing(self._objects)

    def into(self, folder: Path) -> str:
        """Downloads the objects into a folder, and returns the local path or pattern that replaces the URL."""
        from orchestrator.checkpoints.sources.bucket import BucketReader, ObjectFile

        scheme, bucket, _ = bucket_parts(absolute(self.url))
        reader = BucketReader(scheme, bucket)
        for path, item in self._objects.items():
            target = folder / path.relative_to("/")
            try:
                target.parent.mkdir(parents=True, exist_ok=True)
                target.touch(0o600)
                with ObjectFile(reader, item) as stored, target.open("wb") as copy:
                    shutil.copyfileobj(stored, copy, 1 << 20)
            except OSError as error:
                raise JobError(f"cannot download {shown(path)}: {error.strerror or 'it has changed'}") from None
        return str(folder / absolute(self.url).relative_to("/"))
