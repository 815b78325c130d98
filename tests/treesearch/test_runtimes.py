"""One server with trees on both runtimes. What a guest does on gVisor is tested by tests/test_gvisor.py."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx
import pytest

import treesearch
from tests.cluster.test_scheduler import NODE
from tests.scripted import block, scripted_model
from tests.servers import Server, cli
from tests.vmm.test_network import copy_cache, start_as_nobody
from tests.vmm.unprivileged import may_make_namespaces
from tests.witness import after, bump, seen_from, started
from treesearch import Conflict, Incompatible, InvalidRequest, Task
from treesearch.lineage import Lineage
from vmm.bootimage import cache_dir
from vmm.bootimage.envd_files import packed_envd
from vmm.compatibility import Compatibility
from vmm.gvisor import runsc

KERNEL = "dmesg | grep -c gVisor"
"""It greets from its kernel's log."""
DOCKERFILE = "FROM base\nENV COLOUR=red\nWORKDIR /app\nRUN echo built > /app/file\n"
START = "head -c 16 /dev/urandom > /token; id -un >> /starts; sleep 999"


def printed(node, line):
    return node.expand([line])[0].observation.stdout


def runtime_of(node):
    """As its guest tells it."""
    return "vm" if printed(node, KERNEL) == "0\n" else "gvisor"


def build(client, folder, name, dockerfile=DOCKERFILE, **options):
    (context := folder / "context").mkdir(exist_ok=True)
    (context / "Dockerfile").write_text(dockerfile)
    return client.build(context, name, **options)


@pytest.fixture(scope="module")
def on_gvisor(client):
    return client.tree("on gVisor", runtime="gvisor")


def test_one_server_holds_both_kinds_of_tree(client, on_gvisor):
    trees = {"gvisor": on_gvisor, "vm": client.tree("in a VM", runtime="vm")}
    listed = {tree.name: tree for tree in client.trees()}
    for runtime, tree in trees.items():
        assert runtime_of(tree.root) == tree.runtime == listed[tree.name].runtime == runtime
        assert client.tree(tree.name).id == client.tree(tree.name, "base", runtime=runtime).id == tree.id
    assert [each.name for each in client.templates()].count("base") == 1
    with pytest.raises(Conflict, match="exists, on runtime 'gvisor'"):
        client.tree(on_gvisor.name, runtime="vm")
    assert "exists, on runtime 'vm'" in cli("tree", "in a VM", "--runtime", "gvisor", client=client).stderr


async def test_an_async_client_and_a_sandbox_choose_too(client, on_gvisor):
    async with treesearch.AsyncClient(client.url, client.api_key) as other:
        assert (await other.tree(runtime="gvisor", on_log=pytest.fail)).runtime == "gvisor"
    with client.start(runtime="gvisor") as box:
        assert box.run(KERNEL).stdout != "0\n" and client.get_tree(box.tree).runtime == "gvisor"
    with pytest.raises(Conflict, match="is on runtime 'gvisor'"):
        client.start(on_gvisor.root.id, runtime="vm")


def test_a_bad_name_lists_the_good_ones(client, tmp_path):
    for attempt in (
        lambda: client.tree(runtime="runc"),
        lambda: client.tree(runtime="runc", on_log=print),
        lambda: client.start(runtime="runc"),
        lambda: Task(tmp_path, runtime="runc"),
        lambda: treesearch.local(runtime="runc").__enter__(),
    ):
        with pytest.raises(InvalidRequest, match=r"vm.*gvisor"):
            attempt()


def test_a_server_without_runtimes_still_serves_a_caller_who_names_none(client, tree):
    def released(request):
        if request.url.path != "/v1/trees":
            return httpx.Response(405, json={"code": 405, "type": InvalidRequest.type, "message": "Method Not Allowed"})
        assert json.loads(request.content) == {"name": "old"}
        return httpx.Response(200, json=tree.model_dump(exclude={"runtime"}))

    with treesearch.Client(client.url, client.api_key) as new:
        new._transport.http._transport = httpx.MockTransport(released)
        assert new.tree("old").runtime == new.tree("old", on_log=print).runtime == "vm"


def test_grading_stays_on_the_trees_runtime(on_gvisor):
    [base] = on_gvisor.root.expand(["mkdir /app"])
    [node] = base.expand(["touch /app/answer"])
    line = f"test -e /app/answer && {KERNEL}"
    for options in ({}, {"mode": "clean", "paths": ["/app"]}, {"mode": "clean", "paths": ["/app"], "base": base}):
        assert node.grade(line, **options).reward == 1


def test_a_template_saved_from_a_node_keeps_its_runtime_and_its_processes(client, on_gvisor):
    started(on_gvisor.root).as_template("of-gvisor")
    saved = client.tree(template="of-gvisor")
    assert (saved.runtime, seen_from(saved.root)) == ("gvisor", after())
    with pytest.raises(Incompatible, match="gVisor"):
        client.tree(template="of-gvisor", runtime="vm")


