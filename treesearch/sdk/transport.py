"""HTTP for both clients. Under `Client`, its coroutines never suspend: see operations.py."""

import functools
import json
import os
import socket
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager, nullcontext, suppress
from typing import Any
from urllib.parse import quote, urlsplit
from weakref import ref

import httpx
from anyio import to_thread

from treesearch.decoding import decode
from treesearch.errors import InvalidRequest, TreesearchError, Unreachable
from treesearch.local_files import Destination, atomic_write
from treesearch.locations import DEFAULT_PORT, default_data_dir, saved_login
from treesearch.models.sizes import MAX_BODY, has_more_values, has_too_many_actions, most_values
from treesearch.sdk.connections import KEEP_SECONDS, PooledAsyncClient, PooledClient

_ENVELOPE = 4096
"""Room for what a body holds around its list of items."""


class Transport:
    def __init__(self, url: str | None, api_key: str | None, kind: type[httpx.Client | httpx.AsyncClient]) -> None:
        login_url, login_key = saved_login()
        url = url or os.environ.get("TREESEARCH_URL") or login_url or f"http://127.0.0.1:{DEFAULT_PORT}"
        self.url = url.rstrip("/")
        loopback = is_loopback(self.url)
        api_key = api_key or os.environ.get("TREESEARCH_API_KEY") or (login_key if self.url == login_url else "")
        self.api_key = (api_key or (_saved_key() if loopback else "")).strip()
        self.is_private = loopback or self.url.lower().startswith("https://")
        """Whether what is sent is hidden from the network."""
        self.max_forks: int | None = None
        self._sockets: set[ref[socket.socket]] = set()
        trust_env = not loopback or self.url.startswith("https")  # For proxies, and for SSL_CERT_FILE.
        self.http = kind(
            base_url=self.url,
            headers={"X-API-Key": self.api_key, "Content-Type": "application/json"},
            # An action has a timeout of its own, and the server enforces it.
            timeout=httpx.Timeout(None, connect=10),
            limits=httpx.Limits(max_connections=None, keepalive_expiry=KEEP_SECONDS),
            verify=httpx.create_ssl_context(trust_env=trust_env),  # Once, and not for each connection.
            trust_env=trust_env,
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """So a node can be sent to another process, with the address and the key. Connections stay behind."""
        return _reopen, (self.url, self.api_key, self.blocking)

    @property
    def blocking(self) -> bool:
        return isinstance(self.http, httpx.Client)

    async def call(self, method: str, path: str, body: Any = None, /, **query: Any) -> Any:
        """The reply, parsed. Query values that are None are left out."""
        with self._translating_errors():
            response = await self._send(method, path, body, query, stream=False)
        return response.json() if response.content else None

    async def chunks(self, method: str, path: str, body: Any = None, /, **query: Any) -> AsyncGenerator[bytes]:
        with self._translating_errors():
            response = await self._send(method, path, body, query, stream=True)
            try:
                if self.blocking:
                    for chunk in response.iter_bytes():
                        yield chunk
                else:
                    async for chunk in response.aiter_bytes():
                        yield chunk
            except httpx.TransportError as error:
                causes = "its subject may have been pruned, paused or deleted, or the server stopped"
                raise Unreachable(f"the reply from {self.url} was cut short ({error!r}); {causes}") from error
            finally:
                response.close() if self.blocking else await response.aclose()

    async def read(self, path: str, /, **query: Any) -> bytes:
        return b"".join([chunk async for chunk in self.chunks("GET", path, **query)])

    async def download(self, path: str, to: Destination, /, **query: Any) -> int:
        """Returns the number of bytes written."""
        written = 0
        with atomic_write(to) if isinstance(to, str | os.PathLike) else nullcontext(to) as file:
            async with aclosing(self.chunks("GET", path, **query)) as chunks:
                async for chunk in chunks:
                    file.write(chunk)
                    written += len(chunk)
        return written

    async def lines(self, method: str, path: str, body: Any = None, /, **query: Any) -> AsyncGenerator[Any]:
        """A reply in JSON Lines, parsed as it arrives."""
        partial = b""
        async with aclosing(self.chunks(method, path, body, **query)) as chunks:
            async for chunk in chunks:
                *lines, partial = (partial + chunk).split(b"\n")
                for line in lines:
                    yield json.loads(line)

    async def upload(self, chunks: Iterator[bytes]) -> str:
        """Stream bytes to the server, and return the id that a later request names them by."""
        return str((await self.call("POST", "/v1/uploads", chunks))["id"])

    async def close(self) -> None:
        for each in self._sockets.copy():  # Merely closing one that another thread is reading would not hang up.
            with suppress(OSError):
                if connection := each():
                    connection.shutdown(socket.SHUT_RDWR)
        self.http.close() if isinstance(self.http, httpx.Client) else await self.http.aclose()

    async def _send(self, method: str, path: str, body: Any, query: dict[str, Any], stream: bool) -> httpx.Response:
        if self.http.is_closed:
            raise Unreachable(f"this client of {self.url} has been closed; keep its `with` block open while it is used")
        try:
            params = {name: value for name, value in query.items() if value is not None}
            request = self.http.build_request(method, path, content=self._content(body), params=params)
        except httpx.InvalidURL as error:
            raise InvalidRequest(f"{error}; an address is limited to 65,535 bytes of printable text") from error
        except (TypeError, ValueError) as error:
            raise InvalidRequest(f"this cannot be sent as JSON text: {error}") from error
        if isinstance(self.http, httpx.Client):
            request.extensions["trace"] = self._note_socket
            response = self.http.send(request, stream=stream)
        else:
            response = await self.http.send(request, stream=stream)
        if response.is_success:
            return response
        text = response.read() if self.blocking else await response.aread()
        try:
            failure = TreesearchError.from_json(json.loads(text))
        except (ValueError, KeyError, TypeError):
            failure = Unreachable(f"{self.url} answered {response.status_code}, but not as a treesearch server does")
        raise failure

    def _note_socket(self, event: str, details: dict[str, Any]) -> None:
        if event.endswith(("connect_tcp.complete", "start_tls.complete")):
            self._sockets.add(ref(details["return_value"].get_extra_info("socket"), self._sockets.discard))

    def _content(self, body: Any) -> Any:
        """An iterator of bytes is streamed. Any other body is sent as JSON."""
        if isinstance(body, Iterator):
            return body if self.blocking else _read_in_threads(body)
        return None if body is None else encoded(body)

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except httpx.TransportError as error:
            advice = "start one with `treesearch serve`, or set TREESEARCH_URL"
            raise Unreachable(f"no answer from a server at {self.url} ({error!r}); {advice}") from error


def _reopen(url: str, api_key: str, blocking: bool) -> Transport:
    """A process shares one among all the nodes that it is sent. An async one cannot outlive its event loop."""
    return _shared(url, api_key, os.getpid()) if blocking else Transport(url, api_key, PooledAsyncClient)


@functools.lru_cache(16)
def _shared(url: str, api_key: str, process: int) -> Transport:
    return Transport(url, api_key, PooledClient)


async def _read_in_threads(chunks: Iterator[bytes]) -> AsyncGenerator[bytes]:
    while (chunk := await to_thread.run_sync(next, chunks, None)) is not None:
        yield chunk


def as_json(value: object, **options: Any) -> str:
    """NumPy's numbers and arrays become Python's."""

    def native(other: Any) -> Any:
        if not hasattr(other, "tolist"):
            raise TypeError(f"it holds a value of type {type(other).__name__}")
        return other.tolist()

    return json.dumps(value, default=native, **options)


def encoded(value: object) -> bytes:
    """JSON in UTF-8. A lone surrogate is left as its escape, for the server to refuse."""
    return as_json(value, ensure_ascii=False).encode(errors="backslashreplace")


def fitting(items: list[Any], part: slice) -> Iterator[slice]:
    """That part of some actions or of a batch's items, halved until each piece is within a request's limits."""
    if part.stop - part.start <= 1 or _fits(items[part]):
        yield part
    else:
        yield from fitting(items, slice(part.start, middle := (part.start + part.stop) // 2))
        yield from fitting(items, slice(middle, part.stop))


def _fits(items: list[Any]) -> bool:
    try:
        text = encoded(items)
    except (TypeError, ValueError):
        return True  # Sending it will say why it cannot be sent.
    within = len(text) + _ENVELOPE <= MAX_BODY and not has_more_values(text, most_values(len(text)) - _ENVELOPE)
    return within and not has_too_many_actions(items)


def is_loopback(url: str) -> bool:
    return urlsplit(url).hostname in ("127.0.0.1", "localhost", "::1")


def segment(name: str) -> str:
    """An id or a name, as one part of a path."""
    return quote(name, safe="", errors="replace").replace(".", "%2E")


def _saved_key() -> str:
    try:
        return decode((default_data_dir() / "api-key").read_bytes())
    except OSError:
        return ""
