"""A monitor as a child process: tied to this one's life, watched from the event loop, its console kept."""

import asyncio
import ctypes
import os
import re
import select
import shutil
import subprocess
from collections.abc import AsyncIterator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from vmm.machine import MachineError, MachineGone, PageNumbers, Rig
from vmm.pagemap import GuestMemory, Region, private_mappings

PATIENCE = 60.0
"""Seconds after which a monitor that has not answered counts as hung."""

CONSOLE_BYTES = 8192
_EXIT_GRACE = 1.0  # a dying process loses its sockets and its memory a moment before it is reported dead
_PR_SET_THP_DISABLE = 41

# The parent-death signal fires when the *thread* that spawned a child ends, so one lasting thread spawns them all.
_spawner = ThreadPoolExecutor(1, thread_name_prefix="monitor-spawner")
_prctl = ctypes.CDLL(None).prctl
_prctl.argtypes = [ctypes.c_int, *[ctypes.c_ulong] * 4]


def tethered(command: Sequence[str]) -> list[str]:
    """`command`, made to die with the thread that spawns it. The shell covers a death before the signal was armed."""
    still_ours = f'[ "$PPID" = {os.getpid()} ] && exec "$@"'
    return ["setpriv", "--pdeathsig", "KILL", "sh", "-c", still_ours, "sh", *command]


def version_of(program: str | Path) -> str:
    """The x.y.z in what `program --version` prints. Blocks."""
    try:
        printed = subprocess.run([program, "--version"], capture_output=True, timeout=PATIENCE).stdout
    except (OSError, subprocess.TimeoutExpired) as error:
        raise MachineError(f"{program} does not run: {error}") from error
    if not (version := re.search(rb"\d+\.\d+\.\d+", printed)):
        raise MachineError(f"{program} --version printed no version")
    return version[0].decode()


def _spawn(command: Sequence[str], folder: Path, descriptors: Sequence[int]) -> subprocess.Popen[bytes]:
    # Children inherit this. Without huge pages a monitor is smaller, and one written byte dirties 4 KiB, not 2 MiB.
    _prctl(_PR_SET_THP_DISABLE, 1, 0, 0, 0)
    try:
        return subprocess.Popen(
            command,
            cwd=folder,
            env={"PATH": os.environ.get("PATH", os.defpath)},  # the server's environment holds its keys
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=descriptors,
            start_new_session=True,  # Ctrl-C is for the server, which may still want to capture its guests
        )
    finally:
        _prctl(_PR_SET_THP_DISABLE, 0, 0, 0, 0)


class Process:
    """One child. It is reaped as soon as it ends, whether or not anyone waits."""

    def __init__(self, child: subprocess.Popen[bytes]) -> None:
        assert child.stdout
        self.pid = child.pid
        self.ended = asyncio.Event()
        self.deadlines: set[asyncio.Timeout] = set()
        """These expire early if the process ends."""
        self._child = child
        self._output = child.stdout
        self._tail = b""
        self._loop = asyncio.get_running_loop()
        try:
            self._pidfd = os.pidfd_open(child.pid)
        except OSError:
            with child:
                child.kill()
            raise
        os.set_blocking(self._output.fileno(), False)
        self._loop.add_reader(self._output, self._read_output)
        self._loop.add_reader(self._pidfd, self._reap)

    @classmethod
    async def start(cls, command: Sequence[str], folder: Path, descriptors: Sequence[int]) -> "Process":
        spawning = _spawner.submit(_spawn, command, folder, descriptors)
        try:
            return cls(await asyncio.wrap_future(spawning))
        except asyncio.CancelledError:
            if not spawning.cancel() and not spawning.exception():  # waits out a spawn under way: a millisecond
                await cls(spawning.result()).kill()
            raise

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
        if self.ended.is_set():
            return True
        try:
            pidfd = os.pidfd_open(self.pid)  # the loop may close its own at any moment
        except ProcessLookupError:
            return True
        poll = select.poll()
        poll.register(pidfd, select.POLLIN)
        ended = bool(poll.poll(seconds * 1000))
        os.close(pidfd)
        return ended

    async def kill(self) -> None:
        self._child.kill()
        await self.ended.wait()

    def _read_output(self) -> None:
        with suppress(BlockingIOError):
            if printed := os.read(self._output.fileno(), 1 << 16):
                self._tail = (self._tail + printed)[-CONSOLE_BYTES:]
            else:
                self._loop.remove_reader(self._output)

    def _reap(self) -> None:
        self._child.wait()
        self._read_output()
        self._loop.remove_reader(self._output)
        self._loop.remove_reader(self._pidfd)
        self._output.close()
        os.close(self._pidfd)
        self.ended.set()
        for deadline in self.deadlines:
            if not deadline.expired():
                deadline.reschedule(self._loop.time())


