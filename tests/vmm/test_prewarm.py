from dataclasses import replace

from storage.concurrency import BackgroundTasks
from storage.disk.client import DiskServer
from storage.maps import Volume
from storage.store import Store
from storage.volumes import Volumes
from vmm.instance import HostResources
from vmm.machine import MachineConfig
from vmm.manifest import Manifest
from vmm.monitors.installed import InstalledMonitors
from vmm.monitors.qemu import Qemu
from vmm.prewarm import PrewarmPool


async def test_siblings_share_one_image_and_leave_the_idle_one(tmp_path):
    machine_config, monitor = MachineConfig(), Qemu("tcg")
    memory, disk = Volume(machine_config.memory_mib << 20), Volume(machine_config.disk_mib << 20)
    node = Manifest(
        machine_config=machine_config, compatibility=monitor.compatibility, state="", memory=memory, disk=disk, boot=""
    )
    prewarm = PrewarmPool(
        HostResources(monitor, Volumes(Store(tmp_path)), None, tmp_path),
        InstalledMonitors([monitor]),
        8,
        0,
        BackgroundTasks(),
    )
    shared = prewarm.acquire(node)
    (idle := prewarm.add(machine_config)).move(node)
    await idle.ready()
    assert [prewarm.acquire(node) for _ in range(3)] == [shared] * 3
    assert prewarm.nearest_idle(node) is idle and not shared.idle
    await prewarm.close()


async def test_a_spare_of_one_release_is_not_taken_for_another(tmp_path):
    machine_config, old, new = MachineConfig(memory_mib=128), Qemu("tcg"), Qemu("tcg")
    old.compatibility = replace(new.compatibility, version="1.0.0")
    memory, disk = Volume(machine_config.memory_mib << 20), Volume(machine_config.disk_mib << 20)
    node = Manifest(
        machine_config=machine_config, compatibility=old.compatibility, state="", memory=memory, disk=disk, boot=""
    )
    disks, background = DiskServer(store := Store(tmp_path), tmp_path / "disks"), BackgroundTasks()
    prewarm = PrewarmPool(
        HostResources(new, Volumes(store), disks, tmp_path), InstalledMonitors([new, old]), 8, 1, background
    )
    try:
        image = prewarm.acquire(node)
        for wanted in (old, new):
            prewarm.refill(image)
            spare = await prewarm._waiting[image][0]
            taken = await prewarm.take(image, wanted)
            await taken.close()
            assert (spare.monitor, taken.monitor, taken is spare) == (old, wanted, wanted is old)
        await background.drain()
        assert not spare.machine.alive
    finally:
        await prewarm.close()
        disks.close()
