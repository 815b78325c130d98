"""What every monitor's `Machine` does alike: bounded conversations, errors with a console, and memory reads."""

import asyncio
import os
import shutil
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from storage import linux
from storage.concurrency import in_thread
from storage.stalls import Stalls
from vmm import process
from vmm.machine import LaunchConfig, MachineError, MachineGone, MachineStalled, PageNumbers
from vmm.memory.pagemap import GuestMemory, Region, private_mappings
from vmm.process import CommandBuilder, MonitorProcess

_EXIT_GRACE = 1.0  # a dying process loses its sockets and its memory a moment before it is reported dead
_LARGEST_STATE = 16 << 20


class ProcessMachine:
    """The part of a `Machine` that is the same for any monitor."""

    name: str
    _process: MonitorProcess

    def __init__(self, launch: LaunchConfig) -> None:
        self._launch = launch
        self._resources = AsyncExitStack()

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def alive(self) -> bool:
        return not self._process.ended.is_set()

    @property
    def stalls(self) -> Stalls:
        return self._process.stalls

    def set_idle(self, idle: bool) -> None:
        self._process.set_idle(idle)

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
            if hasattr(self, "_process"):  # It may have failed to start.
                await self._process.kill()

    def _regions(self) -> list[Region]:
        return private_mappings(self.pid, self._launch.image)

    @cached_property
    def _memory(self) -> GuestMemory:
        return GuestMemory(self.pid, self._regions(), self._launch.machine_config.memory_mib << 20)

    def _memory_file(self, name: str) -> int:
        """A file that never touches a disk and that no crash can leave behind."""
        descriptor = linux.memory_file(name)
        self._resources.callback(os.close, descriptor)
        return descriptor

    @staticmethod
    def _read_memory_file(descriptor: int) -> bytes:
        return os.pread(descriptor, min(os.fstat(descriptor).st_size, _LARGEST_STATE), 0)

    async def _copy(self, what: str, source: Path, descriptor: int) -> None:
        """For a file that the monitor's user may not be able to read where it is."""
        try:
            await in_thread(lambda: shutil.copyfile(source, f"/proc/self/fd/{descriptor}"))
        except OSError as error:
            raise MachineError(f"the guest's {what} cannot be read: {error}") from error

    async def _spawn(self, command: CommandBuilder, inherited: Sequence[int], huge_pages: bool = False) -> None:
        """Without huge pages a monitor is smaller, and a byte written to anonymous memory dirties 4 KiB, not 2 MiB."""
        self._process = await MonitorProcess.start(command, self._launch.folder, inherited, huge_pages)
        if self._launch.admit:  # The kernel takes its time over this, so it overlaps with the monitor's own start.
            await in_thread(self._launch.admit, self.pid)

    @asynccontextmanager
    async def _killing_on_error(self) -> AsyncIterator[None]:
        """For steps after whose failure the machine is of no use."""
        try:
            yield
        except BaseException as error:
            await self.kill()
            if isinstance(error, OSError):
                raise MachineError(f"{self.name} could not be started: {error}") from error
            raise

    @asynccontextmanager
    async def _talking(self, task: str) -> AsyncIterator[None]:
        """Bound a conversation with the monitor, and turn its death, silence or hanging up into a `MachineError`."""
        if not self.alive:
            raise self._gone(task)
        deadline = asyncio.timeout(process.TIMEOUT)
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
            if deadline.expired():
                raise self._failure(task, f"no answer in {process.TIMEOUT:g} s", MachineStalled) from error
            raise self._failure(task, error) from error

    @contextmanager
    def _inspecting(self) -> Iterator[None]:
        task = "show the guest's memory"
        if not self.alive:
            raise self._gone(task)
        try:
            yield
        except (OSError, MachineError) as error:
            raise self._gone(task) if self._process.ends_within(_EXIT_GRACE) else self._failure(task, error) from error

    def _failure(self, task: str, cause: object, kind: type[MachineError] = MachineError) -> MachineError:
        return kind(process.with_console(f"{self.name} could not {task}: {cause}", self.console()))

    def _gone(self, task: str) -> MachineError:
        return self._failure(task, self._process.ending, MachineGone)
