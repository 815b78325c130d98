import subprocess
from contextlib import asynccontextmanager

import pytest

from envd.client import EnvdClient
from envd.protocol import Refused
from tests.envd.gvisor import bare_gvisor
from tests.servers import RUNTIME
from vmm import bootimage
from vmm.machine import LaunchConfig, MachineConfig
from vmm.monitors.qemu import Qemu


@pytest.fixture(scope="package")
async def machine(tmp_path_factory):
    """One guest serves all these tests, so each keeps to its own files."""
    disk = bootimage.base_disk(bootimage.cache_dir(), print)
    async with (vm if RUNTIME == "vm" else bare_gvisor)(tmp_path_factory.mktemp("envd"), disk) as machine:
        yield machine


@asynccontextmanager
async def vm(folder, disk):
    launch = LaunchConfig(MachineConfig(), folder / "machine", folder / "memory", folder / "disk")
    launch.folder.mkdir()
    with launch.image.open("wb") as image:
        image.truncate(launch.machine_config.memory_mib << 20)
    subprocess.run(["cp", "--sparse=always", disk, launch.disk], check=True)
    machine = await Qemu(accelerator="tcg").boot(launch, bootimage.boot_files(bootimage.cache_dir(), print))
    yield machine
    await machine.kill()
    launch.disk.unlink()


@pytest.fixture
async def envd(machine):
    client = EnvdClient(machine.connect)
    client.handshake()
    yield client
    client.close()
    print(machine.console())


@pytest.fixture
def sh(envd):
    async def run(line, **options):
        result = await envd.call("run", argv=["sh", "-c", line], **options)
        assert result["exit_code"] == 0, result
        return result["stdout"].decode()

    return run


@pytest.fixture
def refusal(envd):
    async def code(op, **args):
        with pytest.raises(Refused) as refused:
            await envd.call(op, **args)
        return refused.value.code

    return code
