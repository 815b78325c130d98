"""One HTTP request and its reply, which may be streamed for as long as the client stays."""

import json
from collections.abc import Coroutine, Iterable
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from api.middleware.errors import explain
from storage.concurrency import race
from treesearch.errors import TooLarge

MAX_MESSAGE = 64 << 20

RawHeaders = list[tuple[bytes, bytes]]
M = TypeVar("M", bound=BaseModel)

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

    async def message(self, model: type[M]) -> M:
        body = bytearray()
        async for piece in self.stream():
            body += piece
            check_size(len(body))
        return parse(model, body)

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

    async def raise_on_disconnect(self) -> None:
        """Discards whatever is left of the request."""
        while (await self.receive())["type"] != "http.disconnect":
            pass
        raise ClientDisconnect

    async def while_connected(self, work: Coroutine[Any, Any, None]) -> None:
        await race(work, self.raise_on_disconnect())


def parse(model: type[M], text: bytes | bytearray) -> M:
    try:
        return model.model_validate_json(text or b"{}")
    except ValidationError as error:
        raise explain(error.errors()) from None


def check_size(size: int) -> None:
    if size > MAX_MESSAGE:
        raise TooLarge(f"a message is limited to {MAX_MESSAGE >> 20} MiB; split it into several")
