"""Prune, collection, compression and upload, with an error and then a crash at each of their steps in turn."""

import errno
import itertools
import os
import shutil
import subprocess
from contextlib import asynccontextmanager, suppress

import pytest

from storage.sectors import SECTOR
from tests.reliability.steps import COMMIT, database_full, watching
from tests.repository.small import disk, grow, plant
from treesearch import TreesearchError
from treesearch.lineage import reserve
from treesearch.models.requests import OpenTree, PruneNode
from treesearch.service import Service
from treesearch.settings import Settings


class Case:
    """A chain of four nodes, each of which overwrites most of what is left of those above it.

    The first is pruned already. So pruning the second deletes a blob, repacks a layer, and repacks another again.
    """

    shared = False
    steps = frozenset({COMMIT, "fsync", "symlink", "rename", "unlink"})
    doomed = slice(1, 2)

    @asynccontextmanager
    async def open(self, folder, name="data"):
        settings = Settings(data_dir=folder / name, repository=str(folder / "shared") if self.shared else None)
        async with Service.open(settings, with_vms=False) as service:
            yield service

    async def prepare(self, service):
        self.chain = [(await plant(service)).root]
        for sectors in (0, 1024), (0, 640), (200, 960), (0, 8):
            self.chain.append(await grow(service, self.chain[-1], *sectors))
        self.contents = {node: disk(service, node) for node in self.chain}
        self.root = self.chain.pop(0)
        await service.pruner.prune_node(self.chain[0], PruneNode(subtree=False))

    def standing(self, service):
        """The nodes that are ready, each of which must have its contents."""
        ready = set(service.lineage.nodes.ready())
        assert all(disk(service, node) == self.contents[node] for node in ready)
        return ready

    async def audit(self, service, folder):
        before = {self.root, *self.chain[1:]}
        assert self.standing(service) in (before, before - {*self.chain[self.doomed]})

    async def outcome(self, service, folder):
        """After the operation and a collection, which is to be the same whatever went wrong before."""
        assert (await service.collector.check()).problems == []
        assert not os.listdir(folder / "data/store/staging")
        return self.standing(service), sorted(os.listdir(folder / "data/store/blobs"))


class Prune(Case):
    async def operate(self, service):
        await service.pruner.prune_node(self.chain[1], PruneNode(subtree=False))


class Purge(Case):
    steps, doomed = frozenset({COMMIT, "fsync", "unlink"}), slice(1, None)

    async def operate(self, service):
        if service.lineage.nodes.children(self.root):
            await service.pruner.prune_node(self.chain[0], PruneNode(purge=True))


class PruneOfALender(Prune):
    """The last node points into the layer of its parent's sibling, which is pruned."""

    steps = frozenset({COMMIT, "fsync", "unlink"})

    async def prepare(self, service):
        self.root, data = (await plant(service)).root, os.urandom(1600 * SECTOR)
        lender, above = await grow(service, self.root, 0, 1600, data), await grow(service, self.root)
        self.chain = [self.root, lender, above, await grow(service, above, 400, 2000, data)]
        assert service.lineage.nodes.manifest(self.chain[-1]).disk.displaced
        self.contents = {node: disk(service, node) for node in self.chain}


class Collection(Case):
    async def prepare(self, service):
        """As a crash leaves it between a prune's commit and its freeing."""
        await super().prepare(service)
        async with service.lineage.writing():
            service.lineage.nodes.drop_snapshots(service.lineage.nodes.header(self.root).tree, {self.chain[1]})

    async def operate(self, service):
        await service.collector.collect()


class Compression(Case):
    steps = frozenset({"fsync", "rename"})

    async def prepare(self, service):
        """Two layers, one of them repacked."""
        self.root = (await plant(service)).root
        pruned = await grow(service, self.root, 0, 1024, mask=1)
        self.leaf = await grow(service, pruned, 0, 640, mask=1)
        self.contents = {node: disk(service, node) for node in (self.root, self.leaf)}
        await service.pruner.prune_node(pruned, PruneNode(subtree=False))

    async def operate(self, service):
        await service.context.worker.blobs.compress()

    async def audit(self, service, folder):
        assert self.standing(service) == self.contents.keys()

    async def outcome(self, service, folder):
        sizes = {path.name: path.stat().st_size for path in files(folder / "data/store/blobs") if not path.is_symlink()}
        assert sum(size < service.context.worker.blobs.store.size(name) / 2 for name, size in sizes.items()) >= 2
        return await super().outcome(service, folder), sizes


