"""A shell in any guest, over a WebSocket.

Binary frames carry the terminal's bytes both ways. Text frames are JSON: `{"cols", "rows"}` from the client, and
from the server `{"exit_code"}` when the shell ends.
"""

import asyncio
from typing import Annotated

from fastapi import WebSocket
from pydantic import BaseModel, Field, ValidationError

from treesearch.context import Guest
from treesearch.errors import InvalidRequest
from treesearch.guest.replies import Output, Started, checked

_SHELL = ["/bin/sh", "-c", "command -v bash >/dev/null && exec bash -l; exec sh -l"]
_INPUT_PIECE = 1 << 16

Cells = Annotated[int, Field(ge=1, le=1000)]


class Window(BaseModel):
    cols: Cells = 80
    rows: Cells = 24


async def attach(socket: WebSocket, guest: Guest, window: Window) -> None:
    """Until the shell exits or the accepted socket closes. In a guest that lives on, so may the shell."""
    started = await guest.call("start", argv=_SHELL, pty=[window.cols, window.rows], env={"TERM": "xterm-256color"})
    pid = checked(Started, started).pid
    relays = [asyncio.create_task(relay(socket, guest, pid)) for relay in (_show, _type)]
    try:
        done, _ = await asyncio.wait(relays, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()
    finally:
        for relay in relays:
            relay.cancel()
        await asyncio.gather(*relays, return_exceptions=True)


async def _show(socket: WebSocket, guest: Guest, pid: int) -> None:
    output = Output(chunks=[], offset=0, exit_code=None)
    while output.exit_code is None:
        output = checked(Output, await guest.call("output", None, pid=pid, offset=output.offset))
        await socket.send_bytes(b"".join(data for _, data in output.chunks))
    await socket.send_json({"exit_code": output.exit_code})


async def _type(socket: WebSocket, guest: Guest, pid: int) -> None:
    while (message := await socket.receive())["type"] == "websocket.receive":
        if (data := message.get("bytes")) is not None:
            for at in range(0, len(data), _INPUT_PIECE):
                await guest.call("input", pid=pid, data=data[at : at + _INPUT_PIECE])
            continue
        try:
            window = Window.model_validate_json(message["text"])
        except ValidationError:
            raise InvalidRequest('a text frame must be {"cols", "rows"}, each 1 to 1000; send keys as binary') from None
        await guest.call("resize", pid=pid, **dict(window))
