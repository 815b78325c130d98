"""The proof that a monitor works: a small guest goes the whole way that a server's guests go.

The outcomes of slow trials are remembered in the cache until the host reboots.
"""

import asyncio
import errno
import hashlib
import os
import shutil
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from tempfile import NamedTemporaryFile

from pydantic import BaseModel, ValidationError

from envd.protocol import Disconnected, Refused
from storage.concurrency import in_thread, uncancellable
from storage.errors import StorageError
from storage.maps import Volume
from storage.sectors import SECTOR, file_deltas
from storage.space import is_disk_full
from storage.store import BlobPin
from vmm.bootimage import tools
from vmm.instance import Instance
from vmm.machine import BootFiles, MachineConfig, MachineError
from vmm.memory.image import MemoryImage
from vmm.pool import Pool
from vmm.runtime import HostResources

_GUEST = MachineConfig(memory_mib=256, disk_mib=8)
_EXTENTS, _SYNCHRONOUS = 0x80000, 0x8


class TrialFailed(Exception):
    """The message names the step, and passes on what the layer that failed has said."""


class SlowBoot(TrialFailed):
    """It may be the host's load, and not its KVM."""


async def start_monitor(host: HostResources) -> None:
    """Serve a disk and start a confined monitor on it, with no guest. Quick enough to do at every start."""
    image = MemoryImage(host.folder, _GUEST, host.volumes)
    instance = Instance(host, image)
    try:
        async with _step("starting it on a disk"):
            await instance.prepare()
    finally:
        await instance.close()
        await image.remove()


async def run_guest(pool: Pool, files: BootFiles, timeout: float) -> None:
    """Boot within `timeout` seconds, write to the disk, capture, restore and read back. It leaves no blob behind."""
    if shutil.disk_usage(pool.host.folder).free < 3 * _GUEST.disk_mib << 20:  # mke2fs and the guest would hide why.
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    host, pin = pool.host, BlobPin(pool.host.volumes.store)
    unread, written = os.urandom(SECTOR), os.urandom(SECTOR)
    try:
        disk = await in_thread(_disk_with, host, pin, unread)
        try:
            async with _step("a trial boot"), asyncio.timeout(timeout):
                first = await pool.boot(_GUEST, files, disk)
                await first.envd.call("health", None)
        except TimeoutError:
            raise SlowBoot(f"no guest boots within {timeout:g} s") from None
        async with _step("a trial guest's disk write"):
            await first.envd.call("write", path="/written", data=written)
        async with _step("a trial capture"):
            manifest = (await first.capture(pin)).manifest
            stored = await in_thread(host.volumes.read, manifest.disk, 0, manifest.disk.size // SECTOR)
        if written not in stored.tobytes():
            raise TrialFailed("a trial capture lacks what the guest wrote to its disk")
        await uncancellable(pool.terminate(first))
        async with _step("a trial restore"):
            second, _ = await pool.fork(manifest)
            # One comes out of the restored memory. The other was never read, so it must come from the disk.
            found = [(await second.envd.call("read", path=path))["data"] for path in ("/written", "/unread")]
        if found != [written, unread]:
            raise TrialFailed("a restored trial guest reads back other data than was written")
    finally:
        await uncancellable(asyncio.gather(*map(pool.terminate, list(pool.running))))
        pin.release(abandon=True)


@asynccontextmanager
async def _step(name: str) -> AsyncIterator[None]:
    try:
        yield
    except (MachineError, StorageError, Disconnected, Refused, OSError) as error:
        if isinstance(error, TimeoutError) or is_disk_full(error):
            raise
        said, _, console = str(error).partition("\nIts console ends:")
        ending = f" (its console ends with {console.splitlines()[-1].strip()!r})" if console else ""
        raise TrialFailed(f"{name} failed: {' '.join(said.split()).rstrip('.')}{ending}") from error


def _disk_with(host: HostResources, pin: BlobPin, unread: bytes) -> Volume:
    file, contents = host.folder / "trial-disk", host.folder / "trial-files"
    contents.mkdir()
    (contents / "unread").write_bytes(unread)
    tools.run([tools.find("mke2fs", "e2fsprogs"), "-q", "-t", "ext4", "-d", contents, file, f"{_GUEST.disk_mib}M"])
    # The guest has no program to sync with, so its files inherit the flag that makes every write wait for the disk.
    flag = f"set_inode_field / flags {_EXTENTS | _SYNCHRONOUS}"
    tools.run([tools.find("debugfs", "e2fsprogs"), "-w", "-R", flag, file])
    return host.volumes.write(pin, Volume(file.stat().st_size), file_deltas(file))[0]


class TrialResult(BaseModel):
    failure: str | None = None
    busy: bool = False
    """It ran out of time on a busy host, so it holds only while the host is busy."""


def host_load() -> float:
    """Tasks that want to run, for each core. Above 1 the host is busy."""
    return os.getloadavg()[0] / (os.cpu_count() or 1)


def recall(cache: Path, key: object) -> TrialResult | None:
    with suppress(OSError, ValidationError):
        result = TrialResult.model_validate_json(_result_path(cache, key).read_bytes())
        return None if result.busy and host_load() <= 1 else result
    return None


def remember(cache: Path, key: object, result: TrialResult) -> None:
    path = _result_path(cache, key)
    with suppress(OSError):  # With a full or read-only cache, the next start only has to ask again.
        path.parent.mkdir(parents=True, exist_ok=True)
        with NamedTemporaryFile("w", dir=path.parent, delete=False) as draft:
            draft.write(result.model_dump_json())
        os.replace(draft.name, path)


def _result_path(cache: Path, key: object) -> Path:
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    return cache / "verdicts" / hashlib.sha256(f"{boot} {os.geteuid()} {key!r}".encode()).hexdigest()[:32]