class Upload(Case):
    shared, steps = True, frozenset({COMMIT, "fsync", "rename", "link", "unlink"})

    async def prepare(self, service):
        """One new node in a tree that is there already."""
        self.root = (await plant(service)).root
        await service.replicator._save_all()
        self.new = await grow(service, self.root)
        self.contents = {node: disk(service, node) for node in (self.root, self.new)}

    async def operate(self, service):
        await service.replicator._save_all()

    async def elsewhere(self, folder):
        """What a server with nothing but the repository finds."""
        shutil.rmtree(folder / "other", ignore_errors=True)
        async with self.open(folder, "other") as other:
            if names := [tree.name for tree in await other.trees.all("default")]:
                assert names == ["work"]
                await other.trees.open("default", OpenTree(name="work"))
            return self.standing(other)

    async def audit(self, service, folder):
        assert self.standing(service) == self.contents.keys()
        uploaded = {node for node in self.contents if service.lineage.nodes.get(node).uploaded}
        assert uploaded <= await self.elsewhere(copy(folder, folder.with_name(f"{folder.name}-seen")))

    async def outcome(self, service, folder):
        assert all(service.lineage.nodes.get(node).uploaded for node in self.standing(service))
        stored = {path.relative_to(folder) for kind in ("blobs", "parts") for path in files(folder / "shared" / kind)}
        assert await self.elsewhere(folder) == self.standing(service)
        return await super().outcome(service, folder), stored


class FirstUpload(Upload):
    async def prepare(self, service):
        self.root = (await plant(service)).root
        self.contents = {self.root: disk(service, self.root)}


class RepositoryCollection(Upload):
    steps = frozenset({"fsync", "rename", "unlink"})

    async def prepare(self, service):
        await super().prepare(service)
        await service.replicator._save_all()
        await service.pruner.prune_node(self.new, PruneNode(purge=True))
        del self.contents[self.new]
        await service.replicator._save_all()

    async def operate(self, service):
        await service.collector.collect()


def files(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def copy(folder, to):
    """By another process, since closing a database's file in this one would drop its locks."""
    subprocess.run(["cp", "-a", folder, to], check=True)
    return to


SLOW = [pytest.param(kind, marks=pytest.mark.slow) for kind in (FirstUpload, Upload, RepositoryCollection)]


@pytest.mark.parametrize("kind", [Prune, PruneOfALender, Purge, Collection, Compression, *SLOW])
async def test_an_error_or_a_crash_at_any_step_loses_nothing_and_leaks_nothing(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(reserve, "_SIZE", 1)
    case, start, steps = kind(), tmp_path / "start", []
    async with case.open(start) as service:
        await case.prepare(service)

    async def recovered(service, folder):
        await case.audit(service, folder)
        await case.operate(service)
        await service.collector.collect()
        return await case.outcome(service, folder)

    def crash(*step):
        """The folder as it is now is what `kill -9` would leave."""
        copy(tmp_path / "whole", tmp_path / f"crash-{len(steps)}")
        steps.append(step)

    async with case.open(whole := copy(start, tmp_path / "whole")) as service:
        with watching(whole, crash):
            await case.operate(service)
        expected = await recovered(service, whole)
    assert {kind for kind, _ in steps} >= case.steps

    for number, step in enumerate(steps):
        async with case.open(folder := tmp_path / f"crash-{number}") as service:
            assert await recovered(service, folder) == expected, step
        async with case.open(folder := copy(start, tmp_path / f"error-{number}")) as service:
            with watching(folder, failing_at(number)), suppress(TreesearchError):
                await case.operate(service)
            assert await recovered(service, folder) == expected, step
    shutil.rmtree(tmp_path)


def failing_at(number):
    numbers = itertools.count()

    def step(kind, path):
        # If the database's log cannot be synced the server exits, which is the crash at that step.
        if next(numbers) == number and path.name != "lineage.db-wal":
            raise database_full() if kind == COMMIT else OSError(errno.EIO, "Input/output error")

    return step
