"""Large output, actions and metadata: what they count for, how they travel, and that they leave the disk."""

import gc
import json
import os
import shutil
import sqlite3
import tracemalloc
import weakref
from contextlib import closing

import pytest
import zstandard

from tests.repository.small import grow, plant
from tests.repository.test_archives import edited, last, save
from treesearch.errors import InvalidRequest
from treesearch.lineage import Lineage, bulk, changes, compaction
from treesearch.lineage.changes import Changes
from treesearch.lineage.nodes import NewNode
from treesearch.models.actions import Noop, Observation
from treesearch.models.records import Size, TreeRecord
from treesearch.models.requests import Batch, PruneNode, PruneTree, UpdateNode

pytestmark = pytest.mark.slow

MIB = 1 << 20


def noise(size=MIB):
    """Text that compresses to a little over that size."""
    return os.urandom(size).hex()


async def printed(service, parent, text, reward=None, stored=0):
    nodes = service.lineage.nodes
    new = NewNode(nodes.manifest(parent), size=Size(stored=stored), action={"run": "cat"})
    new.observation = Observation(stdout=text, exit_code=3)
    async with service.lineage.writing():
        header = nodes.header(parent)
        nodes.update(nodes.header(node := nodes.add(header.tree, header, new)), {"reward": reward})
    return node


def spent(service, tree):
    return service.lineage.trees.get(tree.id).spent.bytes


def on_disk(service):
    return sum(path.stat().st_size for path in service.settings.data_dir.glob("lineage.db*"))


def as_in_format_1(path):
    """Every value in its node's row, and a file that keeps its free pages."""
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        for seq, field, data in db.execute("select * from large_values").fetchall():
            db.execute(
                f"update node_payloads set {field} = ? where seq = ?", [zstandard.decompress(data).decode(), seq]
            )
        db.executescript("""delete from large_values; update trees set bytes = bytes - large_bytes, large_bytes = 0;
            pragma auto_vacuum = none; vacuum""")


async def test_each_large_value_counts_as_compressed_until_it_is_purged(new_service):
    service = await new_service("data")
    tree, text = await plant(service), noise()
    others = service.lineage.projects.of_tree(tree.id).bytes
    [node] = await service.expander.expand(tree.root, [Noop(noop=True, metadata={"bulk": text, "label": "kept"})])
    assert MIB < (once := spent(service, tree)) < 1.2 * MIB
    assert service.lineage.projects.of_tree(tree.id).bytes == others + once
    changed = await service.scores.update(node.id, UpdateNode(metadata={"more": 1}, scores={"style": 1}))
    assert changed.metadata == {"bulk": text, "label": "kept", "more": 1} and abs(spent(service, tree) - once) < 1000
    await service.scores.update(node.id, UpdateNode(metadata=None))
    assert spent(service, tree) == 0

    async with service.lineage.writing():
        nodes = service.lineage.nodes
        child = nodes.add(
            tree.id, nodes.header(node.id), NewNode(nodes.manifest(node.id), action={"write": {"/f": text}})
        )
    await printed(service, child, "y\n" * MIB)
    outline = json.loads(await service.exports.outline(tree.id, None))["columns"]
    assert (outline["label"][2:], outline["failed"][3]) == (["write /f", "cat"], 1)
    assert await service.exports.matches(tree.id, text[-50:]) == [child]
    await service.pruner.prune_node(node.id, PruneNode())
    assert MIB < (held := spent(service, tree)) < 1.2 * MIB and nodes.get(child).action == {"write": {"/f": text}}
    for dry_run in (True, False):
        assert (await service.pruner.prune_node(node.id, PruneNode(purge=True, dry_run=dry_run))).bytes_freed == held
    assert spent(service, tree) == service.lineage.projects.of_tree(tree.id).bytes - others == 0


