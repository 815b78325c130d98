"""Turning settings into a monitor, a network and a pool of VMs."""

import shutil
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from storage.concurrency import in_thread
from storage.disk.client import DiskServer
from storage.disk.ublk.control import UblkUnusable, require_ublk
from storage.store import Store
from storage.volumes import Volumes
from treesearch.models.network import Network
from treesearch.server_process import lock_folder, temporary_data_dir
from treesearch.settings import Settings
from vmm import bootimage
from vmm.compatibility import GVISOR, VM
from vmm.confinement.cgroups import open_cgroup
from vmm.gvisor.runtime import GvisorRuntime
from vmm.machine import MachineError, Monitor
from vmm.monitors.firecracker.binaries import installed_monitors
from vmm.network.policy import Policy
from vmm.pool import Limits, Pool
from vmm.probe.candidates import Prober
from vmm.probe.choice import Choice, StoredSnapshots, choose
from vmm.runtime import HostResources
from vmm.vms import VmRuntime

if TYPE_CHECKING:
    from vmm.network.gateway import Gateway

GVISOR_ADVICE = (
    "Without KVM, a VM emulates every instruction. gVisor runs programs on the CPU itself, so tests and compilers "
    'are much faster there. Give --runtime gvisor, or runtime="gvisor" to a tree; docs/runtimes.md has its limits.'
)


def open_network(settings: Settings) -> AbstractAsyncContextManager["Gateway | None"]:
    if not settings.network:
        return nullcontext()
    from vmm.network.gateway import open_gateway

    return open_gateway(settings.dns)


@asynccontextmanager
async def open_pool(
    settings: Settings, monitor: Monitor, volumes: Volumes, gateway: "Gateway | None" = None
) -> AsyncIterator[Pool]:
    """All that it makes is under `run/`, which therefore exists at a start only after a crash."""
    folder = settings.data_dir / "run"
    async with AsyncExitStack() as stack:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(0o700, exist_ok=True)
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        disks = DiskServer(volumes.store, folder / "disks")
        stack.callback(disks.close)
        limits = Limits(settings.max_vms, settings.queue_seconds, settings.hot_memory_mib << 20)
        cgroup = stack.enter_context(open_cgroup())
        monitors = await in_thread(
            installed_monitors, monitor, bootimage.cache_dir(), settings.firecracker, settings.refuse_unsafe_balloon
        )
        host = HostResources(monitor, volumes, disks, folder, gateway, cgroup)
        kept = settings.max_images, settings.spare_monitors
        gvisor = GvisorRuntime(host, settings.runsc, *kept)
        await gvisor.look_for_runsc()
        pool = Pool(host, limits, {VM: VmRuntime(host, monitors, *kept), GVISOR: gvisor})
        stack.push_async_callback(pool.close)
        yield pool


async def choose_monitor(
    settings: Settings, volumes: Volumes, stored: StoredSnapshots, progress: Callable[[str], None], retry: bool = False
) -> Choice:
    """Its trials run in the data directory, which the caller has locked. `retry` disregards remembered failures."""
    cache, offline = bootimage.cache_dir(), settings.model_copy(update={"spare_monitors": 0})
    if ublk := settings.disk_transport == "ublk":
        try:
            await in_thread(require_ublk)
        except UblkUnusable as error:
            raise MachineError(str(error)) from error
    files = await in_thread(bootimage.boot_files, cache, progress, settings.kernel)
    opening = partial(open_pool, offline, volumes=volumes)
    prober = Prober(files, cache, settings.firecracker, opening, progress, retry, ublk)
    choice = await choose(settings.monitor, settings.accelerator, stored, prober)
    if (wanted := settings.disk_transport) not in ("auto", choice.monitor.disk_transport):
        fix = "Set disk_transport to auto" + ", or monitor to qemu" * (wanted == "nbd")
        raise MachineError(f"This host's monitor cannot take its disks through {wanted}. {fix}. {choice.reason}")
    return choice


async def preview_choice(
    settings: Settings,
    progress: Callable[[str], None],
    stored: StoredSnapshots | None = None,
    home: Path | None = None,
    retry: bool = False,
) -> Choice:
    """What a server would choose, found in a temporary data directory under `home`."""
    with temporary_data_dir(home) as folder, lock_folder(folder):
        (store := Store(folder / "store")).open_for_writing()
        there = settings.model_copy(update={"data_dir": folder})
        return await choose_monitor(there, Volumes(store), stored or StoredSnapshots(), progress, retry)


def policy(network: Network | None) -> Policy | None:
    return Policy(tuple(network.allow), tuple(network.deny)) if network else None
