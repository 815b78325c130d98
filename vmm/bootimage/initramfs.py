"""The initramfs: envd, just as much of Python as it imports, and the drivers that it loads."""

from pathlib import Path

import msgpack

from vmm.bootimage import cpio
from vmm.bootimage.cache import Progress, cached
from vmm.bootimage.envd_files import PYTHON, PYTHON_OPTIONS, packed_envd
from vmm.bootimage.kernel import kernel_modules, modules_in_load_order
from vmm.machine import PAGE

_DRIVERS = (
    "virtio_mmio",
    "virtio_blk",
    "virtio_net",
    "virtio_console",
    "virtio_balloon",
    "vmw_vsock_virtio_transport",
    "ext4",
)
_INIT = f"#!/{PYTHON} {PYTHON_OPTIONS}\nfrom envd.guest.main import main\nmain()\n"
_DEVICES = {"dev/console": (5, 1), "dev/urandom": (1, 9)}  # Python needs both before anything is mounted.


def initramfs(cache: Path, progress: Progress) -> Path:
    envd = packed_envd(cache, progress)

    def build(result: Path) -> None:
        files = msgpack.unpackb(envd.read_bytes())
        drivers = modules_in_load_order(kernel_modules(cache, progress), _DRIVERS)
        files |= {f"modules/{index:02}-{name}": module for index, (name, module) in enumerate(drivers.items())}
        archive = cpio.archive(files | {"init": _INIT.encode()}, _DEVICES)
        # QEMU loads it as high as it fits, over the last page of memory, where QEMU 10's firmware keeps ACPI's tables.
        # Only a file of whole pages ends below that one.
        result.write_bytes(archive + bytes(-len(archive) % PAGE))

    return cached(cache, "initramfs", (envd.name, Path(__file__).read_bytes()), build, progress)
