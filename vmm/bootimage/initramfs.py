"""The initramfs: envd, just as much of Python as it imports, and the drivers that it loads."""

import re
import subprocess
from pathlib import Path

import msgpack

import envd
from vmm import x86
from vmm.bootimage import cpio
from vmm.bootimage.cache import BuildError, Progress, cached
from vmm.bootimage.debian import unpacked_packages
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
_PYTHON = "usr/bin/python3"
_INIT = f"#!/{_PYTHON} -ISBXutf8\nfrom envd.guest.main import main\nmain()\n"
_DEVICES = {"dev/console": (5, 1), "dev/urandom": (1, 9)}  # Python needs both before anything is mounted.
_LOADER = Path(x86.LIBRARY_FOLDER, Path(x86.LOADER).name)

_ENVD = Path(envd.__file__).parent
_COMPILE_ENVD = Path(__file__).with_name("compile_envd.py")


def initramfs(cache: Path, progress: Progress) -> Path:
    root = unpacked_packages(cache, progress)

    def build(result: Path) -> None:
        progress("Packing envd")
        files = _python_with_envd(root, result.parent)
        drivers = modules_in_load_order(kernel_modules(cache, progress), _DRIVERS)
        files |= {f"modules/{index:02}-{name}": module for index, (name, module) in enumerate(drivers.items())}
        archive = cpio.archive(files | {"init": _INIT.encode()}, _DEVICES)
        # QEMU loads it as high as it fits, over the last page of memory, where QEMU 10's firmware keeps ACPI's tables.
        # Only a file of whole pages ends below that one.
        result.write_bytes(archive + bytes(-len(archive) % PAGE))

    sources = [Path(__file__), _COMPILE_ENVD, _ENVD / "protocol.py", *sorted(_ENVD.glob("guest/**/*.py"))]
    return cached(cache, "initramfs", (root.name, [path.read_bytes() for path in sources]), build, progress)


def _python_with_envd(root: Path, scratch: Path) -> dict[str, bytes]:
    frozen = _run_from(root, _PYTHON, "-ISBXutf8", _COMPILE_ENVD, "usr/lib/python3/dist-packages", _ENVD.parent)
    files: dict[str, bytes] = msgpack.unpackb(frozen)
    files[_PYTHON] = (root / _PYTHON).read_bytes()
    files[x86.LOADER] = (root / _LOADER).read_bytes()
    for binary in [_PYTHON, *(name for name in files if name.endswith(".so"))]:
        (scratch / "binary").write_bytes(files[binary])
        for library in re.findall(r"^\t([^/\s]+) => ", _run_from(root, "--list", scratch / "binary").decode(), re.M):
            files[f"{x86.LIBRARY_FOLDER}/{library}"] = (root / x86.LIBRARY_FOLDER / library).read_bytes()
    return files


def _run_from(root: Path, *argv: str | Path) -> bytes:
    """Run one of the guest's programs on the host, with the guest's libraries. Unlike chroot, this needs no rights."""
    command = root / _LOADER, "--library-path", x86.LIBRARY_FOLDER, *argv
    done = subprocess.run(command, cwd=root, env={}, capture_output=True)
    if done.returncode:
        raise BuildError(
            f"The guest's Python could not load envd:\n{done.stderr.decode(errors='replace')}"
            f"If envd is unchanged, delete {root} to have it fetched again."
        )
    return done.stdout
