"""The interface of a provider of buckets, which lists keys and reads part of one version of an object."""

import errno
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import cache, partial
from importlib import import_module
from typing import Any, NamedTuple, TypeVar

from orchestrator.core.errors import missing_extra
from orchestrator.core.throttling import retry_after

T = TypeVar("T")
CONNECT_SECONDS = 5
READ_SECONDS = 30
# By scheme: its module here, which is also the name of its extra, and the provider's library.
_PROVIDERS = {"s3": ("s3", "boto3"), "gs": ("gcs", "google-cloud-storage")}
_ADVICE = {
    401: "renew or correct the credentials",
    403: "renew or correct the credentials, and check that they may list and read it",
    404: "check the bucket's name",
    429: "the provider is throttling",
    503: "the provider is throttling or down",
}
# The statuses of faults that may pass at once. A listing that fails is made again by the next scan anyway, but a read
# that fails would cost the whole download.
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
_TRIES_OF_A_LISTING = 3
_TRIES_OF_A_READ = 6
_FIRST_PAUSE_SECONDS = 0.1
# If the provider asks for a longer pause, `status` says so meanwhile.
_LONGEST_PAUSE_SECONDS = 30.0
# Set while the daemon stops, which must not wait for a server that does not answer.
giving_up = threading.Event()


class Unreachable(OSError):
    """The bucket gave no answer that says anything of its objects. The text never quotes a request or a credential."""

    def __init__(self, cause: str, status: int | None = None) -> None:
        self.status = status
        advice = _ADVICE.get(status or 0)
        super().__init__(None, f"{cause}; {advice}" if advice else cause)

    def __str__(self) -> str:
        return str(self.strerror)


class Superseded(FileNotFoundError):
    """That version of the object has been overwritten or deleted."""


class Item(NamedTuple):
    """One version of an object, as it was listed."""

    key: str
    size: int
    modified_ns: int
    # Two tokens are equal only for the same content.
    token: str
    # What a read must name to get this very version, and its CRC32C where the provider lists one.
    version: Any = None
    checksum: int | None = None
    # Why it cannot be read as it is stored.
    problem: str | None = None


class ProviderCode(NamedTuple):
    """What a provider's error says, in terms that all providers share."""

    # The provider's word for an error, and the HTTP status that it amounts to.
    cause: str
    status: int | None
    retry_after: str | None = None


def plain_key(key: str) -> str | None:
    """Returns a key without its empty and `.` parts, or None if a copy under that name would leave its folder.

    Upload loops write `a//b` and `a/./b` for `a/b`.
    """
    parts = [part for part in key.split("/") if part not in ("", ".")]
    return None if ".." in parts else "/".join(parts)


class Page(NamedTuple):
    """One page of a listing."""

    items: list[Item]
    folders: list[str]
    next_page: str | None


