"""However much a tree holds, a reply about it costs the server little memory and leaves its loop free."""

import asyncio
import json
import os
import re
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

import treesearch
from api.listing import listing
from storage import concurrency
from tests.servers import Server
from treesearch.lineage import Lineage
from treesearch.lineage.nodes import PAGE_BYTES, NewNode
from treesearch.lineage.sandboxes import SandboxSpec
from treesearch.models.actions import Observation
from treesearch.models.lifetime import SandboxOptions
from treesearch.models.requests import UpdateTree

pytestmark = pytest.mark.slow

COUNT = 64
TEXT = os.urandom(500).hex() * 1000


async def fill(path, tree):
    """A chain of nodes, as many children of its end, and as many trees, sandboxes and events: a megabyte each."""
    with closing(Lineage(path)) as lineage:
        nodes, end = lineage.nodes, tree.root.id
        new = NewNode(nodes.manifest(end), action={"run": "cat big"}, observation=Observation(stdout=f"{TEXT}Needle"))
        labels = SandboxOptions(metadata={str(at): TEXT[:100_000] for at in range(10)})
        async with lineage.writing():
            for _ in range(COUNT):
                end = nodes.add(tree.id, nodes.header(end), new)
            for at in range(COUNT):
                child = nodes.add(tree.id, nodes.header(end), new)
                other = lineage.trees.add("default", None, lineage.templates.of_tree(tree.id))
                lineage.trees.update(other, UpdateTree(metadata={"bulk": TEXT, "run": "bulky"}))
                lineage.sandboxes.add(
                    f"box{at}", nodes.header(end), SandboxSpec(project="default", source=end, options=labels)
                )
                lineage.sandboxes.update(f"box{at}", state="paused")
                lineage.events.add(tree.id, "prune", nodes=[TEXT])
            for reward, action in enumerate(["false", "true"]):
                last = nodes.add(tree.id, nodes.header(child), NewNode(new.manifest, action={"run": action}))
                nodes.update(nodes.header(last), {"reward": reward})
    return end


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("large")) as server:
        client = server.start()
        end = asyncio.run(fill(server.data_dir / "lineage.db", client.tree("large")))
        with httpx.Client(base_url=client.url, headers={"X-API-Key": client.api_key}, timeout=300) as http:
            for at in range(40):  # This fills SQLite's cache of 32 MiB, which no one reply is to be charged for.
                http.get(f"/v1/sandboxes/box{at}").raise_for_status()
            yield SimpleNamespace(client=client, http=http, end=end, process=Path(f"/proc/{server.process.pid}"))


def peak(process):
    return int(re.search(r"VmHWM:\s*(\d+)", (process / "status").read_text())[1]) << 10


@pytest.mark.parametrize(
    ("route", "items", "count"),
    [
        ("/v1/nodes/{end}/children", lambda reply: reply["nodes"], COUNT),
        ("/v1/nodes/{end}/path", lambda reply: reply["nodes"], COUNT + 1),
        ("/v1/trees/large/events", lambda reply: reply["events"], 3 * COUNT + 5),
        ("/v1/trees", lambda reply: reply["trees"], COUNT + 1),
        ("/v1/trees?run=bulky", lambda reply: reply["trees"], COUNT),
        ("/v1/sandboxes", lambda reply: reply["sandboxes"], COUNT),
        ("/v2/sandboxes", list, COUNT),
        ("/v1/browser/trees/large/matches?text=nEEDLE", list, 2 * COUNT),
        ("/v1/browser/trees/large/outline", lambda reply: reply["columns"]["label"], 2 * COUNT + 3),
        ("/v1/trees/large/export?format=atif&node={end}", lambda reply: reply["steps"], COUNT + 1),
        ("/v1/trees/large/export?format=preferences", lambda reply: reply["prompt"], 2 * COUNT + 3),
    ],
)
def test_a_reply_is_whole_and_never_held_whole(large, route, items, count):
    (large.process / "clear_refs").write_text("5")
    before = peak(large.process)
    assert len(items(large.http.get(route.format(end=large.end)).raise_for_status().json())) == count
    assert peak(large.process) - before < COUNT * len(TEXT) * 2 // 3


def test_a_page_of_nodes_is_bounded_in_bytes(large):
    page = large.http.get("/v1/trees/large/nodes?limit=10000")
    assert page.json()["next"] and len(page.content) < PAGE_BYTES + 2 * len(TEXT)
    outputs = [node.observation and node.observation.stdout for node in large.client.get_tree("large").nodes()]
    assert (len(outputs), outputs.count(f"{TEXT}Needle")) == (2 * COUNT + 3, 2 * COUNT)


async def test_other_tasks_run_while_a_list_is_read(monkeypatch):
    monkeypatch.setattr(concurrency, "_TURN_SECONDS", 0)
    turns = []

    def items():
        for at in range(3):
            asyncio.get_running_loop().call_soon(turns.append, at)
            yield len(turns)

    assert json.loads((await listing("seen", items())).body) == {"seen": [0, 1, 2]}


def test_what_a_step_prints_counts_against_the_budget(tree):
    [node] = tree.root.expand(["head -c 600000 /dev/urandom | base64"])
    assert 600_000 < tree.refresh().spent.bytes - node.size.stored < len(node.observation.stdout)
    assert node.refresh().observation.stdout.count("\n") == 10527
    tree.update(budget={"bytes": node.size.stored + 1})
    with pytest.raises(treesearch.BudgetSpent):
        node.expand(["true"])
    node.prune(purge=True)
    assert tree.refresh().spent.bytes == 0
