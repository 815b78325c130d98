"""A repository in an S3 bucket. boto3 finds the credentials, retries, pages, and sends large objects in parts."""

import base64
import hashlib
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, BinaryIO

from botocore import exceptions
from tenacity import Retrying, retry_if_exception_type, stop_after_attempt

from storage.errors import Misconfigured, Unavailable, Unconditional
from storage.repository.contract import ObjectInfo

_ATTEMPTS = 4
_PAGE = 1000
_ONE_REQUEST = 8 << 20
"""From this size on, boto3 sends parts, which make an object only once all have arrived."""
_DELETES_AT_ONCE = 16
_NO_SUCH_CALL = 400, 404, 405, 501
"""How stores answer a call that they lack."""
_NO_SUCH_HEADER = "NotImplemented", "InvalidArgument", "UnsupportedHeader"
_CUT_OFF = exceptions.ResponseStreamingError, exceptions.IncompleteReadError
_RETRY_BROKEN_BODY = Retrying(retry=retry_if_exception_type(_CUT_OFF), stop=stop_after_attempt(_ATTEMPTS), reraise=True)
"""boto3 retries a request, but not a body that breaks off."""
_connecting = threading.Lock()


@dataclass(frozen=True)
class S3:
    bucket: str
    prefix: str = ""
    endpoint: str | None = None
    region: str | None = None
    path_style: bool = False

    def __str__(self) -> str:
        return f"s3://{self.bucket}/{self.prefix}"

    def put(self, key: str, content: BinaryIO) -> None:
        with self._connected() as client:
            if len(head := content.read(_ONE_REQUEST)) < _ONE_REQUEST:  # A managed upload starts threads of its own.
                client.put_object(Body=head, ContentMD5=_md5(head), **self._at(key))
            else:
                content.seek(0)
                client.upload_fileobj(content, **self._at(key))

    def create(self, key: str, content: bytes) -> bool:
        with suppress(FileExistsError), self._connected() as client:
            try:
                client.put_object(Body=content, ContentMD5=_md5(content), IfNoneMatch="*", **self._at(key))
            except exceptions.ClientError as error:
                if _status(error) == 501 or error.response["Error"].get("Code") in _NO_SUCH_HEADER:
                    raise Unconditional(f"the repository {self} refuses If-None-Match") from error
                raise
            return True
        return False

    def read(self, key: str, offset: int = 0, length: int | None = None) -> bytes:
        part = {"Range": f"bytes={offset}-{offset + length - 1 if length else ''}"} if offset or length else {}
        with suppress(EOFError), self._connected() as client:
            return _RETRY_BROKEN_BODY(lambda: bytes(client.get_object(**self._at(key), **part)["Body"].read()[:length]))
        return b""

    def stat(self, key: str) -> ObjectInfo | None:
        with suppress(FileNotFoundError), self._connected() as client:
            head = client.head_object(**self._at(key))
            return ObjectInfo(key, head["ContentLength"], head["LastModified"].timestamp())
        return None

    def entries(self, folder: str) -> list[ObjectInfo]:
        skip = len(self._key(""))
        with self._connected() as client:
            pages = client.get_paginator("list_objects_v2").paginate(
                Bucket=self.bucket, Prefix=self._key(f"{folder}/"), PaginationConfig={"PageSize": _PAGE}
            )
            found = [each for page in pages for each in page.get("Contents", []) if not each["Key"].endswith("/")]
        return sorted(ObjectInfo(each["Key"][skip:], each["Size"], each["LastModified"].timestamp()) for each in found)

    def delete(self, keys: Iterable[str]) -> None:
        names = [self._key(key) for key in keys]
        for at in range(0, len(names), _PAGE):
            page = names[at : at + _PAGE]
            if not page[1:]:
                return self._delete_one(page[0])
            left = self._delete_many(page)
            with ThreadPoolExecutor(_DELETES_AT_ONCE) as pool:
                list(pool.map(self._delete_one, left))

    def _delete_many(self, names: list[str]) -> list[str]:
        """Returns those that are left. Sent alone, each is retried by boto3 or fails with its own cause."""
        with self._connected() as client:
            try:
                reply = client.delete_objects(Bucket=self.bucket, Delete={"Objects": [{"Key": key} for key in names]})
            except exceptions.ClientError as error:
                if _status(error) in _NO_SUCH_CALL:
                    return names
                raise
        failed = {each.get("Key") for each in reply.get("Errors", []) if each.get("Code") != "NoSuchKey"}
        return [name for name in names if name in failed] if failed <= set(names) else names

    def _delete_one(self, name: str) -> None:
        with suppress(FileNotFoundError), self._connected() as client:  # AWS says 204 if it is gone, and others 404.
            client.delete_object(Bucket=self.bucket, Key=name)

    def _key(self, key: str) -> str:
        return f"{self.prefix}/{key}" if self.prefix else key

    def _at(self, key: str) -> dict[str, str]:
        return {"Bucket": self.bucket, "Key": self._key(key)}

    @contextmanager
    def _connected(self) -> Iterator[Any]:
        try:
            with _connecting:
                client = _client(self.endpoint, self.region, self.path_style)
            yield client
        except exceptions.ClientError as error:
            raise self._translate(error) from error
        except (exceptions.NoCredentialsError, exceptions.PartialCredentialsError) as error:
            raise Misconfigured(f"{self} needs credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY") from error
        except (exceptions.ParamValidationError, exceptions.ProfileNotFound, ValueError) as error:
            raise Misconfigured(f"the settings for the repository {self} are wrong: {error}") from error
        except exceptions.BotoCoreError as error:
            raise Unavailable(f"the repository {self} does not answer: {error}") from error

    def _translate(self, error: exceptions.ClientError) -> Exception:
        status, code = _status(error), error.response["Error"].get("Code")
        if code == "NoSuchBucket":
            return Misconfigured(f"there is no bucket {self.bucket!r}; create it, or check s3_endpoint")
        if status in (301, 401, 403):
            return Misconfigured(f"the repository {self} refused us ({code}); check the credentials and s3_region")
        ordinary = {404: FileNotFoundError, 412: FileExistsError, 416: EOFError}
        return ordinary.get(status, Unavailable)(f"the repository {self} failed: {error}")


def _status(error: exceptions.ClientError) -> int:
    return int(error.response["ResponseMetadata"]["HTTPStatusCode"])


def _add_md5(request: Any, **_: object) -> None:
    """DeleteObjects must have a checksum. boto3 sends a CRC-32, and older stores know only this one."""
    request.headers["Content-MD5"] = _md5(request.body)


def _md5(content: bytes) -> str:
    """Without it, SeaweedFS takes a request that was cut short for one with an empty body, and stores that."""
    return base64.b64encode(hashlib.md5(content, usedforsecurity=False).digest()).decode()


@cache
def _client(endpoint: str | None, region: str | None, path_style: bool) -> Any:
    import boto3  # It is slow to load, and most servers never need it.
    from botocore.config import Config

    config = Config(
        s3={"addressing_style": "path" if path_style else "auto"},
        retries={"mode": "standard", "total_max_attempts": _ATTEMPTS},
        connect_timeout=5,
        read_timeout=30,
        max_pool_connections=64,
        # Many stores other than AWS lack the newer checksums, and all that is stored here carries its own.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    client = boto3.Session().client("s3", endpoint_url=endpoint, region_name=region, config=config)
    client.meta.events.register("before-sign.s3.DeleteObjects", _add_md5)
    return client
