"""A tree as one file."""

import hashlib
import io
import json
import shutil
import struct
import tarfile

import pytest
import zstandard

from tests.repository.small import disk, grow, plant
from tests.servers import cli
from treesearch.errors import Conflict, InvalidRequest
from treesearch.models.requests import PruneNode


async def save(service, tree, path):
    async with service.archives.archive(tree.id) as archive:
        return shutil.copy(archive, path)


def members(path):
    with zstandard.open(path) as stream, tarfile.open(fileobj=stream, mode="r|") as tar:
        return {each.name: tar.extractfile(each).read() for each in tar}


def named(kind, data):
    return {f"treesearch-1/{kind}/{hashlib.sha256(data).hexdigest()}": data}


def pack(path, found):
    with zstandard.open(path, "wb") as stream, tarfile.open(fileobj=stream, mode="w|") as tar:
        for name, data in found.items():
            (member := tarfile.TarInfo(name)).size = len(data)
            tar.addfile(member, io.BytesIO(data))


def edited(path, edit):
    """`edit` changes the blobs, the snapshots or the records. Every digest is right afterwards."""
    found = members(path)
    snapshots, records = (json.loads(found.pop(name)) for name in list(found) if "/notes/" in name)
    edit(found, snapshots, records)
    pack(path, found | named("notes", json.dumps(snapshots).encode()) | named("notes", json.dumps(records).encode()))


def last(rows):
    return list(rows.values())[-1]


def with_map(data):
    def edit(blobs, snapshots, _):
        blobs |= named("blobs", data)
        last(snapshots)[0]["disk"]["root"] = hashlib.sha256(data).hexdigest()

    return edit


def a_map(*pages, head=b"tsmap/1\0" + bytes(8)):
    return with_map(head + b"".join(struct.pack("<16q", *(page + [0] * 16)[:16]) for page in pages))


FAULTS = {
    "member '../../x'": lambda blobs, *_: blobs.update({"../../x": b""}),
    "does not match its name": lambda blobs, *_: blobs.update({next(iter(blobs)): b"other"}),
    "lacks the blob": lambda blobs, *_: blobs.pop(next(iter(blobs))),
    "no snapshot uses": lambda blobs, *_: blobs.update(named("blobs", b"spare")),
    "names a blob outside it": lambda _, snapshots, __: last(snapshots)[0].update(state="../../lineage.db"),
    "impossible size": lambda _, snapshots, __: last(snapshots)[0]["disk"].update(size=1 << 62),
    "does not parse": lambda _, snapshots, __: last(snapshots)[0].update(boot=None),
    "is not a map": with_map(b"text"),
    "map that is cut short": with_map(b"tsmap/1\0" + b"\xff" * 8),
    "outside its list": a_map([5 << 32]),
    "lacks a page": a_map([9]),
    "one page twice": a_map([2] * 16, []),
    "too deep": a_map([1]),
    "has a displacement": a_map([3 << 31], head=b"tsmap/1\0" + struct.pack("<Q32x", 1)),
    "displacement where there can be none": a_map([1 << 31], head=b"tsmap/2\0" + bytes(8)),
}
BAD_RECORDS = [
    lambda records: last(records["nodes"]).update(parent=list(records["nodes"])[-1]),
    lambda records: last(records["nodes"]).update(link=records["tree"]["root"]),
    lambda records: last(records["nodes"]).update(visits="many"),
    lambda records: last(records["nodes"]).update(state="pruned"),
    lambda records: last(records["nodes"]).update({"id) values (1); --": 1}),
    lambda records: last(records["payloads"]).update(observation="[]"),
    lambda records: records["tree"].update(budget='{"unknown": 1}'),
    lambda records: records.update(template=None),
    lambda records: records.clear(),
]


async def test_a_malformed_archive_is_refused_and_leaves_nothing(new_service, tmp_path):
    source, target, path = await new_service("source"), await new_service("target"), tmp_path / "bad"
    await grow(source, (tree := await plant(source)).root)
    good = await save(source, tree, tmp_path / "good")

    async def refused(cause):
        with pytest.raises(InvalidRequest, match=cause):
            await target.archives.import_tree("default", path, None)
        assert not (await target.trees.all("default") or await target.context.worker.blobs.digests())

    for cause, data in (("of another kind", b"plain text"), ("cut short", b""), ("cut short", good.read_bytes()[:-99])):
        path.write_bytes(data)
        await refused(cause)
    for cause, edit in FAULTS.items():
        edited(shutil.copy(good, path), edit)
        await refused(cause)
    for edit in BAD_RECORDS:
        edited(shutil.copy(good, path), lambda _, __, records, edit=edit: edit(records))
        await refused("archive's records")
    edited(shutil.copy(good, path), lambda _, __, records: records["tree"].update(network='{"allow": ["10.0.0.0/8"]}'))
    assert (await target.archives.import_tree("default", path, None)).network is None


async def test_a_copy_with_repacked_layers_survives_pruning_on_both_sides(new_service, tmp_path):
    service = await new_service("data")
    parent = await grow(service, (tree := await plant(service)).root, 0, 1024)
    child = await grow(service, parent, 100, 1024)
    expected = disk(service, await grow(service, child, 50, 200))
    await service.pruner.prune_node(parent, PruneNode(subtree=False))
    assert any(path.is_symlink() for path in (tmp_path / "data" / "store" / "blobs").iterdir())

    path = await save(service, tree, tmp_path / "tree")
    with pytest.raises(Conflict, match="'work' is taken"):
        await service.archives.import_tree("default", path, None)
    copy = await service.archives.import_tree("default", path, "copy")
    await service.collector.delete_tree(await service.trees.resolve("default", "work"))
    *above, leaf = service.lineage.nodes.page(copy.id, 0, 10)[0]
    assert [node.state for node in above] == ["ready", "pruned", "ready"]
    for node in reversed(above):
        await service.pruner.prune_node(node.id, PruneNode(subtree=False))
        await service.collector.collect()
    assert disk(service, leaf.id) == expected
    assert not (await service.collector.check()).problems


@pytest.mark.slow
def test_a_saved_tree_runs_on_another_server(client, server, tmp_path):
    tree = client.tree()
    [node] = tree.root.expand(["echo kept >/f; sleep 1234 >/dev/null 2>&1 &"])
    node.update(reward=1.0)
    file = tmp_path / "saved"
    assert cli("save", tree.name, file, client=client).returncode == 0
    other = server.start()
    assert json.loads(cli("load", file, "--name", "moved", client=other).stdout)["name"] == "moved"
    file.unlink()
    [child] = other.node(other.get_tree("moved").best).expand(["cat /f; pgrep -cx sleep"])
    assert (child.parent, child.observation.stdout) == (node.id, "kept\n1\n")

    assert cli("save-image", node.id, file, client=other).returncode == 0
    other.pull(file, "exported")
    file.unlink()
    assert other.tree(template="exported").root.read("/f") == b"kept\n"