@pytest.mark.parametrize("older", [False, True], ids=["format 2", "from format 1"])
async def test_a_purge_and_a_deletion_shrink_the_files(new_service, tmp_path, older):
    service = await new_service("made")
    tree, texts = await plant(service), [noise() for _ in range(8)]
    nodes = [await printed(service, tree.root, text) for text in texts]
    shutil.copytree(tmp_path / "made", tmp_path / "data")
    if older:
        as_in_format_1(tmp_path / "data/lineage.db")
    service = await new_service("data")
    before = on_disk(service)
    await service.pruner.prune_node(nodes[0], PruneNode(purge=True))
    assert on_disk(service) < before - MIB
    assert [node.observation.stdout for node in service.nodes.children(tree.root)] == texts[1:]
    assert (await service.collector.delete_tree(tree.id)).bytes_freed >= (0 if older else 7 * MIB)
    assert on_disk(service) < MIB // 2 and service.lineage.problems() == []


async def test_a_file_of_format_1_is_rewritten_only_where_there_is_room(tmp_path, monkeypatch):
    Lineage(path := tmp_path / "lineage.db").close()
    as_in_format_1(path)
    with closing(Lineage(path)) as lineage:
        with monkeypatch.context() as patch:
            nearly_full = shutil.disk_usage(tmp_path)._replace(free=path.stat().st_size)
            patch.setattr(shutil, "disk_usage", lambda _: nearly_full)
            assert not lineage.compactor.prepare()
        assert not lineage.compactor.prepare(most=1) and lineage.compactor.prepare()
        assert lineage.db.value("pragma auto_vacuum") == 2


async def test_a_deletion_shrinks_a_file_of_format_1_that_has_filled_the_disk(new_service, tmp_path, monkeypatch):
    service = await new_service("made")
    await printed(service, (tree := await plant(service)).root, noise(4 * MIB))
    shutil.copytree(tmp_path / "made", tmp_path / "data")
    as_in_format_1(tmp_path / "data/lineage.db")
    nearly_full = shutil.disk_usage(tmp_path)._replace(free=2 * MIB)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: nearly_full)
    service = await new_service("data")
    assert on_disk(service) > 8 * MIB
    await service.collector.delete_tree(tree.id)
    assert on_disk(service) < MIB // 2


async def test_a_long_read_only_puts_off_the_shrinking(new_service, monkeypatch):
    monkeypatch.setattr(compaction, "_MAX_PAUSES", 1)
    service = await new_service("data")
    await printed(service, (tree := await plant(service)).root, noise())
    with closing(sqlite3.connect(service.lineage.path, isolation_level=None)) as reader:
        reader.execute("begin")
        assert reader.execute("select count(*) from large_values").fetchall() == [(1,)]
        await service.collector.delete_tree(tree.id)
        assert on_disk(service) > MIB
    await service.collector.collect()
    assert on_disk(service) < MIB // 2


