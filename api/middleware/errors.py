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
        parts = [str(part)[:100] for part in problem["loc"] if not set(str(part)) & set("[-<") and part != "body"]
        unknown = problem["type"] == "extra_forbidden"
        message = "unknown field" if unknown else problem["msg"].removeprefix("Value error, ")
        sentences.append(f"{'.'.join(parts)}: {message}" if parts else message)
    return InvalidRequest("; ".join(sentences))


def install(app: FastAPI) -> None:
    @app.exception_handler(TreesearchError)
    async def ours(_: Request, error: TreesearchError) -> JSONResponse:
        return error_response(error)

    @app.exception_handler(RequestValidationError)
    async def malformed(_: Request, error: RequestValidationError) -> JSONResponse:
        return error_response(explain(error.errors()))

    @app.exception_handler(HTTPException)
    async def unrouted(request: Request, error: HTTPException) -> JSONResponse:
        message = f"{error.detail}: {request.method} {request.url.path}; /docs lists the routes"
        ours = NotFound(message) if error.status_code == NotFound.code else InvalidRequest(message)
        ours.code = error.status_code
        return error_response(ours, error.headers)

    @app.exception_handler(ClientDisconnect)
    async def hung_up(_: Request, error: ClientDisconnect) -> JSONResponse:
        return error_response(InvalidRequest("the request was cut short"))

    @app.exception_handler(Exception)
    async def bug(_: Request, error: Exception) -> JSONResponse:
        return error_response(unexpected(error))
