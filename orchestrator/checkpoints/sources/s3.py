"""Amazon S3, and whatever speaks its protocol. Credentials and endpoints come from boto3's usual settings."""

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

_OF_CREDENTIALS = ("Credential", "Token", "Profile")


class S3(Store):
    def _connect(self) -> Any:
        retries: Any = {"total_max_attempts": 1, "mode": "standard"}  # `Store` tries again.
        config = Config(connect_timeout=CONNECT_SECONDS, read_timeout=READ_SECONDS, retries=retries)
        return boto3.Session().client("s3", config=config)

    def _list(self, client: Any, prefix: str, delimiter: str, page: str | None) -> Page:
        options = {key: value for key, value in {"Delimiter": delimiter, "ContinuationToken": page}.items() if value}
        answer = client.list_objects_v2(Bucket=self.bucket, Prefix=prefix, **options)
        items = [
            Item(each["Key"], each["Size"], round(each["LastModified"].timestamp() * 1e3) * 10**6, each["ETag"])
            for each in answer.get("Contents", ())
        ]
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
        about = answer.get("ResponseMetadata", {})
        status = 401 if any(part in word for part in _OF_CREDENTIALS) else about.get("HTTPStatusCode")
        return ProviderCode(word, status, about.get("HTTPHeaders", {}).get("retry-after"))


STORE = S3
