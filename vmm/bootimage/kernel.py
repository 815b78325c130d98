"""The guest's kernel and its modules."""

import bz2
import lzma
import re
import struct
import zlib
from collections.abc import Iterable
from pathlib import Path

import zstandard

from vmm.bootimage.cache import BuildError, Progress, cached
from vmm.bootimage.debian import unpacked_packages

_ELF_MAGIC = b"\x7fELF"


def bootable_kernel(cache: Path, progress: Progress, own: Path | None) -> Path:
    source = own or next(unpacked_packages(cache, progress).glob("boot/vmlinuz-*"))

    def unusable(error: Exception) -> BuildError:
        return BuildError(f"Cannot boot {source}: {error}. Name the vmlinux file of a kernel build.")

    def build(kernel: Path) -> None:
        try:
            unpacked = _elf_from_bzimage(source.read_bytes())
        except (OSError, ValueError) as error:
            raise unusable(error) from error
        kernel.write_bytes(unpacked)

    try:
        status = source.stat()
    except OSError as error:
        raise unusable(error) from error
    return cached(cache, "kernel", (source.resolve(), status.st_size, status.st_mtime_ns), build, progress)


def _elf_from_bzimage(image: bytes) -> bytes:
    if image.startswith(_ELF_MAGIC):
        return image
    if image[0x202:0x206] != b"HdrS" or len(image) < 0x250:
        raise ValueError("it is neither an ELF file nor a bzImage")
    setup_sectors = image[0x1F1] or 4
    offset, length = struct.unpack_from("<II", image, 0x248)
    start = (setup_sectors + 1) * 512 + offset
    elf = _decompress(image[start : start + length])
    if not elf.startswith(_ELF_MAGIC):
        raise ValueError("its payload is not an ELF file")
    return elf


def _decompress(payload: bytes) -> bytes:
    # Stream decompressors, because they stop before the size that the kernel's build appends.
    for magic, stream in (
        (b"\x28\xb5\x2f\xfd", zstandard.ZstdDecompressor().decompressobj()),
        (b"\xfd7zXZ", lzma.LZMADecompressor()),
        (b"\x1f\x8b", zlib.decompressobj(wbits=31)),
        (b"BZh", bz2.BZ2Decompressor()),
    ):
        if payload.startswith(magic):
            try:
                unpacked = stream.decompress(payload)
            except (zstandard.ZstdError, lzma.LZMAError, zlib.error, OSError) as error:
                raise ValueError(f"its payload is damaged ({error})") from error
            if not stream.eof:
                raise ValueError("its payload is cut short")
            return unpacked
    raise ValueError("its payload is not compressed with zstd, xz, gzip or bzip2")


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
