"""One HTTP request and its reply, which may be streamed for as long as the client stays."""

import asyncio
import json
from collections.abc import Iterable
from contextlib import AbstractAsyncContextManager
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from storage.concurrency import alongside
from treesearch.errors import Unreachable

_SHUTDOWN_GRACE_SECONDS = 3

RawHeaders = list[tuple[bytes, bytes]]

INERT_HEADERS: RawHeaders = [
    (b"content-security-policy", b"sandbox"),
    (b"x-content-type-options", b"nosniff"),
    (b"cache-control", b"no-store"),
]
"""Keeps a browser from running or keeping a guest's content on the server's own origin."""


class Exchange(Request):
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        super().__init__(scope, receive)
        self._send_asgi = send
        self.started = False

    async def start_raw(self, status: int, headers: RawHeaders) -> None:
        self.started = True
        await self._send_asgi({"type": "http.response.start", "status": status, "headers": headers})

    async def start(self, content_type: str, status: int = 200, headers: Iterable[tuple[str, str]] = ()) -> None:
        named = [(name.encode(), value.encode()) for name, value in (("content-type", content_type), *headers)]
        await self.start_raw(status, named + INERT_HEADERS)

    async def write(self, data: bytes, last: bool = False) -> None:
        """Waits while the client is behind."""
        await self._send_asgi({"type": "http.response.body", "body": data, "more_body": not last})

    async def send_json(self, value: Any, status: int = 200) -> None:
        body = b"" if status == 204 else json.dumps(value).encode()
        await self.start("application/json", status, [("content-length", str(len(body)))] if body else [])
        await self.write(body, last=True)

    def keeping_alive(self, seconds: float, ping: bytes) -> AbstractAsyncContextManager[object]:
        """Writes `ping` at that interval, so that a proxy keeps a quiet connection."""

        async def repeat() -> None:
            while True:
                await asyncio.sleep(seconds)
                await self.write(ping)

        return alongside(repeat())


async def raise_on_disconnect(request: Request) -> None:
    """Discards whatever is left of the request."""
    while (await request.receive())["type"] != "http.disconnect":
        pass
    raise ClientDisconnect


async def raise_on_shutdown(request: Request) -> None:
    """A stream may never end, and a stopping server saves its sandboxes only once every request has."""
    await request.app.state.stopping.wait()
    await asyncio.sleep(_SHUTDOWN_GRACE_SECONDS)
    raise Unreachable("the server is stopping")
