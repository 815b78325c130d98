"""Every control method of E2B's sandboxes and snapshots, through the sync and the async SDK."""

import json
import re
import subprocess
import sys
import uuid
from datetime import UTC, datetime, timedelta
from pathlib import Path

import e2b
import httpx
import pytest
from e2b import SandboxException, SandboxNotFoundException, SandboxQuery, SandboxState

import treesearch
from tests.api.e2b.either import done, pages


@pytest.fixture(params=[e2b.Sandbox, e2b.AsyncSandbox], ids=["sync", "async"])
def kind(request, client):
    before = set(client.sandboxes())
    yield request.param
    for box in set(client.sandboxes()) - before:
        box.close()


def shell(client, sandbox, line):
    return client.sandbox(sandbox.sandbox_id).run(line).stdout


def remaining(info):
    return (info.end_at - datetime.now(UTC)).total_seconds()


async def test_a_life_from_create_to_kill(kind, client):
    sandbox = await done(kind.create(timeout=1000, metadata={"a": "b"}, envs={"GREETING": "héllo"}))
    info = await done(sandbox.get_info())
    assert (info.template_id, info.state, info.metadata) == ("base", "running", {"a": "b"})
    assert (info.cpu_count, info.memory_mb, info.lifecycle["on_timeout"]) == (1, 512, "kill")
    assert 900 < remaining(info) <= 1000
    assert sandbox.get_host(80) == f"80-{sandbox.sandbox_id}.localhost"
    assert shell(client, sandbox, "echo $GREETING | tee /f") == "héllo\n"

    await done(sandbox.set_timeout(500))
    await done(sandbox.connect(timeout=10))
    assert 400 < remaining(await done(sandbox.get_info())) <= 500
    await done(sandbox.connect(timeout=2000))
    assert remaining(await done(kind.get_info(sandbox.sandbox_id))) > 1900

    *_, load = await done(sandbox.get_metrics())
    assert 0 < load.mem_used < load.mem_total <= 512 << 20
    assert 0 < load.disk_used < load.disk_total
    assert await done(sandbox.get_metrics(start=datetime.now(UTC) + timedelta(hours=1))) == []

    await done(sandbox.set_paused_retention(7200))
    assert await done(sandbox.pause())
    assert not await done(sandbox.beta_pause())
    info = await done(sandbox.get_info())
    assert (info.state, info.lifecycle["paused_retention"]) == ("paused", 7200)
    assert 7000 < (info.paused_expires_at - datetime.now(UTC)).total_seconds() <= 7200
    assert client.node(client.sandbox(sandbox.sandbox_id).node).read("/f") == "héllo\n".encode()

    again = await done(kind.connect(sandbox.sandbox_id, timeout=700))
    info = await done(again.get_info())
    assert (info.state, info.paused_expires_at) == ("running", None)
    assert 600 < remaining(info) <= 700
    assert await done(again.kill())
    assert not await done(kind.kill(sandbox.sandbox_id))


async def test_listing_filters_and_pages(kind):
    labels = {"run &=%20": f"{uuid.uuid4()} ü+/"}
    first, second, third = [await done(kind.create(metadata=labels)) for _ in range(3)]
    await done(second.pause())

    async def ids(limit=None, order=None, **query):
        found = await pages(kind.list(SandboxQuery(metadata=labels, **query), limit, order=order))
        return [[info.sandbox_id for info in page] for page in found]

    assert await ids(limit=2) == [[third.sandbox_id, second.sandbox_id], [first.sandbox_id]]
    assert await ids(order="asc", state=[SandboxState.RUNNING]) == [[first.sandbox_id, third.sandbox_id]]
    assert await ids(state=[SandboxState.PAUSED], template="base") == [[second.sandbox_id]]
    since = []
    for sandbox in third, second, first:
        started = (await done(sandbox.get_info())).started_at
        assert await ids(started_after=started + timedelta(microseconds=1)) == [since]
        assert await ids(started_after=started) == [since := [*since, sandbox.sandbox_id]]
    assert await ids(template="other") == [[]]


