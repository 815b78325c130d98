"""A guest's processes: those that a call waits for, and those that run in the background."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from storage.concurrency import alongside
from treesearch.guest.rpc import Rpc
from treesearch.models.actions import MAX_OUTPUT
from treesearch.models.fields import Finite

GRACE = 30
"""Seconds past a command's timeout after which the guest counts as hung."""
_INPUT_CHUNK = 1 << 18
_MAY_BLOCK = 1 << 14
"""After this many bytes of output, whoever it is passed on to may hold its reader up."""

_Pid = Annotated[int, Field(ge=0, lt=1 << 32)]


class CommandResult(BaseModel, strict=True):
    stdout: bytes = Field(max_length=2 * MAX_OUTPUT)
    stderr: bytes = Field(max_length=2 * MAX_OUTPUT)
    exit_code: int = Field(ge=-1, le=255)
    timed_out: bool
    truncated: bool
    duration_ms: Finite
    restarted: bool = False


class ProcessInfo(BaseModel):
    pid: _Pid
    argv: list[str] = Field(min_length=1)
    cwd: str
    env: dict[str, str]
    tag: str | None


class ProcessOutput(BaseModel):
    chunks: list[tuple[Literal["stdout", "stderr", "pty"], bytes]]
    offset: int = Field(ge=0)
    """Where to resume after these."""
    exit_code: int | None = Field(ge=0, le=255)
    """It comes with the last of the output."""
    signal: int | None = Field(ge=1, le=64)

    @property
    def data(self) -> bytes:
        return b"".join(data for _, data in self.chunks)


class _Spawned(BaseModel):
    pid: _Pid


@dataclass(frozen=True)
class GuestProcess:
    """A background process. It belongs to envd, so it outlives this handle and runs on in forks."""

    _rpc: Rpc
    pid: int

    @asynccontextmanager
    async def follow(
        self, offset: int | None = 0, deadline: float | None = None
    ) -> AsyncIterator[AsyncIterator[ProcessOutput]]:
        """Its output until it exits. Within the block none is dropped: the process waits for a slow reader.

        An `offset` of None begins after what any reader has had. `deadline` is the longest that it may stay silent.
        """
        async with AsyncExitStack() as stack:

            async def outputs(offset: int | None) -> AsyncGenerator[ProcessOutput]:
                received = 0
                while True:
                    output = await self._rpc.ask(ProcessOutput, "output", deadline, pid=self.pid, offset=offset)
                    before, received, offset = received, received + len(output.data), output.offset
                    if before < _MAY_BLOCK <= received:
                        await stack.enter_async_context(alongside(self._rpc.tell("keep_output", None, pid=self.pid)))
                    yield output
                    if output.exit_code is not None:
                        return

            yield await stack.enter_async_context(aclosing(outputs(offset)))

    async def send(self, data: bytes) -> None:
        """To its stdin or its terminal. Waits while the process is behind."""
        for at in range(0, len(data) or 1, _INPUT_CHUNK):
            await self._rpc.tell("input", None, pid=self.pid, data=data[at : at + _INPUT_CHUNK])

    async def discard_input(self) -> None:
        """What was sent to its terminal, and has not been read."""
        await self._rpc.tell("discard_input", pid=self.pid)

    async def close_stdin(self) -> None:
        await self._rpc.tell("input", pid=self.pid, close=True)

    async def resize(self, cols: int, rows: int) -> None:
        await self._rpc.tell("resize", pid=self.pid, cols=cols, rows=rows)

    async def signal(self, number: int) -> None:
        """To its whole process group."""
        await self._rpc.tell("signal", pid=self.pid, number=int(number))

    async def describe(self) -> ProcessInfo:
        return await self._rpc.ask(ProcessInfo, "process", pid=self.pid)


@dataclass(frozen=True)
class GuestProcesses:
    _rpc: Rpc

    async def start(
        self,
        argv: list[str],
        *,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        stdin: bool = False,
        pty: tuple[int, int] | None = None,
        timeout: float | None = None,
        tag: str | None = None,
    ) -> GuestProcess:
        """In the background. `pty` is a terminal's columns and rows. It is killed after `timeout` seconds."""
        options = {"cwd": cwd, "env": env, "user": user, "stdin": stdin, "pty": pty, "timeout": timeout, "tag": tag}
        return self.get((await self._rpc.ask(_Spawned, "start", argv=argv, **options)).pid)

    def get(self, pid: int) -> GuestProcess:
        return GuestProcess(self._rpc, pid)

    async def running(self) -> list[ProcessInfo]:
        """The background processes."""
        return await self._rpc.ask(list[ProcessInfo], "processes")

    async def run(self, argv: list[str], timeout: float = 60, **options: Any) -> CommandResult:
        """Run a program to its end, with none of an action's fallbacks. `options` are `cwd`, `env`, `user`, `stdin`."""
        return await self._wait_for("run", timeout, argv=argv, **options)

    async def run_in_session(self, timeout: float, **arguments: Any) -> CommandResult:
        """`sessions.arguments` makes the arguments."""
        return await self._wait_for("session", timeout, **arguments)

    async def _wait_for(self, operation: str, timeout: float, **arguments: Any) -> CommandResult:
        deadline = timeout + GRACE
        # The first release's envd is quickest with the keys in this order: see envd/protocol.py.
        return await self._rpc.ask(CommandResult, operation, deadline, timeout=timeout, limit=MAX_OUTPUT, **arguments)
