"""The contract that both runtimes keep: virtual machines, and gVisor. Nothing above it asks which one runs a guest."""

import math
from collections.abc import Awaitable, Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from envd.client import EnvdClient
from storage.disk.client import DiskServer
from storage.maps import Volume
from storage.stalls import Span, Stalls
from storage.store import BlobPin
from storage.volumes import Volumes
from vmm.compatibility import VM, Compatibility
from vmm.confinement.cgroups import Cgroup
from vmm.machine import BootFiles, MachineConfig, MachineError, Monitor
from vmm.manifest import Manifest
from vmm.network.policy import Policy

if TYPE_CHECKING:
    from vmm.network.gateway import Gateway

CLOCK_TOLERANCE = 0.25
"""Seconds by which a stopped guest's clock may be ahead of its snapshot's, if it is to stand in for that."""


class Unsupported(MachineError):
    """That runtime cannot do this on any host. The message names the feature, and what to use instead."""


@dataclass(frozen=True)
class HostResources:
    """What every guest on one host shares."""

    monitor: Monitor
    """The one that boots new VMs."""
    volumes: Volumes
    disks: DiskServer
    folder: Path
    gateway: "Gateway | None" = None
    cgroup: Cgroup = field(default_factory=lambda: Cgroup({}))
    loop_stalls: Stalls = field(default_factory=Stalls)
    """When the server's event loop stood still."""


@dataclass(frozen=True)
class CapturedState:
    manifest: Manifest
    memory_bytes: int
    disk_bytes: int


class Guest(Protocol):
    """Booted or restored, then captured and resumed any number of times, then closed."""

    envd: EnvdClient
    manifest: Manifest
    """The snapshot that it last was, and that its next capture is a delta over."""
    stale_at: float
    """The monotonic time from which a stopped guest differs from a new fork of its snapshot."""

    scratch_is_memory: bool
    """Whether what it writes takes the host's memory until a capture, and not the host's disk."""

    @property
    def machine_config(self) -> MachineConfig: ...

    @property
    def alive(self) -> bool: ...

    # Running

    async def preload(self, manifest: Manifest) -> None:
        """Do all of a restore but its last step, which starts the guest's clock. That is left to `resume`."""

    async def restore(self, manifest: Manifest) -> None: ...

    async def pause(self) -> None:
        """Stop the guest until `resume`, and store nothing."""

    async def stop(self) -> object:
        """Stop it as a capture does, and store nothing."""

    async def resume(self) -> None: ...

    def stop_clock_in_snapshots(self) -> None:
        """From its next capture on, in all that descend from it too, no timer counts the time that they are stored."""

    def set_idle(self, idle: bool) -> None:
        """An idle one holds nothing that is not stored, so it is killed if a signal stops it."""

    async def reclaim(self) -> None:
        """Have a running guest give back what memory it can spare."""

    async def close(self) -> None: ...

    # Capturing

    async def capture(self, pin: BlobPin, may_be_last: bool = False) -> CapturedState:
        """Stop the guest and store it durably. If that fails, the next capture still holds every change.

        With `may_be_last`, one that is not worth keeping hot need not stay fit to be captured again.
        """

    async def capture_disk(self, pin: BlobPin) -> Volume:
        """Stop the guest and store its files alone, as an ext4 disk."""

    # The network

    async def set_network(self, policy: Policy | None) -> None:
        """In force on return. None closes everything."""

    async def set_fork_network(self, policy: Policy | None) -> None:
        """For a fork that is about to start, which lost nothing if the network failed while it waited."""

    def relying_on_network(self) -> AbstractContextManager[None]:
        """For a command, whose failure is not its own if the server's side of its network failed."""

    # Whether the host has failed it

    @property
    def stopped_seconds(self) -> float:
        """How long a signal has now kept its process stopped."""

    def stalls(self, since: float, through_loop: bool) -> list[Span]:
        """Those known without asking the disk server. The event loop's count for work that passes `through_loop`."""

    def disk_stalls(self, since: float) -> list[Span]:
        """When its disk kept it waiting. Blocks."""

    def check(self) -> None:
        """Raise the cause, if it has been given an I/O error. Blocks."""

    # What it takes of the host. All but `hot_bytes` block.

    @property
    def hot_bytes(self) -> float:
        """The memory that keeping it stopped costs. It is `NOT_WORTH_KEEPING` if a restore is the better start."""

    def resident_bytes(self) -> int: ...

    def scratch_bytes(self, with_backlog: bool) -> int:
        """What it has written since its last capture, as far as that is cheap to tell."""

    def image_bytes(self) -> int:
        """The disk that is taken by the files which it was restored from, and shares with others."""

    def unsaved_memory_bytes(self) -> int:
        """The most that a capture would write beyond `scratch_bytes`. It may be slow."""


NOT_WORTH_KEEPING = math.inf


class Runtime(Protocol):
    """Makes guests, and keeps ready what makes that quick. The pool decides how many there may be."""

    @property
    def compatibilities(self) -> Sequence[Compatibility]:
        """One for each series of releases whose snapshots this host restores."""

    @property
    def can_keep_stopped(self) -> bool:
        """Whether a guest that has run and been stopped stays as good as a new fork."""

    async def accept(self, manifest: Manifest) -> None:
        """Raise `CannotRestore`, or get whatever program restoring it takes."""

    async def boot(
        self, machine_config: MachineConfig, files: BootFiles, disk: Volume, network: Policy | None
    ) -> Guest:
        """A running guest whose files are those of an ext4 disk."""

    async def take(self, manifest: Manifest) -> Guest:
        """A guest that waits to be restored to a snapshot which was accepted."""

    def has_spare(self, like: Guest) -> bool:
        """Whether the next fork like this one will find its process started."""

    def refill(self, like: Guest) -> None:
        """In the background, start processes for more forks like this one."""

    def add_spare(self, near: Manifest, wanted: int) -> Awaitable[object] | None:
        """Start one more process for forks near a snapshot, unless `wanted` wait. Others keep only the usual few."""

    def prepare_for(self, manifest: Manifest, hot: Collection[Guest]) -> list[Guest]:
        """In the background, get ready for a fork near `manifest`. Returns those `hot` guests that are in the way."""

    def image_bytes(self) -> int:
        """The disk that it takes for guests to be restored from."""

    async def free(self, near: Manifest | None, everything: bool) -> None:
        """Remove the unused images whose snapshot has left this host, or all. One may stay if it is close to `near`."""

    async def close(self) -> None:
        """Call it once every guest is closed."""


def files_of(manifest: Manifest, needed_for: str) -> Volume:
    """The ext4 disk that holds a snapshot's files."""
    if manifest.runtime != VM:
        raise no_disk(needed_for)
    return manifest.disk


def no_disk(needed_for: str) -> Unsupported:
    return Unsupported(
        f"{needed_for} is not supported on gVisor, where the files that a guest writes stay in its memory. "
        'Use a tree with runtime="vm"'
    )
