"""These hold on any host, whether its KVM works, is missing, or opens and then runs nothing."""

import asyncio
import errno
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

from storage import linux
from storage.disk.client import Disk, DiskServer
from storage.errors import StorageError
from storage.store import Store
from storage.volumes import Volumes
from treesearch.settings import Settings
from treesearch.worker.bootstrap import open_pool
from vmm import cpuid, x86
from vmm.bootimage import boot_files, cache_dir
from vmm.instance import Instance
from vmm.machine import MachineError, MonitorUnusable
from vmm.monitors.firecracker import release
from vmm.monitors.qemu import Qemu
from vmm.probe import candidates, trial
from vmm.probe.candidates import Candidate, Prober
from vmm.probe.choice import StoredSnapshots, choose

FIRECRACKER, QEMU_ON_KVM, EMULATED = Candidate
NOTHING = StoredSnapshots()


@pytest.fixture
def trials(tmp_path):
    (store := Store(tmp_path / "data" / "store")).open_for_writing()
    pool = partial(open_pool, Settings(data_dir=tmp_path / "data", spare_monitors=0), volumes=Volumes(store))
    return Prober(boot_files(cache_dir(), print), tmp_path / "cache", None, pool, print)


@pytest.fixture
def kvm(monkeypatch, tmp_path):
    """A KVM that opens, and on which QEMU runs as it does emulated."""
    (tmp_path / "kvm").touch()
    monkeypatch.setattr(candidates, "KVM", tmp_path / "kvm")
    monkeypatch.setattr(candidates, "Qemu", lambda _: Qemu("tcg"))
    monkeypatch.setattr(trial, "host_load", lambda: 0.5)


@pytest.fixture
def tried(monkeypatch):
    """The timeout of each trial. Each is real."""
    tried, run_guest = [], trial.run_guest

    def record(pool, files, timeout):
        tried.append(timeout)
        return run_guest(pool, files, timeout)

    monkeypatch.setattr(trial, "run_guest", record)
    return tried


async def start(trials, monitor="qemu", accelerator="auto", **changes):
    """As a new process would, which has only the cache to go by."""
    return await choose(monitor, accelerator, NOTHING, replace(trials, **changes))


def impostor(folder, version):
    (program := folder / "firecracker").write_text(f"#!/bin/sh\necho Firecracker v{version}\n")
    program.chmod(0o755)
    return program


# The trial


async def test_a_trial_is_made_once_and_leaves_nothing_but_hides_no_later_failure(
    trials, kvm, tried, tmp_path, monkeypatch
):
    monkeypatch.setattr(candidates, "QUICK_BOOT", 170)
    for accelerator in ("auto", "auto", "kvm"):
        assert (await start(trials, accelerator=accelerator)).candidate is QEMU_ON_KVM
    assert len(tried) == 1
    assert os.listdir(tmp_path / "data") == ["store"] and not Store(tmp_path / "data" / "store").digests()

    def refuse(*_):
        raise StorageError("this folder allows no disk; choose another")

    with monkeypatch.context() as patch:
        patch.setattr(DiskServer, "open", refuse)
        choice = await start(trials)
        assert choice.candidate is EMULATED and "this folder allows no disk; choose another." in choice.reason
    assert (await start(trials)).candidate is QEMU_ON_KVM and len(tried) == 1


async def passes(*_):
    return None


async def fail(*_):
    raise MachineError("it would not")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "name", "fault", "cause"),
    [
        (Disk, "changes", lambda _: iter(()), "a trial capture lacks what the guest wrote"),
        (Instance, "stop", fail, "a trial capture failed: it would not"),
        (Instance, "restore", fail, "a trial restore failed: it would not"),
    ],
)
async def test_a_boot_alone_proves_nothing(trials, kvm, monkeypatch, owner, name, fault, cause):
    monkeypatch.setattr(candidates, "QUICK_BOOT", 170)
    monkeypatch.setattr(owner, name, fault)
    choice = await start(trials)
    assert choice.candidate is EMULATED and cause in choice.reason


async def test_a_failed_trial_is_remembered_for_that_kernel_and_names_the_ways_out(trials, kvm, tried, tmp_path):
    trials.files = replace(trials.files, kernel=tmp_path / "kernel")
    trials.files.kernel.write_text("no kernel")
    for open_again in (trials.open_pool, lambda _: pytest.fail("a known failure needs no disk server and no monitor")):
        choice = await start(trials, open_pool=open_again)
        assert choice.candidate is EMULATED and "a trial boot failed" in choice.reason
    assert len(tried) == 1
    assert "`treesearch doctor` tries again" in choice.reason and "--accelerator kvm" in choice.reason
    await start(trials, retry=True)
    with pytest.raises(MachineError, match="a trial boot failed"):
        await start(trials, accelerator="kvm")
    trials.files.kernel.write_text("no kernel either")
    await start(trials)
    assert tried == [6, 6, 180, 6]


