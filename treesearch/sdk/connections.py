"""httpx's clients, with a pool of connections in which a request costs the same however many are under way.

httpx's own looks at every connection for each request, and gives an idle one to all the requests that wait, so that all
but one must try again. Here each connection is one of httpx's transports, which sees to errors, proxies and TLS.
"""

import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from functools import partial
from threading import RLock
from typing import Any, Generic, TypeVar

import httpx

T = TypeVar("T")

KEEP_SECONDS = 30
_MAX_IDLE = 64


class _ConnectionPool(Generic[T]):
    def __init__(self, new: Callable[[], T]) -> None:
        self._new = new
        self._lock = RLock()  # The garbage collector may close an abandoned reply while this thread holds it.
        self._open: set[T] = set()
        self._idle: deque[tuple[T, float]] = deque()
        """With when each expires, soonest first."""

    def _take(self) -> T:
        with self._lock:
            self._open.add(connection := self._idle.pop()[0] if self._idle else self._new())
        return connection

    def _put_back(self, connection: T) -> list[T]:
        """Returns those to close."""
        with self._lock:
            self._idle.append((connection, (now := time.monotonic()) + KEEP_SECONDS))
            surplus = []
            while len(self._idle) > _MAX_IDLE or self._idle[0][1] < now:
                surplus.append(self._idle.popleft()[0])
            self._open.difference_update(surplus)
        return surplus


class _Connections(_ConnectionPool[httpx.BaseTransport], httpx.BaseTransport):
    def handle_request(self, request: httpx.Request) -> httpx.Response:
        connection = self._take()
        try:
            response = connection.handle_request(request)
        except BaseException:
            self._release(connection)
            raise
        response.stream = _ReplyStream(response.stream, partial(self._release, connection))
        return response

    def close(self) -> None:
        for connection in self._open.copy():
            connection.close()

    def _release(self, connection: httpx.BaseTransport) -> None:
        for surplus in self._put_back(connection):
            surplus.close()


class _AsyncConnections(_ConnectionPool[httpx.AsyncBaseTransport], httpx.AsyncBaseTransport):
    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        connection = self._take()
        try:
            response = await connection.handle_async_request(request)
        except BaseException:
            await self._release(connection)
            raise
        response.stream = _AsyncReplyStream(response.stream, partial(self._release, connection))
        return response

    async def aclose(self) -> None:
        for connection in self._open.copy():
            await connection.aclose()

    async def _release(self, connection: httpx.AsyncBaseTransport) -> None:
        for surplus in self._put_back(connection):
            await surplus.aclose()


class _ReplyStream(httpx.SyncByteStream):
    def __init__(self, stream: Any, release: Callable[[], None]) -> None:
        self._stream, self._release = stream, release

    def __iter__(self) -> Iterator[bytes]:
        yield from self._stream

    def close(self) -> None:
        try:
            self._stream.close()
        finally:
            self._release()


class _AsyncReplyStream(httpx.AsyncByteStream):
    def __init__(self, stream: Any, release: Callable[[], Awaitable[None]]) -> None:
        self._stream, self._release = stream, release

    def __aiter__(self) -> AsyncIterator[bytes]:
        chunks: AsyncIterator[bytes] = aiter(self._stream)
        return chunks

    async def aclose(self) -> None:
        try:
            await self._stream.aclose()
        finally:
            await self._release()


# The public way in, `transport=`, would turn the environment's proxies off.


class PooledClient(httpx.Client):
    def _init_transport(self, *arguments: Any, **options: Any) -> httpx.BaseTransport:
        return _Connections(partial(super()._init_transport, *arguments, **options))

    def _init_proxy_transport(self, *arguments: Any, **options: Any) -> httpx.BaseTransport:
        return _Connections(partial(super()._init_proxy_transport, *arguments, **options))


class PooledAsyncClient(httpx.AsyncClient):
    def _init_transport(self, *arguments: Any, **options: Any) -> httpx.AsyncBaseTransport:
        return _AsyncConnections(partial(super()._init_transport, *arguments, **options))

    def _init_proxy_transport(self, *arguments: Any, **options: Any) -> httpx.AsyncBaseTransport:
        return _AsyncConnections(partial(super()._init_proxy_transport, *arguments, **options))
