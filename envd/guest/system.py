"""The guest as a whole: its clock, its randomness, its default user and its load."""

import fcntl
import os
import struct
from contextlib import suppress
from time import CLOCK_REALTIME, clock_settime, monotonic

from envd.guest import accounts, defaults
from envd.guest.operations import Fields, operation
from envd.protocol import VERSION, Refused

_RNDADDENTROPY, _RNDRESEEDCRNG = 0x40085203, 0x5207


class Entropy:
    """Holds the device open, so that a fork can be reseeded whatever has become of /dev."""

    def __init__(self) -> None:
        self._device = os.open("/dev/urandom", os.O_WRONLY)

    def reseed(self, seed: bytes) -> None:
        fcntl.ioctl(self._device, _RNDADDENTROPY, struct.pack("ii", 8 * len(seed), len(seed)) + seed)
        fcntl.ioctl(self._device, _RNDRESEEDCRNG)  # Or siblings repeat each other for up to a minute.


def set_clock(time: float) -> None:
    clock_settime(CLOCK_REALTIME, time)


@operation("identify")
def identify(user: str | None = None) -> Fields:
    """Who that is, and where they work. If neither the caller nor the template names one, `user` is tried first."""
    account = defaults.account(user)
    if user is None and defaults.configure()["user"] is None:
        with suppress(Refused):
            account, user = accounts.find("user"), "user"
    return {"user": user or f"{account.uid}:{account.gid}", "home": account.home, "folder": defaults.folder()}


@operation("health")
def health() -> Fields:
    with open("/proc/meminfo", "rb") as lines:
        memory = {name: int(kib) << 10 for name, kib, *_ in map(bytes.split, lines)}
    with open("/proc/stat", "rb") as lines:
        user, nice, system, _idle, _waiting, interrupts, soft_interrupts = map(int, lines.readline().split()[1:8])
    disk = os.statvfs("/")
    return {
        "version": VERSION,
        "uptime": monotonic(),
        "memory_total": memory[b"MemTotal:"],
        "memory_used": memory[b"MemTotal:"] - memory[b"MemAvailable:"],
        "memory_cached": memory[b"Cached:"],
        "disk_total": disk.f_blocks * disk.f_frsize,
        "disk_used": (disk.f_blocks - disk.f_bfree) * disk.f_frsize,
        "cpu_seconds": (user + nice + system + interrupts + soft_interrupts) / os.sysconf("SC_CLK_TCK"),
    }
