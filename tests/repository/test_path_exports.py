"""One path of a tree, exported."""

import json
import sqlite3

import pytest

from tests.repository.small import grow, plant
from treesearch.errors import InvalidRequest, NotFound
from treesearch.exports.exporter import Export
from treesearch.lineage.nodes import NewNode
from treesearch.models.requests import Backup, UpdateNode

pytestmark = pytest.mark.slow


async def exported(service, tree, **options):
    async with service.exports.open(tree.id, Export(**options)) as pieces:
        return "".join(pieces)


@pytest.mark.parametrize("format", ["jsonl", "atif", "graphml", "dot", "html"])
async def test_the_cost_follows_the_path(new_service, monkeypatch, format):
    service, connect, steps = await new_service("data"), sqlite3.connect, []
    tree, nodes = await plant(service), service.lineage.nodes
    end = await grow(service, middle := await grow(service, tree.root))

    def counting(*arguments, **options):
        (db := connect(*arguments, **options)).set_progress_handler(lambda: steps.append(1), 1)
        return db

    monkeypatch.setattr(sqlite3, "connect", counting)
    await exported(service, tree, format=format, node=end)
    alone = len(steps)
    async with service.lineage.writing():
        new = NewNode(nodes.manifest(end))
        others = [nodes.add(tree.id, nodes.header(parent), new) for parent in (tree.root, middle, end) * 100]
    text = await exported(service, tree, format=format, node=end)
    assert 0 < len(steps) - alone < alone + len(others) // 10
    assert all(node in text for node in (tree.root, middle, end)) and not any(node in text for node in others)


async def test_a_path_has_the_values_that_the_whole_tree_gives_it(new_service):
    service = await new_service("data")
    tree = await plant(service)
    end, other, unscored = [await grow(service, tree.root) for _ in range(3)]
    await service.scores.link(end, other)
    for node, style in ((end, 1), (other, 0.5)):
        await service.scores.update(node, UpdateNode(reward=0, scores={"style": style}))
        await service.scores.backup(node, Backup(value=0))

    async def rows(**options):
        return [*map(json.loads, (await exported(service, tree, **options)).splitlines())]

    root, last = await rows(node=end, score="style")
    assert (root["visits"], root["value"], root["leaves"], last["reward"], last["link"]) == (2, 0.75, 1, 1, None)
    assert [row["reward"] for row in await rows(node=unscored, score="style")] == [None, None]
    with pytest.raises(NotFound, match="choose among reward, style"):
        await rows(node=end, score="typo")
    with pytest.raises(NotFound, match="has no node"):
        await rows(node=(await plant(service, "another")).root)
    with pytest.raises(InvalidRequest, match="leave out node"):
        await rows(node=end, format="advantages")
