"""A shell in any guest, over a WebSocket.

Binary frames carry the terminal's bytes both ways. Text frames are JSON: `{"cols", "rows"}` from the client, and
from the server `{"exit_code"}` when the shell ends.
"""

from typing import Annotated

from fastapi import WebSocket
from pydantic import BaseModel, Field, ValidationError

from storage.concurrency import race
from treesearch.errors import InvalidRequest
from treesearch.guest.client import GuestClient
from treesearch.guest.processes import GuestProcess

_SHELL = ["/bin/sh", "-c", "command -v bash >/dev/null && exec bash -l; exec sh -l"]

_Extent = Annotated[int, Field(ge=1, le=1000)]


class Window(BaseModel):
    cols: _Extent = 80
    rows: _Extent = 24


async def attach(socket: WebSocket, guest: GuestClient, window: Window) -> None:
    """Until the shell exits or the accepted socket closes."""
    shell = await guest.processes.start(_SHELL, pty=(window.cols, window.rows), env={"TERM": "xterm-256color"})
    await race(_relay_output(socket, shell), _relay_input(socket, shell))


async def _relay_output(socket: WebSocket, shell: GuestProcess) -> None:
    async with shell.follow() as outputs:
        async for output in outputs:
            await socket.send_bytes(output.data)
    await socket.send_json({"exit_code": output.exit_code})


async def _relay_input(socket: WebSocket, shell: GuestProcess) -> None:
    while (message := await socket.receive())["type"] == "websocket.receive":
        if (data := message.get("bytes")) is not None:
            await shell.send(data)
            continue
        try:
            window = Window.model_validate_json(message["text"])
        except ValidationError:
            raise InvalidRequest('a text frame must be {"cols", "rows"}, each 1 to 1000; send keys as binary') from None
        await shell.resize(window.cols, window.rows)
