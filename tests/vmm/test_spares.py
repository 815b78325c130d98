from storage.maps import Volume
from storage.store import Store
from storage.volumes import Volumes
from vmm.instance import Host
from vmm.machine import Shape
from vmm.manifest import Manifest
from vmm.qemu import Qemu
from vmm.restorers import Restorers
from vmm.spares import Spares
from vmm.tasks import Chores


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
