"""Signing a browser in."""

from fastapi import APIRouter, Request
from pydantic import BaseModel, Field

from api.middleware.keys import LIFETIMES, Access, TokenKind
from treesearch.models import fields

router = APIRouter(tags=["browser"])


class NewToken(fields.Request):
    kind: TokenKind = Field("link", description="A link's token is good only for getting a session's.")
    read_only: bool = False


class Token(BaseModel):
    token: str
    read_only: bool
    seconds: int = Field(description="How long it lasts.")


@router.post("/v1/tokens")
async def make_token(request: Request, body: NewToken) -> Token:
    """An expiring stand-in for the key. `/#token=TOKEN` signs a browser in."""
    access: Access = request.state.access
    read_only = access.read_only or body.read_only
    return Token(token=access.token(body.kind, read_only), read_only=read_only, seconds=LIFETIMES[body.kind])
