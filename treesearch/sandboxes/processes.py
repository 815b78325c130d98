"""Processes in a sandbox whose input and output are live. Its next node records each as an action."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import dataclass

from treesearch.errors import Forbidden, GuestDied, InvalidRequest, NotFound
from treesearch.guest.client import GuestClient
from treesearch.guest.processes import GuestProcess, ProcessOutput
from treesearch.models.actions import NOT_STARTED
from treesearch.models.processes import ControlProcess, StartProcess
from treesearch.sandboxes.history import RecordedAction
from treesearch.sandboxes.manager import SandboxManager
from treesearch.sandboxes.recording import Recording, command

_MAX_BOOKMARKS = 4096


@dataclass(frozen=True)
class StreamedProcess:
    pid: int
    attached: bool
    """It was running already."""
    output: AsyncIterator[ProcessOutput]


class SandboxProcesses:
    def __init__(self, sandboxes: SandboxManager) -> None:
        self._sandboxes = sandboxes
        self._bookmarks: dict[tuple[str, str, int], int] = {}
        """The offset at which a pause cut a stream, by sandbox, node and pid. The guest's own count may differ."""

    @asynccontextmanager
    async def open(self, sandbox: str, request: StartProcess) -> AsyncIterator[StreamedProcess]:
        """Start it, or attach to the one that has its name. It runs on after the block."""
        async with self._sandboxes.guest(sandbox) as guest:
            running = await guest.processes.running() if request.name else []
            pid = next((each.pid for each in running if each.tag == request.name), None)
            if pid is None:
                process, recording = await self._start(sandbox, guest, request)
            else:
                recording = await self.attach(sandbox, guest, process := guest.processes.get(pid))
            async with self.follow(sandbox, process, recording, attached=pid is not None) as output:
                yield StreamedProcess(process.pid, pid is not None, output)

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

    async def attach(self, sandbox: str, guest: GuestClient, process: GuestProcess) -> Recording:
        """For one that is running already, and may have begun in an earlier VM."""
        history, info = self._sandboxes.history(sandbox, guest), await process.describe()
        return Recording(history, history.follow(process.pid, command(info.argv, cwd=info.cwd)), process.pid)

    @asynccontextmanager
    async def follow(
        self, sandbox: str, process: GuestProcess, recording: Recording, attached: bool
    ) -> AsyncIterator[AsyncIterator[ProcessOutput]]:
        """Its output, which is recorded on the way. If `attached`, it begins after what any reader has had."""
        offset = self._bookmarks.pop((sandbox, self._sandboxes.get(sandbox).node, process.pid), None) if attached else 0

        async def recorded(outputs: AsyncIterator[ProcessOutput]) -> AsyncGenerator[ProcessOutput]:
            nonlocal offset
            async for output in outputs:
                offset = output.offset
                recording.add(output.chunks, offset)
                if output.exit_code is not None:
                    recording.end(output.exit_code)
                yield output

        try:
            async with process.follow(offset) as outputs, aclosing(recorded(outputs)) as output:
                yield output
        except GuestDied:
            if offset:
                self._bookmark(sandbox, process.pid, offset)
            raise

    async def _start(self, sandbox: str, guest: GuestClient, request: StartProcess) -> tuple[GuestProcess, Recording]:
        argv = ["/bin/sh", "-c", request.run] if isinstance(request.run, str) else request.run
        pty = (request.terminal.cols, request.terminal.rows) if request.terminal else None
        options = request.model_dump(include={"cwd", "env", "user"})
        try:
            process = await guest.processes.start(argv, stdin=request.stdin, pty=pty, tag=request.name, **options)
        except (NotFound, Forbidden) as error:
            raise InvalidRequest(f"{NOT_STARTED}{error}") from error
        history = self._sandboxes.history(sandbox, guest)
        step = RecordedAction(command(argv, **options))
        return process, Recording(history, history.begin(step, process.pid), process.pid)

    def _bookmark(self, sandbox: str, pid: int, offset: int) -> None:
        with suppress(NotFound):
            if (row := self._sandboxes.get(sandbox)).paused_by_user:
                self._bookmarks[sandbox, row.node, pid] = offset
        if len(self._bookmarks) > _MAX_BOOKMARKS:
            del self._bookmarks[next(iter(self._bookmarks))]
