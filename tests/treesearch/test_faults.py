"""The service in this process, with one part made to fail."""

import asyncio
import errno
import math
from dataclasses import replace

import pytest

import treesearch
from envd.protocol import Disconnected
from storage.compression import compressor
from storage.disk.client import Disk, DiskServer
from storage.errors import StorageError
from storage.maps import Volume
from storage.store import BlobPin, Store
from storage.volumes import Volumes
from tests.reliability.steps import COMMIT, database_full, watching
from tests.servers import wait_for_compression
from tests.witness import LOOK, START, after, bump
from treesearch.lineage.nodes import NodeTable
from treesearch.lineage.sandboxes import SandboxTable
from treesearch.models.actions import Run
from treesearch.models.requests import OpenTree, PruneNode
from treesearch.service import Service
from treesearch.settings import Settings
from treesearch.worker.host_vms import HostVms
from vmm import x86
from vmm.bootimage import boot_files, cache_dir
from vmm.instance import Instance
from vmm.machine import MachineConfig, MachineError


@pytest.fixture
async def service(tmp_path, request):
    async with Service.open(Settings(data_dir=tmp_path, **getattr(request, "param", {}))) as service:
        yield service
        assert (await service.collector.check()).problems == []
    assert not (tmp_path / "run").exists()


@pytest.fixture
async def parent(service):
    tree = await service.trees.open("default", OpenTree())
    [node] = await service.expander.expand(tree.root, [Run(run=START)])
    return node


def fail_once(monkeypatch, owner, name, error, skip=0):
    """The real method runs, but for one call."""
    real, calls = getattr(owner, name), iter(range(10**6))

    def failing(*arguments, **options):
        if next(calls) == skip:
            raise error
        return real(*arguments, **options)

    monkeypatch.setattr(owner, name, failing)


async def output_from(service, node, line):
    async with service.context.fork(node) as guest:
        return (await guest.run(Run(run=line))).stdout


async def test_one_child_that_fails_to_start_costs_only_itself(service, parent, monkeypatch):
    fail_once(monkeypatch, Instance, "restore", MachineError("it would not start"), skip=2)
    actions = [Run(run=bump(step), key=str(step)) for step in range(8)]
    results = await service.expander.expand(parent.id, actions)
    [error] = [result for result in results if isinstance(result, treesearch.TreesearchError)]
    assert "would not start" in str(error)
    assert len(service.lineage.nodes.children(parent.id)) == 7
    assert ((await service.context.worker.status()).running_vms, await service.collector.collect()) == (0, 0)
    retried = await service.expander.expand(parent.id, actions)
    assert [node.observation.stdout for node in retried] == [after(step) for step in range(8)]
    assert len(service.lineage.nodes.children(parent.id)) == 8


async def test_a_spare_that_failed_to_start_fails_no_later_fork(service, parent, monkeypatch):
    def stopped(*_):
        raise StorageError("the disk server has stopped")

    spares = service.context.worker.vms.pool.runtimes["vm"].prewarm
    image = spares.acquire(service.lineage.nodes.manifest(parent.id))
    with monkeypatch.context() as patch:
        patch.setattr(DiskServer, "open", stopped)
        patch.setattr(spares, "per_image", spares.per_image + 1)  # The pool may have filled its stock already.
        spares.refill(image)
        failures = await asyncio.gather(*spares._waiting[image], return_exceptions=True)
    assert any(isinstance(failure, StorageError) for failure in failures)
    results = await service.expander.expand(parent.id, [Run(run=LOOK)] * 4)
    assert [node.observation.stdout for node in results] == [after()] * 4


FULL = OSError(errno.ENOSPC, "No space left on device")
WRITE_ORDER = {
    "disk layer": (BlobPin, "put", FULL, 0),
    "disk map": (BlobPin, "put", FULL, 1),
    "memory layer": (BlobPin, "put", FULL, 2),
    "memory map": (BlobPin, "put", FULL, 3),
    "device state": (BlobPin, "put", FULL, 4),
    "folder": (BlobPin, "sync", FULL, 0),
    "row": (NodeTable, "_insert", database_full(), 0),
}


async def test_a_failure_at_any_step_of_the_write_order_loses_and_leaks_nothing(service, parent, monkeypatch):
    [box] = await service.sandboxes.branch(parent.id, 1)
    steps = []
    for failure in WRITE_ORDER.values():
        with monkeypatch.context() as patch:
            fail_once(patch, *failure)
            [result] = await service.expander.expand(parent.id, [Run(run=f"{bump(1)}; sync")])
        assert isinstance(result, treesearch.NoSpace)
        assert await service.collector.collect() == 0

        steps.append(len(steps) + 1)
        await service.sandboxes.run(box.id, Run(run=f"{bump(steps[-1])}; sync"))
        with monkeypatch.context() as patch, pytest.raises(treesearch.NoSpace):
            fail_once(patch, *failure)
            await service.sandboxes.checkpoint(box.id)
        assert not service.lineage.nodes.children(parent.id)
    await service.collector.collect()
    node = await service.sandboxes.checkpoint(box.id)
    assert await output_from(service, node.id, f"echo 3 > /proc/sys/vm/drop_caches; {LOOK}") == after(*steps)


