"""Whom a root server runs its monitors as."""

import threading
from contextlib import suppress
from functools import cache
from pathlib import Path

GROUP = 0x7000_0000
"""Also where the user ids begin: above those that systemd hands to containers, and so no one's."""

_DAC_OVERRIDE, _KILL, _SETGID, _SETUID, _SYS_PTRACE = 1, 5, 6, 7, 19


def user() -> int:
    """A monitor has a thread to itself, and no two living threads have one id, whichever server they are in."""
    return GROUP + threading.get_native_id()


@cache
def can_drop() -> bool:
    """Root in a container may be unable to name such a user, or to read its memory afterwards."""
    held = int(Path("/proc/self/status").read_text().partition("CapEff:")[2].split()[0], 16)
    mapped = Path("/proc/self/uid_map")
    whole = not mapped.exists() or mapped.read_text().split() == ["0", "0", "4294967295"]
    return whole and all(held >> each & 1 for each in (_DAC_OVERRIDE, _KILL, _SETGID, _SETUID, _SYS_PTRACE))


def grant(file: Path, mode: int) -> None:
    """Its folder stays private, so only a monitor that is handed this very file can use the mode."""
    with suppress(OSError):  # FUSE keeps no modes. Anywhere else, the monitor will say that it cannot open the file.
        file.chmod(mode)