async def test_forks_and_snapshots_are_nodes_of_one_tree(kind, client):
    sandbox, name = await done(kind.create(envs={"A": "1"})), f"team/{uuid.uuid4()}"
    box = client.sandbox(sandbox.sandbox_id)
    root = box.node
    box.run("echo one > /f")
    left, right = await done(sandbox.fork(count=2))
    forked = box.refresh().node
    assert shell(client, left, "echo two >> /f; echo $A; cat /f") == "1\none\ntwo\n"
    assert shell(client, right, "cat /f") == "one\n"

    named, plain = await done(left.create_snapshot(name)), await done(right.create_snapshot())
    assert (named.snapshot_id, named.names, plain.names) == (f"{name}:default", [f"{name}:default"], [])
    assert await pages(left.list_snapshots()) == await pages(kind.list_snapshots(name=name)) == [[named]]
    for each in (sandbox, left, right):
        await done(each.kill())
    client.node(forked).prune()

    heir = await done(kind.create(named.snapshot_id))
    assert shell(client, heir, "echo $A; cat /f") == "1\none\ntwo\n"
    path = client.node(client.sandbox(heir.sandbox_id).node).path()
    assert [node.id for node in path[:-1]] == [root, forked]
    assert client.sandbox(heir.sandbox_id).rollback(root).run("cat /f").exit_code == 1

    for snapshot in (named, plain):
        assert await done(kind.delete_snapshot(snapshot.snapshot_id))
        assert not await done(kind.delete_snapshot(snapshot.snapshot_id))
    await done(heir.kill())
    with pytest.raises(treesearch.NotFound):
        client.get_tree(box.tree)


async def test_a_retried_create_makes_one_sandbox(kind):
    key = str(uuid.uuid4())
    assert len({(await done(kind.create(idempotency_key=key))).sandbox_id for _ in range(2)}) == 1


async def test_network_rules_on_a_server_without_a_network(kind):
    sandbox = await done(kind.create(allow_internet_access=True, network={"allow_public_traffic": False}))
    assert sandbox.traffic_access_token
    await done(sandbox.update_network({"deny_out": [e2b.ALL_TRAFFIC]}))
    assert (await done(sandbox.get_info())).network == {"deny_out": [e2b.ALL_TRAFFIC], "allow_public_traffic": False}
    with pytest.raises(SandboxException, match="TREESEARCH_NETWORK"):
        await done(sandbox.update_network({"allow_out": ["192.0.2.1"]}))


async def test_documented_errors(kind):
    for method, *arguments in (
        ("connect",),
        ("get_info",),
        ("get_metrics",),
        ("pause",),
        ("fork",),
        ("create_snapshot",),
        ("set_timeout", 1),
        ("set_paused_retention", 3600),
        ("update_network", {}),
    ):
        with pytest.raises(SandboxNotFoundException):
            await done(getattr(kind, method)("missing", *arguments))
    with pytest.raises(e2b.AuthenticationException):
        await done(kind.create(api_key="e2b_0123"))
    for options, message in (
        ({"template": "missing"}, "no template, snapshot or node 'missing'"),
        ({"timeout": -1}, "timeout"),
        ({"envs": {"A=B": "c"}}, "envVars"),
        ({"envs": {"A": "\0"}}, "NUL"),
        ({"memory_mb": 1 << 30}, "this host has only"),
        ({"metadata": {"treesearch.idle_after": "soon"}}, "number of seconds"),
        ({"volume_mounts": {"/data": "mine"}}, "does not support volumes"),
        ({"network": {"deny_out": ["http://a/b"]}}, "is not an address"),
        ({"mcp": {"fetch": {}}}, "does not support MCP"),
        ({"network": {"mask_request_host": "x"}}, "mask_request_host"),
    ):
        with pytest.raises(SandboxException, match=message):
            await done(kind.create(**options))


def test_the_manuals_example():
    pages = "".join(page.read_text() for page in (Path(__file__).parents[3] / "docs").glob("e2b*.md"))
    [code] = re.findall(r"^```py\n(.*?)^```", pages, re.DOTALL | re.MULTILINE)
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "a\na\n"


