"""Reads a request's body, and turns it into a model at a cost that follows its size."""

import json
import math
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar
from urllib.parse import unquote_to_bytes

from fastapi.routing import APIRoute
from pydantic_core import from_json
from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Scope

from api.middleware.errors import explain
from storage.concurrency import KeyedLock, in_thread
from treesearch.errors import InvalidRequest, TooLarge
from treesearch.models.sizes import MAX_BODY, MAX_VALUES, has_more_values, most_values

T = TypeVar("T")

MAX_DEPTH = 64
MAX_NAMES = 1_000_000

_SMALL = 1 << 16
_TOO_DEEP = f"JSON may nest at most {MAX_DEPTH} deep"
_NOT_TEXT = "holds a NUL or a lone surrogate; send bytes as base64"
_locks = KeyedLock()


class JsonRoute(APIRoute):
    """Every route that takes a model is one of these. FastAPI would parse any body whole, on the event loop."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        if not (field := self.body_field):
            return handle

        def validated(body: bytes) -> Any:
            value = parse_json(body)
            if len(body) <= _SMALL:
                return value  # FastAPI validates it, after the route's dependencies.
            model, problems = field.validate(value)
            try:
                if problems:
                    raise explain(problems)
            finally:
                problems.clear()  # One may hold a traceback, and so this frame: a cycle that would keep `value`.
            return model

        async def read_and_handle(request: Request) -> Response:
            request._json, request._body = await bounded(validated, await read_body(request)), b"parsed"
            request.scope.pop("body", None)
            # Every body here is JSON, whatever `curl -d` calls it.
            request._headers = MutableHeaders(scope=request.scope)
            request._headers["content-type"] = "application/json"
            return await handle(request)

        return read_and_handle


def check_address(scope: Scope) -> None:
    if "\0" in scope["path"] or b"\0" in unquote_to_bytes(scope["query_string"]):
        raise InvalidRequest("the address holds a NUL character")


async def read_json(request: Request) -> Any:
    """For middleware. The route can still read the body."""
    body = request.scope["body"] = await read_body(request)
    return await bounded(parse_json, body)


async def read_body(request: Request) -> bytes:
    if isinstance(known := request.scope.get("body"), bytes):
        return known
    check_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    async for piece in request.stream():
        body += piece
        check_size(len(body))
    return bytes(body)


def check_size(size: int) -> None:
    if size > MAX_BODY:
        raise TooLarge(f"a request's body is limited to {MAX_BODY >> 20} MiB; split it into several")


async def bounded(parse: Callable[[bytes], T], body: bytes, max_values: int = MAX_VALUES) -> T:
    """Large bodies are counted first, and parsed in a thread, one at a time, so that their costs do not add up."""
    if len(body) <= _SMALL:
        return parse(body)

    def attempt() -> T | InvalidRequest:
        try:
            if has_more_values(_as_utf8(body), most := min(most_values(len(body)), max_values)):
                raise InvalidRequest(
                    f"a body of {len(body):,} bytes may hold {most:,} JSON values, where a string counts as 2 and an "
                    "array or an object as 4; split it into several requests, or send bulky data as one string"
                )
            return parse(body)
        except InvalidRequest as error:
            return InvalidRequest(error.message)  # Its traceback would keep all that was parsed.

    async with _locks["large"]:
        result = await in_thread(attempt)
    if isinstance(result, InvalidRequest):
        raise InvalidRequest(result.message)  # Raised, `result` and this frame would keep each other and the body.
    return result


def parse_json(body: bytes) -> Any:
    """No body at all counts as an empty object."""
    if not body or body.isspace():
        return {}
    try:
        value = from_json(_as_utf8(body))  # `json.loads` takes longer, and a copy of up to four times the size.
    except ValueError as error:
        if "recursion limit" in str(error):
            raise InvalidRequest(_TOO_DEEP) from None
        if "hex escape" in str(error):
            raise InvalidRequest(f"the body {_NOT_TEXT} ({error})") from None
        raise InvalidRequest(f"the body is not JSON: {error}") from None
    _check(value, "body", 0)
    return value


def _as_utf8(body: bytes) -> bytes:
    """Windows writes files in UTF-16, or with a byte order mark."""
    encoding = json.detect_encoding(body)
    try:
        return body if encoding == "utf-8" else body.decode(encoding).encode()
    except UnicodeError as error:
        raise InvalidRequest(f"the body is not JSON: {error}") from None


def _check(value: Any, where: str, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise InvalidRequest(_TOO_DEEP)
    if isinstance(value, float):
        if not math.isfinite(value):
            raise InvalidRequest(f"{where} is {value}, but numbers must be finite")
    elif isinstance(value, str):
        if "\0" in value:
            raise InvalidRequest(f"{where} {_NOT_TEXT}")
    elif isinstance(value, list):
        for item in value:
            _check(item, where, depth + 1)
    elif isinstance(value, dict):
        if len(value) > MAX_NAMES:
            raise InvalidRequest(f"{where} has {len(value):,} names, but an object is limited to {MAX_NAMES:,}")
        for name, item in value.items():
            if "\0" in name:
                raise InvalidRequest(f"a name in {where} {_NOT_TEXT}")
            _check(item, name[:100], depth + 1)
