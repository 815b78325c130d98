"""Signing a browser in."""

from fastapi import APIRouter, Request
from pydantic import BaseModel, Field

from api.dependencies import Caller, TheService
from api.middleware.body import JsonRoute
from api.middleware.keys import LIFETIMES, Access, TokenKind
from treesearch.models import fields

router = APIRouter(route_class=JsonRoute, tags=["browser"])


class NewToken(fields.Request):
    kind: TokenKind = Field("link", description="A link's token is good only for getting a session's.")
    read_only: bool = False
    tree: fields.Name | None = Field(None, description="Open only the tree of this id or name.")
    run: fields.Name | None = Field(None, description="Open only the trees whose metadata has this as `run`.")


class Token(BaseModel):
    token: str
    read_only: bool
    seconds: int = Field(description="How long it lasts.")
    project: str
    server_wide: bool = Field(description="Whether it also opens what belongs to no project, such as the hosts.")
    limited: bool = Field(description="Whether it opens only one tree or one run.")


@router.post("/v1/tokens")
async def make_token(request: Request, service: TheService, caller: Caller, body: NewToken) -> Token:
    """An expiring stand-in for the key. `/#token=TOKEN` signs a browser in."""
    tree = body.tree and await service.projects.resolve_tree(caller.scope, body.tree)
    token = caller.token(body.kind, body.read_only, tree, body.run)
    access: Access = request.app.state.keys.identify(token)
    return Token(
        token=token,
        read_only=access.read_only,
        seconds=LIFETIMES[body.kind],
        project=access.scope.project,
        server_wide=access.server_wide,
        limited=access.scope.limited,
    )
