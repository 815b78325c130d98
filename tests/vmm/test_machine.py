"""The Machine contract, on the monitor that TREESEARCH_MONITOR names. Boots are dear, so each test checks a lot."""

import asyncio
import logging
import os
import pickle
import select
import signal
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from envd.protocol import Disconnected
from storage.disk.client import DiskServer
from storage.store import Store
from tests.servers import open_process
from tests.vmm.internet import CHECKOUT, Internet
from tests.vmm.machines import TIMEOUT, Machines, monitor_under_test
from vmm import process, versions
from vmm.compatibility import incompatibility
from vmm.confinement.cgroups import open_cgroup
from vmm.machine import PAGE, BootFiles, MachineConfig, MachineError, MachineGone
from vmm.memory import reclaim
from vmm.monitors.firecracker import machine as firecracker_machine
from vmm.monitors.firecracker.machine import Firecracker

pytestmark = pytest.mark.conformance

only_on_firecracker = pytest.mark.skipif(
    os.environ.get("TREESEARCH_MONITOR") != "firecracker", reason="QEMU saves its state to a socket"
)


@pytest.fixture
async def machines():
    machines = Machines()
    async with machines.cleanup:
        yield machines


@pytest.fixture(scope="module")
async def root():
    """A first boot, large enough to have memory on both sides of the gap below 4 GiB."""
    machines = Machines()
    async with machines.cleanup:
        guest = await machines.boot(MachineConfig(memory_mib=4096))
        await guest.sh("echo root > /dev/shm/memory && echo root > /disk && sync")
        snapshot = await guest.capture()
        await guest.machine.kill()
        assert guest.launch.image.stat().st_blocks == 0
        yield snapshot


@pytest.fixture(scope="module")
async def small():
    """The first boot that the slow tests share. On Firecracker it has a balloon."""
    machines = Machines()
    # This guest is ours, so any release will do.
    machines.monitor.gives_balloon = isinstance(machines.monitor, Firecracker)
    async with machines.cleanup:
        # Zeroing would undo the balloon's work, so the tests of that also show that Firecracker declines it.
        guest = await machines.boot(MachineConfig(memory_mib=256), zero_freed_pages=machines.monitor.gives_balloon)
        await guest.sh("echo root > /dev/shm/memory && echo root > /disk && sync")
        assert await guest.has_balloon() == machines.monitor.gives_balloon
        snapshot = await guest.capture()
        await guest.machine.kill()
        yield snapshot


def open_descriptors():
    return sorted(os.listdir("/proc/self/fd"))


def children():
    return {pid for path in Path("/proc/self/task").glob("*/children") for pid in path.read_text().split()}


async def test_siblings_share_an_image_and_each_continues_as_its_own_delta(machines, root):
    assert root.pages[0] < 1 << 18 < 7 << 17 < root.pages[-1]
    assert len(root.pages) < 1 << 17
    first = await machines.restore(root)
    written_at = first.launch.image.stat().st_mtime_ns
    second = await machines.restore(root, image=first.launch.image)
    assert await second.has_balloon() == machines.monitor.gives_balloon
    for name, guest in {"first": first, "second": second}.items():
        await guest.sh(f"echo {name} >> /dev/shm/memory && echo {name} >> /disk")
    assert (await second.sh("cat /dev/shm/memory /disk; ls /sys/class/net")).split() == [
        *("root", "second", "root", "second"),
        *("eth0", "lo"),
    ]

    # A stopped guest stays as it is, can run on, and can be captured again.
    early = await first.capture()
    await second.sh("true")
    assert np.array_equal(first.machine.written_pages(), early.pages)
    assert np.array_equal(first.machine.read_pages(early.pages), early.contents)
    await first.resume()
    await first.sh("echo again >> /dev/shm/memory && sync")
    late = await first.capture()
    assert len(late.pages) < len(root.pages) / 4
    assert len(late.state) < 64 << 10

    grandchild = await machines.restore(root, late)
    seen = await grandchild.sh("cat /dev/shm/memory; dd if=/disk iflag=direct status=none")
    assert seen.split() == ["root", "first", "again", "root", "first"]
    assert first.launch.image.stat().st_mtime_ns == written_at


