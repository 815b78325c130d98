"""Processes in a sandbox whose input and output are live. Its next node records each as an action."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

from storage.concurrency import KeyedLock
from treesearch import shells
from treesearch.errors import Forbidden, GuestDied, InvalidRequest, NotFound
from treesearch.guest.client import GuestClient
from treesearch.guest.processes import GuestProcess, ProcessOutput
from treesearch.models.actions import NOT_STARTED
from treesearch.models.requests import ControlProcess, StartProcess
from treesearch.sandboxes.history import History, RecordedAction
from treesearch.sandboxes.manager import SandboxManager

_MAX_BOOKMARKS = 4096


def run_action(argv: list[str], env: Iterable[str] = (), **options: Any) -> dict[str, Any]:
    """Only the names of its variables, since those are how one command is handed a secret, and nodes get exported."""
    options["env"] = dict.fromkeys(env)
    return {"run": argv} | {name: value for name, value in options.items() if value}


@dataclass(frozen=True)
class RecordedProcess:
    """One client's view of a process. Several may share its step, which is None once its end is recorded."""

    sandbox: str
    process: GuestProcess
    history: History
    step: RecordedAction | None
    attached: bool
    """It was running already."""

    def record(self, output: ProcessOutput) -> None:
        if not (step := self.step) or step.result:
            return
        at = output.offset - len(output.data)
        step.truncated |= at > step.offset
        for stream, data in output.chunks:
            step.add("stderr" if stream == "stderr" else "stdout", data[max(step.offset - at, 0) :])
            at += len(data)
        step.offset = max(step.offset, output.offset)
        if output.exit_code is not None:
            self.record_end(output.exit_code)

    def record_end(self, exit_code: int, timed_out: bool = False) -> None:
        if self.step:
            self.history.end(self.step, self.step.so_far(exit_code=exit_code, timed_out=timed_out), self.process.pid)


class SandboxProcesses:
    def __init__(self, sandboxes: SandboxManager) -> None:
        self._sandboxes, self._name_locks = sandboxes, KeyedLock()
        self._bookmarks: dict[tuple[str, str, int], int] = {}
        """The offset at which a pause cut a stream, by sandbox, node and pid. The guest's own count may differ."""

    @asynccontextmanager
    async def open(self, sandbox: str, request: StartProcess) -> AsyncIterator[RecordedProcess]:
        """Start it, or attach to the one that has its name. It runs on after the block."""
        async with self._sandboxes.guest(sandbox) as guest:
            async with self._name_locks[sandbox, request.name] if request.name else nullcontext():
                recorded = await self._attach_or_start(sandbox, guest, request)
            yield recorded

    async def start(
        self, sandbox: str, guest: GuestClient, starting: Awaitable[GuestProcess], action: dict[str, Any]
    ) -> RecordedProcess:
        try:
            process = await starting
        except (NotFound, Forbidden) as error:
            raise InvalidRequest(f"{NOT_STARTED}{error}") from error
        history = self._sandboxes.history(sandbox, guest)
        step = history.begin(RecordedAction(action), process.pid)
        return RecordedProcess(sandbox, process, history, step, attached=False)

    async def attach(self, sandbox: str, guest: GuestClient, process: GuestProcess) -> RecordedProcess:
        """For one that is running already, and may have begun in an earlier VM."""
        history, info = self._sandboxes.history(sandbox, guest), await process.describe()
        step = history.follow(process.pid, run_action(info.argv, cwd=info.cwd))
        return RecordedProcess(sandbox, process, history, step, attached=True)

    async def relay(self, recorded: RecordedProcess, send: Callable[[str, bytes], Awaitable[None]]) -> ProcessOutput:
        """Record each chunk of output, and `send` it with its stream's name. Returns the output that tells of its end.

        After `attach`, it begins past what any reader has had.
        """
        sandbox, pid, attached = recorded.sandbox, recorded.process.pid, recorded.attached
        offset = self._bookmarks.pop((sandbox, self._sandboxes.get(sandbox).node, pid), None) if attached else 0
        try:
            async with recorded.process.follow(offset) as outputs:
                async for output in outputs:
                    offset = output.offset
                    recorded.record(output)
                    for stream, data in output.chunks:
                        await send(stream, data)
        except GuestDied:
            if offset:
                self._bookmark(sandbox, pid, offset)
            raise
        return output

    async def control(self, sandbox: str, pid: int, request: ControlProcess) -> None:
        async with self._sandboxes.guest(sandbox, wake=False) as guest:  # A late keystroke must not undo a pause.
            process = guest.processes.get(pid)
            if request.terminal:
                await process.resize(request.terminal.cols, request.terminal.rows)
            if request.stdin:
                await process.send(request.stdin)
            if request.close_stdin:
                await process.close_stdin()
            if request.signal:
                await process.signal(request.signal)

    async def _attach_or_start(self, sandbox: str, guest: GuestClient, request: StartProcess) -> RecordedProcess:
        for running in await guest.processes.running() if request.name else ():
            if running.tag == request.name:
                return await self.attach(sandbox, guest, guest.processes.get(running.pid))
        argv = shells.command_line(shells.SH[0], request.run, False) if isinstance(request.run, str) else request.run
        pty = (request.terminal.cols, request.terminal.rows) if request.terminal else None
        options = request.model_dump(include={"cwd", "env", "user"})
        starting = guest.processes.start(argv, stdin=request.stdin, pty=pty, tag=request.name, **options)
        return await self.start(sandbox, guest, starting, run_action(argv, **options))

    def _bookmark(self, sandbox: str, pid: int, offset: int) -> None:
        with suppress(NotFound):
            if (row := self._sandboxes.get(sandbox)).paused_by_user:
                self._bookmarks[sandbox, row.node, pid] = offset
        if len(self._bookmarks) > _MAX_BOOKMARKS:
            del self._bookmarks[next(iter(self._bookmarks))]
