"""Snapshots of a first boot: made once into the user's cache, and linked from there into each data directory.

With the base disk that is the `base` template. With no disk it is a bare guest, which builds restore over their own.
"""

import fcntl
import hashlib
import logging
import shutil
import time
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, ValidationError

from envd.protocol import Refused
from storage.concurrency import in_thread
from storage.errors import BrokenBlob
from storage.maps import Volume
from storage.sectors import file_deltas
from storage.store import BlobPin, Store
from treesearch.guest.client import EnvdOperations
from treesearch.guest.execute import execute
from treesearch.guest.rpc import with_deadline
from treesearch.models.actions import Run
from vmm import bootimage, x86
from vmm.compatibility import Compatibility
from vmm.machine import BootFiles, MachineConfig, MachineError
from vmm.manifest import Manifest
from vmm.memory.zeroing import zeroes_freed_pages
from vmm.pool import Pool
from vmm.runtime import Guest

log = logging.getLogger(__name__)

# Run before the snapshot, so that every fork finds these programs in its page cache.
_WARM_UP = "ls / | cat; touch /f; rm /f; bash -lc true; python3 -c 'import json, os, re, subprocess'; sync"
_SETTLING_ROUNDS = 20
_BOOTS = 3
_TIMER = "/sys/devices/system/clockevents/clockevent0/current_device"
_UNUSED_SECONDS = 7 * 86400


class _Cached(BaseModel):
    manifest: Manifest
    blobs: list[str]


def version(files: BootFiles, disk: Path | MachineConfig, compatibility: Compatibility, warm_up: str = "") -> str:
    """Changes with anything that the snapshot is made from."""
    name, machine_config = (None, disk) if isinstance(disk, MachineConfig) else (disk.name, MachineConfig())
    zeroing = zeroes_freed_pages(machine_config.memory_mib)
    arguments = x86.kernel_arguments(compatibility.monitor, compatibility.accelerator, zeroing)
    parts = files.kernel.name, files.initramfs.name, arguments, name, compatibility, machine_config, warm_up + _WARM_UP
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


async def snapshot(
    pool: Pool, pin: BlobPin, files: BootFiles, disk: Path | MachineConfig, warm_up: str = ""
) -> Manifest:
    """`disk` is a base disk, or the hardware of a bare guest. `warm_up` is shell lines to run before the usual ones."""
    folder = bootimage.cache_dir() / "snapshots" / version(files, disk, pool.host.monitor.compatibility, warm_up)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_suffix(".lock").open("w") as lock:
        await in_thread(fcntl.flock, lock, fcntl.LOCK_EX)
        with suppress(FileNotFoundError, ValidationError, BrokenBlob):
            return await in_thread(_load, folder, pin)
        log.info("Booting %s, once", "the base template" if isinstance(disk, Path) else f"a bare guest of {disk}")
        manifest = await _boot(pool, pin, files, disk, warm_up)
        await in_thread(_save, folder, _Cached(manifest=manifest, blobs=pin.digests), pin.store)
        return manifest


async def settle(instance: Guest) -> None:
    """Python rewrites its bytecode as it first runs it. Have envd get that done once, and not in every fork."""
    for _ in range(_SETTLING_ROUNDS):
        instance.envd.handshake()
        await exercise(instance)


async def exercise(instance: Guest) -> None:
    await execute(instance.envd, Run(run="true"))


async def _boot(pool: Pool, pin: BlobPin, files: BootFiles, disk: Path | MachineConfig, warm_up: str) -> Manifest:
    if isinstance(disk, MachineConfig):
        machine_config, volume = disk, Volume(disk.disk_mib << 20)
    else:
        machine_config = MachineConfig()
        volume, _ = await in_thread(pool.host.volumes.write, pin, Volume(disk.stat().st_size), file_deltas(disk))
    for _ in range(_BOOTS):
        instance = await pool.boot(machine_config, files, volume)
        try:
            guest = EnvdOperations(with_deadline(instance.envd.call, None))
            if await _has_timer(guest):
                await guest.processes.run(["/bin/sh", "-c", warm_up + _WARM_UP])
                await settle(instance)
                return (await instance.capture(pin, may_be_last=True)).manifest
        finally:
            await pool.terminate(instance)
    raise MachineError(f"{_BOOTS} guests in a row booted without a timer; try again when the host is less busy")


async def _has_timer(guest: EnvdOperations) -> bool:
    """On a busy host the kernel may mismeasure its timer and turn it off. Then no sleep or timeout would ever end."""
    with suppress(Refused):  # A user's kernel may not say.
        return bool(await guest.files.read_all(_TIMER))
    return True


def _load(folder: Path, pin: BlobPin) -> Manifest:
    cached, store = _Cached.model_validate_json((folder / "manifest.json").read_bytes()), Store(folder)
    for digest in cached.blobs:
        store.verify(digest)
    for digest in cached.blobs:
        pin.link(store.path(digest), digest)
    pin.sync()
    (folder / "manifest.json").touch()
    return cached.manifest


def _save(folder: Path, cached: _Cached, source: Store) -> None:
    for other in folder.parent.glob("*/manifest.json"):
        if time.time() - other.stat().st_mtime > _UNUSED_SECONDS:
            shutil.rmtree(other.parent, ignore_errors=True)
    shutil.rmtree(folder, ignore_errors=True)
    store = Store(folder)
    store.open_for_writing()
    with BlobPin(store) as pin:
        for digest in cached.blobs:
            pin.link(source.path(digest), digest)
    (folder / "manifest.json").write_text(cached.model_dump_json())
