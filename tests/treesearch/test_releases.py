"""An upgrade, on real Firecracker. Tests have one release, so the older one is a copy with its version rewritten."""

import os
import shutil
from pathlib import Path

import pytest

from treesearch import Incompatible
from treesearch.builds import plan
from treesearch.lineage.compatibility import with_unsafe_balloons
from treesearch.models.actions import Run
from treesearch.models.requests import OpenTree
from treesearch.models.templates import Options
from treesearch.service import Service
from treesearch.settings import Settings
from vmm import cpuid, versions
from vmm.confinement.firecracker_jail import jailer_for
from vmm.monitors.firecracker.machine import Firecracker

pytestmark = [
    pytest.mark.conformance,
    pytest.mark.slow,
    pytest.mark.skipif(os.environ.get("TREESEARCH_MONITOR") != "firecracker", reason="QEMU is held in one release"),
]

APP = [plan.Stage("base", [plan.RunStep("echo built > /built")])]


@pytest.fixture
def releases(tmp_path, monkeypatch):
    """A folder with both, and their versions."""
    real = Firecracker(Path(os.environ["TREESEARCH_FIRECRACKER"]))
    older = "1.11.9" if real.version.startswith("1.12.") else "1.13.9"  # It must be sent the same requests.
    monkeypatch.setattr(versions, "OLDEST", (1, 11))
    for version in (older, real.version):
        (folder := tmp_path / "releases" / version).mkdir(parents=True)
        program = Path(shutil.copy(real.binary, folder / "firecracker"))
        program.write_bytes(program.read_bytes().replace(real.version.encode(), version.encode()))
        shutil.copystat(real.binary, program)  # So the trial that the original has passed counts for it.
        if jailer := jailer_for(real.binary):
            shutil.copy(jailer, folder / "jailer")
    return tmp_path / "releases", older, real.version


async def inside(service, node, command):
    """What the command prints, and the program that the guest ran on."""
    async with service.context.fork(node) as guest:
        program = Path(f"/proc/{service.context.worker.vms._instance(guest.vm).machine.pid}/exe").read_bytes()
        return (await guest.run(Run(run=command))).stdout.split(), program


@pytest.mark.timeout(1500)
async def test_old_nodes_stay_on_their_release_and_a_rebuild_loses_the_balloon(releases, tmp_path, monkeypatch, caplog):
    folder, older, newer = releases
    data, look = tmp_path / "data", "cat /built /sys/bus/virtio/devices/*/device"

    with monkeypatch.context() as first_release:
        first_release.setattr(Firecracker, "gives_balloon", True)
        async with Service.open(Settings(data_dir=data, firecracker=folder / older / "firecracker")) as service:
            await service.templates["default"].build(APP, Options(name="app"), print)
            old = (await service.trees.open("default", OpenTree(name="old", template="app"))).root
    assert with_unsafe_balloons(data / "lineage.db") == (["app"], ["old"])

    caplog.clear()
    async with Service.open(Settings(data_dir=data, firecracker=folder)) as service:
        [child] = await service.expander.expand(old, [Run(run="true")])
        await service.templates["default"].build(APP, Options(name="app"), print)
        new = (await service.trees.open("default", OpenTree(name="new", template="app"))).root
        for node, version in [(old, older), (new, newer), (child.id, older), (new, newer)]:
            seen, program = await inside(service, node, look)
            assert program == (folder / version / "firecracker").read_bytes()
            assert service.lineage.nodes.manifest(node).compatibility.version == version
            safe = versions.numbers(version) >= versions.FIRST_WITH_SAFE_BALLOON
            assert "built" in seen and ("0x0005" in seen) == (version == older or safe)
        assert caplog.text.count("CVE-2026-122192") == 1
        assert with_unsafe_balloons(data / "lineage.db") == ([], ["old"])

        flags, _ = await inside(service, new, "grep -m1 ^flags /proc/cpuinfo")
        recorded = cpuid.names(service.lineage.nodes.manifest(new).compatibility.features)
        assert {"pni", "popcnt"} <= set(flags) & cpuid.names("f" * 64) <= recorded

    async with Service.open(Settings(data_dir=data, firecracker=folder, refuse_unsafe_balloon=True)) as service:
        with pytest.raises(Incompatible, match="refuse_unsafe_balloon is set"):
            await inside(service, old, "true")
        assert "built" in (await inside(service, new, look))[0]
