"""What the service may ask of the hosts: one protocol for their VMs, and one for their blobs.

A single server implements them with `HostVms` and `HostStore`, and a cluster with `ClusterVms` and `ClusterStore`.
`tests/treesearch/test_worker_contract.py` holds both to what is written here.

Arguments and results are plain values, so a call may cross a network. Every failure is a `TreesearchError`. A worker
knows nothing of trees, and its callers know nothing of how a guest is run: a `Manifest` names the blobs of a snapshot,
and only the worker that restores it gives them a meaning.
"""

import os
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from storage.maps import Volume
from treesearch.models.actions import Action, Observation
from treesearch.models.network import Network
from treesearch.models.records import HostRecord, HostStatus, Size, Timings
from treesearch.worker.archives import ArchiveContents, Snapshots
from treesearch.worker.features import Feature
from vmm.machine import MachineConfig
from vmm.manifest import Manifest
from vmm.probe.choice import StoredSnapshots


@dataclass
class Capture:
    """A snapshot that was just stored. Its `blobs` are all that it needs beyond what its parent does.

    They are safe from collection until its `pin` is released.
    """

    manifest: Manifest
    pin: str
    blobs: list[str]
    size: Size
    timings: Timings
    observation: Observation | None = None

    @staticmethod
    def merged(captures: list["Capture"]) -> "Capture":
        """Successive captures of one VM as a single one, under the last one's pin."""
        size = Size(**{name: sum(getattr(each.size, name) for each in captures) for name in Size.model_fields})
        return replace(captures[-1], blobs=[digest for each in captures for digest in each.blobs], size=size)


@dataclass(frozen=True)
class Allowance:
    """What a guest may still store, which is negative once a limit is overshot, and what its error calls that limit."""

    bytes: int
    name: str


class VmManager(Protocol):
    """Runs guests. `open` and `boot` return the id of a VM, which is the caller's until it calls `close`.

    Using a VM that has died or been closed raises `GuestDied`. The caller keeps a manifest's blobs from collection for
    as long as it uses them. A `Capture` is durable when it is returned. In a cluster the repository has its blobs too,
    unless the action of a `step` has turned `wait_for_upload` off.

    What a guest's runtime cannot do raises `Incompatible`.

    Captures with the same `scope` may point into each other's layers, and then list those among their `blobs`. Their
    sizes tell what the others hold, so a scope must not span projects.

    A guest that goes on writing to its disk far past its `Allowance`, or past what its host has room to capture, is
    stopped. Calls to it then raise `BudgetSpent` or `NoSpace`. An open VM that was stopped can still be captured.
    """

    async def start(self, present: str | None = None, stored: Callable[[], StoredSnapshots] = StoredSnapshots) -> str:
        """Get ready to restore what is `stored`. Returns the version of `base`: the `present` one, if it can be."""

    async def stop(self) -> None:
        """End every open VM. It is safe without `start`."""

    # Capacity

    @property
    def max_vms(self) -> int: ...

    @property
    def capacity(self) -> int:
        """How many steps and open VMs there may be now: `max_vms`, and those that take no room on a ready host."""

    @property
    def is_failing(self) -> bool:
        """Whether some host's watch over what its guests write, or its compression, has failed and will start again."""

    async def hosts(self, sandboxes: Collection[str] = ()) -> list[HostRecord]:
        """`sandboxes` are the open VMs to count as such."""

    async def crowded(self, vms: list[str]) -> list[str]:
        """Those whose host is short of VMs or of memory."""

    async def make_room(self) -> None:
        """Have each host whose disk is short give up what it keeps only for speed."""

    def is_leaving(self, vm: str) -> bool:
        """Whether its host is being drained, or is gone."""

    # What can be told without a guest

    def require_features(self, runtime: str, features: Iterable[Feature]) -> None:
        """Raise `Incompatible` if that runtime lacks one of them."""

    async def can_restore(self, manifest: Manifest) -> bool:
        """False if the snapshot is of the wrong release or hardware. A host that lacks its runtime may raise."""

    # From snapshot to snapshot

    async def step(
        self,
        manifest: Manifest,
        action: Action,
        network: Network | None = None,
        allowance: Allowance | None = None,
        scope: str | None = None,
    ) -> Capture:
        """Fork a snapshot, run one action, and capture the result, with its observation."""

    async def warm(self, manifest: Manifest, up_to: int | None = None, has_network: bool = False) -> None:
        """Get one fork ready for the next `step` or `open`, unless its host has `up_to` of them, hot ones included.

        Like `expect` and `forget`, it changes only their speed. So a fork that `has_network` does not run yet: with its
        network it might act on the world in vain, and without it, its programs would be refused.
        """

    async def expect(self, manifest: Manifest) -> None:
        """A hint to every host that forks near this snapshot are likely."""

    async def forget(self, states: set[str]) -> None:
        """Drop whatever is kept ready for the snapshots with these values of `Manifest.state`."""

    async def free_images(self, near: Manifest, everything: bool = False) -> None:
        """Give back the disk that idle caches of memory take: those of collected snapshots, or `everything`.

        Each host may keep one that is close to `near`.
        """

    # Open VMs

    async def open(self, manifest: Manifest, network: Network | None = None, beside: str | None = None) -> str:
        """A running fork. One `beside` another goes near it and never waits, so its caller must have seen to room."""

    async def boot(
        self,
        manifest: Manifest,
        machine_config: MachineConfig,
        network: Network | None = None,
        runtime: str | None = None,
    ) -> str:
        """A VM that has a snapshot's files and none of its processes, on `runtime` or else on the snapshot's own."""

    async def run(self, vm: str, action: Action) -> Observation: ...

    async def call(self, vm: str, operation: str, deadline: float | None = 60, /, **arguments: Any) -> Any:
        """One of envd's operations, for `GuestClient`. The reply is the guest's word, and is not checked."""

    async def capture(self, vm: str, resume: bool = True, scope: str | None = None) -> Capture:
        """Store what changed since its last capture. With `resume` it runs on, whether or not that worked.

        Never cancel this, and never abandon the result while the VM is in use: its next capture builds on this one.
        """

    async def is_sound(self, vm: str) -> bool:
        """Whether it could still be captured. One that has been given an I/O error never can."""

    async def check_stalls(self, vm: str, timeout: float) -> None:
        """For a caller whose own `timeout` has just passed: raise `Unreachable` if the host took too much of it.

        `step` and `run` do this themselves.
        """

    async def allow(self, vm: str, allowance: Allowance | None) -> None:
        """Replace its allowance; it opens with none. One that was stopped runs on, if it is within bounds again."""

    async def set_network(self, vm: str, network: Network | None) -> None: ...

    async def pause(self, vm: str) -> None:
        """Stop it, without a snapshot, until `resume` or the end of a `capture`. Calls to it wait meanwhile."""

    async def resume(self, vm: str) -> None: ...

    async def reclaim(self, vm: str) -> None:
        """Take back what memory the guest can spare, which may be none."""

    async def close(self, vm: str) -> None:
        """Closing twice does no harm."""

    # Templates and builds. A build's step stores only a disk, as a snapshot of a `bare` guest that has yet to mount it.

    async def base(self, packages: tuple[str, ...] = (), warm_up: str = "") -> Capture:
        """The `base` template, or one like it with more of Debian's `packages` that has run the script `warm_up`."""

    async def bare(self, machine_config: MachineConfig) -> Capture:
        """A guest that has mounted no disk yet."""

    async def new_disk(self, bare: Manifest, contents: Volume | None = None) -> Capture:
        """A disk of `bare`'s size, with an empty file system or the `contents` of a smaller disk."""

    async def capture_disk(self, vm: str, bare: Manifest) -> Capture:
        """The VM's disk alone. The VM is left stopped, to be closed."""

    async def settle(self, vm: str) -> None:
        """Have a guest that is about to become a template do the work that each of its forks would repeat."""


