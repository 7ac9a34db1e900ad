"""Reads Amazon S3, and whatever speaks its protocol. Credentials and endpoints come from boto3's usual settings."""

from typing import Any

import boto3
from botocore import exceptions
from botocore.config import Config

from orchestrator.checkpoints.sources.stores import (
    CONNECT_SECONDS,
    READ_SECONDS,
    Item,
    Page,
    ProviderCode,
    Store,
    Superseded,
)

_CREDENTIAL_WORDS = ("Credential", "Token", "Profile")


def _as_item(listed: dict[str, Any]) -> Item:
    modified_ns = round(listed["LastModified"].timestamp() * 1e3) * 10**6
    return Item(listed["Key"], listed["Size"], modified_ns, listed["ETag"])


class S3(Store):
    """A bucket in S3."""

    def _connect(self) -> Any:
        retries: Any = {"total_max_attempts": 1, "mode": "standard"}  # `Store` does the retries.
        config = Config(connect_timeout=CONNECT_SECONDS, read_timeout=READ_SECONDS, retries=retries)
        return boto3.Session().client("s3", config=config)

    def _list(self, client: Any, prefix: str, delimiter: str, page: str | None) -> Page:
        options = {}
        if delimiter:
            options["Delimiter"] = delimiter
        if page:
            options["ContinuationToken"] = page
        answer = client.list_objects_v2(Bucket=self.bucket, Prefix=prefix, **options)
        items = [_as_item(listed) for listed in answer.get("Contents", ())]
        folders = [each["Prefix"] for each in answer.get("CommonPrefixes", ())]
        return Page(items, folders, answer.get("NextContinuationToken"))

    def _read(self, client: Any, item: Item, start: int, stop: int) -> bytes:
        answer = client.get_object(
            Bucket=self.bucket, Key=item.key, Range=f"bytes={start}-{stop - 1}", IfMatch=item.token
        )
        with answer["Body"] as body:
            # Some servers ignore the condition.
            if answer.get("ETag", item.token).strip('"') != item.token.strip('"'):
                raise Superseded
            return body.read()

    def _fault_of(self, error: Exception) -> ProviderCode:
        is_answer = isinstance(error, exceptions.ClientError)
        answer = error.response if is_answer else {}  # type: ignore[attr-defined]
        word = answer.get("Error", {}).get("Code") or type(error).__name__
        metadata = answer.get("ResponseMetadata", {})
        status = 401 if any(part in word for part in _CREDENTIAL_WORDS) else metadata.get("HTTPStatusCode")
        return ProviderCode(word, status, metadata.get("HTTPHeaders", {}).get("retry-after"))


STORE = S3
