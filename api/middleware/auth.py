"""What every request to /v1 passes before any route sees it: the checks on its key and its address."""

import re

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from api.middleware.body import check_address, read_json
from api.middleware.errors import error_response
from api.middleware.keys import Access, Keys
from treesearch.errors import Forbidden, TreesearchError, Unauthorized

_PRUNE = re.compile(r"/v1/(nodes|trees)/[^/]+/prune")
_READ_ONLY = "this key or sign-in is read-only; changes need a key that may write"


class AuthMiddleware:
    """Leaves the caller's `Access` in `request.state.access`."""

    def __init__(self, app: ASGIApp, keys: Keys) -> None:
        self._app, self._keys = app, keys

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not scope["path"].startswith("/v1/"):
            return await self._app(scope, receive, send)
        try:
            access = scope.setdefault("state", {})["access"] = self._keys.identify(_credential(scope))
            dry_run_only = _authorize(access, scope)
            check_address(scope)
            if dry_run_only and not _is_dry_run(await read_json(Request(scope, receive))):
                raise Forbidden(_READ_ONLY)
        except ClientDisconnect:
            return
        except TreesearchError as error:
            refusal = WebSocketClose(1008) if scope["type"] == "websocket" else error_response(error)
            return await refusal(scope, receive, send)
        await self._app(scope, receive, send)


def _credential(scope: Scope) -> str | None:
    """A browser cannot set a WebSocket's headers, so it offers its token as the last subprotocol."""
    return Headers(scope=scope).get("x-api-key") or next(reversed(scope.get("subprotocols", [])), None)


def _authorize(access: Access, scope: Scope) -> bool:
    """Refuses what the caller may not do. Returns whether it may do this only as a dry run."""
    if scope["path"] == "/v1/tokens":
        return False
    if access.kind == "link":
        raise Unauthorized("a link's token only signs a browser in; open the link, or send a key")
    if not access.read_only or scope.get("method") in ("GET", "HEAD"):
        return False
    if not _PRUNE.fullmatch(scope["path"]):
        raise Forbidden(_READ_ONLY)
    return True


def _is_dry_run(body: object) -> bool:
    return isinstance(body, dict) and body.get("dry_run") is True
