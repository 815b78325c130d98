"""What the page needs beyond the public API. These routes change along with the page, and are no part of that API."""

from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Query, Response, WebSocket, WebSocketDisconnect
from fastapi.responses import JSONResponse

from api.dependencies import TheService
from api.web.terminal import Window, attach
from treesearch.errors import TreesearchError

router = APIRouter(prefix="/v1/browser", include_in_schema=False)

_SUBPROTOCOL = "terminal"


@router.get("/trees/{id}/outline")
async def get_outline(
    service: TheService, id: str, after: Annotated[int | None, Query(ge=0, lt=2**63)] = None
) -> Response:
    return Response(await service.exports.outline(id, after), media_type="application/json")


@router.get("/trees/{id}/matches")
async def get_matches(service: TheService, id: str, text: Annotated[str, Query(max_length=1000)]) -> Response:
    return JSONResponse(await service.exports.matches(id, text))


@router.websocket("/nodes/{id}/terminal")
async def terminal(socket: WebSocket, service: TheService, id: str, window: Annotated[Window, Query()]) -> None:
    """A shell in a fork of the node, which ends with the socket."""
    await socket.accept(_SUBPROTOCOL if _SUBPROTOCOL in socket.scope["subprotocols"] else None)
    with suppress(WebSocketDisconnect, RuntimeError):  # Sending to a socket that has closed raises either.
        try:
            async with service.nodes.fork(id) as guest:
                await attach(socket, guest, window)
        except TreesearchError as error:
            await socket.send_json({"error": error.to_json()})
        await socket.close()
