"""treesearch setup, treesearch doctor"""

import asyncio
import os
import platform
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import typer
from rich.console import Console

from api.cli.common import DataDir, Firecracker, Kernel, Monitor, plain, show, size
from treesearch import TreesearchError, local

if TYPE_CHECKING:
    from treesearch.settings import Settings
    from vmm.choose import Choice

commands = typer.Typer()

_PROGRAMS = {"qemu-system-x86_64": "qemu-system-x86", "setpriv": "util-linux", "mke2fs": "e2fsprogs"}
_LEAST_FREE = 2 << 30
_PROTECTIONS = {
    "user": ("each monitor runs as a user of its own", "monitors run as the server's user"),
    "network": ("monitors cannot see the host's network", "monitors can use the host's network"),
    "files": ("a monitor sees no other guest's files", "a monitor can open any file that its user can"),
    "cpu": ("each monitor's CPU time is limited", "a monitor's CPU time has no limit"),
    "memory": ("each monitor's memory is limited", "a monitor's memory has no limit"),
    "pids": ("each monitor's threads are limited", "a monitor's threads have no limit"),
}


@dataclass
class Finding:
    check: str
    status: Literal["ok", "warning", "failed"]
    detail: str
    fix: str | None = None


@commands.command()
def setup(monitor: Monitor = None, kernel: Kernel = None, firecracker: Firecracker = None) -> None:
    """Build the guest and choose a monitor now, which the first server would otherwise do."""
    from api.configuration import load_settings

    _prepare(load_settings(monitor=monitor and monitor.value, kernel=kernel, firecracker=firecracker))


@commands.command()
def doctor(
    data_dir: DataDir = None, monitor: Monitor = None, kernel: Kernel = None, firecracker: Firecracker = None
) -> None:
    """Check that this host can run a server. Each failed check names its fix."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        fix = "Run the server on x86-64 Linux. The SDK and the client commands work here."
        findings = [Finding("system", "failed", f"{sys.platform} on {platform.machine()}", fix)]
    else:
        from api.configuration import load_settings

        chosen = {"data_dir": data_dir, "monitor": monitor and monitor.value, "kernel": kernel}
        settings = load_settings(**chosen, firecracker=firecracker)
        findings = list(_host(settings))
        if all(finding.status != "failed" for finding in findings):
            findings += _trial(settings)
    show(findings, ["check", "status", "detail", "fix"], [(f.check, f.status, f.detail, f.fix) for f in findings])
    if any(finding.status == "failed" for finding in findings):
        raise typer.Exit(1)


def _prepare(settings: "Settings") -> "Choice":
    from treesearch.worker.faults import translating
    from vmm import guest
    from vmm.choose import choose

    def progress(line: str) -> None:
        Console(stderr=True).print(plain(line))

    with translating():
        files = guest.boot_files(guest.cache_dir(), progress, settings.kernel)
        guest.base_disk(guest.cache_dir(), progress)
        return asyncio.run(choose(settings.monitor, files, guest.cache_dir(), settings.firecracker))


def _host(settings: "Settings") -> Iterator[Finding]:
    from vmm.guest import cache_dir

    for program, package in _PROGRAMS.items():
        found = shutil.which(program) or shutil.which(program, path="/usr/sbin:/sbin")
        yield Finding(program, "ok", found) if found else Finding(program, "failed", "not found", f"Install {package}.")
    yield _folder("data directory", settings.data_dir, "--data-dir")
    yield _folder("cache", cache_dir(), "TREESEARCH_CACHE_DIR")


def _folder(name: str, path: Path, setting: str) -> Finding:
    nearest = next(each for each in (path, *path.parents) if os.path.exists(each))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        return Finding(name, "failed", f"{nearest} is not a writable folder", f"Choose another with {setting}.")
    free = shutil.disk_usage(nearest).free
    if free < _LEAST_FREE:
        fix = f"Free {size(_LEAST_FREE)}, or choose another with {setting}."
        return Finding(name, "failed", f"{path} has {size(free)} free", fix)
    return Finding(name, "ok", f"{path}, {size(free)} free")


def _protections(choice: "Choice") -> Iterator[Finding]:
    from vmm.confinement import cgroups

    with cgroups.open_cgroup() as cgroup:
        fixes = choice.monitor.missing_protections() | dict.fromkeys(cgroup.missing, cgroups.FIX)
    for name, (present, absent) in _PROTECTIONS.items():
        check = f"protection: {name}"
        yield Finding(check, "warning", absent, fixes[name]) if name in fixes else Finding(check, "ok", present)


def _trial(settings: "Settings") -> Iterator[Finding]:
    check = "monitor"
    try:
        choice = _prepare(settings)
        reason, emulated = choice.reason, choice.monitor.signature.accelerator != "kvm"
        fix = "Guests run, but some 15 times slower. For full speed use a host with KVM and join its kvm group."
        yield Finding(check, "warning", reason, fix) if emulated else Finding(check, "ok", reason)
        yield from _protections(choice)
        check = "fork"
        with local(monitor=settings.monitor, kernel=settings.kernel, firecracker=settings.firecracker) as client:
            [child] = client.tree().root.expand(["echo forked > /proof"])
            if child.read("/proof") != b"forked\n":
                raise TreesearchError("a fork lost its parent's file")
        yield Finding(check, "ok", "a guest was forked, captured and read back")
    except TreesearchError as error:
        yield Finding(check, "failed", str(error), "Follow the advice in the detail, or try --monitor qemu.")
