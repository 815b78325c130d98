"""From a VM's disk to a checkpoint in which only envd runs."""

import os
import random
from pathlib import Path

from envd.client import EnvdClient
from storage.concurrency import uncancellable
from storage.maps import Volume
from storage.volumes import Volumes
from vmm import bootimage
from vmm.bootimage import BuildError, Progress
from vmm.confinement.cgroups import Cgroup
from vmm.gvisor import root_image, spec
from vmm.gvisor.container import Container
from vmm.gvisor.runsc import Runsc
from vmm.machine import MachineConfig


def make_root_image(volumes: Volumes, disk: Volume, config: MachineConfig, image: Path, progress: Progress) -> None:
    """It is stored in place of the disk, so it gets the disk's size. Blocks."""
    root_image.build(volumes, disk, image, bootimage.cache_dir(), progress)
    if (size := image.stat().st_size) > config.disk_mib << 20:
        needed = f"its files, with their holes, take {(size >> 20) + 1} MiB"
        raise BuildError(f"The template cannot run in gVisor, because {needed}. Build it with a larger disk_mib.")
    os.truncate(image, config.disk_mib << 20)


async def boot(runsc: Runsc, config: MachineConfig, image: Path, checkpoint: Path) -> None:
    """A guest counts the cores that it boots on, for good. So it boots on `vcpus` of them, and is restored on all."""
    (folder := image.with_name("boot")).mkdir()
    (folder / spec.ROOT_IMAGE).hardlink_to(image)
    container, cores = Container(folder), list(os.sched_getaffinity(0))
    envd = EnvdClient(container.connect, container.explain)
    try:
        await container.create(runsc, config, Cgroup({}), cores=random.sample(cores, min(config.vcpus, len(cores))))
        await container.start()
        envd.handshake()
        await envd.call("health")
        await container.checkpoint(checkpoint.name)
    finally:
        envd.close()
        await uncancellable(container.kill())
    (folder / checkpoint.name).rename(checkpoint)
