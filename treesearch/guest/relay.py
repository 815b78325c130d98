"""An agent's calls to its model, as HTTP on envd's tunnels. The guest chose every byte of them."""

import hashlib
import json
from contextlib import suppress
from dataclasses import dataclass
from http.client import responses
from typing import Annotated, Any, Literal, get_args

import h11
from pydantic import BaseModel, Field

from envd.protocol import Refused
from storage.concurrency import in_thread
from treesearch.guest.rpc import Rpc
from treesearch.models.actions import MAX_MODEL_BODY, ModelPath
from treesearch.models.conversations import storable_json
from treesearch.models.sizes import has_more_values

_MAX_VALUES = 1_000_000
_MAX_FIELDS = 256
_CHUNK = 1 << 18
_PATHS: tuple[ModelPath, ...] = get_args(ModelPath)
_State: Any = Literal["open", "closed", "reset"]
TunnelName = Annotated[str, Field(max_length=64)]


@dataclass(frozen=True)
class Response:
    status: int
    body: str
    content_type: str = "application/json"

    @classmethod
    def of(cls, status: int, value: Any) -> "Response":
        return cls(status, json.dumps(value))


class HeldCall(BaseModel):
    """All that answering a call takes. envd keeps it, so it forks with the node."""

    tunnel: TunnelName
    path: ModelPath
    digest: str
    """Of its body, by which a retry is known."""
    stream: bool
    stream_usage: bool
    unread: dict[str, Response] = {}
    """By digest, the replies to earlier calls that the agent gave up on, and may yet repeat."""


class _NoModelCall(Exception):
    """The relay answers it itself, and the agent runs on."""

    def __init__(self, status: int, reason: str = "", body: Any = None) -> None:
        error = {"type": "error", "error": {"type": "invalid_request_error", "message": reason}}
        self.response = Response.of(status, body or error)


@dataclass(frozen=True)
class AgentRelay:
    _rpc: Rpc

    async def next_call(self) -> tuple[HeldCall, dict[str, Any]] | None:
        """The oldest that the agent still waits on, with its body. None once the agent has exited."""
        while tunnel := await self._rpc.ask(TunnelName | None, "next_call"):  # type: ignore[arg-type]
            try:
                path, text = await self._read(tunnel)
                body = await in_thread(_parsed, text)
            except _NoModelCall as refusal:
                await self.answer(tunnel, refusal.response)
                continue
            if await self.state(tunnel) == "open":
                options, digest = body.get("stream_options"), hashlib.sha256(text).hexdigest()
                usage = isinstance(options, dict) and bool(options.get("include_usage"))
                stream = bool(body.get("stream"))
                return HeldCall(tunnel=tunnel, path=path, digest=digest, stream=stream, stream_usage=usage), body
            await self._rpc.tell("end_call", name=tunnel)
        return None

    async def answer(self, tunnel: str, response: Response) -> bool:
        """False if the agent had given up on the call."""
        body = response.body.encode()
        head = (
            f"HTTP/1.1 {response.status} {responses.get(response.status, '')}\r\n"
            f"Content-Type: {response.content_type}\r\nContent-Length: {len(body)}\r\nConnection: close\r\n\r\n"
        )
        sent = await self.state(tunnel) == "open" and await self._send(tunnel, head.encode() + body)
        await self._rpc.tell("end_call", name=tunnel)
        return sent

    async def state(self, tunnel: str) -> str:
        """`open`, `closed`, or `reset` if the agent closed it without reading the answer."""
        return str(await self._rpc.ask(_State, "call_state", name=tunnel))

    async def _read(self, tunnel: str) -> tuple[ModelPath, bytes]:
        http, body = h11.Connection(h11.SERVER), bytearray()
        if not isinstance(request := await self._next_event(tunnel, http), h11.Request):
            raise _NoModelCall(400, "the call is empty")
        path = _path_of(request)
        if http.they_are_waiting_for_100_continue:
            await self._send(tunnel, b"HTTP/1.1 100 Continue\r\n\r\n")
        while isinstance(event := await self._next_event(tunnel, http), h11.Data):
            if len(body) + len(event.data) > MAX_MODEL_BODY:
                raise _NoModelCall(413, f"a call is limited to {MAX_MODEL_BODY >> 20} MiB; send less history")
            body += event.data
        return path, bytes(body)

    async def _next_event(self, tunnel: str, http: h11.Connection) -> object:
        try:
            while (event := http.next_event()) is h11.NEED_DATA:
                http.receive_data(await self._rpc.ask(bytes, "receive", name=tunnel))
        except (h11.RemoteProtocolError, Refused) as error:
            raise _NoModelCall(400, f"the call is not whole HTTP/1.1: {error}") from None
        return event

    async def _send(self, tunnel: str, data: bytes) -> bool:
        with suppress(Refused):  # The agent has hung up.
            for at in range(0, len(data), _CHUNK):
                await self._rpc.tell("send", name=tunnel, data=data[at : at + _CHUNK])
            return True
        return False


def _path_of(request: h11.Request) -> ModelPath:
    """One of a fixed few. Nothing else of the request's line or headers goes any further."""
    target, headers = request.target.decode().partition("?")[0].rstrip("/"), dict(request.headers)
    if headers.get(b"upgrade", b"").lower() == b"websocket":
        raise _NoModelCall(426, "the relay has no WebSockets; call it over HTTP")
    if request.method == b"GET" and target.endswith("/models"):
        raise _NoModelCall(200, body={"object": "list", "data": []})
    if request.method != b"POST" or not (path := next(filter(target.endswith, _PATHS), None)):
        raise _NoModelCall(404, f"the relay takes only a POST to {', '.join(_PATHS)}")
    if headers.get(b"content-encoding", b"identity") != b"identity":
        raise _NoModelCall(415, "the relay takes no compressed calls")
    return path


def _parsed(text: bytes) -> dict[str, Any]:
    if has_more_values(text, _MAX_VALUES):
        raise _NoModelCall(413, f"a call is limited to {_MAX_VALUES:,} values")
    try:
        body = storable_json(json.loads(text.decode("utf-8-sig", errors="replace")))
    except (ValueError, RecursionError) as error:
        raise _NoModelCall(400, f"the call's body is not JSON that can be kept: {error}") from None
    if not isinstance(body, dict) or len(body) > _MAX_FIELDS:
        raise _NoModelCall(400, f"the call's body must be a JSON object, of at most {_MAX_FIELDS} fields")
    return body
