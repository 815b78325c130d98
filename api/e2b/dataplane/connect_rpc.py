"""The Connect protocol, in the JSON form that E2B's clients use."""

import asyncio
import json
import struct
import time
from base64 import b64decode
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any

from api.e2b.dataplane.exchange import Exchange, Json, M, alongside, parse, require_small
from api.e2b.dataplane.session import GuestUser, SandboxSession, open_session
from treesearch.errors import InvalidRequest, TreesearchError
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


class Expired(TreesearchError):
    code, type = 504, "expired"


class RpcCall:
    session: SandboxSession

    def __init__(self, exchange: Exchange) -> None:
        self.exchange = exchange
        self.streaming = exchange.headers.get("content-type", "").startswith(_STREAM)
        self.timeout = (_number(exchange, "connect-timeout-ms") or 0) / 1000 or None
        self.deadline = self.timeout and time.monotonic() + self.timeout
        self._quiet = _number(exchange, "keepalive-ping-interval") or 90

    async def user(self) -> GuestUser:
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
                require_small(size)
                if flags:
                    raise InvalidRequest("compressed messages are not supported")
                if len(unread) < (end := _FRAME.size + size):
                    break
                yield bytes(unread[_FRAME.size : end])
                del unread[:end]
        if unread:
            raise InvalidRequest("the request ends in the middle of a message")

    async def message(self, shape: type[M]) -> M:
        if not self.streaming:
            return await self.exchange.message(shape)
        async for frame in self.frames():
            return parse(shape, frame)
        raise InvalidRequest("the request holds no message")

    async def emit(self, message: Json, flags: int = 0) -> None:
        if not self.exchange.begun:
            await self.exchange.begin_own(_STREAM)
        body = json.dumps(message).encode()
        await self.exchange.write(_FRAME.pack(flags, len(body)) + body, last=bool(flags))

    def keeping_alive(self, message: Json) -> AbstractAsyncContextManager[object]:
        async def ping() -> None:
            while True:
                await asyncio.sleep(self._quiet)
                await self.emit(message)

        return alongside(ping())


Method = Callable[[RpcCall, Any], Awaitable[Json | None]]
METHODS: dict[str, tuple[Method, Any, bool]] = {}


def method(path: str, shape: Any = None, streaming: bool = False) -> Callable[[Method], Method]:
    """Register a function of the call and its message. One with no `shape` reads its messages itself."""

    def register(function: Method) -> Method:
        METHODS[path] = function, shape, streaming
        return function

    return register


async def serve(exchange: Exchange, service: Service, sandbox: str) -> None:
    function, shape, streaming = METHODS[exchange.scope["path"]]
    call, reply = RpcCall(exchange), {}
    if call.streaming != streaming or "json" not in exchange.headers.get("content-type", ""):
        raise InvalidRequest(f"this method's Content-Type is {_STREAM if streaming else 'application/json'}")

    async def perform(message: Any) -> None:
        try:
            async with asyncio.timeout(call.timeout), open_session(service, sandbox) as call.session:
                reply.update(await function(call, message) or {})
        except TimeoutError:
            raise Expired(f"the call's {call.timeout:g} s have passed") from None

    try:
        await (exchange.while_connected(perform(await call.message(shape))) if shape else perform(None))
    except TreesearchError as error:
        failure = {"code": _CODES.get(error.code, "internal"), "message": error.message}
        await (call.emit({"error": failure}, _END_OF_STREAM) if streaming else exchange.answer(failure, error.code))
    else:
        await (call.emit({}, _END_OF_STREAM) if streaming else exchange.answer(reply))


def _number(exchange: Exchange, header: str) -> int | None:
    text = exchange.headers.get(header)
    if text is not None and not (text.isascii() and text.isdecimal() and len(text) <= 15):
        raise InvalidRequest(f"{header} must be a whole number")
    return int(text) if text else None
