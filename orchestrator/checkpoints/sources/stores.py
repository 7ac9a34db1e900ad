"""What we ask of a provider of buckets: to list keys, and to read part of one version of an object."""

import errno
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple, TypeVar

from orchestrator.core.errors import missing_extra
from orchestrator.core.throttling import retry_after

T = TypeVar("T")
CONNECT_SECONDS, READ_SECONDS = 5, 30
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
_PASSING = (408, 429, 500, 502, 503, 504)
_TRIES_OF_A_LISTING, _TRIES_OF_A_READ = 3, 6
_FIRST_PAUSE_SECONDS = 0.1
# If the provider asks for a longer pause, `status` says so meanwhile.
_LONGEST_PAUSE_SECONDS = 30.0
# Set while the daemon stops, which must not wait for a server that does not answer.
giving_up = threading.Event()


class Unreachable(OSError):
    """The bucket gave no answer that says anything of its objects. The text never quotes a request or a credential."""

    def __init__(self, cause: str, status: int | None = None) -> None:
        advice, self.status = _ADVICE.get(status or 0), status
        super().__init__(None, f"{cause}; {advice}" if advice else cause)

    def __str__(self) -> str:
        return str(self.strerror)


class Superseded(FileNotFoundError):
    """That version of the object has been overwritten or deleted."""


class Item(NamedTuple):
    key: str
    size: int
    modified_ns: int
    # Equal only for the same content.
    token: str
    # What a read must name to get this very version, and its CRC32C where the provider lists one.
    version: Any = None
    checksum: int | None = None
    # Why it cannot be read as it is stored.
    problem: str | None = None


class ProviderCode(NamedTuple):
    # The provider's word for an error, and the HTTP status that it amounts to.
    cause: str
    status: int | None
    retry_after: str | None = None


def plain_key(key: str) -> str | None:
    """Upload loops write `a//b` and `a/./b` for `a/b`. None if a copy under that name would leave its folder."""
    parts = [part for part in key.split("/") if part not in ("", ".")]
    return None if ".." in parts else "/".join(parts)


class Page(NamedTuple):
    items: list[Item]
    folders: list[str]
    next_page: str | None


class Store(ABC):
    def __init__(self, bucket: str) -> None:
        self.bucket, self._client, self._connecting = bucket, None, threading.Lock()
        self._paused_until = 0.0
        # By a folder's plain key: the other prefixes that have been seen to mean it.
        self._spellings: dict[str, frozenset[str]] = {}

    @abstractmethod
    def _connect(self) -> Any: ...

    @abstractmethod
    def _list(self, client: Any, prefix: str, delimiter: str, page: str | None) -> Page: ...

    @abstractmethod
    def _read(self, client: Any, item: Item, start: int, stop: int) -> bytes: ...

    @abstractmethod
    def _fault_of(self, error: Exception) -> ProviderCode: ...

    def note_spelling(self, prefix: str) -> None:
        folder = plain_key(prefix)
        if folder is not None and prefix != f"{folder}/":
            self._spellings[folder] = self._spellings.get(folder, frozenset()) | {prefix}

    def prefixes_of(self, folder: str) -> list[str]:
        """The plain one comes first."""
        plain = f"{folder}/" if folder else ""
        return [plain, *sorted(each for each in self._spellings.get(folder, ()) if not each.startswith(plain))]

    def _request(self, action: Callable[[Any], T], answer: Future[T]) -> None:
        try:
            with self._connecting:
                client = self._client = self._client or self._connect()
            answer.set_result(action(client))
        except Exception as error:
            answer.set_exception(error)

    def _await_turn(self) -> None:
        pause = self._paused_until - time.monotonic()
        if pause > _LONGEST_PAUSE_SECONDS:
            raise Unreachable("it has asked us to wait", 429)
        if pause > 0 and giving_up.wait(pause):
            raise Unreachable("the daemon is stopping")

    def _try(self, action: Callable[[Any], T]) -> Future[T]:
        self._await_turn()
        answer = Future[T]()
        threading.Thread(target=self._request, args=[action, answer], daemon=True).start()
        while not wait([answer], 0.2).done:
            if giving_up.is_set():
                raise Unreachable("the daemon is stopping")
        return answer

    def _ask(self, action: Callable[[Any], T], *, is_read: bool = False) -> T:
        """The retries are ours, since neither provider's library heeds `Retry-After`."""
        for tries in range(_TRIES_OF_A_READ if is_read else _TRIES_OF_A_LISTING):
            if tries:
                giving_up.wait(_FIRST_PAUSE_SECONDS * 2 ** (tries - 1))
            began, answer = time.monotonic(), self._try(action)
            if not isinstance(error := answer.exception(), Exception) or isinstance(error, Superseded):
                return answer.result()
            fault = self._fault_of(error)
            if is_read and fault.status in (404, 412, 416):
                raise Superseded
            if pause := retry_after(fault.retry_after):
                self._paused_until = max(self._paused_until, time.monotonic() + pause)
            # A connection that broke gets every try. One that is silent until its timeout gets two.
            has_broken = fault.status is None and (not tries or time.monotonic() - began < CONNECT_SECONDS)
            if fault.status not in _PASSING and not (has_broken and (is_read or not tries)):
                break
        self._client = None  # A new one reads the credentials anew.
        raise Unreachable(fault.cause, fault.status)

    def list(self, prefix: str, *, is_flat: bool) -> Page:
        """All pages together. Unless it `is_flat`, what lies deeper comes as folders."""
        whole, page = Page([], [], None), None
        while True:
            found = self._ask(lambda client, page=page: self._list(client, prefix, "" if is_flat else "/", page))  # type: ignore[misc]
            whole.items.extend(found.items)
            whole.folders.extend(found.folders)
            if not (page := found.next_page):
                return whole

    def read(self, item: Item, start: int, stop: int) -> bytes:
        if item.problem:
            raise PermissionError(errno.EACCES, item.problem, item.key)
        content = self._ask(lambda client: self._read(client, item, start, stop), is_read=True)
        if len(content) != stop - start:
            raise Superseded
        return content


@cache
def store_of(scheme: str, bucket: str) -> Store:
    extra, library = _PROVIDERS[scheme]
    try:
        return import_module(f"{__package__}.{extra}").STORE(bucket)
    except ImportError:
        raise Unreachable(missing_extra(extra, library, f"{scheme}://")) from None
