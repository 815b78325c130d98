"""What the page needs beyond the public API. These routes change along with the page, and are no part of that API."""

import asyncio
from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Query, Response, WebSocket, WebSocketDisconnect
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field, ValidationError

from api.dependencies import NodeId, TheService, TreeId
from storage.concurrency import race
from treesearch.errors import InvalidRequest, TreesearchError
from treesearch.guest.processes import GuestProcess

router = APIRouter(prefix="/v1/browser", include_in_schema=False)

_SUBPROTOCOL = "terminal"
_SHELL = ["/bin/sh", "-c", "command -v bash >/dev/null && exec bash -l; exec sh -l"]
_INPUT_SECONDS = 60
"""While input waits for the shell, nothing sees the socket close, so without a limit the fork could run for ever."""


class Window(BaseModel):
    cols: int = Field(80, ge=1, le=1000)
    rows: int = Field(24, ge=1, le=1000)


@router.get("/trees/{id}/outline")
async def get_outline(
    service: TheService, id: TreeId, after: Annotated[int | None, Query(ge=0, lt=2**63)] = None
) -> Response:
    return Response(await service.exports.outline(id, after), media_type="application/json")


@router.get("/trees/{id}/matches")
async def get_matches(service: TheService, id: TreeId, text: Annotated[str, Query(max_length=1000)]) -> Response:
    return JSONResponse(await service.exports.matches(id, text))


@router.websocket("/nodes/{id}/terminal")
async def terminal(socket: WebSocket, service: TheService, id: NodeId, window: Annotated[Window, Query()]) -> None:
    """A shell in a fork of the node, which ends with the socket.

    Binary frames carry the terminal's bytes both ways. Text frames are JSON: `{"cols", "rows"}` from the client, and
    from the server `{"exit_code"}` when the shell ends.
    """
    await socket.accept(_SUBPROTOCOL if _SUBPROTOCOL in socket.scope["subprotocols"] else None)
    with suppress(WebSocketDisconnect, RuntimeError):  # Sending to a socket that has closed raises either.
        try:
            async with service.nodes.fork(id) as guest:
                size = window.cols, window.rows
                shell = await guest.processes.start(_SHELL, pty=size, env={"TERM": "xterm-256color"})
                await race(_relay_output(socket, shell), _relay_input(socket, shell))
        except TreesearchError as error:
            await socket.send_json({"error": error.to_json()})
        await socket.close()


async def _relay_output(socket: WebSocket, shell: GuestProcess) -> None:
    async with shell.follow() as outputs:
        async for output in outputs:
            await socket.send_bytes(output.data)
    await socket.send_json({"exit_code": output.exit_code})


async def _relay_input(socket: WebSocket, shell: GuestProcess) -> None:
    while (message := await socket.receive())["type"] == "websocket.receive":
        try:
            if (data := message.get("bytes")) is not None:
                await asyncio.wait_for(shell.send(data), _INPUT_SECONDS)
            else:
                window = Window.model_validate_json(message["text"][:1000])
                await shell.resize(window.cols, window.rows)
        except TimeoutError:
            raise InvalidRequest(f"the shell did not read its input within {_INPUT_SECONDS} s") from None
        except ValidationError:
            raise InvalidRequest('a text frame must be {"cols", "rows"}, each 1 to 1000; send keys as binary') from None