async def test_a_prune_by_bytes_takes_records_only_with_purge(new_service):
    service = await new_service("data")
    tree = await plant(service)
    worst, middle, best = [await printed(service, tree.root, noise(), reward, stored=1000) for reward in range(3)]
    below_worst = await grow(service, worst)

    async def fit(max_bytes, **options):
        await service.pruner.prune_tree(tree.id, PruneTree(max_bytes=max_bytes, **options))
        return {node.id: node.state for node in service.nodes.children(tree.root)}

    assert await fit(MIB) == dict.fromkeys((worst, middle, best), "ready"), "losing the snapshots would not help"
    await service.pruner.prune_node(middle, PruneNode())
    assert await fit(spent(service, tree) - MIB // 2, purge=True) == {worst: "ready", best: "ready"}
    assert await fit(3 * MIB // 2, purge=True) == {best: "ready"}
    assert spent(service, tree) < 3 * MIB // 2 and below_worst not in service.lineage.nodes.ids(tree.id)


async def test_they_travel_in_the_form_of_the_release_and_are_counted_once(new_service, tmp_path):
    source, text = await new_service("source", shared=True), noise()
    node = await printed(source, (tree := await plant(source)).root, text)
    await source.nodes.wait_uploaded(node, 60)
    rows = json.loads(zstandard.decompress(source.lineage.replication.read(tree.id).dump()))
    assert json.loads(rows["payloads"][node]["observation"])["stdout"] == text
    assert rows["tree"]["bytes"] == 0 and "large_bytes" not in rows["tree"]

    follower = await new_service("follower", shared=True)
    for text_or_word in (noise(), "small"):
        await source.scores.update(node, UpdateNode(metadata={"bulk": text_or_word}))
        await source.nodes.wait_uploaded(node, 60)
        await follower.trees.all("default", "work")
        assert follower.nodes.get(node) == source.nodes.get(node) and spent(follower, tree) == spent(source, tree)

    target, saved = await new_service("target"), await save(source, tree, tmp_path / "saved")
    edited(single_line := shutil.copy(saved, tmp_path / "single"), lambda *_: None)
    for name, archive in (("today's", saved), ("the release's", single_line)):
        copy = await target.archives.import_tree("default", archive, name)
        [child] = target.nodes.children(copy.root)
        assert child.observation.stdout == text and copy.spent.bytes >= spent(source, tree) > MIB
    for broken in (json.dumps({"stdout": [text]}), text):
        edited(single_line, lambda _, __, records, broken=broken: last(records["payloads"]).update(observation=broken))
        with pytest.raises(InvalidRequest, match="archive's records"):
            await target.archives.import_tree("default", single_line, "broken")


async def test_a_log_and_an_archive_never_hold_them_all_unpacked(new_service, tmp_path):
    source, target, follower = [
        await new_service(name, shared=name != "target") for name in ("source", "target", "far")
    ]
    tree, text = await plant(source), noise(500) * 1000
    tracemalloc.start()
    try:
        nodes = [await printed(source, tree.root, text) for _ in range(64)]
        await source.nodes.wait_uploaded(nodes[-1], 60)
        await follower.trees.all("default", "work")
        await target.archives.import_tree("default", await save(source, tree, tmp_path / "saved"), None)
        assert tracemalloc.get_traced_memory()[1] < 32 * MIB
    finally:
        tracemalloc.stop()
    assert follower.nodes.get(nodes[-1]).observation == target.nodes.get(nodes[-1]).observation


async def test_large_values_come_in_from_a_log_a_few_at_a_time(new_service, monkeypatch):
    monkeypatch.setattr(bulk, "BATCH", 100)
    source, follower = await new_service("source", shared=True), await new_service("follower", shared=True)
    tree, apply, counts = await plant(source), changes.apply, []
    async with source.lineage.writing():
        nodes = source.lineage.nodes
        new = NewNode(nodes.manifest(tree.root), observation=Observation(stdout=noise()))
        made = [nodes.add(tree.id, nodes.header(tree.root), new) for _ in range(3)]
    await source.nodes.wait_uploaded(made[-1], 60)
    monkeypatch.setattr(changes, "apply", lambda *given: counts.append(len(given[-1].payloads)) or apply(*given))
    [copy] = await follower.trees.all("default", "work")
    assert (max(counts), copy.spent.bytes) == (1, spent(source, tree))
    assert [node.observation for node in follower.nodes.children(tree.root)] == [new.observation] * 3


async def test_a_list_of_trees_fetches_no_summary_of_those_that_are_here(new_service, monkeypatch):
    here, far = await new_service("here", shared=True), await new_service("far", shared=True)
    for service, name in ((here, "mine"), (far, "theirs")):
        await service.nodes.wait_uploaded((await plant(service, name)).root, 60)
    parse, parsed = TreeRecord.model_validate_json, []
    monkeypatch.setattr(TreeRecord, "model_validate_json", lambda text: parsed.append(parse(text)) or parsed[-1])
    assert [tree.name for tree in await here.trees.all("default")] == ["theirs", "mine"]
    assert [tree.name for tree in parsed] == ["theirs"]


async def test_a_batch_does_not_keep_its_results(new_service):
    service, made = await new_service("data"), []
    root = (await plant(service)).root
    service.expander.observers.append(lambda node: made.append(weakref.ref(node)))
    with service.expander.batch("default", Batch(items=[{"node": root, "action": {"noop": True}}] * 5)) as results:
        assert [node.parent async for _, node in results] == [root] * 5
        gc.collect()
        assert [node() for node in made] == [None] * 5


async def test_an_entry_that_is_cut_short_is_not_taken_for_a_whole_one(new_service):
    service = await new_service("data")
    await printed(service, (tree := await plant(service)).root, noise())
    frame = service.lineage.replication.read(tree.id).dump()
    for cut in (frame[: len(frame) // 2], zstandard.compress(zstandard.decompress(frame).removesuffix(b"}}"))):
        with pytest.raises(ValueError):
            Changes.load(cut)