async def test_a_node_is_synced_in_the_write_order_before_its_caller_hears_of_it(
    service, parent, tmp_path, monkeypatch
):
    """No test can cut the power. This is the order that makes a cut harmless."""
    await asyncio.to_thread(wait_for_compression, tmp_path)
    monkeypatch.setattr(compressor, "_DELAY_SECONDS", math.inf)
    steps = []
    with watching(tmp_path, lambda kind, path: path.parts[:1] != ("run",) and steps.append((kind, path.parts[:2]))):
        [node] = await service.expander.expand(parent.id, [Run(run=f"{bump(1)}; sync")])
    blob = [("fsync", ("store", "staging")), ("rename", ("store", "blobs"))]
    rest = [("fsync", ("store", "blobs")), (COMMIT, ()), ("fsync", ("lineage.db-wal",))]
    assert steps == blob * len(service.lineage.blobs.of([node.id])) + rest


ROLLBACK = {
    "the look at the target's layers": (Store, "repair", FULL),
    "moving an image": (Volumes, "rebase", FULL),
    "starting a monitor": (Instance, "prepare", MachineError("it would not start")),
    "attaching the disk": (Disk, "attach", FULL),
    "loading the device state": (Instance, "restore", MachineError("it would not load")),
    "envd's first answer": (HostVms, "call", treesearch.GuestDied("it is silent")),
    "row": (SandboxTable, "update", database_full()),
}


@pytest.mark.parametrize("service", [{"hot_memory_mib": 0, "spare_monitors": 0}], indirect=True)
async def test_a_failure_at_any_step_of_a_rollback_leaves_the_sandbox_as_it_was(service, parent, monkeypatch):
    [box] = await service.sandboxes.branch(parent.id, 1)
    for count, (step, (owner, name, error)) in enumerate(ROLLBACK.items(), 1):
        [target] = await service.expander.expand(parent.id, [Run(run=bump(99))])  # One that no image holds yet.
        await service.sandboxes.run(box.id, Run(run=bump(1)))
        with monkeypatch.context() as patch, pytest.raises(treesearch.TreesearchError):
            # Or it might take the failure.
            patch.setattr(service.context.worker.vms.pool, "prepare_for", lambda _: None)
            fail_once(patch, owner, name, error)
            await service.sandboxes.rollback(box.id, target.id)
        assert (await service.sandboxes.run(box.id, Run(run=LOOK))).stdout == after(*[1] * count), step
        assert service.lineage.sandboxes.get(box.id).node == parent.id
        assert (await service.context.worker.status()).running_vms == 1 and not service.context.prune_protected
    await service.sandboxes.rollback(box.id, target.id)
    assert (await service.sandboxes.run(box.id, Run(run=LOOK))).stdout == after(99)


@pytest.mark.slow
async def test_a_boot_that_fails_or_hangs_shows_the_guests_console(service, tmp_path, monkeypatch):
    (junk := tmp_path / "junk").write_bytes(b"not an initramfs")
    files, machine_config = replace(boot_files(cache_dir(), print), initramfs=junk), MachineConfig()
    worker, blank = service.context.worker, Volume(machine_config.disk_mib << 20)
    on_blank = service.context.lineage.templates.get("base").manifest.model_copy(update={"disk": blank})
    monkeypatch.setattr(worker.vms, "_files", files)
    with pytest.raises(treesearch.GuestDied, match=r"(?s)has ended.*Its console ends:.*mount_"):
        await worker.vms.call(await worker.vms.boot(on_blank, machine_config), "health", None)

    arguments = x86.kernel_arguments
    monkeypatch.setattr(x86, "kernel_arguments", lambda *host: f"{arguments(*host)} panic=0")
    hung = await worker.vms.pool.boot(machine_config, files, blank)
    while "end Kernel panic" not in hung.machine.console():
        assert hung.alive
        await asyncio.sleep(0.05)
    hung.envd.handshake(timeout=0.01)
    with pytest.raises(Disconnected, match=r"(?s)did not answer.*Its console ends:.*Unable to mount root"):
        await hung.envd.call("health", None)


@pytest.mark.parametrize("damage", ["missing", "flipped", "cut"])
async def test_a_broken_layer_is_named_and_harms_no_sandbox(service, parent, tmp_path, damage):
    [target] = await service.expander.expand(parent.id, [Run(run=bump(1))])
    [box] = await service.sandboxes.branch(parent.id, 1)
    await service.sandboxes.run(box.id, Run(run=bump(2)))
    await asyncio.to_thread(wait_for_compression, tmp_path)
    blobs = [tmp_path / "store" / "blobs" / digest for digest in service.lineage.blobs.of([target.id])]
    layer = max(blobs, key=lambda path: path.stat().st_size)
    data = layer.read_bytes()
    layer.unlink()
    if damage != "missing":
        layer.write_bytes(data[:-1] if damage == "cut" else data[:9000] + bytes([data[9000] ^ 1]) + data[9001:])

    with pytest.raises(treesearch.Damaged, match=layer.name):
        await service.sandboxes.rollback(box.id, target.id)
    assert (await service.sandboxes.run(box.id, Run(run=LOOK))).stdout == after(2)
    # The hot VM needs no layer. Any other fork does.
    results = await service.expander.expand(target.id, [Run(run=LOOK)] * 2)
    assert any(isinstance(result, treesearch.Damaged) and layer.name in str(result) for result in results)
    [problem] = (await service.collector.check()).problems
    assert layer.name in problem.message and target.id in problem.nodes and parent.id not in problem.nodes
    assert (await service.pruner.prune_node(target.id, PruneNode())).nodes >= 1
