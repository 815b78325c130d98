"""A client of the OCI distribution API, and when it asks again."""

import functools
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime

import httpx

from storage.formats.byte_source import require_range
from storage.oci.errors import Denied, ImageError, Missing, RegistryUnavailable
from storage.oci.references import is_loopback

_MAX_DOCUMENT = 16 << 20
_MANIFESTS = (
    "application/vnd.oci.image.index.v1+json, application/vnd.docker.distribution.manifest.list.v2+json, "
    "application/vnd.oci.image.manifest.v1+json, application/vnd.docker.distribution.manifest.v2+json"
)
_IDENTITY = "<token>"
"""Docker's username for a password that is an identity token."""

Pause = Callable[[float, str], None]
"""Waits that many seconds. The text says why."""

_PAUSES = 0.2, 1, 3
"""Seconds before each further try."""
_MAX_WAITS = 8
_RATE_LIMIT_FIX = (
    "try again later, log in with `docker login` for a higher limit, or set TREESEARCH_REGISTRY_MIRRORS on the server"
)


class TransientFailure(Exception):
    """A reply that a later try may not get. Its text is the whole message, for when none does."""

    def __init__(self, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after

    @classmethod
    def of(cls, name: str, reply: httpx.Response) -> "TransientFailure":
        seconds = _retry_after(reply.headers)
        asked = "" if seconds is None else f", and asks for a wait of {seconds:.0f} s"
        if reply.status_code == 429:
            return cls(f"{name} has reached its rate limit{asked}; {_RATE_LIMIT_FIX}", seconds)
        return cls(f"{name} answered {reply.status_code} {reply.reason_phrase}{asked}; try again later", seconds)


class Retries:
    """The tries of one download. The waits that a registry asks for may add up to `patience` seconds."""

    def __init__(self, name: str, pause: Pause, patience: float) -> None:
        self._name, self._pause, self._patience = name, pause, patience
        self.progressed()

    def progressed(self) -> None:
        """Only failures in a row count."""
        self._pauses, self._waits = iter(_PAUSES), 0

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Swallows a passing fault after a pause, while there are pauses left."""
        try:
            yield
        except TransientFailure as error:
            self._wait(str(error), error.retry_after)
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            message = f"no answer from {self._name} ({error}); check its address, or try again later"
            if isinstance(error, httpx.ConnectTimeout):
                raise RegistryUnavailable(message) from error
            self._wait(message, None)

    def _wait(self, message: str, asked: float | None) -> None:
        if asked is None:
            seconds = next(self._pauses, None)
        else:
            seconds = max(asked, _PAUSES[0])
            self._patience, self._waits = self._patience - seconds, self._waits + 1
        if seconds is None or (asked is not None and (self._patience < 0 or self._waits > _MAX_WAITS)):
            raise RegistryUnavailable(message)
        self._pause(seconds, message.rpartition("; ")[0])


def _retry_after(headers: httpx.Headers) -> float | None:
    """It is a number of seconds, or a date by the registry's own clock."""
    text = headers.get("retry-after", "").strip()
    if text.replace(".", "", 1).isdecimal():
        return float(text)
    now = time.time()
    with suppress(ValueError, OverflowError):
        now = parsedate_to_datetime(headers.get("date", "")).timestamp()
    with suppress(ValueError, OverflowError):
        return max(float(parsedate_to_datetime(text).timestamp()) - now, 0)
    return None


@dataclass(frozen=True)
class RegistryAccess:
    """One repository of a registry, as plain data. `dataclasses.asdict` gives JSON, password and all."""

    registry: str
    """A host. That of a mirror may follow a scheme."""
    repository: str
    username: str | None = None
    password: str | None = field(default=None, repr=False)


@dataclass(frozen=True)
class RegistryBlob:
    """A `ByteSource` that reads by range request. It can be pickled, and threads may share it."""

    access: RegistryAccess
    digest: str
    size: int

    def read(self, offset: int, length: int) -> bytes:
        require_range(self, offset, length)
        return b"".join(_connected(self.access).chunks(self.digest, offset, offset + length, whole=False))


class Registry:
    def __init__(
        self, access: RegistryAccess, pause: Pause = lambda seconds, _: time.sleep(seconds), patience: float = 10
    ) -> None:
        """`patience` is the seconds of Retry-After that one download may wait."""
        scheme, _, self._host = access.registry.rpartition("://")
        self.access, self._name = access, f"{self._host}/{access.repository}"
        self._retries = functools.partial(Retries, self._name, pause, patience)
        self._loopback = is_loopback(f"//{self._host}")
        self._scheme = scheme or ("http" if self._loopback else "https")
        self._login = None if access.username is None else httpx.BasicAuth(access.username, access.password or "")
        self._challenge = ""
        self._authorization: dict[str, str] = {}

    @functools.cached_property
    def _http(self) -> httpx.Client:
        # httpx drops the Authorization header when a redirect leads to another host, as those to object stores do.
        return httpx.Client(follow_redirects=True, timeout=httpx.Timeout(60, connect=20), trust_env=not self._loopback)

    def manifest(self, version: str) -> bytes:
        retries = self._retries()
        while True:
            with retries.attempt(), closing(self._get(f"manifests/{version}", Accept=_MANIFESTS)) as reply:
                return read_document(reply.iter_bytes())

    def chunks(self, digest: str, start: int, end: int, whole: bool = True) -> Iterator[bytes]:
        """Part of a blob. A transfer that breaks goes on where it stopped, for as long as it gets further."""
        retries, no_ranges = self._retries(), f"{self._name} does not answer range requests"
        while start < end:
            wanted = {} if whole and not start else {"Range": f"bytes={start}-{end - 1}"}
            with retries.attempt(), closing(self._get(f"blobs/{digest}", **wanted)) as reply:
                at = start if reply.headers.get("content-range", "").startswith(f"bytes {start}-") else 0
                if wanted and at != start and not (whole and reply.status_code == 200):
                    raise RegistryUnavailable(no_ranges)
                for chunk in reply.iter_bytes():
                    if (at := at + len(chunk)) > end:
                        too_much = f"{self._name} sent more of {digest} than there should be"
                        raise RegistryUnavailable(too_much if whole else no_ranges)
                    if at > start:  # A registry that ignores the range sends again what came before.
                        yield chunk[start - at :]
                        start = at
                        retries.progressed()
                if start < end:
                    raise httpx.ReadError(f"{digest} is cut short")

    def close(self) -> None:
        if "_http" in vars(self):
            self._http.close()

    def _get(self, path: str, **headers: str) -> httpx.Response:
        def send() -> httpx.Response:
            url = f"{self._scheme}://{self._host}/v2/{self.access.repository}/{path}"
            sent = headers | self._authorization | {"Accept-Encoding": "identity"}
            reply = self._http.send(self._http.build_request("GET", url, headers=sent), stream=True)
            if reply.is_client_error and reply.status_code not in (404, 429) and _is_from_storage(reply):
                reply.close()  # Its signed address has expired, most likely, and the registry gives another.
                raise TransientFailure(
                    f"{self._name} sends downloads to {reply.url.host}, which answered {reply.status_code}; "
                    "try again later, and check that no proxy or firewall blocks that host"
                )
            return reply

        reply = send()
        if reply.status_code == 400 and self._loopback and self._scheme == "http":  # How it says that it wants TLS.
            reply.close()
            self._scheme = "https"
            reply = send()
        # A token lasts minutes. Most registries answer 401 once it has expired, and some 403.
        if reply.status_code == 401 or (reply.status_code == 403 and self._challenge):
            reply.close()
            self._challenge = reply.headers.get("www-authenticate", self._challenge)
            self._authenticate(self._challenge)
            reply = send()
        return self._accepted(reply, path.partition("/")[2])

    def _authenticate(self, challenge: str) -> None:
        if self._login and self._scheme == "http" and not self._loopback:
            raise Denied(f"{self._name} wants a login, and does not use HTTPS")
        if challenge.lower().startswith("bearer"):
            self._authorization = {"Authorization": f"Bearer {self._token(challenge)}"}
        elif self._login:
            signed = next(self._login.auth_flow(httpx.Request("GET", "/")))
            self._authorization = {"Authorization": signed.headers["Authorization"]}

    def _token(self, challenge: str) -> str:
        fields = {name.lower(): value for name, value in re.findall(r'(\w+)="([^"]*)"', challenge)}
        realm = fields.get("realm", "")
        stays_local = self._loopback and is_loopback(realm)
        if not (stays_local or realm.startswith(("https://", f"{self._scheme}://{self._host}/"))):
            raise Denied(f"{self._name} wants a login at {realm!r}, which does not use HTTPS")
        query = {"service": fields.get("service", ""), "scope": f"repository:{self.access.repository}:pull"}
        if self.access.username == _IDENTITY:
            form = {"grant_type": "refresh_token", "refresh_token": self.access.password, "client_id": "treesearch"}
            request = self._http.build_request("POST", realm, data=query | form)
            reply = self._http.send(request, stream=True, follow_redirects=False)  # The form would follow to any host.
            if reply.status_code < 500 and reply.status_code not in (200, 429):
                reply.close()
                raise Denied(f"{self._name} refused the identity token; run `docker login` again")
        else:
            request = self._http.build_request("GET", httpx.URL(realm).copy_merge_params(query))
            reply = self._http.send(request, auth=self._login, stream=True)
        with closing(self._accepted(reply, "token")):
            token = re.search(rb'"(?:access_)?token"\s*:\s*"([!#-~]+)"', read_document(reply.iter_bytes()))
        if not token:
            raise RegistryUnavailable(f"{realm} gave no token for {self._name}")
        return token[1].decode().replace("\\/", "/")

    def _accepted(self, reply: httpx.Response, what: str) -> httpx.Response:
        if reply.is_success:
            return reply
        reply.close()
        if reply.status_code in (401, 403) or (reply.status_code == 400 and self._login and what == "token"):
            if self._login:
                raise Denied(f"{self._name} refused {self.access.username!r}; check the password and the image's name")
            raise Denied(
                f"{self._name} is private or does not exist; "
                "check its name, run `docker login`, or give a username and password"
            )
        if reply.status_code == 404:
            raise Missing(f"{self._name} has no {what}; check the image's name and tag")
        if reply.status_code in (408, 429) or reply.is_server_error:
            raise TransientFailure.of(self._name, reply)
        raise ImageError(f"{self._name} answered {reply.status_code} when asked for {what}")


@functools.lru_cache(64)
def _connected(access: RegistryAccess) -> Registry:
    return Registry(access)


def _is_from_storage(reply: httpx.Response) -> bool:
    """Whether a redirect led away from the registry. Only the registry itself may ask for a login."""
    if not reply.history:
        return False
    asked, answered = ((url.scheme, url.netloc) for url in (reply.history[0].url, reply.url))
    return asked != answered or "www-authenticate" not in reply.headers


def read_document(chunks: Iterable[bytes]) -> bytes:
    document = b""
    for chunk in chunks:
        if len(document := document + chunk) > _MAX_DOCUMENT:
            raise ImageError(f"an image's manifest and configuration are limited to {_MAX_DOCUMENT >> 20} MiB each")
    return document
