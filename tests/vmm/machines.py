"""Bare machines for tests, on the monitor that TREESEARCH_MONITOR names."""

import os
import subprocess
import tempfile
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from envd.client import EnvdClient
from vmm.bootimage import base_disk, boot_files, cache_dir
from vmm.machine import PAGE, LaunchConfig, MachineConfig
from vmm.monitors.firecracker.machine import Firecracker
from vmm.monitors.qemu import Qemu

TIMEOUT = 600


def monitor_under_test():
    if os.environ.get("TREESEARCH_MONITOR") == "firecracker":
        return Firecracker(Path(os.environ["TREESEARCH_FIRECRACKER"]))
    return Qemu("kvm" if os.environ.get("TREESEARCH_ACCELERATOR") == "kvm" else "tcg")


@dataclass
class Snapshot:
    machine_config: MachineConfig
    state: bytes
    pages: np.ndarray
    contents: np.ndarray
    disk: Path

    def write_to(self, image):
        with image.open("r+b") as file:
            rows = np.flatnonzero(np.diff(self.pages, prepend=-2) != 1)
            for row, run in zip(rows, np.split(self.contents, rows[1:]), strict=True):
                os.pwrite(file.fileno(), run, int(self.pages[row]) * PAGE)


class Guest:
    def __init__(self, machine, launch):
        self.machine, self.launch = machine, launch
        self.envd = EnvdClient(machine.connect)
        self.envd.handshake(TIMEOUT)

    async def sh(self, line):
        reply = await self.envd.call("run", TIMEOUT, argv=["/bin/sh", "-c", line], timeout=TIMEOUT)
        assert reply["exit_code"] == 0, reply
        return reply["stdout"].decode().strip()

    async def has_balloon(self):
        return "0x0005" in (await self.sh("cat /sys/bus/virtio/devices/*/device")).split()

    async def capture(self):
        self.envd.suspend()
        state = await self.machine.capture()
        pages = self.machine.written_pages()
        return Snapshot(self.launch.machine_config, state, pages, self.machine.read_pages(pages), self.launch.disk)

    async def resume(self):
        await self.machine.resume()
        self.envd.handshake(TIMEOUT)


class Machines:
    """Makes machines, and ends them all."""

    def __init__(self):
        self.monitor = monitor_under_test()
        self.files = boot_files(cache_dir(), print)
        self.cleanup = AsyncExitStack()
        # Longer than a socket's address may be, with characters that QEMU's options and /proc/PID/maps treat specially.
        self.folder = Path(self.cleanup.enter_context(tempfile.TemporaryDirectory(prefix="a, b" + "c" * 120)))

    def launch(self, machine_config, disk=None):
        home = Path(tempfile.mkdtemp(dir=self.folder))
        launch = LaunchConfig(machine_config, home / "machine", home / "image", home / "disk")
        launch.folder.mkdir()
        for path, mib in ((launch.image, machine_config.memory_mib), (launch.disk, 1)):
            path.touch()
            os.truncate(path, mib << 20)
        if disk:
            subprocess.run(["cp", "--sparse=always", disk, launch.disk], check=True)
        return launch

    async def prepare(self, launch):
        machine = await self.monitor.prepare(launch)
        self.cleanup.push_async_callback(machine.kill)
        return machine

    async def boot(self, machine_config, **options):
        launch = replace(self.launch(machine_config, base_disk(cache_dir(), print)), **options)
        machine = await self.monitor.boot(launch, self.files)
        self.cleanup.push_async_callback(machine.kill)
        return self._guest(machine, launch)

    async def restore(self, *chain, image=None, **options):
        """The image is written only once the monitor waits on it, as when monitors are started ahead of need."""
        launch = self.launch(chain[-1].machine_config, chain[-1].disk)
        launch = replace(launch, image=image or launch.image, **options)
        machine = await self.prepare(launch)
        assert len(machine.written_pages()) == 0
        for snapshot in () if image else chain:
            snapshot.write_to(launch.image)
        await machine.restore(chain[-1].state)
        return self._guest(machine, launch)

    def _guest(self, machine, launch):
        guest = Guest(machine, launch)
        self.cleanup.callback(guest.envd.close)
        return guest
