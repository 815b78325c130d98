"""The Connect protocol, in the JSON form that E2B's clients use."""

import asyncio
import json
import struct
import time
from base64 import b64decode
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel

from api.e2b.common import Json, M, parse_message
from api.e2b.dataplane.session import SandboxSession, open_session
from api.exchange import Exchange, raise_on_disconnect
from api.middleware.body import check_size, read_body
from storage.concurrency import race
from treesearch.errors import InvalidRequest, TreesearchError
from treesearch.guest.client import GuestClient, GuestIdentity
from treesearch.service import Service

_STREAM = "application/connect+json"
_FRAME = struct.Struct(">BI")
_END_OF_STREAM = 2
_CODES = {
    400: "invalid_argument",
    401: "unauthenticated",
    403: "permission_denied",
    404: "not_found",
    409: "already_exists",
    413: "invalid_argument",
    429: "resource_exhausted",
    502: "unavailable",
    503: "unavailable",
    504: "deadline_exceeded",
}


class DeadlineExceeded(TreesearchError):
    code, type = 504, "expired"


class RpcCall:
    session: SandboxSession

    def __init__(self, exchange: Exchange) -> None:
        self.exchange = exchange
        self.streaming = exchange.headers.get("content-type", "").startswith(_STREAM)
        self.timeout = (_integer_header(exchange, "connect-timeout-ms") or 0) / 1000 or None
        self.deadline = self.timeout and time.monotonic() + self.timeout
        self._ping_interval = _integer_header(exchange, "keepalive-ping-interval") or 90

    @property
    def guest(self) -> GuestClient:
        return self.session.guest

    async def user(self) -> GuestIdentity:
        """The user's name comes as HTTP's basic credentials."""
        scheme, _, encoded = self.exchange.headers.get("authorization", "").partition(" ")
        try:
            name = b64decode(encoded).decode().partition(":")[0] if scheme.lower() == "basic" else None
        except ValueError:
            raise InvalidRequest("the Authorization header does not hold a user's name") from None
        return await self.session.user(name)

    async def frames(self) -> AsyncIterator[bytes]:
        unread = bytearray()
        async for piece in self.exchange.stream():
            unread += piece
            while len(unread) >= _FRAME.size:
                flags, size = _FRAME.unpack_from(unread)
                check_size(size)
                if flags:
                    raise InvalidRequest("compressed messages are not supported")
                if len(unread) < (end := _FRAME.size + size):
                    break
                yield bytes(unread[_FRAME.size : end])
                del unread[:end]
                await asyncio.sleep(0)  # One piece may hold 50,000 messages.
        if unread:
            raise InvalidRequest("the request ends in the middle of a message")

    async def message(self, model: type[M]) -> M:
        if not self.streaming:
            return await parse_message(model, await read_body(self.exchange))
        async for frame in self.frames():
            return await parse_message(model, frame)
        raise InvalidRequest("the request holds no message")

    async def emit(self, message: Json, flags: int = 0) -> None:
        if not self.exchange.started:
            await self.exchange.start(_STREAM)
        await self.exchange.write(_frame(message, flags), last=bool(flags))

    def keeping_alive(self, message: Json) -> AbstractAsyncContextManager[object]:
        """For after the first `emit`."""
        return self.exchange.keeping_alive(self._ping_interval, _frame(message, 0))


Handler = Callable[[RpcCall, Any], Awaitable[Json | None]]


@dataclass(frozen=True)
class RpcMethod:
    handler: Handler
    model: type[BaseModel] | None
    """None if the handler reads a stream of messages itself."""
    streaming: bool


@dataclass
class RpcService:
    name: str
    methods: dict[str, RpcMethod] = field(default_factory=dict)
    """By their paths."""

    def method(self, name: str, streaming: bool = False) -> Callable[[Handler], Handler]:
        """As in FastAPI, the annotation of the handler's `request` says how the message is parsed."""

        def register(handler: Handler) -> Handler:
            self.methods[f"/{self.name}/{name}"] = RpcMethod(handler, handler.__annotations__["request"], streaming)
            return handler

        return register


async def serve(exchange: Exchange, method: RpcMethod, service: Service, sandbox: str) -> None:
    model, streaming = method.model, method.streaming
    call, reply = RpcCall(exchange), {}
    if call.streaming != streaming or "json" not in exchange.headers.get("content-type", ""):
        raise InvalidRequest(f"this method's Content-Type is {_STREAM if streaming else 'application/json'}")

    async def run(message: Any) -> None:
        try:
            async with asyncio.timeout(call.timeout), open_session(service, sandbox) as call.session:
                reply.update(await method.handler(call, message) or {})
        except TimeoutError:
            raise DeadlineExceeded(f"the call's {call.timeout:g} s have passed") from None

    try:
        await (race(run(await call.message(model)), raise_on_disconnect(exchange)) if model else run(None))
    except TreesearchError as error:
        failure = {"code": _CODES.get(error.code, "internal"), "message": error.message}
        await (call.emit({"error": failure}, _END_OF_STREAM) if streaming else exchange.send_json(failure, error.code))
    else:
        await (call.emit({}, _END_OF_STREAM) if streaming else exchange.send_json(reply))


def _frame(message: Json, flags: int) -> bytes:
    body = json.dumps(message).encode()
    return _FRAME.pack(flags, len(body)) + body


def _integer_header(exchange: Exchange, header: str) -> int | None:
    text = exchange.headers.get(header)
    if text is not None and not (text.isascii() and text.isdecimal() and len(text) <= 15):
        raise InvalidRequest(f"{header} must be a whole number")
    return int(text) if text else None
