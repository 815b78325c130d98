"""The `disk_transport` setting, through real servers."""

import os
import stat
import subprocess
from pathlib import Path

import pytest

from storage.disk.ublk import control
from tests.servers import Server, wait_for_exit
from tests.storage.helpers import ublk_devices
from tests.witness import after, bump, started
from treesearch.settings import Settings
from treesearch.worker.bootstrap import preview_choice
from vmm.machine import MachineError

WRITE = "head -c 3000000 /dev/urandom > /big; md5sum /big > /sum; sync; echo 3 > /proc/sys/vm/drop_caches; "
CHECK = "md5sum --quiet -c /sum; "


@pytest.mark.parametrize(("release", "fix"), [("6.12.0", "modprobe ublk_drv"), ("6.8.0-45-generic", "6.12 or later")])
async def test_a_host_without_ublk_says_what_it_lacks(monkeypatch, tmp_path, release, fix):
    monkeypatch.setattr(control, "CONTROL", tmp_path / "ublk-control")
    monkeypatch.setattr(os, "uname", lambda: os.uname_result(("Linux", "host", release, "", "x86_64")))
    with pytest.raises(MachineError, match=f"{fix}.*disk_transport to auto"):
        await preview_choice(Settings(disk_transport="UBLK"), print, home=tmp_path)


async def test_a_transport_that_the_monitor_lacks_is_refused(tmp_path):
    qemu = {"monitor": "qemu", "accelerator": "emulated"}
    choice = await preview_choice(Settings(disk_transport="nbd", **qemu), print, home=tmp_path)
    assert choice.monitor.disk_transport == "nbd"
    with pytest.raises(MachineError, match=r"through fuse\. Set disk_transport to auto\. Using QEMU"):
        await preview_choice(Settings(disk_transport="fuse", **qemu), print, home=tmp_path)


@pytest.fixture
def without_devices(tmp_path):
    """A folder on a nodev mount, as /home and /tmp often are."""
    subprocess.run(["mount", "-t", "tmpfs", "-o", "nodev,size=90%", "tmpfs", tmp_path], check=True)
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


@pytest.mark.ublk
@pytest.mark.conformance
@pytest.mark.slow
@pytest.mark.skipif(os.environ.get("TREESEARCH_MONITOR") != "firecracker", reason="only Firecracker takes ublk")
def test_jailed_guests_keep_their_disks_on_ublk_through_a_kill_and_a_change_to_fuse(without_devices):
    before = ublk_devices()
    with Server(without_devices / "data") as server:
        parent = started(server.start(disk_transport="ublk").tree().root)
        one, two = parent.expand([WRITE + bump(1), WRITE + bump(2)], timeout=300)
        assert one.size.disk >= 3000000
        [box] = one.branch()
        assert box.run(CHECK + WRITE + bump(10), timeout=300).stdout == after(1, 10)
        checkpoint = box.checkpoint()
        box.rollback(two)
        assert box.run(CHECK + bump(20), timeout=300).stdout == after(2, 20)

        disks = [each.stat() for each in Path("/proc").glob("[0-9]*/root/disk") if each.is_block_device()]
        nodes = [Path("/dev", name).stat() for name in ublk_devices() - before if name.startswith("ublkb")]
        assert {each.st_rdev for each in disks} & {each.st_rdev for each in nodes}
        assert not any(each.st_mode & stat.S_IRWXO for each in nodes)

        [disk_server] = [pid for pid, command in server.processes().items() if "storage.disk" in command]
        server.kill()
        wait_for_exit([disk_server])
        assert ublk_devices() == before

        [last] = server.start(disk_transport="fuse").node(checkpoint.id).expand([CHECK + bump(5)], timeout=300)
        assert last.observation.stdout == after(1, 10, 5)
