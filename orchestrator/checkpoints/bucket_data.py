"""Data that lies in a bucket. The daemon only lists it, for the job's version, and each worker downloads its own."""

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
# How long a start waits for a listing, with and without an earlier one to go by.
_PATIENCE_SECONDS = {True: 2.0, False: 10.0}


def urls_of(job: Job) -> list[str]:
    return list(filter(is_url, job.data_patterns))


def _as_listing(objects: dict) -> Listing:
    return tuple(sorted((shown(path), f"{item.size} {item.token}") for path, item in objects.items()))


def list_now(url: str) -> Listing:
    from orchestrator.checkpoints.sources.bucket_globs import matching_objects

    try:
        return _as_listing(matching_objects(url))
    except OSError as error:
        raise JobError(f"{url} cannot be listed ({error})") from None


class DataListings:
    """The last listings are remembered in a file, so that an outage at a start makes no new version."""

    def __init__(self, state: StateDir) -> None:
        self._path, self._lock = state.bucket_data, threading.Lock()
        self._listings: dict[str, Listing] = {}
        self._due_at: dict[str, float] = {}
        with suppress(OSError, ValueError, TypeError, AttributeError):
            stored = json.loads(self._path.read_bytes())
            self._listings = {url: tuple((name, token) for name, token in each) for url, each in stored.items()}

    def of(self, url: str) -> Listing:
        is_first = url not in self._due_at
        if time.monotonic() >= self._due_at.get(url, 0):
            self._due_at[url] = float("inf")
            (looking := threading.Thread(target=self._look, args=[url], daemon=True)).start()
            looking.join(_PATIENCE_SECONDS[url in self._listings] if is_first else 0)
        return self._listings.get(url, ())

    def look_again(self) -> None:
        self._due_at = {url: 0 if due_at < float("inf") else due_at for url, due_at in self._due_at.items()}

    def _look(self, url: str) -> None:
        pause = _SECONDS_AFTER_A_FAILURE
        with suppress(OSError, JobError):
            listing = list_now(url)
            pause = _SECONDS_BETWEEN_LISTINGS if listing else pause
            with self._lock:
                if listing != self._listings.get(url):
                    self._listings[url] = listing
                    if self._path.parent.is_dir():
                        write_atomically(self._path, json.dumps(self._listings).encode())
        self._due_at[url] = time.monotonic() + pause


def bytes_in(listings: dict[str, Listing] | None) -> int:
    return sum(int(version.partition(" ")[0]) for listing in (listings or {}).values() for _, version in listing)


class Download:
    """One source of a job's data, which is listed first so that its size is known. Its methods raise JobError."""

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
        """Returns what stands for the source in that folder."""
        from orchestrator.checkpoints.sources.bucket import BucketReader, Object

        reader = BucketReader(*bucket_parts(absolute(self.url))[:2])
        for path, item in self._objects.items():
            target = folder / path.relative_to("/")
            try:
                target.parent.mkdir(parents=True, exist_ok=True)
                target.touch(0o600)
                with Object(reader, item) as stored, target.open("wb") as copy:
                    shutil.copyfileobj(stored, copy, 1 << 20)
            except OSError as error:
                raise JobError(f"cannot download {shown(path)}: {error.strerror or 'it has changed'}") from None
        return str(folder / absolute(self.url).relative_to("/"))
