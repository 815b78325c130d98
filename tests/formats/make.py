"""`python -m tests.formats.make` writes the samples of this release's format, into the folder of its number.

Run it once for each new format. Never run it over a format that has been released: those samples are what users have.

A real guest's snapshot is too large to keep, so these machines have a megabyte of memory and of disk, and never ran.
The service and the storage code write everything else as they do for any guest.
"""

import asyncio
import json
import random
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np

import treesearch
from storage.sectors import SECTOR, Delta
from storage.store import BlobPin
from tests.formats.observing import hashes, project_as_seen, server_as_seen
from tests.repository.small import BLANK
from tests.storage.helpers import applied
from treesearch.lineage.command_keys import KeyedCommand
from treesearch.lineage.database import FORMAT, new_id
from treesearch.lineage.nodes import NewNode
from treesearch.lineage.sandboxes import SandboxSpec
from treesearch.models.actions import Observation, Patch, Run, Sequence, Session, Write
from treesearch.models.lifetime import SandboxOptions
from treesearch.models.network import Network
from treesearch.models.projects import NewKey, NewProject
from treesearch.models.records import Budget, Size, Timings
from treesearch.models.requests import Backup, OpenTree, PruneNode, TrainerState, TreeSettings, UpdateNode
from treesearch.models.templates import FromNode
from treesearch.service import Service
from treesearch.settings import Settings