class ProcessMachine:
    """The part of a `Machine` that is the same for any monitor."""

    name: str
    _process: Process

    def __init__(self, rig: Rig) -> None:
        self._rig = rig
        self._resources = AsyncExitStack()

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def alive(self) -> bool:
        return not self._process.ended.is_set()

    def console(self) -> str:
        return self._process.console()

    def written_pages(self) -> PageNumbers:
        with self._inspecting():
            return self._memory.written_pages()

    def read_pages(self, pages: PageNumbers) -> NDArray[np.uint8]:
        with self._inspecting():
            return self._memory.read_pages(pages)

    def resident_bytes(self) -> int:
        with self._inspecting():
            return int(Path(f"/proc/{self.pid}/smaps_rollup").read_text().partition("\nPss:")[2].split()[0]) << 10

    async def kill(self) -> None:
        async with self._resources:
            await self._process.kill()

    def _regions(self) -> list[Region]:
        return private_mappings(self.pid, self._rig.image)

    @cached_property
    def _memory(self) -> GuestMemory:
        return GuestMemory(self.pid, self._regions(), self._rig.shape.memory_mib << 20)

    def _memory_file(self, name: str) -> int:
        """A file that never touches a disk and that no crash can leave behind."""
        descriptor = os.memfd_create(name)
        self._resources.callback(os.close, descriptor)
        return descriptor

    @staticmethod
    def _read_memory_file(descriptor: int) -> bytes:
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0)

    async def _spawn(self, command: Sequence[str], descriptors: Sequence[int], inside: Sequence[str] = ()) -> None:
        """`inside` is a program that sets up namespaces. It runs first, as new credentials would undo the tether."""
        if not shutil.which(command[0]):
            raise MachineError(f"{command[0]} is not installed, or is not executable")
        self._process = await Process.start([*inside, *tethered(command)], self._rig.folder, descriptors)

    @asynccontextmanager
    async def _all_or_nothing(self) -> AsyncIterator[None]:
        """For steps after whose failure the machine is of no use."""
        try:
            yield
        except BaseException as error:
            async with self._resources:
                if hasattr(self, "_process"):
                    await self._process.kill()
            if isinstance(error, OSError):
                raise MachineError(f"{self.name} could not be started: {error}") from error
            raise

    @asynccontextmanager
    async def _asking(self, task: str) -> AsyncIterator[None]:
        """Bound a conversation with the monitor, and turn its death, silence or hanging up into a `MachineError`."""
        if not self.alive:
            raise self._gone(task)
        deadline = asyncio.timeout(PATIENCE)
        try:
            async with deadline:
                self._process.deadlines.add(deadline)
                try:
                    yield
                finally:
                    self._process.deadlines.discard(deadline)
        except (OSError, EOFError) as error:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._process.ended.wait(), _EXIT_GRACE)
            if not self.alive:
                raise self._gone(task) from error
            raise self._failure(task, f"no answer in {PATIENCE:g} s" if deadline.expired() else error) from error

    @contextmanager
    def _inspecting(self) -> Iterator[None]:
        task = "show the guest's memory"
        if not self.alive:
            raise self._gone(task)
        try:
            yield
        except (OSError, MachineError) as error:
            raise self._gone(task) if self._process.ends_within(_EXIT_GRACE) else self._failure(task, error) from error

    def _failure(self, task: str, cause: object) -> MachineError:
        return MachineError(self._explain(task, cause))

    def _gone(self, task: str) -> MachineGone:
        return MachineGone(self._explain(task, self._process.ending))

    def _explain(self, task: str, cause: object) -> str:
        console = "\n".join(self.console().strip().splitlines()[-25:])
        return f"{self.name} could not {task}: {cause}" + (f"\nIts console ends:\n{console}" if console else "")
