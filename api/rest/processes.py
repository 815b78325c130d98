"""Routes on a sandbox's live processes.

Output and input are separate requests, so neither holds the other up, and a signal never waits behind either.
"""

import asyncio
from base64 import b64encode
from collections.abc import Coroutine
from contextlib import AbstractAsyncContextManager
from typing import Annotated, Any

from fastapi import APIRouter, Path, Request, Response
from pydantic import BaseModel, Field
from starlette.types import Receive, Scope, Send

from api.dependencies import TheService
from api.rest.common import JSON_LINES, Failure, as_line, lines_of
from storage.concurrency import alongside, race
from treesearch.errors import TreesearchError, Unreachable
from treesearch.models.processes import ControlProcess, StartProcess
from treesearch.sandboxes.processes import StreamedProcess

router = APIRouter(tags=["sandboxes"])

_HEADERS = [(b"content-type", JSON_LINES.encode())]
_KEEPALIVE_SECONDS = 30
_SHUTDOWN_GRACE_SECONDS = 3


class ProcessLine(BaseModel):
    """The first has `pid` and `attached`, and the last `exit_code` or `error`. An empty one keeps the line open."""

    pid: int | None = None
    attached: bool | None = Field(None, description="It was running already, under that name.")
    stdout: str | None = Field(None, description="Base64. All of a terminal's output comes here.")
    stderr: str | None = Field(None, description="Base64.")
    exit_code: int | None = Field(None, description="As a shell gives it: 128 + N after signal N.")
    error: Failure | None = None


@router.post("/sandboxes/{id}/processes", responses=lines_of(ProcessLine))
async def start_process(service: TheService, id: str, body: StartProcess) -> Response:
    """Start a process, and stream its output until it exits. If the caller hangs up, it runs on."""
    return _OutputReply(service.processes.open(id, body))


@router.post("/sandboxes/{id}/processes/{pid}", status_code=204)
async def control_process(
    request: Request, service: TheService, id: str, pid: Annotated[int, Path(ge=1, lt=1 << 32)], body: ControlProcess
) -> None:
    """Send a process input, a terminal size or a signal. The reply waits while the process is behind with its input."""
    await _while_connected(request, service.processes.control(id, pid, body))


class _OutputReply(Response):
    """A failure before the first line is an ordinary error reply. A later one is the last line."""

    def __init__(self, opening: AbstractAsyncContextManager[StreamedProcess]) -> None:
        super().__init__()
        self._opening, self._begun = opening, False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        try:
            await _while_connected(Request(scope, receive), self._stream())
        except TreesearchError as error:
            if not self._begun:
                raise
            await self._write(error=Failure.of(error))
        await send({"type": "http.response.body"})

    async def _stream(self) -> None:
        async with self._opening as process, alongside(self._keep_alive()):
            await self._send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
            self._begun = True
            await self._write(pid=process.pid, attached=process.attached)
            async for output in process.output:
                for stream, data in output.chunks:
                    await self._write(**{"stderr" if stream == "stderr" else "stdout": b64encode(data).decode()})
                if output.exit_code is not None:
                    await self._write(exit_code=output.exit_code)

    async def _keep_alive(self) -> None:
        while True:
            await asyncio.sleep(_KEEPALIVE_SECONDS)
            await self._write()

    async def _write(self, **fields: Any) -> None:
        """Waits while the client is behind."""
        await self._send({"type": "http.response.body", "body": as_line(ProcessLine(**fields)), "more_body": True})


async def _while_connected(request: Request, work: Coroutine[Any, Any, None]) -> None:
    """`work` may never end, and a stopping server saves its sandboxes only once every request has."""

    async def hang_up() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass

    async def shutdown() -> None:
        await request.app.state.stopping.wait()
        await asyncio.sleep(_SHUTDOWN_GRACE_SECONDS)
        raise Unreachable("the server is stopping")

    await race(work, race(hang_up(), shutdown()))
