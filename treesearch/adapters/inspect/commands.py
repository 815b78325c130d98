"""Running a command as Inspect expects.

It is a streamed process and not an action, since Inspect wants input of any kind and size, more output than an action
keeps, and an end to the command when its caller is cancelled.
"""

import errno
import os
from base64 import b64encode
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from signal import SIGKILL
from typing import Any

import anyio
from inspect_ai.util import SandboxTimeoutError

from treesearch import AsyncSandbox, InvalidRequest, NotFound, TreesearchError, Unreachable
from treesearch.models.actions import NOT_STARTED
from treesearch.sdk.processes import stream_process

_INPUT_CHUNK = 1 << 20
_KILL_SECONDS = 10
"""If a kill takes longer, the service is stalled, so the command is not to blame for its timeout."""


@dataclass
class CommandOutput:
    stdout: bytearray = field(default_factory=bytearray)
    stderr: bytearray = field(default_factory=bytearray)
    exit_code: int = 0
    started: bool = True


async def run(
    sandbox: AsyncSandbox, argv: list[str], *, limit: int, stdin: bytes = b"", timeout: float | None, **options: Any
) -> CommandOutput:
    """Keeps the last `limit` bytes of each stream. `options` are `cwd`, `env` and `user`."""
    if any("\0" in argument for argument in argv):
        raise ValueError("embedded null byte")  # By these words, Inspect knows to tell the model.
    async with aclosing(stream_process(sandbox, run=argv, stdin=bool(stdin), **options)) as lines:
        try:
            pid = (await anext(lines))["pid"]
        except InvalidRequest as error:
            return _not_started("".join(argv[:1]), error)
        return await _FollowedCommand(sandbox, pid, limit).finish(lines, stdin, timeout)


def _not_started(program: str, error: InvalidRequest) -> CommandOutput:
    """What a shell would report. A refusal that is not the guest's is raised."""
    reason = error.message.removeprefix(NOT_STARTED)
    if reason == f"{program}: Permission denied":
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), program) from error
    missing = reason.endswith(("command not found", "No such file or directory")) or reason.startswith("there is no ")
    unusable = reason.startswith(f"{program}: ") or reason.endswith(("Not a directory", "Permission denied"))
    if not (missing or unusable):
        raise error
    return CommandOutput(stderr=bytearray(f"{reason}\n".encode()), exit_code=127 if missing else 126, started=False)


class _FollowedCommand:
    def __init__(self, sandbox: AsyncSandbox, pid: int, limit: int) -> None:
        self._sandbox, self._pid, self._limit = sandbox, pid, limit
        self._output, self._overdue = CommandOutput(), False

    async def finish(self, lines: AsyncIterator[Any], stdin: bytes, timeout: float | None) -> CommandOutput:
        output, ended = self._output, False
        try:
            async with anyio.create_task_group() as helpers:
                if stdin:
                    helpers.start_soon(self._feed, stdin)
                if timeout is not None:
                    helpers.start_soon(self._kill_after, timeout)
                await self._collect(lines)
                ended = True
                helpers.cancel_scope.cancel()
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        finally:
            if not ended:
                with anyio.move_on_after(_KILL_SECONDS, shield=True), suppress(TreesearchError):
                    await self._control(signal=SIGKILL)
        if self._overdue and output.exit_code == 128 + SIGKILL:
            so_far = (output.stdout + output.stderr).decode(errors="replace")
            raise SandboxTimeoutError(f"the command timed out after {timeout} s", so_far or None, reason="command")
        return output

    async def _collect(self, lines: AsyncIterator[Any]) -> None:
        async for line in lines:
            for name, kept in (("stdout", self._output.stdout), ("stderr", self._output.stderr)):
                kept.extend(line[name])
                del kept[: -self._limit]
        self._output.exit_code = line["exit_code"]

    async def _feed(self, data: bytes) -> None:
        with suppress(NotFound, InvalidRequest):  # A command may exit, or close its input, without reading it all.
            for start in range(0, len(data), _INPUT_CHUNK):
                end = start + _INPUT_CHUNK
                await self._control(stdin=b64encode(data[start:end]).decode(), close_stdin=end >= len(data))

    async def _kill_after(self, seconds: float) -> None:
        await anyio.sleep(seconds)
        self._overdue = True
        with anyio.move_on_after(_KILL_SECONDS):
            with suppress(NotFound):  # It has just ended by itself.
                await self._control(signal=SIGKILL)
            await anyio.sleep_forever()  # The end of its output cancels this.
        raise Unreachable(f"sandbox {self._sandbox.id} took over {_KILL_SECONDS} s to end a command at its timeout")

    async def _control(self, **fields: Any) -> None:
        await self._sandbox._call("POST", f"/processes/{self._pid}", fields)
