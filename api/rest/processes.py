"""Routes on a sandbox's live processes.

Output and input are separate requests, so neither holds the other up, and a signal never waits behind either.
"""

from base64 import b64encode
from typing import Annotated

from fastapi import APIRouter, Path, Request, Response
from pydantic import BaseModel, Field
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from api.dependencies import SandboxId, TheService
from api.exchange import Exchange, raise_on_disconnect, raise_on_shutdown
from api.middleware.body import JsonRoute
from api.rest.common import JSON_LINES, Failure, as_line, lines_of
from storage.concurrency import race
from treesearch.errors import TreesearchError
from treesearch.models.requests import ControlProcess, StartProcess
from treesearch.sandboxes.processes import SandboxProcesses

router = APIRouter(route_class=JsonRoute, tags=["sandboxes"])

_KEEPALIVE_SECONDS = 30


class ProcessLine(BaseModel):
    """The first has `pid` and `attached`, and the last `exit_code` or `error`. An empty one keeps the line open."""

    pid: int | None = None
    attached: bool | None = Field(None, description="It was running already, under that name.")
    stdout: str | None = Field(None, description="Base64. All of a terminal's output comes here.")
    stderr: str | None = Field(None, description="Base64.")
    exit_code: int | None = Field(None, description="As a shell gives it: 128 + N after signal N.")
    error: Failure | None = None


@router.post("/sandboxes/{id}/processes", responses=lines_of(ProcessLine))
async def start_process(service: TheService, id: SandboxId, body: StartProcess) -> Response:
    """Start a process, and stream its output until it exits. If the caller hangs up, it runs on."""
    return _OutputReply(service.processes, id, body)


@router.post("/sandboxes/{id}/processes/{pid}", status_code=204)
async def control_process(
    request: Request,
    service: TheService,
    id: SandboxId,
    pid: Annotated[int, Path(ge=1, lt=1 << 32)],
    body: ControlProcess,
) -> None:
    """Send a process input, a terminal size or a signal. The reply waits while the process is behind with its input."""
    await race(service.processes.control(id, pid, body), _raise_on_interruption(request))


class _OutputReply(Response):
    """A failure before the first line is an ordinary error reply. A later one is the last line."""

    def __init__(self, processes: SandboxProcesses, sandbox: str, request: StartProcess) -> None:
        super().__init__()
        self._processes, self._sandbox, self._request = processes, sandbox, request

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(scope, receive, send)
        try:
            await race(self._stream(exchange), _raise_on_interruption(exchange))
        except ClientDisconnect:
            pass
        except TreesearchError as error:
            if not exchange.started:
                raise
            await exchange.write(as_line(ProcessLine(error=Failure.of(error))), last=True)

    async def _stream(self, exchange: Exchange) -> None:
        async def send(stream: str, data: bytes) -> None:
            text = b64encode(data).decode()
            await exchange.write(as_line(ProcessLine(stderr=text) if stream == "stderr" else ProcessLine(stdout=text)))

        async with self._processes.open(self._sandbox, self._request) as recorded:
            await exchange.start(JSON_LINES)
            await exchange.write(as_line(ProcessLine(pid=recorded.process.pid, attached=recorded.attached)))
            async with exchange.keeping_alive(_KEEPALIVE_SECONDS, as_line(ProcessLine())):
                last = await self._processes.relay(recorded, send)
        await exchange.write(as_line(ProcessLine(exit_code=last.exit_code)), last=True)


async def _raise_on_interruption(request: Request) -> None:
    await race(raise_on_disconnect(request), raise_on_shutdown(request))
