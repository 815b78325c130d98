"""What guests, monitors and snapshots depend on that is particular to x86-64."""

from functools import cache
from pathlib import Path
from typing import Literal

Accelerator = Literal["kvm", "tcg"]

ARCHITECTURE = "x86_64"
DEBIAN_ARCHITECTURE = "amd64"
"""OCI images have the same name for it."""
KERNEL_PACKAGE = "linux-image-cloud-amd64"
LIBRARY_FOLDER, LOADER = "usr/lib/x86_64-linux-gnu", "lib64/ld-linux-x86-64.so.2"
QEMU = "qemu-system-x86_64"
QEMU_BOARD = "microvm,acpi=on,pic=off,rtc=on"  # QEMU 10 boots nothing with x-option-roms=off

# Nehalem is the oldest model with x86-64-v2, which many wheels need. Without `arat` an idle guest burns CPU.
EMULATED_CPU = "Nehalem-v1,+arat,+rdrand"

FIRECRACKER_COMMAND_LINE_AT = 0x20000
"""Where in guest memory Firecracker leaves the kernel's command line."""


def kernel_arguments(monitor: str, accelerator: str, zero_freed_pages: bool = False) -> str:
    # A panic reboots at once, and a reboot ends the monitor.
    arguments = "console=ttyS0 quiet panic=-1 no_timer_check cryptomgr.notests"
    if zero_freed_pages:
        arguments += " init_on_free=1"
    if monitor == "firecracker":
        return f"{arguments} reboot=k pci=off i8042.noaux i8042.nomux i8042.dumbkbd"
    arguments += " reboot=t"
    if accelerator == "kvm":
        return arguments
    # Fixed addresses let the emulator reuse translated code. Left to calibrate its clock, the guest hangs at random.
    # QEMU 7.2's cmpxchg16b can leave garbage in the flags, which an interrupt then makes real, so the kernel avoids it.
    arguments += " clearcpuid=cx16"
    return f"{arguments} mitigations=off nokaslr norandmaps init_on_alloc=0 tsc=reliable tsc_early_khz={tsc_khz()}"


def firecracker_low_memory(release: tuple[int, ...]) -> int:
    """How many bytes of a guest lie below the gap for devices. Any more are a second region."""
    return (3072 if release >= (1, 13) else 3328) << 20


def host_cpu() -> str:
    """Under KVM the guest sees this CPU, and goes on using its features after a restore."""
    cpu = _cpuinfo()
    return f"{cpu['model name']} (family {cpu['cpu family']}, model {cpu['model']})"


def tsc_khz() -> int:
    """Linux derives BogoMIPS from the TSC's rate: it is twice that in MHz, and does not follow frequency scaling."""
    return round(float(_cpuinfo()["bogomips"]) * 500)


@cache
def _cpuinfo() -> dict[str, str]:
    first_cpu = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    fields = (line.partition(":") for line in first_cpu.splitlines())
    return {name.strip(): value.strip() for name, _, value in fields}
