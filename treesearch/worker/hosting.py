"""Turning settings into a pool of VMs."""

import logging
import shutil
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from storage.disk import DiskServer
from storage.volumes import Volumes
from treesearch.network import Network
from treesearch.settings import Settings
from vmm.confinement.cgroups import open_cgroup
from vmm.instance import Host
from vmm.machine import Monitor
from vmm.network import Policy
from vmm.pool import Limits, Pool
from vmm.tasks import in_thread

log = logging.getLogger(__name__)


@asynccontextmanager
async def open_pool(settings: Settings, monitor: Monitor, volumes: Volumes) -> AsyncIterator[Pool]:
    """All that it makes is under `run/`, which therefore exists at a start only after a crash."""
    folder = settings.data_dir / "run"
    async with AsyncExitStack() as stack:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(0o700, exist_ok=True)
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        disks = DiskServer(volumes.store, folder / "disks")
        stack.callback(disks.close)
        limits = Limits(
            guests=settings.max_vms,
            wait_seconds=settings.queue_seconds,
            hot_bytes=settings.hot_memory_mib << 20,
            images=settings.max_images,
            spares_per_image=settings.spare_monitors,
        )
        cgroup = stack.enter_context(open_cgroup())
        if missing := [*await in_thread(monitor.missing_protections), *cgroup.missing]:
            log.info("Monitors run without these protections: %s. `treesearch doctor` says why.", ", ".join(missing))
        gateway = None
        if settings.network:
            from vmm.network.gateway import open_gateway

            gateway = await stack.enter_async_context(open_gateway(settings.dns))
        pool = Pool(Host(monitor, volumes, disks, folder, gateway, cgroup), limits)
        stack.push_async_callback(pool.close)
        yield pool


def policy(network: Network | None) -> Policy | None:
    return Policy(tuple(network.allow), tuple(network.deny)) if network else None