@only_on_firecracker
@pytest.mark.slow
async def test_a_later_release_writes_a_diff_only_if_it_will_not_save_its_state_alone(machines, small, monkeypatch):
    def bytes_written():
        return int(Path(f"/proc/{guest.machine.pid}/io").read_text().partition("wchar:")[2].split()[0])

    chain, expected = [small], firecracker_machine._NO_DUMP
    monkeypatch.setattr(versions, "LAST_TO_SAVE_STATE_FIRST", (0,))
    for with_diff in (True, False, True):
        monkeypatch.setattr(firecracker_machine, "_NO_DUMP", "what a later release says" if with_diff else expected)
        guest = await machines.restore(*chain)
        said = await guest.sh(f"echo {len(chain)} >> /dev/shm/memory; cat /dev/shm/memory")
        assert said.split() == ["root", "1", "2", "3"][: len(chain) + 1]
        before = bytes_written()
        chain.append(await guest.capture())
        assert (bytes_written() - before > len(chain[-1].state) + 16 * PAGE) == with_diff
        assert with_diff or "Received Error" not in guest.machine.console()
        await guest.machine.kill()


@only_on_firecracker
@pytest.mark.slow
async def test_a_capture_whose_state_is_not_saved_fails_and_never_gives_an_earlier_one(machines, small):
    guest = await machines.restore(small)
    await guest.capture()
    await guest.resume()
    await guest.sh("echo later >> /dev/shm/memory")
    folder = Path(f"/proc/{guest.machine.pid}/cwd")
    state = (folder / "state").rename(folder / "aside")

    (folder / "state").mkdir()  # The same error as for the memory, but about the other file.
    with pytest.raises(MachineError, match="snapshot backing file: Is a directory"):
        await guest.capture()
    (folder / "state").rmdir()
    with pytest.raises(MachineError, match="no state"):  # It goes to a new file, which the server does not read.
        await guest.capture()

    state.replace(folder / "state")
    child = await machines.restore(small, await guest.capture())
    assert (await child.sh("cat /dev/shm/memory")).split() == ["root", "later"]


@pytest.mark.skipif(os.geteuid(), reason="an ordinary user gets fewer protections")
@pytest.mark.slow
async def test_a_monitor_is_confined_and_still_reaches_the_disk_server(machines, small, tmp_path):
    with open_cgroup() as parent, closing(DiskServer(Store(tmp_path / "store"), tmp_path / "disks")) as disks:
        (cgroup := parent.child()).make(small.machine_config, emulated=True)
        disk = disks.open(small.machine_config.disk_mib << 20, tmp_path / "upper", machines.monitor.disk_transport)
        guest = await machines.restore(small, disk=disk.endpoint, admit=cgroup.admit)
        try:
            await guest.sh("echo marker >> /disk && sync")
            await guest.capture()
            assert any(b"marker" in delta.data.tobytes() for delta in disk.changes())

            sibling = await machines.prepare(machines.launch(MachineConfig()))
            monitor, other = Path(f"/proc/{guest.machine.pid}"), Path(f"/proc/{sibling.pid}")
            status = dict(line.split(":\t") for line in (monitor / "status").read_text().splitlines())
            assert machines.monitor.missing_protections() == {}
            assert (status["Seccomp"], int(status["CapEff"], 16)) == ("2", 0)
            assert len({0, monitor.stat().st_uid, other.stat().st_uid}) == 3
            assert len({os.readlink(each / "ns/net") for each in (monitor, other, Path("/proc/self"))}) == 3
            if isinstance(machines.monitor, Firecracker):
                assert not (monitor / "root/etc").exists() and (monitor / "root/image").exists()

            assert parent.missing == []
            for folder in cgroup.folders.values():
                assert (folder / "cgroup.procs").read_text().split() == [monitor.name]
            limits = {path.name: path for folder in cgroup.folders.values() for path in folder.iterdir()}
            assert int(limits.get("memory.max", limits.get("memory.limit_in_bytes")).read_text()) == 1792 << 20
            assert limits.get("cpu.max", limits.get("cpu.cfs_quota_us")).read_text().split()[0] == "200000"
            assert int(limits["pids.max"].read_text()) == 129
        finally:
            await guest.machine.kill()
            disk.close()
    assert not any(folder.exists() for folder in parent.folders.values())


