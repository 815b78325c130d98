"""What a process needs in order to run VMs, and turning settings into a pool of them."""

import asyncio
import fcntl
import logging
import os
import resource
import shutil
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import TextIO

from storage.disk import DiskServer
from storage.volumes import Volumes
from treesearch.errors import Conflict
from treesearch.network import Network
from treesearch.settings import Settings
from vmm.binaries import restorers_beside
from vmm.confinement.cgroups import open_cgroup
from vmm.guest import cache_dir
from vmm.instance import Host
from vmm.machine import Monitor
from vmm.network import Policy
from vmm.pool import Limits, Pool
from vmm.tasks import in_thread

log = logging.getLogger(__name__)


def prepare_process() -> None:
    os.umask(0o077)
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def widen_loop() -> None:
    """Threads here mostly wait on the disk, so a few slow captures must not hold up the rest."""
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(64))


def lock_folder(data_dir: Path) -> TextIO:
    data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    file = (data_dir / "lock").open("w")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise Conflict(f"another server is using {data_dir}; stop it, or choose another --data-dir") from None
    return file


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
        restorers = await in_thread(
            restorers_beside, monitor, cache_dir(), settings.firecracker, settings.refuse_unsafe_balloon
        )
        pool = Pool(Host(monitor, volumes, disks, folder, gateway, cgroup), limits, restorers)
        stack.push_async_callback(pool.close)
        yield pool


def policy(network: Network | None) -> Policy | None:
    return Policy(tuple(network.allow), tuple(network.deny)) if network else None
