"""The page's terminal: a shell in a fork of a node, which ends with its socket.

Binary frames carry the terminal's bytes both ways. Text frames are JSON: `{"cols", "rows"}` from the client, and from
the server `{"status": "queued"}`, `{"status": "forking"}`, `{"error"}` and, when the shell ends, `{"exit_code"}`.
"""

import asyncio
from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Query, WebSocket, WebSocketDisconnect
from pydantic import BaseModel, Field, ValidationError

from api.dependencies import NodeId, TheService
from storage.concurrency import alongside, race
from treesearch.errors import Incompatible, InvalidRequest, NotFound, TreesearchError
from treesearch.guest.processes import GuestProcess
from treesearch.service import Service

router = APIRouter(prefix="/v1/browser", include_in_schema=False)

_SUBPROTOCOL = "terminal"
_SHELL = ["/bin/sh", "-c", "command -v bash >/dev/null && exec bash -l; exec sh -l"]
_MAX_UNREAD = 16 << 20
_INTERRUPT = b"\x03"


class Window(BaseModel):
    cols: int = Field(80, ge=1, le=1000)
    rows: int = Field(24, ge=1, le=1000)


@router.websocket("/nodes/{id}/terminal")
async def terminal(socket: WebSocket, service: TheService, id: NodeId, window: Annotated[Window, Query()]) -> None:
    await socket.accept(_SUBPROTOCOL if _SUBPROTOCOL in socket.scope["subprotocols"] else None)
    with suppress(WebSocketDisconnect, RuntimeError):  # Sending to a socket that has closed raises either.
        try:
            keyboard = _Keyboard(window)
            await race(keyboard.listen(socket), _run_shell(socket, service, id, keyboard))
        except TreesearchError as error:
            await socket.send_json({"error": error.to_json()})
        await socket.close()


class _Keyboard:
    """It always listens, so that it hears of Ctrl-C and of the socket's end while the shell reads nothing."""

    def __init__(self, window: Window) -> None:
        self.window, self._unsent = window, bytearray()
        self._typed, self._interrupted, self._resized = asyncio.Event(), asyncio.Event(), asyncio.Event()

    async def listen(self, socket: WebSocket) -> None:
        while (message := await socket.receive())["type"] == "websocket.receive":
            if (data := message.get("bytes")) is None:
                self._resize(message["text"][:1000])
                continue
            if data == _INTERRUPT:  # As at any terminal, it drops what has not been read.
                self._unsent.clear()
                self._interrupted.set()
            if len(self._unsent) + len(data) > _MAX_UNREAD:
                raise InvalidRequest(f"the shell has left over {_MAX_UNREAD >> 20} MiB of its input unread")
            self._unsent += data
            self._typed.set()

    async def feed(self, shell: GuestProcess) -> None:
        with suppress(NotFound):  # The shell has exited, and its last output is still to come.
            async with alongside(self._follow_size(shell)):
                while True:
                    await race(self._interrupted.wait(), self._send(shell))
                    self._interrupted.clear()
                    with suppress(Incompatible):
                        await shell.discard_input()
        await asyncio.Future()

    async def _send(self, shell: GuestProcess) -> None:
        while await self._typed.wait():
            if self._interrupted.is_set():
                return  # Ctrl-C is sent after the discard, which would otherwise drop it too.
            data, self._unsent = bytes(self._unsent), bytearray()
            self._typed.clear()
            with suppress(InvalidRequest):  # The shell has closed its terminal.
                await shell.send(data)

    async def _follow_size(self, shell: GuestProcess) -> None:
        with suppress(NotFound):
            while await self._resized.wait():
                self._resized.clear()
                await shell.resize(self.window.cols, self.window.rows)

    def _resize(self, text: str) -> None:
        try:
            self.window = Window.model_validate_json(text)
        except ValidationError:
            raise InvalidRequest('a text frame must be {"cols", "rows"}, each 1 to 1000; send keys as binary') from None
        self._resized.set()


async def _run_shell(socket: WebSocket, service: Service, node: str, keyboard: _Keyboard) -> None:
    if service.nodes.must_wait(node):
        await socket.send_json({"status": "queued"})
    async with service.nodes.slots(node):
        await socket.send_json({"status": "forking"})
        async with service.nodes.fork(node, has_slot=True) as guest:
            size = keyboard.window.cols, keyboard.window.rows
            shell = await guest.processes.start(_SHELL, pty=size, env={"TERM": "xterm-256color"})
            await race(_relay_output(socket, shell), keyboard.feed(shell))


async def _relay_output(socket: WebSocket, shell: GuestProcess) -> None:
    async with shell.follow() as outputs:
        async for output in outputs:
            await socket.send_bytes(output.data)
    await socket.send_json({"exit_code": output.exit_code})
