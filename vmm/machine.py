"""The contract that both monitors keep. Nothing above `vmm` knows which one runs."""

import socket
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from storage.disk.client import DiskTransport
from storage.stalls import Stalls
from vmm.compatibility import Compatibility

PAGE = 4096
GUEST_MAC = "06:00:00:00:00:02"

PageNumbers = NDArray[np.int64]
"""Sorted, distinct positions in the memory image, in units of `PAGE`."""


class MachineError(Exception):
    """A monitor could not do what was asked. The message says why, with the end of its console where that helps."""


class MachineGone(MachineError):
    """The monitor's process has ended: the guest panicked, powered off or was killed."""


class MachineStalled(MachineError):
    """The monitor's process lives, but does not answer."""


class MonitorUnusable(MachineError):
    """This host cannot run that monitor."""

    def __init__(self, cause: str, fix: str = "") -> None:
        """Without a `fix`, the cause names its own."""
        super().__init__(f"{cause}. {fix}." if fix else f"{cause}.")


@dataclass(frozen=True)
class MachineConfig:
    """The hardware that a guest boots with and keeps in every descendant."""

    vcpus: int = 1
    memory_mib: int = 512
    disk_mib: int = 8192


@dataclass(frozen=True)
class BootFiles:
    """Needed for the first boot alone: afterwards both live in the guest's memory."""

    kernel: Path
    initramfs: Path


@dataclass(frozen=True)
class LaunchConfig:
    """The host's side of one machine. The caller makes it, and removes it once the machine is killed."""

    machine_config: MachineConfig
    folder: Path
    """Empty and private to this machine."""
    image: Path
    """Guest memory, mapped privately and never written. All zeros for a first boot."""
    disk: socket.socket | Path
    """A connection to an NBD server or a file, as `Monitor.disk_transport` asks."""
    network: int | None = None
    """A network namespace whose tap the guest's NIC is joined to. With None, the NIC leads nowhere."""
    admit: Callable[[int], None] | None = None
    """Puts the monitor's process under the host's limits. Blocks."""
    tun: int | None = None
    """/dev/net/tun, opened in `network`, which an ordinary user's server cannot enter."""
    zero_freed_pages: bool = False
    """For a first boot, unless the monitor has a reason not to. The kernel keeps to it in every descendant."""


class Machine(Protocol):
    """One monitor process. It dies with the process that started it."""

    @property
    def pid(self) -> int: ...

    @property
    def alive(self) -> bool: ...

    @property
    def stalls(self) -> Stalls:
        """When a signal kept its process stopped."""

    def set_idle(self, idle: bool) -> None:
        """An idle one holds nothing that is not stored, so it is killed if a signal stops it. A new one is idle."""

    async def restore(self, state: bytes) -> None:
        """Load device state over the image and the disk as they are now, and let the guest run. Called once."""

    async def capture(self) -> bytes:
        """Stop the guest and return its device state. Until `resume`, neither its memory nor its disk changes."""

    def written_pages(self) -> PageNumbers:
        """The pages that may differ from the image. Blocks; the guest must be stopped."""

    def read_pages(self, pages: PageNumbers) -> NDArray[np.uint8]:
        """The guest's view of `pages`, one row each. Blocks; the guest must be stopped."""

    async def pause(self) -> None:
        """Stop the guest and save nothing. It can still be captured."""

    async def resume(self) -> None:
        """Let the guest run on after `pause` or `capture`, even a failed one. Connections to envd may be dead."""

    async def reclaim(self, free_mib: int) -> None:
        """Have a running guest give that much of its free memory back to the host. It must have a balloon."""

    def resident_bytes(self) -> int:
        """The monitor's share of the host's memory (PSS). Blocks."""

    async def connect(self) -> socket.socket:
        """A new non-blocking byte stream to envd, for the caller to close. It counts only once envd answers on it."""

    async def kill(self) -> None:
        """End the process and wait for it. Safe to repeat."""

    def console(self) -> str:
        """The last few KiB that the guest and the monitor printed."""


class Monitor(Protocol):
    @property
    def compatibility(self) -> Compatibility: ...

    @property
    def disk_transport(self) -> DiskTransport: ...

    @property
    def gives_balloon(self) -> bool:
        """Whether the guests that it boots have a balloon. They do only where that is safe."""

    @property
    def pause_stops_clock(self) -> bool:
        """If not, a guest's monotonic time runs on while it is stopped. A restore always starts it where it was."""

    @property
    def can_take_over(self) -> bool:
        """Whether a new process can restore a guest on the folder, disk and network that a stopped one still holds."""

    def missing_protections(self) -> dict[str, str]:
        """Which of "user", "network" and "files" this host cannot confine, each with its fix. Blocks."""

    async def boot(self, launch: LaunchConfig, files: BootFiles) -> Machine:
        """Start a guest from its kernel. It is running, though perhaps not yet answering, on return."""

    async def prepare(self, launch: LaunchConfig) -> Machine:
        """Start a process that waits for `restore`. Until then the image and the disk may still change under it."""