async def test_a_slow_boot_on_a_busy_host_is_tried_again_once_it_is_quiet(trials, kvm, tried, monkeypatch):
    monkeypatch.setattr(candidates, "QUICK_BOOT", 0.1)
    for load, cause in [(2, "within 0.2 s while the host is busy"), (2, "busy"), (0.5, "within 0.1 s."), (2, "0.1 s.")]:
        monkeypatch.setattr(trial, "host_load", lambda load=load: load)
        assert cause in (await start(trials)).reason
    assert tried == [0.2, 0.1]


async def test_a_full_disk_condemns_no_monitor(trials, kvm, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Volumes, "write", full)
    assert (await start(trials)).candidate is QEMU_ON_KVM
    assert not trials.cache.exists()


@pytest.mark.skipif(os.geteuid() != 0, reason="it mounts, in a namespace of its own")
def test_nor_does_one_with_too_little_room_for_the_trials_own_disk(trials, kvm, tmp_path):
    def on_a_small_disk():
        linux.own_mounts()
        linux.mount("tmpfs", tmp_path / "data", "tmpfs", options="size=32k")
        return asyncio.run(start(trials))

    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(on_a_small_disk).result().candidate is QEMU_ON_KVM
    assert not trials.cache.exists()


async def test_without_kvm_nothing_is_tried_or_downloaded(trials, tried, tmp_path, monkeypatch):
    monkeypatch.setattr(candidates, "KVM", tmp_path / "kvm")
    choice = await start(trials, "auto")
    assert choice.candidate is EMULATED and choice.reason.count("kvm does not exist") == 1
    for asked in (("firecracker", "auto"), ("auto", "kvm"), ("qemu", "kvm")):
        with pytest.raises(MachineError, match=r"kvm does not exist\. Enable virtualisation"):
            await start(trials, *asked)
    assert not tried and not trials.cache.exists()


async def test_a_bad_firecracker_binary_is_named(trials, kvm, tried, tmp_path):
    with pytest.raises(MachineError, match=r"missing is not an executable file.*\. Correct TREESEARCH_FIRECRACKER"):
        await start(trials, "firecracker", firecracker=tmp_path / "missing")
    with pytest.raises(MachineError, match=r"1\.4\.0 is too old"):
        await start(trials, "firecracker", firecracker=impostor(tmp_path, "1.4.0"))
    with pytest.raises(MachineError, match="starting it on a disk failed"):
        await start(trials, "firecracker", firecracker=impostor(tmp_path, "1.12.1"))
    assert not tried


@pytest.mark.skipif(shutil.which("firecracker") is not None, reason="nothing is downloaded when one is installed")
async def test_a_failed_download_falls_back_to_qemu(trials, kvm, monkeypatch):
    monkeypatch.setattr(trial, "run_guest", passes)
    monkeypatch.setattr(candidates, "PINNED", replace(release.PINNED, base_url="nowhere"))
    choice = await start(trials, "auto")
    assert choice.candidate is QEMU_ON_KVM and "could not be downloaded" in choice.reason


@pytest.mark.skipif(shutil.which("firecracker") is not None, reason="one that is installed beats both")
async def test_an_upgrade_keeps_the_earlier_release_where_the_pinned_one_fails(trials, kvm, monkeypatch, caplog):
    for each in (release.PINNED, *release.EARLIER):
        (folder := each.binary(trials.cache).parent).mkdir(parents=True)
        impostor(folder, each.version)
    broken = {release.PINNED.version}

    async def start_monitor(host):
        if (version := host.monitor.compatibility.version) in broken:
            raise trial.TrialFailed(f"{version} would not")

    monkeypatch.setattr(trial, "start_monitor", start_monitor)
    monkeypatch.setattr(trial, "run_guest", passes)
    upgraded = stored(FIRECRACKER, FIRECRACKER=1)
    assert (await choose("auto", "auto", upgraded, trials)).monitor.version == "1.12.1"
    assert f"{release.PINNED.version} would not" in caplog.text
    assert (await start(trials, "auto")).candidate is QEMU_ON_KVM, "a new directory gets no unsupported release"
    broken.add("1.12.1")
    with pytest.raises(MachineError, match=f"{release.PINNED.version} would not"):
        await choose("auto", "auto", upgraded, trials)


