"""The sandbox that a request is for."""

import asyncio
import functools
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import BaseModel, TypeAdapter, ValidationError

from storage.concurrency import alongside
from treesearch.context import Guest
from treesearch.errors import Conflict, GuestDied, InvalidRequest, NotFound, TreesearchError, Unauthorized
from treesearch.sandboxes import History
from treesearch.service import Service

T = TypeVar("T")

_adapter: Callable[[Any], TypeAdapter[Any]] = functools.cache(TypeAdapter)


class NotRunning(TreesearchError):
    """The SDKs know it by its status and the words "was not found"."""

    code, type = 502, "not_running"

    def __init__(self, sandbox: str) -> None:
        super().__init__(f"The sandbox was not found among the running ones: {sandbox[:64]}")


class GuestUser(BaseModel):
    user: str
    home: str
    folder: str | None

    def resolve(self, path: str) -> str:
        if path == "~" or path.startswith("~/"):
            path = self.home + path[1:]
        elif not path.startswith("/"):
            path = f"{self.folder or self.home}/{path}"
        return "/" + "/".join(part for part in path.split("/") if part not in ("", "."))


@dataclass(frozen=True)
class SandboxSession:
    """One VM for the whole request, so that nothing carries over a rollback."""

    service: Service
    id: str
    guest: Guest
    env: dict[str, str]
    history: History

    async def ask(self, model: type[T], operation: str, deadline: float | None = 60, /, **arguments: Any) -> T:
        """Call envd, and check that the reply has that model."""
        reply = await self.guest.call(operation, deadline, **arguments)
        try:
            checked: T = _adapter(model).validate_python(reply)
        except ValidationError:
            raise GuestDied("envd's reply is malformed") from None
        return checked

    async def user(self, name: str | None = None) -> GuestUser:
        try:
            return await self.ask(GuestUser, "identify", user=name or None)
        except InvalidRequest as error:
            raise Unauthorized(str(error)) from None

    def holding(self, name: str) -> AbstractAsyncContextManager["asyncio.Task[None]"]:
        """Keep a tunnel or a watcher open within the block. The task ends early only if the VM does."""
        return alongside(self.wait_on("hold", name=name))

    async def wait_on(self, operation: str, **arguments: Any) -> None:
        with suppress(TreesearchError):
            await self.guest.call(operation, None, **arguments)


@asynccontextmanager
async def open_session(service: Service, sandbox: str) -> AsyncIterator[SandboxSession]:
    entered = False
    try:
        async with service.sandboxes.guest(sandbox, wake=False) as guest:
            entered = True
            env = service.sandboxes.access(sandbox).env
            yield SandboxSession(service, sandbox, guest, env, service.sandboxes.history(sandbox, guest))
    except (NotFound, Conflict) as error:
        if entered and not isinstance(error.__cause__, GuestDied):
            raise
        raise (GuestDied(str(error)) if is_running(service, sandbox) else NotRunning(sandbox)) from error


def is_running(service: Service, sandbox: str) -> bool:
    try:
        return not service.sandboxes.get(sandbox).paused_by_user
    except NotFound:
        return False
