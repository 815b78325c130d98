"""All that the guest's files need to know about the processor's architecture."""

import bz2
import lzma
import platform
import struct
import zlib
from collections.abc import Callable
from dataclasses import dataclass

import zstandard

_ELF_MAGIC = b"\x7fELF"


@dataclass(frozen=True)
class Architecture:
    debian: str
    kernel_package: str
    library_folder: str
    loader: str
    """Where programs expect the dynamic loader."""
    unpack_kernel: Callable[[bytes], bytes]
    """Turns a kernel file into the form that monitors boot, or raises ValueError."""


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


SUPPORTED = {
    "x86_64": Architecture(
        debian="amd64",
        kernel_package="linux-image-cloud-amd64",
        library_folder="usr/lib/x86_64-linux-gnu",
        loader="lib64/ld-linux-x86-64.so.2",
        unpack_kernel=_elf_from_bzimage,
    )
}


def host() -> Architecture | None:
    """Guests have the host's architecture. None if it is not supported."""
    return SUPPORTED.get(platform.machine())