def test_what_gvisor_cannot_do_is_refused_by_name_and_harms_nothing(client, on_gvisor, tmp_path):
    node = started(on_gvisor.root)
    node.as_template("no-base")
    with node.branch()[0] as box, httpx.Client(base_url=client.url, headers={"X-API-Key": client.api_key}) as http:
        box.run(bump(1))
        for feature, attempt in (
            ("reboot", lambda: box.update(keep_memory=False)),
            ("reboot", lambda: client.start(runtime="gvisor", keep_memory=False)),
            ("image", lambda: node.save_image(tmp_path / "image.tar")),
            ("built", lambda: build(client, tmp_path, "derived", "FROM no-base\nRUN true")),
        ):
            with pytest.raises(Incompatible, match=feature):
                attempt()
        assert "reboot" in http.post(f"/sandboxes/{box.id}/pause", json={"memory": False}).json()["message"]
        assert box.run(bump(2)).stdout == after(1, 2)


async def test_a_forms_bytes_and_its_use_are_its_templates(tmp_path):
    on_gvisor = NODE.model_copy(update={"compatibility": Compatibility.of_gvisor("1")})
    with closing(Lineage(tmp_path / "lineage.db")) as lineage:
        async with lineage.writing():
            for name in ("older", "newer"):
                lineage.templates.add(name, name, NODE, [], metadata={"cached": True}, project="default", stored=10)
            lineage.templates.add_form(older := lineage.templates.get("older", "default"), on_gvisor, [], 100)
            lineage.trees.add("default", "tree", lineage.templates.form(older, "gvisor"))
        assert {each.name: each.bytes for each in lineage.usage.largest(None)} == {"older": 110, "newer": 10, "tree": 0}
        last_used = lineage.build_cache("default").last_used()
        assert last_used["older"] > last_used["newer"]


@pytest.mark.slow
def test_a_templates_form_is_made_once_kept_counted_remade_and_freed(server, tmp_path):
    def opened(log):
        return server.client.tree(template="app", on_log=log.append)

    def counted():
        return server.client.disk_usage().projects[0].template_bytes

    client = server.start(runtime="gvisor")
    empty, options = server.stored_bytes(), {"start": START, "ready": "test -s /starts", "user": "user"}
    build(client, tmp_path, "app", folders=["/logs"], programs=["sh"], env={"SIZE": "large"}, **options)
    without_form = counted()

    # The first caller hangs up, and the others wait for the work that it began.
    url, headers = f"{client.url}/v1/trees/open", {"X-API-Key": client.api_key}
    with httpx.stream("POST", url, json={"template": "app"}, headers=headers, timeout=None) as reply:
        assert "Preparing app for gvisor" in next(reply.iter_lines())
    with ThreadPoolExecutor(2) as pool:
        trees = list(pool.map(opened, logs := ([], [])))
    assert [log[-1] for log in logs] == ["Saving app"] * 2
    assert trees[0].root.read("/token") == trees[1].root.read("/token")
    assert [(tree.template, tree.runtime) for tree in trees] == [("app", "gvisor")] * 2
    look = ["sh", "-c", "echo $COLOUR $SIZE $PWD $(id -un) $(cat file /starts); touch /logs/x; pgrep -cx sleep"]
    in_vm = client.tree(template="app", runtime="vm")
    assert printed(trees[0].root, look) == printed(in_vm.root, look) == "red large /app user built root\n1\n"
    with pytest.raises(treesearch.Forbidden):
        trees[0].root.expand([["ls"]])
    assert counted() > without_form and client.check().problems == []

    for tree in client.trees():
        client.get_tree(tree.id).delete()
    client.gc()
    server.stop()
    client = server.start(runtime="gvisor")
    old = opened(log := [])
    assert log == [] and printed(old.root, look).startswith("red large")

    build(client, tmp_path, "app", DOCKERFILE.replace("red", "blue"))
    assert printed(opened(log).root, "echo $COLOUR") == "blue\n" and log
    assert printed(old.root, look).startswith("red large")

    client.delete_template("app")
    for tree in client.trees():
        client.get_tree(tree.id).delete()
    client.prune_build_cache()
    assert counted() == 0 and server.stored_bytes() - empty < 64 << 20, "only a bare guest is left"


@pytest.mark.slow
def test_a_form_that_this_host_cannot_restore_is_made_again(server):
    server.start().tree(runtime="gvisor")
    server.stop()
    with closing(Lineage(server.data_dir / "lineage.db")) as lineage:
        older = "json_set(manifest, '$.signature.version', '20200101.0')"
        assert lineage.db.run(f"update templates set manifest = {older} where version like '%/gvisor'") == 1
    tree = server.start().tree(runtime="gvisor", on_log=(log := []).append)
    assert log and runtime_of(tree.root) == "gvisor"