class Store(ABC):
    """One bucket. A subclass makes the provider's requests, and this class retries them and sorts their errors."""

    def __init__(self, bucket: str) -> None:
        self.bucket = bucket
        self._client: Any = None
        self._connecting = threading.Lock()
        self._paused_until = 0.0
        # By a folder's plain key: the other prefixes that have been seen to mean it.
        self._spellings: dict[str, frozenset[str]] = {}

    @abstractmethod
    def _connect(self) -> Any:
        """Returns a new client of the provider's library."""

    @abstractmethod
    def _list(self, client: Any, prefix: str, delimiter: str, page: str | None) -> Page:
        """Requests one page of the keys under a prefix."""

    @abstractmethod
    def _read(self, client: Any, item: Item, start: int, stop: int) -> bytes:
        """Requests a range of bytes of the listed version of an object."""

    @abstractmethod
    def _fault_of(self, error: Exception) -> ProviderCode:
        """Translates an error of the provider's library."""

    def note_spelling(self, prefix: str) -> None:
        """Remembers that keys under this prefix belong to the folder with the same plain key."""
        folder = plain_key(prefix)
        if folder is not None and prefix != f"{folder}/":
            self._spellings[folder] = self._spellings.get(folder, frozenset()) | {prefix}

    def prefixes_of(self, folder: str) -> list[str]:
        """Returns the prefixes to list for a folder, with the plain one first."""
        plain = f"{folder}/" if folder else ""
        return [plain, *sorted(each for each in self._spellings.get(folder, ()) if not each.startswith(plain))]

    def _request(self, action: Callable[[Any], T], answer: Future[T]) -> None:
        """Runs the action with the client, connecting first if need be, and puts the outcome in `answer`."""
        try:
            with self._connecting:
                client = self._client = self._client or self._connect()
            answer.set_result(action(client))
        except Exception as error:
            answer.set_exception(error)

    def _await_turn(self) -> None:
        """Waits out a pause that the provider asked for. Raises Unreachable if it is long or the daemon stops."""
        pause = self._paused_until - time.monotonic()
        if pause > _LONGEST_PAUSE_SECONDS:
            raise Unreachable("it has asked us to wait", 429)
        if pause > 0 and giving_up.wait(pause):
            raise Unreachable("the daemon is stopping")

    def _try_once(self, action: Callable[[Any], T]) -> Future[T]:
        """Runs the action once, on a thread of its own so that a stopping daemon need not wait for it."""
        self._await_turn()
        answer = Future[T]()
        threading.Thread(target=self._request, args=[action, answer], daemon=True).start()
        while not wait([answer], 0.2).done:
            if giving_up.is_set():
                raise Unreachable("the daemon is stopping")
        return answer

    def _with_retries(self, action: Callable[[Any], T], *, is_read: bool = False) -> T:
        """Runs the action with retries, and returns its result.

        Raises Superseded or Unreachable. The retries are ours, since neither provider's library heeds `Retry-After`.
        """
        for tries in range(_TRIES_OF_A_READ if is_read else _TRIES_OF_A_LISTING):
            if tries:
                giving_up.wait(_FIRST_PAUSE_SECONDS * 2 ** (tries - 1))
            began = time.monotonic()
            answer = self._try_once(action)
            error = answer.exception()
            if not isinstance(error, Exception) or isinstance(error, Superseded):
                return answer.result()
            fault = self._fault_of(error)
            if is_read and fault.status in (404, 412, 416):
                raise Superseded
            if pause := retry_after(fault.retry_after):
                self._paused_until = max(self._paused_until, time.monotonic() + pause)
            # A connection that broke gets every try. One that is silent until its timeout gets two.
            has_broken = fault.status is None and (not tries or time.monotonic() - began < CONNECT_SECONDS)
            may_reconnect = has_broken and (is_read or not tries)
            if fault.status not in _TRANSIENT_STATUSES and not may_reconnect:
                break
        self._client = None  # A new one reads the credentials anew.
        raise Unreachable(fault.cause, fault.status)

    def list(self, prefix: str, *, is_flat: bool) -> Page:
        """Returns all pages of the keys under a prefix. Unless `is_flat`, deeper keys are returned as folders."""
        delimiter = "" if is_flat else "/"
        whole = Page([], [], None)
        page = None
        while True:
            found = self._with_retries(partial(self._list, prefix=prefix, delimiter=delimiter, page=page))
            whole.items.extend(found.items)
            whole.folders.extend(found.folders)
            page = found.next_page
            if not page:
                return whole

    def read(self, item: Item, start: int, stop: int) -> bytes:
        """Returns a range of the listed version of an object. Raises Superseded if that version is gone."""
        if item.problem:
            raise PermissionError(errno.EACCES, item.problem, item.key)
        content = self._with_retries(lambda client: self._read(client, item, start, stop), is_read=True)
        if len(content) != stop - start:
            raise Superseded
        return content


@cache
def store_of(scheme: str, bucket: str) -> Store:
    """Returns the one store of a bucket. Raises Unreachable if its provider's library is not installed."""
    extra, library = _PROVIDERS[scheme]
    try:
        return import_module(f"{__package__}.{extra}").STORE(bucket)
    except ImportError:
        raise Unreachable(missing_extra(extra, library, f"{scheme}://")) from None
