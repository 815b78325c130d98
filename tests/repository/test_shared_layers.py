"""Nodes that point into each other's layers, through prunes, collections, archives and a repository."""

import json
import random

import pytest

from storage.sectors import SECTOR
from tests.repository.small import disk, grow, plant
from tests.repository.test_archives import save
from treesearch.models.requests import OpenTree, PruneNode

COUNT = 1600


def stored(service):
    return service.context.worker.blobs.store.unevictable()


async def search(service, tree, rng):
    """Random children that write one of a few files somewhere, and random prunes. Returns what each node holds."""
    files = [rng.randbytes(COUNT * SECTOR) for _ in range(3)]
    models, borrowers = {tree.root: disk(service, tree.root)}, 0
    for _ in range(30):
        node, move = rng.choice(list(models)), rng.random()
        if move < 0.7 or node == tree.root:
            at, data = rng.choice([0, 0, 1, 200, 448]), rng.choice(files)
            data = data[: (kept := rng.choice([COUNT, 1300, 600]) * SECTOR)] + rng.randbytes(len(data) - kept)
            child = await grow(service, node, at, at + COUNT, data)
            models[child] = models[node][: at * SECTOR] + data + models[node][(at + COUNT) * SECTOR :]
            borrowers += len(service.lineage.blobs.owners(service.lineage.blobs.of([child]))) > 1
        elif move < 0.95:
            await service.pruner.prune_node(node, PruneNode(subtree=move < 0.78, purge=rng.random() < 0.5))
            ready = service.lineage.nodes.ready_among(models)
            models = {each: model for each, model in models.items() if each in ready}
            require(service, models)
        else:
            await service.collector.collect()
        if service.replicator and rng.random() < 0.3:
            await service.replicator._save_all()
    assert borrowers > 5
    return models


def require(service, models):
    assert [node for node, model in models.items() if disk(service, node) != model] == []


async def prune_one_by_one(service, tree, models, rng):
    """With no collection, which would hide what a prune leaves."""
    models = dict(models)
    for node in rng.sample([each for each in models if each != tree.root], len(models) - 1):
        await service.pruner.prune_node(node, PruneNode(subtree=False))
        del models[node]
        require(service, models)


@pytest.mark.parametrize("seed", range(2))
async def test_borrowers_stay_whole_here_and_in_an_archive_and_pruning_all_frees_all(new_service, tmp_path, seed):
    service, other, rng = await new_service("data"), await new_service("other"), random.Random(seed)
    tree = await plant(service)
    empty, models = stored(service), await search(service, tree, rng)
    assert not (await service.collector.check()).problems
    copy = await other.archives.import_tree("default", await save(service, tree, tmp_path / "archive"), None)

    await prune_one_by_one(service, tree, models, rng)
    assert stored(service) == empty

    ready = [node.id for node in other.lineage.nodes.page(copy.id, 0, 100)[0] if node.state == "ready"]
    await prune_one_by_one(other, copy, dict(zip(ready, models.values(), strict=True)), rng)
    assert len(stored(other)) == len(empty)


async def test_a_repository_keeps_what_borrowers_need_when_their_lenders_are_purged(new_service):
    service, rng = await new_service("data", shared=True), random.Random(2)
    models = await search(service, tree := await plant(service), rng)
    await service.replicator._save_all()
    await service.collector.collect()

    other = await new_service("other", shared=True)
    await other.trees.open("default", OpenTree(name=tree.name))
    require(other, models)
    assert not (await other.collector.check()).problems


async def test_only_a_snapshot_with_displacements_is_of_the_format_that_the_first_release_refuses(new_service):
    service, data = await new_service("data"), random.randbytes(COUNT * SECTOR)
    root = (await plant(service)).root
    lender, in_place, moved = [await grow(service, root, at, at + COUNT, data) for at in (0, 0, 8)]
    nodes = root, lender, in_place, moved, await grow(service, moved)
    written = [json.loads(service.lineage.nodes.manifest(node).model_dump_json()) for node in nodes]
    assert [manifest["format"] for manifest in written] == [1, 1, 1, 2, 2]
