"""A tree's log in the repository."""

import shutil

import pytest

from storage.errors import Unavailable
from storage.repository.logs import Logs
from tests.repository.small import disk, grow, plant
from treesearch.errors import Damaged, NotFound
from treesearch.models.projects import NewProject
from treesearch.models.requests import Backup, OpenTree, PruneNode, UpdateNode
from treesearch.replication import replicator


async def saved(service, node):
    assert (await service.replicator.wait(node, 120)).uploaded
    return node


async def seen_by(service):
    tree = await service.trees.open("default", OpenTree(name="work"))
    nodes, _ = service.lineage.nodes.page(tree.id, 0, 1000)
    events = await service.lineage.events.after(tree.id, 0, 1000)
    disks = [disk(service, node.id) for node in nodes if node.state == "ready"]
    return tree, nodes, disks, [event.model_dump(exclude={"cursor"}) for event in events]


async def test_an_entry_holds_only_what_changed(new_service, tmp_path):
    service = await new_service("one", shared=True)
    tree = await plant(service)
    nodes = [await grow(service, tree.root) for _ in range(5)]
    await service.scores.update(nodes[0], UpdateNode(metadata={"large": "x" * 1000}))
    await saved(service, nodes[-1])
    await service.scores.backup(nodes[0], Backup(value=1.0, key="once"))
    await saved(service, nodes[0])
    *_, last = service.replicator._repository.history(tree.id).values()
    assert (list(last.nodes), last.payloads, last.blobs, last.template) == ([tree.root, nodes[0]], {}, {}, None)

    other = await new_service("two", shared=True)
    assert await seen_by(other) == await seen_by(service)
    assert (await other.scores.backup(nodes[0], Backup(value=1.0, key="once"))).visits == 1


async def test_a_server_catches_up_across_trims_prunes_and_purges(new_service, tmp_path, monkeypatch):
    monkeypatch.setattr(replicator, "_WHOLE_EVERY", 3)
    one, two = await new_service("one", shared=True), await new_service("two", shared=True)
    node = (tree := await plant(one)).root
    doomed = await saved(one, await grow(one, node))
    await seen_by(two)
    await one.pruner.prune_node(doomed, PruneNode(purge=True))
    for _ in range(7):
        parent, node = node, await grow(one, node, 0, 512)
        await one.pruner.prune_node(parent, PruneNode(subtree=False))
        await saved(one, node)
    assert len(list((tmp_path / "shared" / "logs" / tree.id).iterdir())) <= 3
    assert await one.collector.collect() > 0
    assert await seen_by(two) == await seen_by(one) == await seen_by(await new_service("three", shared=True))


async def test_a_lost_reply_neither_doubles_an_entry_nor_parts_the_tree(new_service, monkeypatch):
    monkeypatch.setattr(replicator, "_RETRY_SECONDS", 0.01)
    service, append = await new_service("one", shared=True), Logs.append

    root = await saved(service, (await plant(service)).root)

    def once(*arguments):
        monkeypatch.setattr(Logs, "append", append)
        append(*arguments)
        raise Unavailable("no reply")

    monkeypatch.setattr(Logs, "append", once)
    await saved(service, await grow(service, root))
    other = await new_service("two", shared=True)
    assert [tree.name for tree in await other.trees.all("default")] == ["work"]
    assert await seen_by(other) == await seen_by(service)


@pytest.mark.parametrize("since", ["a node", "a score"])
async def test_a_restored_backup_neither_undoes_nor_passes_for_what_its_original_did(new_service, tmp_path, since):
    original = await new_service("original", shared=True)
    root = await saved(original, (await plant(original)).root)
    shutil.copytree(tmp_path / "original", tmp_path / "backup", symlinks=True)
    if since == "a node":
        await grow(original, root)
    else:
        await original.scores.update(root, UpdateNode(reward=1))
    await saved(original, root)
    claims = set((tmp_path / "shared" / "claims").glob("*/*"))

    backup = await new_service("backup", shared=True)
    own = await saved(backup, await grow(backup, root))

    assert claims <= set((tmp_path / "shared" / "claims").glob("*/*"))
    assert await seen_by(await new_service("one", shared=True)) == await seen_by(original)
    other = await new_service("two", shared=True)
    [apart] = [tree.name for tree in await other.trees.all("default") if tree.name != "work"]
    await other.trees.resolve("default", apart)
    assert disk(other, own) == disk(backup, own)


async def test_a_node_with_a_lost_layer_is_never_called_uploaded(new_service, tmp_path):
    service = await new_service("one", shared=True)
    root = await saved(service, (await plant(service)).root)
    async with service.replicator._saving[service.lineage.nodes.header(root).tree]:
        broken, sound = await grow(service, root), await grow(service, root)
        (tmp_path / "one" / "store" / "blobs" / service.lineage.nodes.manifest(broken).state).unlink()
    with pytest.raises(Damaged, match="missing or damaged"):
        await service.replicator.wait(broken, 120)
    await service.pruner.prune_node(broken, PruneNode())
    await saved(service, sound)


async def test_each_project_finds_only_its_own_trees(new_service, tmp_path):
    first, second = [await new_service(name, shared=True) for name in ("first", "second")]
    for service, project in ((first, "vision"), (second, "vision"), (second, "speech")):
        await service.projects.create(NewProject(name=project))
    trees = {project: await plant(first, "same", project) for project in ("default", "vision")}
    for tree in trees.values():
        await saved(first, tree.root)

    assert len([*(tmp_path / "shared/trees").glob("*/*")]) == 1  # All that a release without projects lists.
    for outsider in ("default", "speech"):
        with pytest.raises(NotFound):
            await second.trees.resolve(outsider, trees["vision"].id)
    assert [tree.id for tree in await second.trees.all("vision")] == [trees["vision"].id]
    await second.projects.delete("vision", force=True)
    await second.collector.collect()
    assert [path for path in (tmp_path / "shared/projects").rglob("*") if path.is_file()] == []
    assert await second.trees.resolve("default", "same") == trees["default"].id
    assert disk(second, trees["default"].root) == disk(first, trees["default"].root)