@pytest.mark.slow
def test_a_form_that_fails_or_exceeds_the_quota_leaves_nothing(client, tmp_path):
    client.create_project("forms")
    with treesearch.Client(client.url, client.create_key("forms").key) as member:
        build(member, tmp_path, "picky", "FROM base", start=f"! {KERNEL} || exit 7", ready="sleep 1")
        with pytest.raises(treesearch.BuildFailed, match=r"prepared for gvisor.*status 7"):
            member.tree(template="picky", runtime="gvisor")
        build(member, tmp_path, "plain", "FROM base")
        before = member.projects()[0].bytes
        client.update_project("forms", max_bytes=before + 4096)
        with pytest.raises(treesearch.BudgetSpent):
            member.tree(template="plain", runtime="gvisor")
        assert (member.trees(), member.projects()[0].bytes) == ([], before)
    client.delete_project("forms", force=True)


@pytest.mark.slow
def test_a_template_saved_from_a_vm_stays_one_unless_told_otherwise(server):
    client = server.start(runtime="gvisor")
    node = started(client.tree(runtime="vm").root).expand([bump(3)])[0]
    node.as_template("saved")
    assert seen_from(client.tree(template="saved").root) == after(3)
    moved = client.tree(template="saved", runtime="gvisor")
    assert (runtime_of(moved.root), moved.root.read("/log")) == ("gvisor", b",3")


@pytest.mark.slow
def test_a_tree_moves_to_a_server_of_vms_by_archive_and_by_repository(server, tmp_path):
    shared = tmp_path / "shared"
    tree = server.start(repository=shared).tree("moving", runtime="gvisor")
    [node] = started(tree.root).expand([bump(1)])
    assert node.wait_uploaded().uploaded
    tree.save(tmp_path / "archive")
    server.stop()
    for settings, get in (
        ({"repository": shared}, lambda client: client.tree("moving")),
        ({}, lambda client: client.load_tree(tmp_path / "archive")),
    ):
        with Server(tmp_path / "second") as second:
            there = get(client := second.start(**settings))
            assert (there.template, there.runtime) == ("base", "gvisor")
            assert printed(there.node(node.id), bump(2)) == after(1, 2)
            assert there.node(node.id).grade(KERNEL, mode="clean", paths=["/log"]).reward == 1
            assert client.check().problems == []


@pytest.mark.slow
def test_an_ordinary_user_runs_gvisor(server, tmp_path):
    if os.geteuid() or not may_make_namespaces():
        pytest.skip("it needs root, to become another user, and user namespaces for that one")
    copy_cache(home := tmp_path / "home", runsc.find(cache_dir(), None, print), packed_envd(cache_dir(), print))
    parent = started(start_as_nobody(server, home, {"runtime": "gvisor"}).tree().root)
    children = parent.expand([bump(1), bump(2)])
    assert [seen_from(child) for child in children] == [after(1), after(2)]
    assert (runtime_of(parent), printed(parent, "su user -c 'id -un'")) == ("gvisor", "user\n")
    assert printed(parent, "tail /dev/zero; echo $?") == "137\n"  # The host sees what its guest holds.
    assert server.stop() == 0 and server.processes() == {}
    shutil.rmtree(home)


@pytest.mark.slow
def test_the_commands_take_a_runtime(client, tmp_path):
    files = {
        "task.toml": "",
        "instruction.md": "Make /done.",
        "tests/test.sh": f"#!/bin/sh\ntest -e /done && {KERNEL}; echo $((! $?)) > /logs/verifier/reward.txt",
        "solution/solve.sh": "#!/bin/sh\ntouch /done",
    }
    for name, text in files.items():
        (tmp_path / "task" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "task" / name).write_text(text)
    for runtime, verdict in (("gvisor", "ok"), ("vm", "fails_solved")):
        done = cli("task", "check", tmp_path / "task", "--template", "base", "--runtime", runtime, client=client)
        assert [each["verdict"] for each in json.loads(done.stdout)] == [verdict], done.stderr
    tree = Task(tmp_path / "task", template="base", runtime="gvisor").tree(client, "a task")
    with pytest.raises(Conflict, match=f"on runtime '{tree.runtime}'"):
        Task(tmp_path / "task", template="base", runtime="vm").tree(client, "a task")
    with scripted_model() as model:
        model.answer = lambda body: block("touch /done")
        done = cli(
            "search", tmp_path / "task", *model.flags, "--template", "base", "--runtime", "gvisor", client=client
        )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.slow
def test_the_doctor_tries_the_verbs_on_a_default_of_gvisor(tmp_path):
    done = cli("doctor", "--json", "--data-dir", tmp_path, env={"TREESEARCH_RUNTIME": "gvisor"})
    statuses = [each["status"] for each in json.loads(done.stdout) if each["check"].startswith("gvisor")]
    assert statuses == ["ok"] * 6, done.stdout