class BlobStore(Protocol):
    """Keeps the blobs that snapshots are made of, by digest. It works without `VmManager.start`.

    A pin keeps blobs from collection between their making and the commit of the row that names them. Whoever is given
    one, here or in a `Capture`, must release it. Pins do not outlive the process.
    """

    async def pin(self, digests: set[str]) -> str:
        """Pin blobs that exist already."""

    async def pinned(self) -> set[str]: ...

    async def release(self, pin: str, abandon: bool = False) -> None:
        """With `abandon` no row will name its blobs, so those that are new go, and so does a VM kept ready for them."""

    async def digests(self) -> set[str]:
        """Every blob that any host has a copy of."""

    async def needed(self, manifests: list[Manifest]) -> set[str]:
        """Every blob that restoring these snapshots may read."""

    async def memory_in_use(self, manifest: Manifest) -> int:
        """The bytes of the guest's memory that a snapshot holds data for."""

    async def collect(self, roots: list[Manifest], candidates: set[str], dry_run: bool = False) -> tuple[int, set[str]]:
        """Free those `candidates` that neither `roots` nor a pin needs. Returns the bytes freed, and the blobs gone.

        Call it one at a time, and with roots that are current at the call.
        """

    async def compress(self) -> None:
        """Have what earlier releases stored compressed too: in the background, or before this returns if there is none.

        A started `VmManager` compresses new blobs unasked. That changes no count of bytes in either protocol.
        """

    async def verify(self, present: Manifest, target: Manifest, own: list[str]) -> None:
        """Raise `Damaged` unless a VM can go from `present` to `target`, whose `own` blobs are those that it added."""

    async def check(self, manifests: dict[str, Manifest]) -> tuple[int, int, dict[str, list[str]]]:
        """Hash and repair all that they need. Returns its count, its size, and each problem with the keys it hits."""

    async def upload(self, digests: set[str]) -> set[str]:
        """Claim blobs in the repository, and then see that it has them. Returns those with no good copy anywhere."""

    async def stack_layers(self, layers: list[dict[str, Any]]) -> tuple[Volume, str, list[str]]:
        """A disk of third-party overlaybd layers, bottom first, with its pin and its blobs.

        A layer is `{digest, size, origin}`, which stays in its registry, or `{digest, file}`, which is copied in.
        """

    async def write_image(self, path: Path, manifest: Manifest, config: dict[str, Any]) -> None:
        """Write a snapshot's disk as an OCI image."""

    async def write_archive(self, path: Path, snapshots: Snapshots, records: bytes) -> None:
        """`records` is a zstd frame."""

    async def read_archive(self, path: Path) -> tuple[ArchiveContents, str]:
        """Store an archive's blobs, under a pin. One that is malformed raises `InvalidRequest`, and stores nothing."""


@dataclass(frozen=True)
class Worker:
    vms: VmManager
    blobs: BlobStore

    async def status(self) -> HostStatus:
        """The sum over the hosts that answer."""
        each = [host.status for host in await self.vms.hosts() if host.status]
        total: dict[str, Any] = {}
        for name, field in HostStatus.model_fields.items():
            values = [getattr(status, name) for status in each]
            total[name] = ", ".join(sorted(set(values))) if field.annotation is str else sum(values)
        return HostStatus(**total | {"pid": os.getpid()})
