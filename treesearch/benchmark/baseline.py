"""The bare monitor with the smallest agent: what a step would cost with no service at all."""

import asyncio
import os
import shutil
import subprocess
import uuid
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np

from envd.protocol import VSOCK_PORT
from storage.sectors import batches, nonzero, spans, write_all
from treesearch.benchmark.timing import ContenderUnavailable, Sample, resident_bytes, timed, write_durably
from treesearch.benchmark.workload import PROVE, START, require_proof
from vmm import bootimage
from vmm.bootimage import cpio
from vmm.bootimage.kernel import modules_in_load_order
from vmm.machine import PAGE, BootFiles, LaunchConfig, Machine, MachineConfig, Monitor

_DRIVERS = "virtio_mmio", "virtio_blk", "virtio_net", "virtio_console", "vmw_vsock_virtio_transport", "ext4"
_QUIET = (
    "cd /proc/sys; echo 0 | tee kernel/watchdog kernel/hung_task_timeout_secs vm/compaction_proactiveness "
    "vm/dirty_writeback_centisecs; echo 3600 > vm/stat_interval; "
    "echo never > /sys/kernel/mm/transparent_hugepage/enabled"
)
"""As envd sets its guest up, so that the snapshots are alike."""


class Baseline:
    """One snapshot, held as a whole memory file, a device state and a plain disk file."""

    def __init__(self, monitor: Monitor, kernel: Path | None, folder: Path) -> None:
        self._monitor, self._kernel, self._folder = monitor, kernel, folder
        self._image, self._disk, self._config = folder / "memory", folder / "disk", MachineConfig()
        self._over_vsock = monitor.compatibility.monitor == "firecracker"

    async def make(self, *lines: str) -> None:
        cache = bootimage.cache_dir()
        files = BootFiles(bootimage.boot_files(cache, print, self._kernel).kernel, self._initramfs())
        subprocess.run(["cp", "--sparse=always", bootimage.base_disk(cache, print), self._disk], check=True)
        self._disk.chmod(0o600)
        with self._image.open("wb") as image:
            image.truncate(self._config.memory_mib << 20)
            machine = await self._monitor.boot(self._launch_config(), files)
            try:
                await self._run(machine, "true")
                for line in (_QUIET, START, *lines, PROVE):
                    await self._run(machine, line, once=True)
                self._state = await machine.capture()
                for pages in batches(machine.written_pages(), 8192):
                    contents = machine.read_pages(pages)
                    for start, rows in spans(pages):
                        write_all(image.fileno(), contents[rows].data, start * PAGE)
            finally:
                await machine.kill()
            os.fsync(image.fileno())

    async def step(self, full: bool = False) -> Sample:
        """With `full`, a full snapshot: all the memory that is not zeros is written, though none of the disk."""
        async with self._prepared(1) as [machine]:
            return await self._step(machine, full)

    async def steps_at_once(self, count: int) -> Sample:
        """Where busy cores slow each other, this takes longer than `count` steps divided among them."""
        sample = Sample()
        async with self._prepared(count) as machines:
            with timed(sample, "ms"):
                await asyncio.gather(*(self._step(machine, in_thread=True) for machine in machines))
        return sample

    async def idle_siblings(self, few: int, many: int) -> float:
        """What each one costs, from the `few`th to the `many`th."""
        machines, resident = list[Machine](), []
        async with AsyncExitStack() as stack:
            for count in (few, many):
                while len(machines) < count:
                    machines += await stack.enter_async_context(self._prepared(1))
                    await machines[-1].restore(self._state)
                    require_proof(await self._run(machines[-1], PROVE))
                resident.append(resident_bytes(machine.pid for machine in machines))
        return (resident[1] - resident[0]) / (many - few)

    async def _step(self, machine: Machine, full: bool = False, in_thread: bool = False) -> Sample:
        sample, child = Sample(), self._folder / f"child-{machine.pid}"
        with timed(sample, "ms"):
            with timed(sample, "restore_ms"):
                await machine.restore(self._state)
            with timed(sample, "run_ms"):
                require_proof(await self._run(machine, PROVE))
            with timed(sample, "capture_ms"):
                state = await machine.capture()
                if full:
                    every = map(machine.read_pages, batches(np.arange(self._config.memory_mib << 8), 2048))
                    pieces = (pages[nonzero(pages)].data for pages in every)
                else:
                    pieces = (machine.read_pages(listed()).data for listed in [machine.written_pages])
                write = partial(write_durably, child, chain([state], pieces))
                sample["bytes"] = await asyncio.to_thread(write) if in_thread else write()
        return sample

    @asynccontextmanager
    async def _prepared(self, count: int) -> AsyncIterator[list[Machine]]:
        machines = list[Machine]()
        try:
            while len(machines) < count:
                machines.append(await self._monitor.prepare(self._launch_config()))
            yield machines
        finally:
            for machine in machines:
                await machine.kill()
                (self._folder / f"child-{machine.pid}").unlink(missing_ok=True)

    def _launch_config(self) -> LaunchConfig:
        (folder := self._folder / uuid.uuid4().hex).mkdir()
        return LaunchConfig(self._config, folder, self._image, self._disk)

    async def _run(self, machine: Machine, line: str, once: bool = False) -> str:
        """A vsock connection may drop or stay silent after a restore, so a line that can be repeated is."""
        loop, timeout = asyncio.get_running_loop(), 0.1
        while True:
            with await machine.connect() as stream, suppress(ConnectionError, TimeoutError):
                async with asyncio.timeout(timeout if self._over_vsock and not once else None):
                    await loop.sock_sendall(stream, line.encode())
                    printed = b""
                    while chunk := await loop.sock_recv(stream, 4096):
                        printed += chunk
                        if printed.endswith(b"\0"):
                            return printed[:-1].decode()
            timeout = min(timeout * 1.5, 10)
            await asyncio.sleep(0.001)

    def _initramfs(self) -> Path:
        if not shutil.which("cc"):
            raise ContenderUnavailable("the baseline's agent needs a C compiler: install gcc and libc6-dev")
        agent, result = self._folder / "agent", self._folder / "initramfs"
        options = ["-static", "-O2", "-w", *([f"-DVSOCK_PORT={VSOCK_PORT}"] if self._over_vsock else [])]
        if subprocess.run(["cc", *options, "-o", agent, Path(__file__).with_name("agent.c")]).returncode:
            raise ContenderUnavailable(
                "the baseline's agent did not compile: it needs a static C library, as in libc6-dev"
            )
        drivers = modules_in_load_order(bootimage.kernel_modules(bootimage.cache_dir(), print), _DRIVERS).values()
        files = {"init": agent.read_bytes(), "disk/empty": b""}
        files |= {f"modules/{order:02}": module for order, module in enumerate(drivers)}
        result.write_bytes(cpio.archive(files, {"dev/console": (5, 1)}))
        return result
