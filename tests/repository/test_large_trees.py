"""Work on a large tree never holds the event loop for longer as the tree grows, and loses nothing done meanwhile."""

import asyncio
import os
import threading
from contextlib import asynccontextmanager

import pytest

from tests.repository.small import disk, grow, plant
from tests.repository.test_archives import edited, last, save
from tests.repository.test_lineage import saved, seen_by
from treesearch.errors import InvalidRequest, NotFound
from treesearch.lineage import Lineage, bulk
from treesearch.lineage.database import Database
from treesearch.lineage.nodes import NewNode
from treesearch.models.requests import Backup, OpenTree, PruneNode, PruneTree, Regrade, UpdateNode
from treesearch.replication import replicator

pytestmark = pytest.mark.slow

BATCH = 10


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    for module in (bulk, replicator):
        monkeypatch.setattr(module, "BATCH", BATCH)


async def fill(service, parent, count):
    """Copies of a node, each with three children."""
    nodes, made = service.lineage.nodes, [parent]
    async with service.lineage.writing():
        for index in range(count):
            above = nodes.header(made[index // 3])
            made.append(nodes.add(above.tree, above, NewNode(nodes.manifest(parent))))
    return made


@pytest.fixture
def longest_turn(monkeypatch):
    """Gives the most instructions that SQLite ran in one turn of the event loop, in tens."""
    count, opened = [0], Database.__init__

    def note():
        count[0] += threading.current_thread() is threading.main_thread()

    def counted(self, *arguments, **options):
        opened(self, *arguments, **options)
        self._db.conn.set_progress_handler(note, 10)

    async def longest_turn(work):
        task, longest, count[0] = asyncio.ensure_future(work), 0, 0
        while not task.done():
            await asyncio.sleep(0)
            longest, count[0] = max(longest, count[0]), 0
        task.result()
        return longest

    monkeypatch.setattr(Database, "__init__", counted)
    return longest_turn


async def test_no_turn_of_the_event_loop_grows_with_the_tree(longest_turn, new_service, tmp_path):
    async def turns(size):
        shared = {"repository": str(tmp_path / f"shared{size}")}
        one, two = await new_service(f"one{size}", **shared), await new_service(f"two{size}", **shared)
        async with one.replicator._saving[(tree := await plant(one)).id]:
            nodes = await fill(one, await grow(one, tree.root), size)
            await one.scores.update(nodes[-1], UpdateNode(reward=1))
        await saved(one, nodes[-1])
        found = {"fetch": await longest_turn(two.trees.open("default", OpenTree(name="work")))}
        assert two.lineage.nodes.ids(tree.id) == {tree.root, *nodes}
        for service in (one, two):
            await service.replicator._loops.drain(cancel=True)
        archive = await save(one, tree, tmp_path / f"archive{size}")
        found["load"] = await longest_turn(two.archives.import_tree("default", archive, "copy"))
        assert len(two.lineage.nodes.ids(two.lineage.trees.named("default", "copy"))) == size + 2
        work = {
            "check": one.collector.check,
            "gc": one.collector.collect,
            "prune": lambda: one.pruner.prune_tree(tree.id, PruneTree(keep_best=1)),
            "purge": lambda: one.pruner.prune_node(nodes[0], PruneNode(purge=True)),
            "delete": lambda: two.collector.delete_tree(tree.id),
        }
        found |= {name: await longest_turn(each()) for name, each in work.items()}
        assert one.lineage.nodes.ids(tree.id) == {tree.root} and not two.lineage.nodes.ids(tree.id)
        assert not two.lineage.db.rows("pragma foreign_key_check")
        return found

    small, large = await turns(3 * BATCH), await turns(15 * BATCH)
    assert {name: (small[name], count) for name, count in large.items() if count > 2 * small[name] + 20} == {}


async def test_a_large_tree_arrives_whole_and_is_followed(new_service):
    one, two = await new_service("one", shared=True), await new_service("two", shared=True)
    root = await saved(one, (await plant(one)).root)
    for _ in range(2):
        for _ in range(2):
            nodes = await fill(one, await grow(one, root), BATCH + 2)
            for node in nodes[:2]:
                await one.scores.update(node, UpdateNode(metadata={"large": os.urandom(20_000).hex()}))
            await saved(one, root)
            await one.pruner.prune_node(nodes[1], PruneNode(purge=True))
            await saved(one, root)
        assert await seen_by(two) == await seen_by(one)
    assert not two.lineage.db.rows("pragma foreign_key_check"), "a purged node leaves none of its values"
    assert two.lineage.projects.get("default").bytes == one.lineage.projects.get("default").bytes
    await saved(two, await grow(two, root))
    assert await seen_by(one) == await seen_by(two)


@asynccontextmanager
async def after_each_long_read(monkeypatch, meanwhile):
    async def read(self, function, long=True, real=Lineage.read):
        result = await real(self, function, long)
        if long:
            await meanwhile()
        return result

    with monkeypatch.context() as patch:
        patch.setattr(Lineage, "read", read)
        yield


async def test_what_is_committed_while_a_collection_reads_its_roots_is_kept(new_service, monkeypatch):
    service = await new_service("one")
    root, nodes, added = (await plant(service)).root, service.lineage.nodes, []
    # Blobs that nothing needs, until a step happens to store the very same ones.
    contents = disk(service, gone := await grow(service, root))
    again, tree = NewNode(nodes.manifest(gone), list(service.lineage.blobs.of([gone]))), nodes.header(root).tree
    async with service.lineage.writing():
        nodes.drop_snapshots(tree, {gone})

    async def commit_after_the_roots():
        if len(added) == 1:
            async with service.lineage.writing():
                added.append(nodes.add(tree, nodes.header(root), again))
        added.append(None)

    async with after_each_long_read(monkeypatch, commit_after_the_roots):
        await service.collector.collect_here()
    assert disk(service, added[1]) == contents


async def test_a_node_that_is_pinned_during_a_large_prune_stays(new_service, monkeypatch):
    service = await new_service("one")
    nodes, reads = await fill(service, await grow(service, (await plant(service)).root), 3 * BATCH), iter(range(99))
    contents = disk(service, nodes[-1])

    async def pin_after_the_plan():
        if next(reads) == 1:
            await service.scores.update(nodes[-1], UpdateNode(pinned=True))

    async with after_each_long_read(monkeypatch, pin_after_the_plan):
        assert (await service.pruner.prune_node(nodes[0], PruneNode(purge=True))).nodes == len(nodes) - 1
    assert disk(service, nodes[-1]) == contents


async def test_a_large_archive_that_is_refused_late_leaves_nothing(new_service, tmp_path):
    one, two = await new_service("one"), await new_service("two")
    await fill(one, await grow(one, (tree := await plant(one)).root), 2 * BATCH)
    for edit in (lambda rows: last(rows["payloads"]).update(size="[]"), lambda rows: rows["tree"].update(budget="[]")):
        edited(path := await save(one, tree, tmp_path / "bad"), lambda _, __, rows, edit=edit: edit(rows))
        with pytest.raises(InvalidRequest, match="archive's records"):
            await two.archives.import_tree("default", path, None)
        assert not (two.lineage.nodes.ready() or await two.context.worker.blobs.digests())
        assert two.lineage.projects.get("default").bytes == 0


async def test_a_backup_during_a_large_regrade_is_replayed_too(new_service, monkeypatch):
    service = await new_service("one")
    nodes = await fill(service, (tree := await plant(service)).root, 2 * BATCH)
    await service.scores.backup(nodes[-1], Backup(value=1))
    request = Regrade(nodes={node: {"reward": 0.5, "estimate": 0.25, "terminal": None} for node in nodes})
    async with after_each_long_read(monkeypatch, lambda: service.scores.backup(nodes[-2], Backup(value=1))):
        await service.scores.regrade(tree.id, request)
    root = service.nodes.get(tree.root)
    assert (root.visits, root.value, root.reward) == (2, 0.25, 0.5)


async def test_a_large_tree_vanishes_at_once_and_gc_ends_a_deletion_that_was_cut_short(new_service, monkeypatch):
    service = await new_service("one")
    tree, before = await plant(service), await service.context.worker.blobs.digests()
    nodes = await fill(service, await grow(service, tree.root), 3 * BATCH)

    async def crash():
        raise SystemError

    async with after_each_long_read(monkeypatch, crash):
        with pytest.raises(SystemError):
            await service.collector.delete_tree(tree.id)
    assert not (await service.trees.all("default")).ids
    with pytest.raises(NotFound):
        service.lineage.nodes.header(nodes[-1])
    await service.collector.collect()
    assert await service.context.worker.blobs.digests() == before and not service.lineage.nodes.ids(tree.id)
    assert not service.lineage.db.rows("pragma foreign_key_check")
