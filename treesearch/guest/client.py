"""The typed client of a guest's envd.

Errors are translated once, on their way out of the Worker. So a `GuestClient` raises those of `treesearch.errors`, and
code inside the Worker, which uses `EnvdOperations` over an `EnvdClient`, sees envd's own, with their errno.
"""

from functools import partial
from typing import Any, Protocol

from pydantic import BaseModel

from treesearch.guest.disk import GuestDisk
from treesearch.guest.files import GuestFiles
from treesearch.guest.processes import GuestProcesses
from treesearch.guest.rpc import Call, Rpc
from treesearch.guest.scanner import GuestScanner
from treesearch.guest.sockets import GuestSockets
from treesearch.models.actions import Action, Observation
from treesearch.models.fields import Count, Finite


class GuestDefaults(BaseModel):
    """What a command gets if it names none."""

    env: dict[str, str]
    cwd: str | None
    user: str | int | None


class GuestHealth(BaseModel):
    uptime: Finite
    cpu_seconds: Finite
    memory_total: Count
    memory_used: Count
    memory_cached: Count
    disk_total: Count
    disk_used: Count


class GuestIdentity(BaseModel):
    user: str
    home: str
    folder: str | None

    def resolve(self, path: str) -> str:
        """The absolute path that this user means."""
        if path == "~" or path.startswith("~/"):
            path = self.home + path[1:]
        elif not path.startswith("/"):
            path = f"{self.folder or self.home}/{path}"
        return "/" + "/".join(part for part in path.split("/") if part not in ("", "."))


class EnvdOperations:
    def __init__(self, call: Call) -> None:
        self._rpc = rpc = Rpc(call)
        self.files = GuestFiles(rpc)
        self.processes = GuestProcesses(rpc)
        self.sockets = GuestSockets(rpc)
        self.scanner = GuestScanner(rpc)
        self.disk = GuestDisk(rpc)

    async def configure(
        self,
        env: dict[str, str] | None = None,
        cwd: str | None = None,
        user: str | int | None = None,
        deadline: float | None = 60,
    ) -> GuestDefaults:
        """`env` adds to the defaults and the others replace them. With no arguments, it only reads them."""
        return await self._rpc.ask(GuestDefaults, "configure", deadline, env=env, cwd=cwd, user=user)

    async def identify(self, user: str | None = None) -> GuestIdentity:
        """If neither the caller nor the template names a user, the one called `user` is tried first, as at E2B."""
        return await self._rpc.ask(GuestIdentity, "identify", user=user)

    async def account(self, user: str) -> tuple[int, int]:
        """The uid and gid of `user` or `user:group`."""
        return await self._rpc.ask(tuple[int, int], "account", user=user)

    async def health(self) -> GuestHealth:
        return await self._rpc.ask(GuestHealth, "health")


class _VmOwner(Protocol):
    """What a client needs of a Worker's `vms`."""

    async def call(self, vm: str, operation: str, deadline: float | None, /, **arguments: Any) -> Any: ...

    async def run(self, vm: str, action: Action) -> Observation: ...

    async def is_sound(self, vm: str) -> bool: ...

    async def check_stalls(self, vm: str, timeout: float) -> None: ...


class GuestClient(EnvdOperations):
    """A VM that a Worker has open, on this host or another."""

    def __init__(self, vms: _VmOwner, vm: str) -> None:
        super().__init__(partial(vms.call, vm))
        self._vms, self.vm = vms, vm

    async def run(self, action: Action) -> Observation:
        """The whole action is one call of the Worker, however many it takes of envd."""
        return await self._vms.run(self.vm, action)

    async def check_stalls(self, timeout: float) -> None:
        """When a `timeout` that is not an action's has just passed: raises if that is the host's fault."""
        await self._vms.check_stalls(self.vm, timeout)

    async def is_sound(self) -> bool:
        """Whether the VM runs, and the host has never failed its disk."""
        return await self._vms.is_sound(self.vm)