def test_git(sandbox):
    git = sandbox.git
    git.init("repo", initial_branch="main")
    sandbox.files.write("repo/f", "a")
    assert not git.status("repo").is_clean
    git.add("repo")
    git.commit("repo", "First", author_name="Test", author_email="test@example.com")
    git.create_branch("repo", "other")
    assert git.status("repo").is_clean
    assert git.branches("repo").branches == ["main", "other"]


def test_mcp_is_left_to_the_templates_own_gateway(sandbox):
    with pytest.raises(SandboxException, match="mcp-gateway: command not found"):
        e2b.Sandbox.create("base", mcp={"fetch": {}})
    sandbox.files.write("/usr/bin/mcp-gateway", '#!/bin/sh\necho "$GATEWAY_ACCESS_TOKEN" "$@" > /started')
    sandbox.commands.run("chmod +x /usr/bin/mcp-gateway")
    sandbox.create_snapshot("mcp-gateway")
    try:
        with e2b.Sandbox.create(mcp={"fetch": {}}) as served:
            token, flag, config = served.files.read("/started").split(maxsplit=2)
            assert (token, flag, json.loads(config)) == (served.get_mcp_token(), "--config", {"fetch": {}})
    finally:
        e2b.Sandbox.delete_snapshot("mcp-gateway")


def test_volumes_and_secrets_say_that_they_are_missing():
    with pytest.raises(Exception, match="does not support volumes"):
        e2b.Volume.create("data")
    with pytest.raises(Exception, match="does not support secrets"):
        e2b.Secret.create("name", "value")


def test_the_routes_of_older_sdks(client):
    with httpx.Client(base_url=client.url, headers={"X-API-Key": client.api_key}, timeout=None) as http:
        made = http.post("/sandboxes", json={"templateID": "base", "secure": True, "fromTheFuture": 1})
        path = f"/sandboxes/{made.json()['sandboxID']}"
        replies = [
            made,
            http.post(f"{path}/pause"),
            http.post(f"{path}/connect", json={"timeout": 60}),
            http.delete(path),
        ]
    assert [reply.status_code for reply in replies] == [201, 204, 200, 204]


def test_a_pause_that_is_refused_raises(client):
    with client.start(runtime="gvisor") as box:
        with pytest.raises(SandboxException, match="without its memory"):
            e2b.Sandbox.pause(box.id, mode="filesystem")
        assert box.refresh().state == "running"


def test_a_native_sandbox_keeps_its_endless_life(client):
    with client.start() as box:
        assert e2b.Sandbox.connect(box.id).get_info().state == "running"
        assert box.refresh().expires is None


@pytest.mark.slow
def test_keeping_only_the_disk_reboots(client):
    probe = "cat /f; ls /dev/shm; echo $A; nproc"
    with e2b.Sandbox.create(envs={"A": "1"}, timeout=3600) as sandbox:
        shell(client, sandbox, "echo disk > /f; touch /dev/shm/memory")
        snapshot = sandbox.create_snapshot(mode="filesystem")
        with e2b.Sandbox.create(
            snapshot.snapshot_id, timeout=3600, cpu_count=2, memory_mb=256, request_timeout=600
        ) as heir:
            assert shell(client, heir, probe) == "disk\n1\n2\n"
            assert heir.get_info().memory_mb == 256
        assert shell(client, sandbox, probe) == "disk\nmemory\n1\n1\n"
        sandbox.pause(mode="filesystem")
        assert shell(client, sandbox.connect(request_timeout=600), probe) == "disk\n1\n1\n"
        e2b.Sandbox.delete_snapshot(snapshot.snapshot_id)


def test_a_projects_key_has_sandboxes_of_its_own(client, shared_sandbox, monkeypatch):
    client.create_project("e2b")
    monkeypatch.setenv("E2B_API_KEY", client.create_key("e2b").key)
    try:
        sandbox = e2b.Sandbox.create()
        assert sandbox.is_running() and sandbox.commands.run("echo hi").stdout == "hi\n"
        assert [each.sandbox_id for each in e2b.Sandbox.list().next_items()] == [sandbox.sandbox_id]
        assert not e2b.Sandbox.kill(shared_sandbox.sandbox_id) and shared_sandbox.is_running()
    finally:
        client.delete_project("e2b", force=True)
