"""What stored data says when it is opened, as JSON."""

import hashlib
import json

import treesearch
from tests.storage.helpers import contents
from treesearch.service import Service
from treesearch.settings import Settings


def tree_as_seen(tree):
    """Less what differs between a server's own copy and one that it has fetched or loaded."""
    seen = {
        "record": tree.model_dump(exclude={"root"}) | {"root": tree.root.id},
        "nodes": [node.model_dump(exclude={"uploaded"}) for node in tree.nodes()],
        "events": [event.model_dump(exclude={"cursor"}) for event in tree.events()],
        "state": [(state := tree.load_state())[0].hex(), state[1]],
        "jsonl": [_without(row, "uploaded") for row in tree.export_rows("jsonl")],
        "atif": [_without(row, "agent") for row in tree.export_rows("atif")],
        "preferences": list(tree.export_rows("preferences")),
        "advantages": list(tree.export_rows("advantages")),
    }
    return json.loads(json.dumps(seen).replace(tree.id, "TREE"))


def server_as_seen(client):
    """Each release puts its own `base` in place of the one that it finds."""
    return {
        "trees": {tree.name: tree_as_seen(client.get_tree(tree.id)) for tree in client.trees()},
        "templates": [each.model_dump() for each in client.templates() if each.name != "base"],
        "sandboxes": [each.model_dump() for each in client.sandboxes()],
        "snapshots": [each.model_dump() for each in client.snapshots()],
    }


def project_as_seen(client, key):
    with treesearch.Client(client.url, key) as member:
        return server_as_seen(member) | {"projects": [each.model_dump() for each in member.projects()]}


async def snapshots_as_read(data_dir, repository):
    """The hashes of each ready node's bytes. These machines cannot run, so no guest can be asked."""
    async with Service.open(Settings(data_dir=data_dir, repository=repository), with_vms=False) as service:
        nodes, volumes = service.lineage.nodes, service.context.worker.blobs.volumes
        return {
            node: hashes(contents(volumes, each.memory), contents(volumes, each.disk), volumes.store.read(each.state))
            for node, each in nodes.manifests(nodes.ready()).items()
        }


def hashes(memory, disk, state):
    parts = {"memory": memory, "disk": disk, "state": state}
    return {name: hashlib.sha256(data).hexdigest() for name, data in parts.items()}


def _without(row, field):
    return {name: value for name, value in row.items() if name != field}
