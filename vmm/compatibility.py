"""Which hosts can restore a snapshot."""

import platform
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Self

from pydantic import Field

from vmm import cpuid, versions, x86

VM, GVISOR = "vm", "gvisor"
"""The runtimes."""

_ADD_A_RELEASE = (
    "Put Firecracker {} and its jailer in a folder with the release that is to boot new guests, "
    "name that folder in TREESEARCH_FIRECRACKER, and start the server again"
)


@dataclass(frozen=True)
class Compatibility:
    """What a snapshot needs of the host that restores it.

    Its repr goes into the version of the base template, so a change to it makes each server boot a new one.
    """

    monitor: str
    version: str
    accelerator: str
    architecture: str
    cpu: str
    tsc_khz: int
    features: Annotated[str | None, Field(pattern="^[0-9a-f]{1,256}$")] = None
    """The CPU's, as a mask of `cpuid`. Like `kernel`, None when emulated and in the first release's manifests."""
    kernel: Annotated[str | None, Field(pattern=r"^[0-9]{1,9}\.[0-9]{1,9}$")] = None
    """The series of the host's kernel, such as 6.1."""

    @classmethod
    def of_host(cls, monitor: str, version: str, accelerator: x86.Accelerator) -> Self:
        if accelerator == "tcg":
            return cls(monitor, version, accelerator, x86.ARCHITECTURE, x86.EMULATED_CPU, x86.tsc_khz())
        kernel = ".".join(map(str, versions.numbers(platform.release())[:2]))
        return cls(monitor, version, "kvm", x86.ARCHITECTURE, x86.host_cpu(), x86.tsc_khz(), cpuid.offered(), kernel)

    @classmethod
    def of_gvisor(cls, version: str) -> Self:
        """Its guests run on the host's CPU, and read the host's clocks."""
        return cls(GVISOR, version, "systrap", x86.ARCHITECTURE, x86.host_cpu(), tsc_khz=0)

    @property
    def runtime(self) -> str:
        return GVISOR if self.monitor == GVISOR else VM

    @property
    def series(self) -> str:
        """Neither monitor keeps its device state stable from one minor release to the next. gVisor keeps none."""
        if self.runtime == GVISOR:
            return self.version
        minor = self.version.rpartition(".")[0]
        hangs = self.monitor == "firecracker" and versions.numbers(self.version) in versions.HANGING
        return f"{minor}.0 or {minor}.1" if hangs else minor  # The cure changed that state within a series.

    def after(self, parent: "Compatibility") -> "Compatibility":
        """What a snapshot needs that this host captures, of a guest restored from one that needed `parent`.

        Firecracker keeps the boot's CPUID in the snapshot. QEMU shows the guest that of each host that it runs on.
        """
        return replace(self, features=parent.features) if self.monitor == "firecracker" else self


def incompatibility(host: Sequence[Compatibility], made_by: Compatibility) -> str | None:
    """Why a host cannot restore what `made_by` captured, or None. `host` has one for each release that it runs."""
    if not (host := [each for each in host if each.runtime == made_by.runtime]):
        return f"the snapshot was made with the runtime {made_by.runtime}, which this host cannot run"
    ours = host[0]
    for what, needed, present in (
        ("monitor", made_by.monitor, ours.monitor),
        ("accelerator", made_by.accelerator, ours.accelerator),
        ("architecture", made_by.architecture, ours.architecture),
        ("CPU", made_by.cpu, ours.cpu),
    ):
        if needed != present:
            return f"the snapshot was made with {what} {needed}, and this host has {present}"
    # One host measures its rate a little differently at each boot.
    if abs(made_by.tsc_khz - ours.tsc_khz) > ours.tsc_khz / 200:
        return f"the snapshot's clock counts at {made_by.tsc_khz} kHz, and this host's at {ours.tsc_khz} kHz"
    if made_by.kernel and ours.kernel and versions.numbers(ours.kernel) < versions.numbers(made_by.kernel):
        older = f"the snapshot was made on Linux {made_by.kernel}, and this host runs the older {ours.kernel}"
        return f"{older}. Use a host with Linux {made_by.kernel} or later"
    if made_by.features and ours.features and (lacking := cpuid.names(made_by.features) - cpuid.names(ours.features)):
        needs = f"the snapshot's guest may be using CPU features that KVM lacks here: {', '.join(sorted(lacking))}"
        return f"{needs}. Use a host like the one that made it, with the same firmware settings and kernel options"
    if made_by.series not in (series := [each.series for each in host]):
        other = f"the snapshot was made with {ours.monitor} release {made_by.series}"
        fix = f". {_ADD_A_RELEASE.format(made_by.version)}" if ours.monitor == "firecracker" else ""
        if ours.runtime == GVISOR:
            fix = ". Name that release's program in TREESEARCH_RUNSC, and start the server again"
        return f"{other}, and this host has {', '.join(series)}{fix}"
    return None
