"""What E2B's routes share."""

from collections.abc import Callable, Coroutine, Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Annotated, Any, Literal, TypeVar

from fastapi import APIRouter, Depends, Query, Request, Response
from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic.alias_generators import to_camel

from api.middleware.body import JsonRoute, bounded
from api.middleware.errors import explain
from treesearch.errors import InvalidRequest
from treesearch.models.fields import FailFast

T = TypeVar("T")
M = TypeVar("M", bound=BaseModel)
Json = dict[str, Any]

MAX_MESSAGE_VALUES = 1_000_000


class Body(FailFast):
    """Unknown fields are ignored, since E2B's clients gain new ones with every release."""

    model_config = ConfigDict(alias_generator=to_camel, validate_by_name=True)


def parse(model: type[M], data: bytes | Json) -> M:
    try:
        return model.model_validate(data) if isinstance(data, dict) else model.model_validate_json(data or b"{}")
    except ValidationError as error:
        raise explain(error.errors(include_input=False)) from None


async def parse_message(model: type[M], data: bytes) -> M:
    """One of the data plane's."""
    return await bounded(partial(parse, model), data, MAX_MESSAGE_VALUES)


class _AuthenticatedRoute(JsonRoute):
    """These routes lie outside /v1, so they ask for the key themselves."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def authenticated(request: Request) -> Response:
            offered = request.headers.get("x-api-key") or request.headers.get("x-admin-token")
            access = request.state.access = request.app.state.keys.require(offered)
            with request.app.state.service.projects.requests.under(access.key_id):
                return await handle(request)

        return authenticated


def control_router() -> APIRouter:
    return APIRouter(route_class=_AuthenticatedRoute, include_in_schema=False)


@dataclass
class Paging:
    """Newest first by default. A token names a position in that order, so deleting as one goes skips nothing."""

    response: Response
    limit: Annotated[int, Query(ge=1)] = 100
    order: Literal["asc", "desc"] = "desc"
    token: Annotated[float | None, Query(alias="nextToken")] = None

    def page(self, items: Iterable[T], created: Callable[[T], float]) -> list[T]:
        sign = 1 if self.order == "asc" else -1
        rest = [item for item in items if self.token is None or sign * created(item) > sign * self.token]
        rest.sort(key=created, reverse=sign < 0)
        if len(rest) > self.limit:
            self.response.headers["X-Next-Token"] = repr(created(rest[self.limit - 1]))
        return rest[: self.limit]


Paged = Annotated[Paging, Depends()]


def untagged(name: str) -> str:
    """To E2B, a name without a tag has the tag `default`."""
    return name.removesuffix(":default")


def unsupported(what: str) -> InvalidRequest:
    return InvalidRequest(f"treesearch does not support {what}")


def iso_time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat()
