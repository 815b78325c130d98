"""What every request to /v1 passes before any route sees it: the key, the size limit and the checks on its text."""

import json
import math
import re
from typing import Any
from urllib.parse import unquote_to_bytes

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from api.middleware.errors import error_response
from api.middleware.keys import Access, Keys
from treesearch.errors import Forbidden, InvalidRequest, TooLarge, TreesearchError, Unauthorized

MAX_BODY = 64 << 20
MAX_DEPTH = 64

_PRUNE = re.compile(r"/v1/(nodes|trees)/[^/]+/prune")
_READ_ONLY = "this key or sign-in is read-only; changes need the server's own key"


class AuthMiddleware:
    """Leaves the caller's `Access` in `request.state.access`."""

    def __init__(self, app: ASGIApp, keys: Keys) -> None:
        self._app, self._keys = app, keys

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or not scope["path"].startswith("/v1/"):
            return await self._app(scope, receive, send)
        try:
            access = scope.setdefault("state", {})["access"] = self._keys.identify(_credential(scope))
            dry_run_only = _authorize(access, scope)
            if "\0" in scope["path"] or b"\0" in unquote_to_bytes(scope["query_string"]):
                raise InvalidRequest("the address holds a NUL character")
            streamed = scope["type"] == "websocket" or _has_raw_body(scope)
            body = None if streamed else checked_json(await read_body(Request(scope, receive)))
            if dry_run_only and not _is_dry_run(body):
                raise Forbidden(_READ_ONLY)
        except ClientDisconnect:
            return
        except TreesearchError as error:
            refusal = WebSocketClose(1008) if scope["type"] == "websocket" else error_response(error)
            return await refusal(scope, receive, send)
        if body is None:
            return await self._app(scope, receive, send)
        # Every body here is JSON, whatever `curl -d` calls it.
        MutableHeaders(scope=scope)["content-type"] = "application/json"
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        await self._app(scope, replay, send)


def _credential(scope: Scope) -> str | None:
    """A browser cannot set a WebSocket's headers, so it offers its token as the last subprotocol."""
    return Headers(scope=scope).get("x-api-key") or next(reversed(scope.get("subprotocols", [])), None)


def _authorize(access: Access, scope: Scope) -> bool:
    """Refuses what the caller may not do. Returns whether it may do this only as a dry run."""
    if scope["path"] == "/v1/tokens":
        return False
    if access.kind == "link":
        raise Unauthorized("a link's token only signs a browser in; open the link, or send the server's key")
    if not access.read_only or scope.get("method") in ("GET", "HEAD"):
        return False
    if not _PRUNE.fullmatch(scope["path"]):
        raise Forbidden(_READ_ONLY)
    return True


def _has_raw_body(scope: Scope) -> bool:
    path: str = scope["path"]
    return path == "/v1/uploads" or (path.endswith("/files") and scope["method"] == "PUT")


def _is_dry_run(body: bytes | None) -> bool:
    request = json.loads(body or b"{}")
    return isinstance(request, dict) and request.get("dry_run") is True


async def read_body(request: Request) -> bytes:
    check_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    async for piece in request.stream():
        body += piece
        check_size(len(body))
    return bytes(body)


def check_size(size: int) -> None:
    if size > MAX_BODY:
        raise TooLarge(f"a request's body is limited to {MAX_BODY >> 20} MiB; split it into several")


def checked_json(body: bytes) -> bytes:
    """No body at all counts as an empty object."""
    if not body.strip():
        return b"{}"
    try:
        _check(json.loads(body), "body", 0)
    except RecursionError:
        raise InvalidRequest(f"JSON may nest at most {MAX_DEPTH} deep") from None
    except ValueError as error:
        raise InvalidRequest(f"the body is not JSON: {error}") from None
    return body


def _check(value: Any, where: str, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise RecursionError
    if isinstance(value, dict):
        for name, item in value.items():
            _check(name, f"a name in {where}", depth)
            _check(item, name[:100], depth + 1)
    elif isinstance(value, list):
        for item in value:
            _check(item, where, depth + 1)
    elif isinstance(value, float) and not math.isfinite(value):
        raise InvalidRequest(f"{where} is {value}, but numbers must be finite")
    elif isinstance(value, str) and ("\0" in value or not _encodes(value)):
        raise InvalidRequest(f"{where} holds a NUL or a lone surrogate; send bytes as base64")


def _encodes(text: str) -> bool:
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False
