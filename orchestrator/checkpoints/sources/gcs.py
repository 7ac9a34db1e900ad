"""Reads Google Cloud Storage, with Google's application default credentials."""

import base64
import os
from typing import Any

from google.auth import exceptions
from google.auth.credentials import AnonymousCredentials
from google.cloud.storage import Client

from orchestrator.checkpoints.sources.stores import CONNECT_SECONDS, READ_SECONDS, Item, Page, ProviderCode, Store

# The client tries each request once, since `Store` does the retries.
_ONCE: dict[str, Any] = {"timeout": (CONNECT_SECONDS, READ_SECONDS), "retry": None}


_COMPRESSED = "it is stored with Content-Encoding: gzip, which allows no ranged reads; upload it without -z or -Z"


def _as_item(blob: Any) -> Item:
    checksum = int.from_bytes(base64.b64decode(blob.crc32c), "big") if blob.crc32c else None
    token = blob.md5_hash or f"{blob.crc32c} {blob.generation}"
    modified_ns = round(blob.updated.timestamp() * 1e3) * 10**6
    problem = _COMPRESSED if blob.content_encoding == "gzip" else None
    return Item(blob.name, blob.size, modified_ns, token, blob.generation, checksum, problem)


class Gcs(Store):
    """A bucket in Google Cloud Storage."""

    def _connect(self) -> Any:
        # The client would ask about the bucket on the side, for tracing, and whatever `Retry-After` says.
        os.environ.setdefault("DISABLE_GCS_PYTHON_CLIENT_OTEL_BUCKET_METADATA", "true")
        is_emulated = os.environ.get("STORAGE_EMULATOR_HOST")
        return Client(project=None, credentials=AnonymousCredentials() if is_emulated else None)

    def _list(self, client: Any, prefix: str, delimiter: str, page: str | None) -> Page:
        listing = client.list_blobs(self.bucket, prefix=prefix, delimiter=delimiter or None, page_token=page, **_ONCE)
        found = next(listing.pages)
        return Page(list(map(_as_item, found)), list(found.prefixes), listing.next_page_token)

    def _read(self, client: Any, item: Item, start: int, stop: int) -> bytes:
        blob = client.bucket(self.bucket).blob(item.key, generation=item.version)
        return blob.download_as_bytes(start=start, end=stop - 1, raw_download=True, checksum=None, **_ONCE)

    def _fault_of(self, error: Exception) -> ProviderCode:
        is_about_credentials = isinstance(error, exceptions.DefaultCredentialsError | exceptions.RefreshError)
        code = 401 if is_about_credentials else getattr(error, "code", None)
        headers = getattr(getattr(error, "response", None), "headers", {})
        status = int(code) if isinstance(code, int) else None
        return ProviderCode(type(error).__name__, status, headers.get("Retry-After"))


STORE = Gcs
