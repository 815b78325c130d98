"""The sandbox that a request is for, and the errors by which E2B's clients know what is wrong with it."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from treesearch.errors import Conflict, GuestDied, InvalidRequest, NotFound, TreesearchError, Unauthorized
from treesearch.guest.client import GuestClient, GuestIdentity
from treesearch.guest.sockets import GuestSocket
from treesearch.sandboxes import History, SandboxRow, VmEnded
from treesearch.service import Service


class NotRunning(TreesearchError):
    """The SDKs know it by its status and the words "was not found".

    Where E2B drops the connection, its SDKs say that the sandbox "was killed or reached its end of life", and programs
    look for that. No connection is dropped here, so the message has those words itself.
    """

    code, type = 502, "not_running"

    def __init__(self, sandbox: str, paused: bool = False) -> None:
        reason = "is paused" if paused else "was killed or reached its end of life"
        super().__init__(f"{sandbox[:64]} was not found among the running sandboxes: the sandbox {reason}")


class PortFailed(TreesearchError):
    """The sandbox runs, but the program in it does not answer as it should."""

    code, type = 502, "port_failed"


@dataclass(frozen=True)
class PortConnection:
    """A socket whose failure is the program's, and not the request's."""

    socket: GuestSocket

    async def send(self, data: bytes) -> None:
        with suppress(InvalidRequest):  # The program has closed its end, which `receive` tells after its last bytes.
            await self.socket.send(data)

    async def receive(self) -> bytes:
        try:
            return await self.socket.receive()
        except InvalidRequest as error:
            raise PortFailed(f"the connection in the sandbox broke: {error}") from error


@dataclass(frozen=True)
class SandboxSession:
    """One VM for the whole request, so that nothing carries over a rollback."""

    service: Service
    id: str
    guest: GuestClient
    env: dict[str, str]
    history: History

    async def user(self, name: str | None = None) -> GuestIdentity:
        try:
            return await self.guest.identify(name or None)
        except InvalidRequest as error:
            raise Unauthorized(str(error)) from None

    @asynccontextmanager
    async def connect(self, to: int | str) -> AsyncIterator[PortConnection]:
        try:
            socket = await self.guest.sockets.connect(to)
        except InvalidRequest as error:
            raise PortFailed(f"The sandbox is running, but the port is not open: {to}: {error}") from error
        async with socket:
            yield PortConnection(socket)


@asynccontextmanager
async def open_session(service: Service, sandbox: str) -> AsyncIterator[SandboxSession]:
    """To E2B's clients, a sandbox that is missing or paused is a bad gateway: a 404 or a 409 would be about a file."""
    entered = False
    try:
        async with service.sandboxes.guest(sandbox, wake=False) as guest:
            entered = True
            env = service.sandboxes.get(sandbox).options.env
            yield SandboxSession(service, sandbox, guest, env, service.sandboxes.history(sandbox, guest))
    except (NotFound, Conflict) as error:
        if entered and not isinstance(error, VmEnded):
            raise
        paused = find_sandbox(service, sandbox).paused_by_user
        raise (NotRunning(sandbox, paused=True) if paused else GuestDied(str(error))) from error


def find_sandbox(service: Service, sandbox: str) -> SandboxRow:
    try:
        return service.sandboxes.get(sandbox)
    except NotFound:
        raise NotRunning(sandbox) from None
