"""The guest's kernel and its modules."""

import lzma
import re
from collections.abc import Iterable
from pathlib import Path

from vmm.bootimage import tools
from vmm.bootimage.cache import BuildError, Progress, cached
from vmm.bootimage.packages import unpacked_packages


def bootable_kernel(cache: Path, progress: Progress, own: Path | None) -> Path:
    source = own or next(unpacked_packages(cache, progress).glob("boot/vmlinuz-*"))

    def unusable(error: Exception) -> BuildError:
        return BuildError(f"Cannot boot {source}: {error}. Name the vmlinux file of a kernel build.")

    def build(kernel: Path) -> None:
        try:
            unpacked = tools.architecture().unpack_kernel(source.read_bytes())
        except (OSError, ValueError) as error:
            raise unusable(error) from error
        kernel.write_bytes(unpacked)

    try:
        status = source.stat()
    except OSError as error:
        raise unusable(error) from error
    return cached(cache, "kernel", (source.resolve(), status.st_size, status.st_mtime_ns), build, progress)


def kernel_modules(cache: Path, progress: Progress) -> Path:
    """The `/lib/modules/VERSION` folder of Debian's kernel. It has no `modules.dep`: see `modules_in_load_order`."""
    return next(unpacked_packages(cache, progress).glob("usr/lib/modules/*"))


def modules_in_load_order(folder: Path, names: Iterable[str]) -> dict[str, bytes]:
    """The named modules, decompressed, each after those it depends on. Built-in ones are left out."""
    files = {_module_name(path.name): path for path in folder.rglob("*.ko*")}
    built_in = {_module_name(Path(line).name) for line in (folder / "modules.builtin").read_text().split()}
    ordered: dict[str, bytes] = {}

    def add(name: str) -> None:
        if name in ordered or name in built_in:
            return
        if name not in files:
            raise BuildError(f"The kernel in {folder} has no module {name}.")
        stored = files[name].read_bytes()
        module = lzma.decompress(stored) if files[name].suffix == ".xz" else stored
        if depends := re.search(rb"\0depends=([^\0]+)", module):
            for dependency in depends[1].decode().split(","):
                add(_module_name(dependency))
        ordered[name] = module

    for name in names:
        add(_module_name(name))
    return ordered


def _module_name(file_name: str) -> str:
    return file_name.partition(".")[0].replace("-", "_")
