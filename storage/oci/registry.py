"""A client of the OCI distribution API."""

import functools
import re
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field

import httpx

from storage.oci.errors import Denied, ImageError, Missing, Unavailable
from storage.oci.references import is_loopback
from storage.sources import require_range

MAX_DOCUMENT = 16 << 20
_MANIFESTS = (
    "application/vnd.oci.image.index.v1+json, application/vnd.docker.distribution.manifest.list.v2+json, "
    "application/vnd.oci.image.manifest.v1+json, application/vnd.docker.distribution.manifest.v2+json"
)
_PAUSES = 0.2, 1, 3
"""Seconds before each further try."""


@dataclass(frozen=True)
class Origin:
    """One repository of a registry, as plain data. `dataclasses.asdict` gives JSON, password and all."""

    registry: str
    repository: str
    username: str | None = None
    password: str | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Blob:
    """A `storage.sources.Source` that reads by range request. It can be pickled, and threads may share it."""

    origin: Origin
    digest: str
    size: int

    def read(self, offset: int, length: int) -> bytes:
        require_range(self, offset, length)
        return b"".join(_connected(self.origin).chunks(self.digest, offset, offset + length, whole=False))


class Registry:
    def __init__(self, origin: Origin) -> None:
        self.origin = origin
        self._name = f"{origin.registry}/{origin.repository}"
        self._login = None if origin.username is None else httpx.BasicAuth(origin.username, origin.password or "")
        self._nearby = is_loopback(f"//{origin.registry}")
        self._scheme = "http" if self._nearby else "https"
        # httpx drops the Authorization header when a redirect leads to another host, as those to object stores do.
        self._http = httpx.Client(follow_redirects=True, timeout=60, trust_env=not self._nearby)
        self._authorization: dict[str, str] = {}

    def manifest(self, version: str) -> bytes:
        pauses = iter(_PAUSES)
        while True:
            with _retrying(self._name, pauses), closing(self._get(f"manifests/{version}", Accept=_MANIFESTS)) as reply:
                return _document(reply)

    def chunks(self, digest: str, start: int, end: int, whole: bool = True) -> Iterator[bytes]:
        """Part of a blob. A transfer that breaks goes on where it stopped."""
        pauses = iter(_PAUSES)
        while start < end:
            wanted = {} if whole and not start else {"Range": f"bytes={start}-{end - 1}"}
            with _retrying(self._name, pauses), closing(self._get(f"blobs/{digest}", **wanted)) as reply:
                if wanted and not reply.headers.get("content-range", "").startswith(f"bytes {start}-"):
                    raise Unavailable(f"{self._name} does not answer range requests")
                for chunk in reply.iter_bytes():
                    if len(chunk) > end - start:
                        raise Unavailable(f"{self._name} sent more of {digest} than there should be")
                    yield chunk
                    start += len(chunk)
                if start < end:
                    raise httpx.ReadError(f"{digest} is cut short")

    def close(self) -> None:
        self._http.close()

    def _get(self, path: str, **headers: str) -> httpx.Response:
        def send() -> httpx.Response:
            url = f"{self._scheme}://{self.origin.registry}/v2/{self.origin.repository}/{path}"
            sent = headers | self._authorization | {"Accept-Encoding": "identity"}
            return self._http.send(self._http.build_request("GET", url, headers=sent), stream=True)

        reply = send()
        if reply.status_code == 400 and self._scheme == "http":  # How a registry on loopback says that it wants TLS.
            reply.close()
            self._scheme = "https"
            reply = send()
        if reply.status_code == 401 and not reply.history:
            reply.close()
            self._authenticate(reply.headers.get("www-authenticate", ""))
            reply = send()
        return self._accepted(reply, path.partition("/")[2])

    def _authenticate(self, challenge: str) -> None:
        fields = {name.lower(): value for name, value in re.findall(r'(\w+)="([^"]*)"', challenge)}
        if not challenge.lower().startswith("bearer"):
            if self._login:
                signed = next(self._login.auth_flow(httpx.Request("GET", "/")))
                self._authorization = {"Authorization": signed.headers["Authorization"]}
            return
        realm = fields.get("realm", "")
        if not (realm.startswith("https://") or (self._nearby and is_loopback(realm))):
            raise Denied(f"{self._name} wants a login at {realm!r}, which does not use HTTPS")
        query = {"service": fields.get("service", ""), "scope": f"repository:{self.origin.repository}:pull"}
        request = self._http.build_request("GET", httpx.URL(realm).copy_merge_params(query))
        with closing(self._accepted(self._http.send(request, auth=self._login, stream=True), "token")) as reply:
            token = re.search(rb'"(?:access_)?token"\s*:\s*"([!#-~]+)"', _document(reply))
        if not token:
            raise Unavailable(f"{realm} gave no token for {self._name}")
        self._authorization = {"Authorization": "Bearer " + token[1].decode().replace("\\/", "/")}

    def _accepted(self, reply: httpx.Response, what: str) -> httpx.Response:
        if reply.is_success:
            return reply
        reply.close()
        if reply.status_code in (401, 403):
            if self._login:
                raise Denied(f"{self._name} refused {self.origin.username!r}; check the password and the image's name")
            raise Denied(f"{self._name} is private or does not exist; check its name, or give a username and password")
        if reply.status_code == 404:
            raise Missing(f"{self._name} has no {what}; check the image's name and tag")
        if reply.status_code == 429 or reply.is_server_error:
            raise httpx.ReadError(f"status {reply.status_code} {reply.reason_phrase}")
        raise ImageError(f"{self._name} answered {reply.status_code} when asked for {what}")


@functools.lru_cache(64)
def _connected(origin: Origin) -> Registry:
    return Registry(origin)


@contextmanager
def _retrying(name: str, pauses: Iterator[float]) -> Iterator[None]:
    """Swallows a passing fault after a pause, while there are pauses left."""
    try:
        yield
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        if isinstance(error, httpx.ConnectTimeout) or (pause := next(pauses, None)) is None:
            raise Unavailable(f"no answer from {name} ({error}); check its address, or try again later") from error
        time.sleep(pause)


def _document(reply: httpx.Response) -> bytes:
    body = bytearray()
    for chunk in reply.iter_bytes():
        if len(body := body + chunk) > MAX_DOCUMENT:
            raise ImageError(f"a manifest is limited to {MAX_DOCUMENT >> 20} MiB")
    return bytes(body)
