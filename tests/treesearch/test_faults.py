"""The service in this process, with one part made to fail."""

import errno
import sqlite3

import pytest

import treesearch
from storage.store import Lease
from tests.witness import LOOK, START, after, bump
from treesearch.actions import Run
from treesearch.lineage.nodes import Nodes
from treesearch.requests import OpenTree, PruneNode
from treesearch.service import Service
from treesearch.settings import Settings
from vmm.instance import Instance
from vmm.machine import MachineError


@pytest.fixture
async def service(tmp_path):
    async with Service.open(Settings(data_dir=tmp_path)) as service:
        yield service
        assert (await service.pruning.check()).problems == []
    assert not (tmp_path / "run").exists()


@pytest.fixture
async def parent(service):
    tree = await service.open_tree(OpenTree())
    [node] = await service.expanding.expand(tree.root, [Run(run=START)])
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
    results = await service.expanding.expand(parent.id, actions)
    [error] = [result for result in results if isinstance(result, treesearch.TreesearchError)]
    assert "would not start" in str(error)
    assert len(service.lineage.nodes.children(parent.id)) == 7
    assert ((await service.context.worker.status()).running_vms, await service.pruning.collect()) == (0, 0)
    retried = await service.expanding.expand(parent.id, actions)
    assert [node.observation.stdout for node in retried] == [after(step) for step in range(8)]
    assert len(service.lineage.nodes.children(parent.id)) == 8


FULL = OSError(errno.ENOSPC, "No space left on device")
DATABASE_FULL = sqlite3.OperationalError("database or disk is full")
DATABASE_FULL.sqlite_errorcode = sqlite3.SQLITE_FULL
WRITE_ORDER = {
    "disk layer": (Lease, "put", FULL, 0),
    "disk map": (Lease, "put", FULL, 1),
    "memory layer": (Lease, "put", FULL, 2),
    "memory map": (Lease, "put", FULL, 3),
    "device state": (Lease, "put", FULL, 4),
    "folder": (Lease, "sync", FULL, 0),
    "row": (Nodes, "add", DATABASE_FULL, 0),
}


async def test_a_failure_at_any_step_of_the_write_order_loses_and_leaks_nothing(service, parent, monkeypatch):
    [box] = await service.sandboxes.branch(parent.id, 1)
    steps = []
    for failure in WRITE_ORDER.values():
        with monkeypatch.context() as patch:
            fail_once(patch, *failure)
            [result] = await service.expanding.expand(parent.id, [Run(run=f"{bump(1)}; sync")])
        assert isinstance(result, treesearch.NoSpace)
        assert await service.pruning.collect() == 0

        steps.append(len(steps) + 1)
        await service.sandboxes.run(box.id, Run(run=f"{bump(steps[-1])}; sync"))
        with monkeypatch.context() as patch, pytest.raises(treesearch.NoSpace):
            fail_once(patch, *failure)
            await service.sandboxes.checkpoint(box.id)
        assert service.lineage.nodes.children(parent.id) == []
    await service.pruning.collect()
    node = await service.sandboxes.checkpoint(box.id)
    assert await output_from(service, node.id, f"echo 3 > /proc/sys/vm/drop_caches; {LOOK}") == after(*steps)


@pytest.mark.parametrize("damage", ["missing", "flipped", "cut"])
async def test_a_broken_layer_is_named_and_harms_no_sandbox(service, parent, tmp_path, damage):
    [target] = await service.expanding.expand(parent.id, [Run(run=bump(1))])
    [box] = await service.sandboxes.branch(parent.id, 1)
    await service.sandboxes.run(box.id, Run(run=bump(2)))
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
    results = await service.expanding.expand(target.id, [Run(run=LOOK)] * 2)
    assert any(isinstance(result, treesearch.Damaged) and layer.name in str(result) for result in results)
    [problem] = (await service.pruning.check()).problems
    assert layer.name in problem.message and target.id in problem.nodes and parent.id not in problem.nodes
    assert (await service.pruning.prune_node(target.id, PruneNode())).nodes >= 1
