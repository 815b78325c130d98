"""Which monitor a server runs: that of its stored snapshots, or else the fastest that works."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from vmm import x86
from vmm.compatibility import VM, Compatibility, incompatibility
from vmm.machine import MachineError, Monitor, MonitorUnusable
from vmm.monitors.firecracker.binaries import installed_monitors
from vmm.monitors.qemu import Qemu
from vmm.probe.candidates import Candidate, Prober


@dataclass(frozen=True)
class StoredSnapshots:
    """What a data directory's manifests say about the monitors that it has had."""

    compatibilities: Sequence[tuple[Compatibility, int]] = ()
    """Each with the number of trees and templates that need it."""
    last: Compatibility | None = None
    """That of the last start. Imported snapshots do not change it."""


@dataclass(frozen=True)
class Choice:
    monitor: Monitor
    candidate: Candidate
    reason: str
    """What was chosen and, for each that was passed over, the cause and its fix."""
    warning: str | None
    """What is stored and will not restore."""


async def choose(monitor: str, accelerator: str, stored: StoredSnapshots, prober: Prober) -> Choice:
    """Either setting may be "auto". Raises MachineError, with the cause and its fix, if nothing suitable can run."""
    allowed = [each for each in Candidate if monitor in ("auto", each.monitor)]
    allowed = [each for each in allowed if accelerator in ("auto", each.accelerator)]
    own, needed = await asyncio.to_thread(_needs, stored, allowed)
    order = sorted(allowed, key=lambda each: (each is not own, -needed[each]))
    if keeps_own := monitor == "auto" and own is not None:
        order = [each for each in order if needed[each]]
    obstacles: dict[Candidate, str] = {}
    for candidate in order:
        required = candidate is own or monitor == "firecracker" or accelerator == "kvm"
        try:
            found = await prober.working(candidate, required)
        except MonitorUnusable as obstacle:
            obstacles[candidate] = str(obstacle)
            continue
        using = await asyncio.to_thread(_using, found)
        why = ", which made this data directory's snapshots" if needed[candidate] else ""
        if not (why or obstacles or monitor == accelerator == "auto"):
            why = ", as asked"
        reason = " ".join([f"{using}{why}.", *_explain(obstacles)])
        warning = await asyncio.to_thread(_unrestorable, found, candidate, stored, prober)
        return Choice(found, candidate, reason, warning)
    sentences = _explain(obstacles)
    if keeps_own and own:
        sentences.insert(0, f"This data directory's snapshots were made with {own.title}, and restore with no other.")
        sentences.append("To start without them, give --monitor qemu. They stay stored.")
    elif Candidate.EMULATED not in order:
        sentences.append("Or leave --monitor and --accelerator on auto.")
    raise MachineError(" ".join(sentences))


def _needs(stored: StoredSnapshots, allowed: list[Candidate]) -> tuple[Candidate | None, Counter[Candidate]]:
    """The directory's own, which it last ran on and has snapshots of, and how many need each. Blocks."""
    last, needed = stored.last and Candidate.of(stored.last), Counter[Candidate]()
    for compatibility, count in stored.compatibilities:
        # Only those that are allowed, since it takes /dev/kvm to tell whether a snapshot on KVM fits.
        candidate = Candidate.of(compatibility)
        if candidate in allowed and (candidate is last or _fits_this_host(compatibility)):
            needed[candidate] += count
    return last if last and needed[last] else None, needed


def _fits_this_host(compatibility: Compatibility) -> bool:
    """Snapshots that were imported from an unlike host are no reason to change the monitor."""
    if compatibility.monitor != "qemu":
        return compatibility.cpu == x86.host_cpu()
    with suppress(MachineError):
        ours = Qemu("kvm" if compatibility.accelerator == "kvm" else "tcg").compatibility
        return not incompatibility([ours], compatibility)
    return False


def _using(monitor: Monitor) -> str:
    """Blocks."""
    compatibility = monitor.compatibility
    name = "QEMU" if compatibility.monitor == "qemu" else "Firecracker"
    return f"Using {name} {compatibility.version} {'on KVM' if compatibility.accelerator == 'kvm' else 'emulated'}"


def _explain(obstacles: dict[Candidate, str]) -> list[str]:
    titles: dict[str, list[str]] = {}
    for candidate, obstacle in obstacles.items():
        titles.setdefault(obstacle, []).append(candidate.title)
    return [f"Cannot run {' or '.join(each)} here: {obstacle}" for obstacle, each in titles.items()]


def _unrestorable(monitor: Monitor, chosen: Candidate, stored: StoredSnapshots, prober: Prober) -> str | None:
    """A warning, if some of what is stored will not restore with `monitor`. Blocks."""
    installed = installed_monitors(monitor, prober.cache, prober.firecracker, False).compatibilities
    of_vms = [(needed, count) for needed, count in stored.compatibilities if needed.runtime == VM]
    refused = [(needed, count) for needed, count in of_vms if incompatibility(installed, needed)]
    if not refused:
        return None
    commonest, _ = max(refused, key=lambda each: each[1])
    some, total = (sum(count for _, count in each) for each in (refused, stored.compatibilities))
    why = incompatibility(installed, commonest)
    warning = f"{some} of the {total} stored trees and templates will not restore: {why}."
    if (maker := Candidate.of(commonest)) and maker is not chosen:
        warning += f" They stay stored, and need a server that is started with {maker.flags}."
    return warning
