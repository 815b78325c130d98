"""What the control routes share."""

from collections.abc import Awaitable, Callable, Coroutine
from datetime import UTC, datetime
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel, ConfigDict
from pydantic.alias_generators import to_camel

from api.gate import _checked, _read

Json = dict[str, Any]


class Body(BaseModel):
    """Unknown fields are ignored, since E2B's clients gain new ones with every release."""

    model_config = ConfigDict(alias_generator=to_camel, validate_by_name=True)


class _Gated(APIRoute):
    """These routes lie outside /v1, so they ask for the key and check the body themselves."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle: Callable[[Request], Awaitable[Response]] = super().get_route_handler()

        async def gated(request: Request) -> Response:
            request.app.state.keys.require(request.headers.get("x-api-key"))
            request._body = _checked(await _read(request.scope, request.receive))
            return await handle(request)

        return gated


def control_router() -> APIRouter:
    return APIRouter(route_class=_Gated, include_in_schema=False)


def moment(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat()
