from dataclasses import replace

from storage.concurrency import Chores
from storage.disk import DiskServer
from storage.maps import Volume
from storage.store import Store
from storage.volumes import Volumes
from vmm.instance import Host
from vmm.machine import Shape
from vmm.manifest import Manifest
from vmm.monitors.installed import Restorers
from vmm.monitors.qemu import Qemu
from vmm.prewarm import Spares


async def test_siblings_share_one_image_and_leave_the_idle_one(tmp_path):
    shape, monitor = Shape(), Qemu("tcg")
    memory, disk = Volume(shape.memory_mib << 20), Volume(shape.disk_mib << 20)
    node = Manifest(shape=shape, signature=monitor.signature, state="", memory=memory, disk=disk, boot="")
    spares = Spares(Host(monitor, Volumes(Store(tmp_path)), None, tmp_path), Restorers([monitor]), 8, 0, Chores())
    shared = spares.acquire(node)
    (idle := spares.add(shape)).move(node)
    await idle.ready()
    assert [spares.acquire(node) for _ in range(3)] == [shared] * 3
    assert spares.idle_images(shape) == [idle]
    await spares.close()


async def test_a_spare_of_one_release_is_not_taken_for_another(tmp_path):
    shape, old, new = Shape(memory_mib=128), Qemu("tcg"), Qemu("tcg")
    old.signature = replace(new.signature, version="1.0.0")
    memory, disk = Volume(shape.memory_mib << 20), Volume(shape.disk_mib << 20)
    node = Manifest(shape=shape, signature=old.signature, state="", memory=memory, disk=disk, boot="")
    disks, chores = DiskServer(store := Store(tmp_path), tmp_path / "disks"), Chores()
    spares = Spares(Host(new, Volumes(store), disks, tmp_path), Restorers([new, old]), 8, 1, chores)
    try:
        image = spares.acquire(node)
        for wanted in (old, new):
            spares.refill(image)
            spare = await spares._waiting[image][0]
            taken = await spares.take(image, wanted)
            await taken.close()
            assert (spare.monitor, taken.monitor, taken is spare) == (old, wanted, wanted is old)
        await chores.drain()
        assert not spare.machine.alive
    finally:
        await spares.close()
        disks.close()