class Sample:
    """Keeps each machine as plain bytes too, so that the hashes to expect owe nothing to the code that reads them."""

    def __init__(self, service):
        self.service, self.lineage, self.random = service, service.lineage, random.Random(0)
        self.machines = {"": (bytes(BLANK.memory.size), bytes(BLANK.disk.size), b"")}

    def snapshot(self, manifest, memory, disk):
        """Rewrites those ranges of sectors."""
        volumes, deltas = self.service.context.worker.blobs.volumes, [self._delta(memory), self._delta(disk)]
        state = self.random.randbytes(200)
        with BlobPin(volumes.store) as lease:
            new_memory, memory_bytes = volumes.write(lease, manifest.memory, deltas[:1])
            new_disk, disk_bytes = volumes.write(lease, manifest.disk, deltas[1:])
            new = manifest.model_copy(update={"memory": new_memory, "disk": new_disk, "state": lease.put([state])})
            self.machines[new.state] = *map(applied, self.machines[manifest.state], deltas), state
            return NewNode(new, list(lease.digests), Size(memory=memory_bytes, disk=disk_bytes, stored=lease.new_bytes))

    async def grow(self, parent, action=None, seen=None, memory=range(3, 9), disk=range(2040, 2048)):
        nodes = self.lineage.nodes
        new = self.snapshot(nodes.manifest(parent), memory, disk)
        new.timings = Timings(restore_ms=2.5, run_ms=20, capture_ms=10, start="hot")
        if action:
            new.action, new.edge, new.observation = action.payload(), action, seen or Observation(duration_ms=5)
        async with self.lineage.writing():
            return nodes.add(nodes.header(parent).tree, nodes.header(parent), new)

    async def past_a_pruned_node(self, parent):
        """A node that uses so little of its pruned parent's layer that the layer is repacked."""
        inner = await self.grow(parent, Run(run="make"), disk=range(100, 400))
        heir = await self.grow(inner, Run(run=["make", "clean"]), disk=range(110, 400))
        await self.service.pruner.prune_node(inner, PruneNode(subtree=False))
        return heir

    def _delta(self, sectors):
        """Every fifth sector is zeros. The rest differ from each other, and compress well."""
        rows = (self.random.randbytes(8) * (SECTOR // 8) if each % 5 else bytes(SECTOR) for each in sectors)
        return Delta(np.array(sectors), np.frombuffer(b"".join(rows), np.uint8).reshape(-1, SECTOR))


async def search(sample):
    """A tree with every kind of action, score and event, all of it in the repository."""
    service, scores, grow = sample.service, sample.service.scores, sample.grow
    request = OpenTree(name="search", budget=Budget(nodes=100, cost=50.0), metadata={"instruction": "Fix café.py"})
    root = (await service.trees.open("default", request)).root
    heir = await sample.past_a_pruned_node(root)
    async with service.replicator.running():
        await service.replicator.wait(heir, 60)  # What follows goes into the log as changes.
        greeting = Run(
            run="echo hi", key="first", prior=0.7, cost=3.0, metadata={"message": "Say hi", "logprobs": [-1]}
        )
        good = await grow(root, greeting, Observation.of(b"hi\n\xff", b"warning"), memory=range(0, 2048, 97))
        bad = await grow(root, Write(write={"/f": "text"}), Observation(exit_code=1, timed_out=True, truncated=True))
        twin = await grow(
            good, Session(session="python", input="1 + 1"), Observation(stdout="2\n" * 9000, restarted=True)
        )
        leaf = await grow(
            good, Sequence(sequence=[Patch(patch="--- a\n"), Run(run="true")]), Observation(exit_codes=[0, 0])
        )
        await scores.update(leaf, UpdateNode(reward=1.0, scores={"tests": 0.5}, terminal=True, pinned=True))
        await scores.update(bad, UpdateNode(reward=-0.25, estimate=0.1, terminal="errored"))
        await scores.backup(leaf, Backup(value=1.0, key="once", discount=0.5))
        await scores.link_by_key(heir, "state")
        await scores.link_by_key(twin, "state")
        await service.trees.save_state(
            service.lineage.trees.named("default", "search"), TrainerState(data="AAH/", version=0)
        )
        await service.pruner.prune_node(bad, PruneNode())
        await service.pruner.prune_node(await grow(root, Run(run="false")), PruneNode(purge=True))
        await service.templates["default"].from_node(FromNode(name="team/halfway:v1", node=good, programs=["git"]))
        await service.replicator.wait(leaf, 60)


async def sandbox(sample):
    """A paused sandbox with a snapshot, in a tree of its own that the repository has only the start of."""
    lineage, records, box = sample.lineage, sample.lineage.sandboxes, new_id()
    tree = await sample.service.trees.open("default", OpenTree(name="sandbox", template="team/halfway:v1"))
    async with sample.service.replicator.running():
        await sample.service.replicator.wait(tree.root, 60)
    paused = await sample.grow(await sample.past_a_pruned_node(tree.root))
    options = SandboxOptions(timeout=600.0, idle_after=5.0, env={"A": "1"}, metadata={"owner": "trainer"})
    spec = SandboxSpec(
        project="default",
        source=tree.template,
        options=options,
        network=Network(deny=["192.0.2.0/24"]),
        private=True,
        key="box",
    )
    async with lineage.writing():
        lineage.trees.update(tree.id, TreeSettings(network=Network(allow=["example.com"], deny=["0.0.0.0/0"])))
        records.add(box, lineage.nodes.header(paused), spec)
        records.update(box, state="paused", expires=None)
        records.ephemeral.add_root(tree.root, tree.id, box)
        records.ephemeral.add(paused, tree.id, box)
        records.snapshots.put("default", "named", tree.id, paused, box, reboot=False)
        records.commands.add(box, paused, [KeyedCommand("turn 1", "0" * 64)])


async def project(service):
    """Another project, whose tree has the name of one in the default. Returns its key."""
    await service.projects.create(NewProject(name="vision", max_vms=2, max_bytes=1 << 30))
    await service.trees.open("vision", OpenTree(name="search"))
    return (await service.projects.create_key("vision", NewKey(label="laptop"))).key


async def write(folder):
    """Returns the hashes of each ready node's bytes, and a project's key."""
    settings = Settings(data_dir=folder / "data", repository=str(folder / "repository"))
    async with Service.open(settings, with_vms=False) as service:
        sample, nodes = Sample(service), service.lineage.nodes
        base = sample.snapshot(BLANK, range(600), range(0, 2048, 3))
        async with service.lineage.writing():
            service.lineage.templates.add("base", "sample", base.manifest, base.blobs, derived=False)
        await search(sample)
        async with service.archives.archive(service.lineage.trees.named("default", "search")) as archive:
            shutil.copy(archive, folder / "search.tar.zst")
        await sandbox(sample)
        key, manifests = await project(service), nodes.manifests(nodes.ready())
        return {node: hashes(*sample.machines[each.state]) for node, each in manifests.items()}, key


def portable(member):
    """Ownerless, as old as it will one day be, and without the 16 MiB of nothing that a server sets aside."""
    anonymous = member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)
    return None if member.name == "data/reserve" else anonymous


def main():
    target = Path(__file__).with_name(str(FORMAT))
    if target.exists():
        sys.exit(f"{target} exists. If format {FORMAT} was never released, delete it first; if it was, raise FORMAT.")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        snapshots, key = asyncio.run(write(folder))
        target.mkdir()
        with tarfile.open(target / "stored.tar.xz", "w:xz") as tar:
            for name in ("data", "repository", "search.tar.zst"):
                tar.add(folder / name, name, filter=portable)
        with treesearch.local(folder / "data", repository=folder / "repository") as client:
            expected = {"server": server_as_seen(client), "snapshots": snapshots}
            expected["projects"] = {key: project_as_seen(client, key)}
    (target / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    main()
