"""What every request to /v1 passes before any route sees it: the key, the size limit and the checks on its text."""

import json
import math
import secrets
from typing import Any
from urllib.parse import unquote_to_bytes

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from api.errors import error_response
from treesearch.errors import InvalidRequest, TooLarge, TreesearchError, Unauthorized

MAX_BODY = 64 << 20
MAX_DEPTH = 64


class Keys:
    def __init__(self, key: str) -> None:
        self._key = key.encode()

    def require(self, offered: str | None) -> None:
        if not secrets.compare_digest((offered or "").encode("latin-1", "replace"), self._key):
            raise Unauthorized(
                "send the server's key in X-API-Key: TREESEARCH_API_KEY, or `api-key` in its data directory"
            )


class Gate:
    def __init__(self, app: ASGIApp, keys: Keys) -> None:
        self._app, self._keys = app, keys

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or not scope["path"].startswith("/v1/"):
            return await self._app(scope, receive, send)
        try:
            self._keys.require(Headers(scope=scope).get("x-api-key"))
            if "\0" in scope["path"] or b"\0" in unquote_to_bytes(scope["query_string"]):
                raise InvalidRequest("the address holds a NUL character")
            body = None if scope["path"] == "/v1/uploads" else _checked(await _read(scope, receive))
        except TreesearchError as error:
            return await error_response(error)(scope, receive, send)
        if body is None:
            return await self._app(scope, receive, send)
        # Every body here is JSON, whatever `curl -d` calls it.
        MutableHeaders(scope=scope)["content-type"] = "application/json"
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        await self._app(scope, replay, send)


async def _read(scope: Scope, receive: Receive) -> bytes:
    declared, body = int(Headers(scope=scope).get("content-length", 0)), bytearray()
    while max(declared, len(body)) <= MAX_BODY:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise InvalidRequest("the request was cut short")
        body += message.get("body", b"")
        if not message.get("more_body") and len(body) <= MAX_BODY:
            return bytes(body)
    raise TooLarge(f"a request's body is limited to {MAX_BODY >> 20} MiB; split it into several")


def _checked(body: bytes) -> bytes:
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
