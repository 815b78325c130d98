"""gVisor's one program: Debian's build of it, or the user's."""

import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from vmm.bootimage import debian, tools
from vmm.bootimage.cache import Progress, cached
from vmm.confinement import userns, users
from vmm.machine import MonitorUnusable
from vmm.process import TIMEOUT

DEBIAN_VERSION = "0.0~20240729.0"
"""What a host that has yet to fetch it expects. Debian's stable suites keep their release."""
UNSHARE: tuple[str, ...] = "unshare", "--pid", "--fork", "--kill-child", "--mount-proc"


@dataclass(frozen=True)
class Runsc:
    """A program that runs here, and how."""

    program: Path
    version: str
    unshare: tuple[str, ...]
    """The command that gives it namespaces of its own, in which it is root."""
    flags: list[str]


def usable(cache: Path, given: Path | None, progress: Progress) -> Runsc:
    """Raises `MonitorUnusable`, with the cause and its fix. Blocks."""
    unshare, flags = namespaces()
    program = find(cache, given, progress)
    return Runsc(program, version(program), unshare, flags)


def namespaces() -> tuple[tuple[str, ...], list[str]]:
    """The `unshare` and the `flags` that work on this host, or `MonitorUnusable`. Blocks."""
    # Real root lets runsc run its sandbox as nobody. Anyone else has only their own id to give it.
    if not os.geteuid() and users.can_drop() and not _refusal(UNSHARE):
        unshare, flags = UNSHARE, ["--directfs=false"]
    elif refusal := _refusal(unshare := (*UNSHARE, "--map-root-user")):
        fix = "In a container, allow user namespaces and an unmasked /proc, or give it SYS_ADMIN"
        if obstacle := userns.obstacle():
            raise MonitorUnusable(f"gVisor cannot run, because {obstacle}")
        raise MonitorUnusable(f"gVisor cannot run, because this host refuses it namespaces ({refusal})", fix)
    else:
        flags = []
    return unshare, flags


def find(cache: Path, given: Path | None, progress: Progress) -> Path:
    """Blocks. It comes from the same Debian suite as the guest, since older ones cannot run from EROFS."""

    def build(result: Path) -> None:
        archive = result.with_suffix(".tar")
        debian.bootstrap(archive, ["--variant=extract", "--include=runsc"], "gVisor", progress)
        tools.run([tools.find("tar", "tar"), "-xf", archive, "-C", result.parent, "./usr/bin/runsc"])
        (result.parent / "usr/bin/runsc").rename(result)

    return given or cached(cache, "runsc", debian.SUITE, build, progress)


def version(program: Path) -> str:
    """Blocks."""
    fix = "Set runsc to the path of gVisor's program, or leave it unset for Debian's"
    try:
        printed = subprocess.run([program, "--version"], capture_output=True, timeout=TIMEOUT).stdout
    except (OSError, subprocess.TimeoutExpired) as error:
        raise MonitorUnusable(f"{program} does not run: {error}", fix) from error
    if not (found := re.match(rb"runsc version ([!-~]{1,100})", printed)):
        raise MonitorUnusable(f"{program} is not runsc", fix)
    return found[1].decode()


def _refusal(unshare: tuple[str, ...]) -> str | None:
    tried = subprocess.run([*unshare, "true"], capture_output=True, text=True, errors="replace", timeout=TIMEOUT)
    return tried.stderr.strip() or f"status {tried.returncode}" if tried.returncode else None