@pytest.mark.slow
async def test_a_guest_can_be_paused_and_can_give_back_what_it_freed(machines, small, monkeypatch):
    guest = await machines.restore(small)
    machine = guest.machine
    before = machine.resident_bytes()
    await guest.sh("dd if=/dev/zero of=/dev/null bs=48M count=1")
    grown = machine.resident_bytes()
    assert grown > before + (40 << 20)
    # The emulated host inflates a balloon by a few MiB a second, so the usual time limits would cut it short.
    monkeypatch.setattr("vmm.monitors.firecracker.machine._BALLOON_SECONDS", TIMEOUT / 2)
    monkeypatch.setattr(process, "TIMEOUT", TIMEOUT)
    await machine.reclaim(128)  # It takes any of the 150 MiB that are free, and most of those were never touched.
    assert (machine.resident_bytes() < grown - (24 << 20)) == isinstance(machines.monitor, Firecracker)

    guest.envd.suspend()
    await machine.pause()
    pages = machine.written_pages()
    contents = machine.read_pages(pages)
    await (await machines.restore(small)).sh("true")
    assert np.array_equal(machine.read_pages(pages), contents)
    child = await machines.restore(small, await guest.capture())
    await guest.resume()
    assert await guest.sh("cat /dev/shm/memory") == await child.sh("cat /dev/shm/memory") == "root"


async def test_a_guest_answers_after_a_bare_pause_and_never_makes_the_host_wait(machines, root, caplog):
    """With no capture between pause and resume, which would hide a vsock that a resume alone leaves blocked."""
    caplog.set_level(logging.DEBUG, "vmm.monitors.firecracker.vsock")
    chain = [root]
    for _ in range(2):  # The second guest still holds a connection with the number that its new monitor starts from.
        guest = await machines.restore(*chain)
        waiting = asyncio.create_task(guest.sh("until [ -e /dev/shm/go ]; do sleep 1; done; rm /dev/shm/go; echo done"))
        await guest.sh("true")
        guest.envd.suspend()
        await guest.machine.pause()
        await guest.resume()
        await guest.sh("touch /dev/shm/go")
        assert await waiting == "done"
        await guest.machine.pause()  # With the connection open, as a capture may find it.
        chain.append(await guest.capture())
        await guest.machine.kill()
    assert [record for record in caplog.records if record.name == "vmm.monitors.firecracker.vsock"] == []


@pytest.mark.slow
async def test_cold_file_cache_goes_back_through_the_balloon(machines, small, monkeypatch):
    monkeypatch.setattr(reclaim, "COLD_AFTER", 4)
    guest = await machines.restore(small)
    reclaimer = reclaim.Reclaimer(guest.machine, guest.envd, 256)
    enabled = "cat /sys/module/damon_reclaim/parameters/enabled /proc/sys/vm/dirty_writeback_centisecs"

    await reclaimer.reclaim()
    assert (await guest.sh(enabled)).split() == ["N", "0"]
    cached = (await guest.envd.call("health"))["memory_cached"]
    await guest.sh("yes | head -c 64M > /cold; sync")
    before = len(guest.machine.written_pages())
    while (await guest.envd.call("health"))["memory_cached"] > cached:
        await reclaimer.reclaim()
        await guest.sh("sleep 2")
    await reclaimer.reclaim()
    returned = (before - len(guest.machine.written_pages())) * PAGE
    assert (returned > 32 << 20) == isinstance(machines.monitor, Firecracker)

    child = await machines.restore(small, await guest.capture())
    await guest.resume()
    assert (await guest.sh(enabled)).split() == ["Y", "500"]
    assert (await child.sh(enabled)).split() == ["N", "0"]
    assert await child.sh("yes | head -c 64M | cmp - /cold; cat /dev/shm/memory") == "root"


