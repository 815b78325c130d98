"""The guest's kernel, initramfs and base disk, built from Debian's packages on first use. Every call may block."""

from pathlib import Path

from vmm.bootimage.cache import BuildError, Progress, cache_dir
from vmm.bootimage.disk import base_disk
from vmm.bootimage.initramfs import initramfs
from vmm.bootimage.kernel import bootable_kernel, kernel_modules
from vmm.machine import BootFiles

__all__ = ["BuildError", "Progress", "base_disk", "boot_files", "cache_dir", "kernel_modules"]


def boot_files(cache: Path, progress: Progress, kernel: Path | None = None) -> BootFiles:
    """What a first boot needs. `kernel`, an ELF file or a bzImage, replaces Debian's."""
    return BootFiles(bootable_kernel(cache, progress, kernel), initramfs(cache, progress))
