"""Reads a request's body, and checks its size and its text."""

import json
import math
from typing import Any
from urllib.parse import unquote_to_bytes

from starlette.requests import Request
from starlette.types import Scope

from treesearch.errors import InvalidRequest, TooLarge

MAX_BODY = 64 << 20
MAX_DEPTH = 64


def check_address(scope: Scope) -> None:
    if "\0" in scope["path"] or b"\0" in unquote_to_bytes(scope["query_string"]):
        raise InvalidRequest("the address holds a NUL character")


async def read_json(request: Request) -> bytes:
    return checked_json(await read_body(request))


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
