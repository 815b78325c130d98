"""Monitors as child processes: tied to this one's life, watched from the event loop, their consoles kept."""

import asyncio
import os
import re
import subprocess
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

from storage import linux
from storage.concurrency import uncancellable
from storage.stalls import Stalls
from vmm.machine import MachineError

TIMEOUT = 60.0
"""Seconds after which a monitor that has not answered counts as hung."""

CONSOLE_BYTES = 8192
_PR_SET_THP_DISABLE = 41
_spawning = threading.Lock()  # The switch for huge pages is the whole server's.

CommandBuilder = Callable[[ExitStack], Sequence[str]]
"""Runs on the thread that then spawns the command that it returns. The stack unwinds once that has ended."""


def tethered(command: Sequence[str], credentials: Sequence[str] = ()) -> list[str]:
    """`command`, made to die with the thread that spawns it. The shell covers a death before the signal was armed."""
    still_ours = f'[ "$PPID" = {os.getpid()} ] && exec "$@"'
    return ["setpriv", *credentials, "--pdeathsig", "KILL", "sh", "-c", still_ours, "sh", *command]


def with_console(message: str, console: str) -> str:
    lines = console.strip().splitlines()[-25:]
    return "\n".join([message, "Its console ends:", *lines]) if lines else message


def version_of(program: str | Path) -> str:
    """The x.y.z in what `program --version` prints. Blocks."""
    try:
        printed = subprocess.run([program, "--version"], capture_output=True, timeout=TIMEOUT).stdout
    except (OSError, subprocess.TimeoutExpired) as error:
        raise MachineError(f"{program} does not run: {error}") from error
    if not (version := re.search(rb"\d+\.\d+\.\d+", printed)):
        raise MachineError(f"{program} --version printed no version")
    return version[0].decode()


def _spawn(command: Sequence[str], folder: Path, inherited: Sequence[int], huge_pages: bool) -> subprocess.Popen[bytes]:
    # Children inherit this.
    with _spawning:
        linux.call("prctl", _PR_SET_THP_DISABLE, int(not huge_pages), 0, 0, 0)
        try:
            return subprocess.Popen(
                command,
                cwd=folder,
                env={"PATH": os.environ.get("PATH", os.defpath)},  # the server's environment holds its keys
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=inherited,
                start_new_session=True,  # Ctrl-C is for the server, which may still want to capture its guests
            )
        finally:
            linux.call("prctl", _PR_SET_THP_DISABLE, 0, 0, 0, 0)


class MonitorProcess:
    """One child, and a thread that confines itself, spawns the child and lives until it has reaped it.

    Namespaces and Landlock are inherited from the spawning thread, and the parent-death signal fires when it ends.
    """

    _child: subprocess.Popen[bytes]

    def __init__(self) -> None:
        self.ended = asyncio.Event()
        self.deadlines: set[asyncio.Timeout] = set()
        """These expire early if the process ends."""
        self.stalls = Stalls()
        self._idle = True
        self._tail = b""
        self._loop = asyncio.get_running_loop()
        self._started: asyncio.Future[None] = self._loop.create_future()
        self._reaped = threading.Event()

    @classmethod
    async def start(cls, command: CommandBuilder, folder: Path, inherited: Sequence[int], huge_pages: bool) -> Self:
        process = cls()
        threading.Thread(target=process._parent, args=(command, folder, inherited, huge_pages), daemon=True).start()
        try:
            await uncancellable(process._started)
        except asyncio.CancelledError:
            if not process._started.exception():
                await uncancellable(process.kill())
            raise
        return process

    @property
    def pid(self) -> int:
        return self._child.pid

    @property
    def ending(self) -> str:
        code = self._child.returncode
        if code is None:
            return "it has ended"
        return f"it was ended by signal {-code}" if code < 0 else f"it has ended with status {code}"

    def console(self) -> str:
        return self._tail.decode(errors="replace").replace("\r", "")

    def ends_within(self, seconds: float) -> bool:
        """Blocks, and may be called from any thread."""
        return self._reaped.wait(seconds)

    def set_idle(self, idle: bool) -> None:
        self._idle = idle
        self._kill_if_stopped_idle()

    def _kill_if_stopped_idle(self) -> None:
        if self._idle and self.stalls.ongoing:
            self._child.kill()

    async def kill(self) -> None:
        self._child.kill()
        await self.ended.wait()

    def _parent(self, command: CommandBuilder, folder: Path, inherited: Sequence[int], huge_pages: bool) -> None:
        try:
            with ExitStack() as held:
                self._child = _spawn(command(held), folder, inherited, huge_pages)
                self._tell_loop(self._watch)
                self.stalls.follow_stops(self._child.pid, self._kill_if_stopped_idle)
                self._child.wait()
        except Exception as error:
            self._tell_loop(self._started.set_exception, error)
        else:
            self._reaped.set()
            self._tell_loop(self._end)

    def _tell_loop(self, callback: Callable[..., None], *arguments: object) -> None:
        with suppress(RuntimeError):  # It has closed.
            self._loop.call_soon_threadsafe(callback, *arguments)

    def _watch(self) -> None:
        assert self._child.stdout
        self._output = self._child.stdout
        os.set_blocking(self._output.fileno(), False)
        self._loop.add_reader(self._output, self._read_output)
        self._started.set_result(None)

    def _read_output(self) -> None:
        with suppress(BlockingIOError):
            if printed := os.read(self._output.fileno(), 1 << 16):
                self._tail = (self._tail + printed)[-CONSOLE_BYTES:]
            else:
                self._loop.remove_reader(self._output)

    def _end(self) -> None:
        self._read_output()
        self._loop.remove_reader(self._output)
        self._output.close()
        self.ended.set()
        for deadline in self.deadlines:
            if not deadline.expired():
                deadline.reschedule(self._loop.time())