async def test_a_guest_that_floods_its_console_and_panics_is_gone(machines, root, monkeypatch):
    monkeypatch.setattr(process, "CONSOLE_BYTES", 4096)
    guest = await machines.restore(root)
    await guest.sh("seq 700 > /dev/ttyS0")
    with pytest.raises(Disconnected, match="it has ended"):
        await guest.sh("echo c > /proc/sysrq-trigger")
        await guest.sh("true")
    machine = guest.machine
    assert not machine.alive
    assert "Kernel panic" in machine.console()
    assert process.CONSOLE_BYTES / 2 < len(machine.console()) <= process.CONSOLE_BYTES
    for call in (machine.capture, machine.resume, machine.connect):
        with pytest.raises(MachineGone):
            await call()
    with pytest.raises(MachineGone):
        machine.written_pages()
    await machine.kill()


async def test_failed_and_cancelled_calls_leave_nothing_behind(machines, root, tmp_path):
    before = open_descriptors(), children()
    with pytest.raises(MachineError, match=r"(?i)kernel"):
        await machines.monitor.boot(
            machines.launch(MachineConfig()), BootFiles(tmp_path / "missing", machines.files.initramfs)
        )

    machine = await machines.prepare(machines.launch(root.machine_config))
    with pytest.raises(MachineError):
        await machine.restore(root.state[: len(root.state) // 2])
    assert not machine.alive

    for delay in (0, 0.0005, 0.002, 0.01, 0.03):
        starting = asyncio.ensure_future(machines.monitor.prepare(machines.launch(MachineConfig())))
        await asyncio.wait([starting], timeout=delay)
        if not starting.cancel():
            await starting.result().kill()
        await asyncio.wait([starting])
    assert (open_descriptors(), children()) == before


async def test_a_monitor_that_hangs_or_dies_in_a_call_is_an_error(machines, root, monkeypatch):
    guest = await machines.restore(root)
    await guest.envd.call("health")
    guest.envd.suspend()
    machine = guest.machine
    machine.set_idle(False)
    os.kill(machine.pid, signal.SIGSTOP)
    os.waitid(os.P_PID, machine.pid, os.WSTOPPED)
    with monkeypatch.context() as patch, pytest.raises(MachineError, match="no answer"):
        patch.setattr(process, "TIMEOUT", 0.1)
        await machine.capture()
    os.kill(machine.pid, signal.SIGCONT)
    await guest.resume()
    assert await guest.sh("cat /disk") == "root"

    os.kill(machine.pid, signal.SIGSTOP)
    asyncio.get_running_loop().call_soon(os.kill, machine.pid, signal.SIGKILL)
    with pytest.raises(MachineGone, match="signal 9"):
        await machine.capture()


@pytest.mark.skipif(os.geteuid(), reason="networking needs root")
@pytest.mark.slow
def test_a_snapshot_made_with_no_network_gets_one_that_can_change_while_it_runs(small):
    with Internet() as internet:
        command = [*internet.enter(internet.host), sys.executable, "-m", "tests.vmm.networked"]
        subprocess.run(command, input=pickle.dumps(vars(small)), cwd=CHECKOUT, check=True)
        assert internet.leftovers() == (set(), "")


SERVER = """
import asyncio, pickle, sys

monitor, launch = pickle.load(sys.stdin.buffer)
print(asyncio.run(monitor.prepare(launch)).pid, flush=True)
sys.stdin.read()
"""


@pytest.mark.slow
async def test_a_monitor_has_its_own_session_and_dies_with_its_server(machines):
    with subprocess.Popen([sys.executable, "-c", SERVER], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        pickle.dump((machines.monitor, machines.launch(MachineConfig())), server.stdin)
        server.stdin.flush()
        pid = int(server.stdout.readline())
        with open(open_process(pid), "rb") as ended:
            assert os.getsid(pid) == pid
            assert not select.select([ended], [], [], 0)[0]
            server.kill()
            assert select.select([ended], [], [], TIMEOUT)[0]


def test_a_snapshot_from_another_kind_of_host_is_refused_by_name():
    monitor = monitor_under_test()
    ours = monitor.compatibility
    patched = ours.version.rpartition(".")[0] + ".99"
    assert incompatibility([ours], replace(ours, version=patched, tsc_khz=ours.tsc_khz + 100)) is None
    others = {"monitor": "xen", "version": "0.1.0", "accelerator": "hvf", "architecture": "mips", "cpu": "486"}
    for field, value in (others | {"tsc_khz": 33_000}).items():
        assert str(value).removesuffix(".0") in incompatibility([ours], replace(ours, **{field: value}))
