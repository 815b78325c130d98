"""What steps share on their way into the database and the repository, and what they do not."""

import asyncio

import pytest

from storage.repository import Folder
from tests.reliability.steps import COMMIT, watching
from tests.repository.small import BLANK, grow, plant
from treesearch import NodePruned, NotFound
from treesearch.lineage.nodes import NewNode
from treesearch.models.actions import Noop
from treesearch.service.commits import ChildCommits


async def test_siblings_share_a_commit_and_are_told_what_was_stored(new_service, tmp_path):
    service, steps = await new_service("one"), []
    tree = await plant(service)
    actions = [Noop(noop=True, prior=0.5, cost=2, metadata={"turn": [turn]}) for turn in range(16)]
    with watching(tmp_path, lambda kind, _: steps.append(kind)):
        children = await service.expander.expand(tree.root, actions)
    assert steps == [COMMIT, "fsync"]
    assert children == list(service.nodes.children(tree.root))
    spent = service.lineage.trees.get(tree.id).spent
    assert (spent.nodes, spent.depth, spent.cost) == (16, 1, 32)
    _, *events = await service.lineage.events.after(tree.id, 0, 100)
    assert [(event.node, event.data) for event in events] == [(each.id, {"parent": tree.root}) for each in children]


async def test_a_child_that_cannot_be_committed_fails_alone(new_service):
    service, committed = await new_service("one"), []
    nodes, commits = service.lineage.nodes, ChildCommits(service.lineage)
    root = nodes.header((await plant(service)).root)
    pruned = nodes.header(await grow(service, root.id))
    async with service.lineage.writing():
        nodes.drop_snapshots(root.tree, {pruned.id})

    def add(parent, key):
        return commits.add(parent, NewNode(BLANK, options=Noop(noop=True, key=key)), lambda: committed.append(key))

    orphan, first = await asyncio.gather(add(pruned, "a"), add(root, "b"), return_exceptions=True)
    second, twin = await asyncio.gather(add(root, "c"), add(root, "b"), return_exceptions=True)
    assert isinstance(orphan, NodePruned) and "UNIQUE" in str(twin) and committed == ["b", "c"]
    assert nodes.ids(root.tree) == {root.id, pruned.id, first.id, second.id}
    assert service.lineage.trees.get(root.tree).spent.nodes == 3


async def test_a_remembered_read_sees_every_change_and_none_that_was_rolled_back(new_service):
    lineage = (service := await new_service("one")).lineage
    tree = await plant(service)
    assert lineage.nodes.header(tree.root) is lineage.nodes.header(tree.root)
    with pytest.raises(NodePruned), lineage.transaction():
        lineage.nodes.drop_snapshots(tree.id, {tree.root})
        lineage.nodes.header(tree.root).require_ready()
    assert lineage.nodes.header(tree.root).state == "ready"
    await lineage.bulk.orphan(tree.id)  # On another connection.
    with pytest.raises(NotFound):
        lineage.nodes.header(tree.root)


async def test_a_clusters_reply_waits_only_for_its_entry_and_the_summary_follows(new_service, monkeypatch):
    service, asked = await new_service("one", shared=True, ray="never joined"), []
    tree = await plant(service)
    await service.replicator._loops.drain(cancel=True)
    child = await grow(service, tree.root)
    await service.context.worker.blobs.upload(digests := service.lineage.blobs.of([child]))
    service.replicator._claims.uploaded_ahead |= digests

    def noting(name, real):
        def method(self, key, *arguments):
            asked.append((name, key.partition("/")[0]))
            return real(self, key, *arguments)

        return method

    with monkeypatch.context() as patch:
        for name in ("put", "create", "read", "stat", "entries"):
            patch.setattr(Folder, name, noting(name, getattr(Folder, name)))
        assert (await service.replicator.wait(child, 120)).uploaded
    assert asked == [("stat", "logs"), ("create", "logs"), ("stat", "logs")]

    other = await new_service("two", shared=True)
    await service.replicator._save_all()
    assert [each.spent.nodes for each in await other.trees.all("default")] == [1]
    assert await other.trees.resolve("default", "work") and other.lineage.nodes.header(child).state == "ready"