# The order of the candidates


class StubMonitor:
    """Stands for a monitor that only has to be named."""

    def __init__(self, candidate):
        compatibility = Qemu("kvm" if candidate.accelerator == "kvm" else "tcg").compatibility
        self.compatibility = replace(compatibility, monitor=candidate.monitor)


class Host:
    cache, firecracker = Path(), None

    def __init__(self, works):
        self.works = works

    async def working(self, candidate, required):
        if candidate not in self.works:
            raise MonitorUnusable(f"{candidate.title} is broken", "Repair it")
        return StubMonitor(candidate)


def stored(last, **counts):
    return StoredSnapshots(
        [(StubMonitor(Candidate[name]).compatibility, n) for name, n in counts.items()], StubMonitor(last).compatibility
    )


@pytest.mark.parametrize(
    ("asked", "last", "counts", "works", "chosen", "warning"),
    [
        ("auto auto", EMULATED, {}, Candidate, FIRECRACKER, None),
        ("auto auto", FIRECRACKER, {}, [EMULATED], EMULATED, None),
        ("auto auto", EMULATED, {"EMULATED": 1}, Candidate, EMULATED, None),
        ("auto auto", QEMU_ON_KVM, {"QEMU_ON_KVM": 1}, Candidate, QEMU_ON_KVM, None),
        ("qemu auto", EMULATED, {"EMULATED": 1}, Candidate, EMULATED, None),
        # The first release went over to another monitor whenever it could, and so left the snapshots behind.
        ("auto auto", FIRECRACKER, {"EMULATED": 3}, Candidate, EMULATED, None),
        ("auto auto", EMULATED, {"FIRECRACKER": 3}, Candidate, FIRECRACKER, None),
        # Imports neither move a directory that has snapshots of its own, nor keep it from starting.
        ("auto auto", EMULATED, {"EMULATED": 1, "FIRECRACKER": 9}, Candidate, EMULATED, "9 of the 10"),
        ("auto auto", EMULATED, {"FIRECRACKER": 9}, [EMULATED], EMULATED, "--monitor firecracker"),
        ("auto auto", FIRECRACKER, {"EMULATED": 1, "FIRECRACKER": 2}, [QEMU_ON_KVM, EMULATED], EMULATED, "2 of the 3"),
        # What is asked for wins.
        ("qemu auto", FIRECRACKER, {"FIRECRACKER": 2}, Candidate, QEMU_ON_KVM, "2 of the 2"),
        ("qemu auto", QEMU_ON_KVM, {"QEMU_ON_KVM": 2}, [EMULATED], EMULATED, "--accelerator kvm"),
        ("auto emulated", FIRECRACKER, {"FIRECRACKER": 2}, Candidate, EMULATED, "2 of the 2"),
        ("auto kvm", EMULATED, {"EMULATED": 2}, Candidate, FIRECRACKER, "--accelerator emulated"),
    ],
)
async def test_a_data_directory_keeps_its_monitor(asked, last, counts, works, chosen, warning):
    choice = await choose(*asked.split(), stored(last, **counts), Host(list(works)))
    assert choice.candidate is chosen
    assert warning in choice.warning if warning else choice.warning is None


@pytest.mark.parametrize("own", [FIRECRACKER, QEMU_ON_KVM])
async def test_a_data_directory_does_not_fall_back_to_a_monitor_that_restores_none_of_it(own):
    with pytest.raises(MachineError, match=f"made with {own.title}.* is broken. Repair it.*--monitor qemu"):
        await choose("auto", "auto", stored(own, **{own.name: 1}), Host({*Candidate} - {own}))


async def test_snapshots_from_an_unlike_host_do_not_change_the_monitor():
    imported = replace(StubMonitor(EMULATED).compatibility, tsc_khz=x86.tsc_khz() * 2)
    choice = await choose(
        "auto", "auto", StoredSnapshots([(imported, 5)], StubMonitor(FIRECRACKER).compatibility), Host(list(Candidate))
    )
    assert choice.candidate is FIRECRACKER and "5 of the 5" in choice.warning


async def test_emulation_asks_kvm_nothing_about_the_snapshots_that_were_made_on_it(monkeypatch):
    moved = stored(EMULATED, QEMU_ON_KVM=2)
    monkeypatch.setattr(cpuid, "offered", lambda: pytest.fail("/dev/kvm was opened"))
    choice = await choose("auto", "emulated", moved, Host(list(Candidate)))
    assert choice.candidate is EMULATED and "2 of the 2" in choice.warning
