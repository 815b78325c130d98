"""Reads a request's body, and turns it into a model at a cost that follows its size."""

from collections.abc import Callable, Coroutine
from typing import Any, TypeVar
from urllib.parse import unquote_to_bytes

from fastapi.routing import APIRoute
from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Scope

from api.middleware.errors import explain
from api.middleware.json_parser import PIECE, as_utf8, parse_json
from storage.concurrency import KeyedLock, in_thread
from treesearch.errors import InvalidRequest, TooLarge
from treesearch.models.sizes import MAX_BODY, MAX_VALUES, has_more_values, most_values

T = TypeVar("T")

_locks = KeyedLock()


class JsonRoute(APIRoute):
    """Every route that takes a model is one of these. FastAPI would parse any body whole, on the event loop."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        if not (field := self.body_field):
            return handle

        def validated(body: bytes) -> Any:
            model, problems = field.validate(parse_json(body))
            try:
                if problems:
                    raise explain(problems)
            finally:
                problems.clear()  # One may hold a traceback, and so this frame: a cycle that would keep the body.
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
    """Large bodies are counted first, and parsed in a thread.

    Those of about one size go one at a time, so that their costs do not add up. None waits for a much larger one.
    """
    if len(body) <= PIECE:
        return parse(body)

    def attempt() -> T | InvalidRequest:
        try:
            if has_more_values(as_utf8(body), most := min(most_values(len(body)), max_values)):
                raise InvalidRequest(
                    f"a body of {len(body):,} bytes may hold {most:,} JSON values, where a string counts as 2 and an "
                    "array or an object as 4; split it into several requests, or send bulky data as one string"
                )
            return parse(body)
        except InvalidRequest as error:
            return InvalidRequest(error.message)  # Its traceback would keep all that was parsed.

    async with _locks[len(body).bit_length() // 3]:
        result = await in_thread(attempt)
    if isinstance(result, InvalidRequest):
        raise InvalidRequest(result.message)  # Raised, `result` and this frame would keep each other and the body.
    return result
