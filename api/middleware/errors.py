"""Every failure leaves as `{code, type, message}`."""

from collections.abc import Iterable, Mapping
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from treesearch.errors import Busy, InvalidRequest, NotFound, TreesearchError, unexpected


def error_response(error: TreesearchError, headers: Mapping[str, str] | None = None) -> JSONResponse:
    return JSONResponse(error.to_json(), error.code, {"Retry-After": "1"} if isinstance(error, Busy) else headers)


def explain(problems: Iterable[Mapping[str, Any]]) -> InvalidRequest:
    """pydantic's findings as one sentence, which never echoes the input."""
    sentences = []
    for problem in list(problems)[:5]:
        # A union's members appear in the location by their type's name, which means nothing to a caller.
        parts = [str(part)[:100] for part in problem["loc"] if not set(str(part)[:100]) & set("[-<") and part != "body"]
        unknown = problem["type"] == "extra_forbidden"
        message = "unknown field" if unknown else problem["msg"].removeprefix("Value error, ")
        sentences.append(f"{'.'.join(parts)}: {message}" if parts else message)
    return InvalidRequest("; ".join(sentences))


def install(app: FastAPI) -> None:
    # Starlette logs only what reaches the handler of `Exception`.
    for kind in (TreesearchError, RequestValidationError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _reply)


async def _reply(request: Request, error: Exception) -> JSONResponse:
    match error:
        case TreesearchError():
            return error_response(error)
        case RequestValidationError():
            return error_response(explain(error.errors()))
        case HTTPException():
            message = f"{error.detail}: {request.method} {request.url.path}; /docs lists the routes"
            ours = NotFound(message) if error.status_code == NotFound.code else InvalidRequest(message)
            ours.code = error.status_code
            return error_response(ours, error.headers)
        case ClientDisconnect():
            return error_response(InvalidRequest("the request was cut short"))
    return error_response(unexpected(error))
