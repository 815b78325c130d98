"""Projects on a real server: what each key can reach, and how they are administered."""

import json
import secrets
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import httpx
import pytest
from fastapi.routing import iter_route_contexts
from typer.testing import CliRunner
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

import treesearch
from api.cli import app
from tests.servers import Server, cli
from tests.surface.public import application
from treesearch import BudgetSpent, Conflict, Forbidden, InvalidRequest, NotFound, Unauthorized

SECRET = "confidential"
"""In every name that a victim chooses."""
SERVE = {"run": "python3 -m http.server 8000 >/dev/null 2>&1 & until python3 -c '{}'; do sleep 0.1; done"}
SERVE["run"] = SERVE["run"].format('import socket; socket.create_connection(("127.0.0.1", 8000))')


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("lab") / "data") as server:
        server.start(read_only_keys="viewer")
        yield server


def member(lab, project=None, **options):
    """A client with a key to the project, which is a new one unless given."""
    project = project or lab.client.create_project(f"p-{secrets.token_hex(4)}").name
    return treesearch.Client(lab.client.url, lab.client.create_key(project, **options).key)


def http(client, key=None):
    headers = {"X-API-Key": key or client.api_key}
    return httpx.Client(base_url=client.url, headers=headers, trust_env=False, timeout=None)


def signed_in(client, link):
    with http(client, parse_qs(urlsplit(link).fragment)["token"][0]) as web:
        return treesearch.Client(client.url, web.post("/v1/tokens", json={"kind": "session"}).json()["token"])


def furnish(client):
    """One of everything that a project can own. Returns their ids and names."""
    tree = client.tree(f"{SECRET}-tree", metadata={"run": f"{SECRET}-run"})
    [node] = tree.root.expand([f"echo {SECRET}"])
    box, template = client.start(node.id, metadata={"owner": SECRET}).pause(), f"{SECRET}-{secrets.token_hex(4)}"
    with http(client) as web:
        web.post("/v1/templates", json={"name": template, "node": node.id}).raise_for_status()
        return {
            "node": node.id,
            "tree": tree.id,
            "tree_name": tree.name,
            "sandbox": box.id,
            "snapshot": box.snapshot(f"{SECRET}-snapshot").name,
            "template": template,
            "lease": web.post(f"/v1/nodes/{node.id}/leases", json={"seconds": 3600}).json()["id"],
            "upload": web.post("/v1/uploads", content=b"no archive").json()["id"],
            "build": web.post("/v3/templates", json={"name": template}).json()["buildID"],
        }


def everything(client, ids):
    paths = "trees", "sandboxes", "snapshots", "templates", f"trees/{ids['tree']}/nodes", f"trees/{ids['tree']}/events"
    with http(client) as web:
        build = web.get(f"/templates/any/builds/{ids['build']}/status").raise_for_status().json()
        return [build, *(web.get(f"/v1/{path}").raise_for_status().json() for path in paths)]


# What a path's parameter stands for, by the text before it.
PARAMETERS = {
    "/v1/nodes/{id}": ["node"],
    "/browser/nodes/{id}": ["node"],
    "/trees/{id}": ["tree", "tree_name"],
    "/sandboxes/{id}": ["sandbox"],
    "/leases/{id}": ["lease"],
    "/builds/{id}": ["build"],
    "/snapshots/{name:path}": ["snapshot"],
    "/templates/{name:path}": ["template", "snapshot"],
    "/aliases/{name:path}": ["template", "snapshot"],
}
BODIES = {
    "expand": {"actions": [{"run": "true"}]},
    "backup": {"value": 1},
    "link": {"key": "same"},
    "rollback": {"node": "any"},
    "state": {"data": "", "version": 0},
    "regrade": {"nodes": {}},
    "timeout": {"timeout": 1},
    **{last: {"run": "true"} for last in ("run", "grade", "processes")},
}
SERVER_WIDE = "/v1/projects/", "/v1/hosts", "/nodes", "/v1/check", "/v1/gc", "/metrics"
NO_OWNER = "/static/", "/volumes", "/secrets", "/template-files/", "/templates/{_:path}/files/", "/v1/batches/"
"""Routes whose parameters name nothing that `furnish` makes."""


def routes():
    for route in iter_route_contexts(application().routes):
        for method in getattr(route, "methods", None) or ["WEBSOCKET"]:
            if path := getattr(route, "path", None) or getattr(route.original_route, "path", None):
                yield method, path


def body_for(path):
    """A valid one, since a body is checked before the ids are."""
    return {"keep_best": 1} if path == "/v1/trees/{id}/prune" else BODIES.get(path.rpartition("/")[2], {})


def by_path(ids):
    """Every route that has an id or a name in its path, with each of those that it could be."""
    for method, path in routes():
        if "{" not in path or path.startswith(SERVER_WIDE + NO_OWNER):
            continue
        [pattern] = [each for each in PARAMETERS if each in path]  # A new kind of id needs an entry above.
        for kind in PARAMETERS[pattern]:
            filled = path.replace(pattern, pattern.partition("{")[0] + ids[kind])
            yield method, filled.replace("{pid}", "1").replace("{_:path}", "any"), body_for(path)


def by_body(ids, own):
    """Every other place where a request can name something. `own` is the caller's."""
    node, template = ids["node"], ids["template"]
    for source in (node, template, ids["snapshot"]):
        yield "POST", "/v1/sandboxes", {"source": source}
        yield "POST", "/sandboxes", {"templateID": source}
    for tree in (ids["tree"], ids["tree_name"]):
        yield "GET", f"/v1/trees/{own['tree']}/export?format=advantages&group={tree}", {}
        yield "POST", "/v1/tokens", {"tree": tree}
    yield "GET", f"/v1/trees/{own['tree']}/export?format=atif&node={node}", {}
    yield "GET", f"/v1/nodes/{own['node']}/diff?against={node}", {}
    yield "POST", f"/v1/nodes/{own['node']}/link", {"to": node}
    yield "POST", f"/v1/nodes/{own['node']}/grade", {"run": "true", "mode": "clean", "paths": ["/a"], "base": node}
    yield "POST", f"/v1/nodes/{own['node']}/backup", {"value": 1, "path": [node, own["node"]]}
    yield "POST", f"/v1/trees/{own['tree']}/prune", {"reroot": node}
    yield "POST", f"/v1/trees/{own['tree']}/regrade", {"nodes": {node: {"reward": 1}}}
    yield "POST", f"/v1/sandboxes/{own['sandbox']}/rollback", {"node": node}
    yield "POST", "/v1/batches", {"items": [{"node": node, "action": {"run": "true"}}]}
    yield "POST", "/v1/trees", {"template": template}
    yield "POST", "/v1/trees/load", {"upload": ids["upload"]}
    yield "POST", "/v1/templates", {"name": "copy", "node": node}
    yield "POST", "/v1/templates/pull", {"name": "copy", "upload": ids["upload"]}
    yield "POST", "/v1/templates/build", {"name": "copy", "dockerfile": "FROM scratch", "context": ids["upload"]}
    yield "POST", "/templates/tags", {"target": template, "tags": ["copy"]}
    yield "DELETE", "/templates/tags", {"name": template, "tags": ["default"]}


def answer(web, method, path, body):
    if method == "WEBSOCKET":
        address, key = f"ws{str(web.base_url).removeprefix('http')}{path}", web.headers["x-api-key"]
        with pytest.raises(Exception, match="rejected") as refusal:
            connect(address, subprotocols=["terminal", key], proxy=None, open_timeout=None).close()
        return refusal.value.response.status_code, bytes(refusal.value.response.body).decode()
    reply = web.request(method, path, json=body)
    return reply.status_code, reply.text


def assert_walls(intruder, ids, own):
    """Each of the victim's ids gets the very answer that a made-up one does, and no list holds any."""
    made_up = {kind: secrets.token_hex(8) for kind in ids}
    real, unreal = ([*by_path(each), *by_body(each, own)] for each in (ids, made_up))
    assert len(real) > 110
    with http(intruder) as web:
        for request, other in zip(real, unreal, strict=True):
            (status, text), expected = answer(web, *request), answer(web, *other)
            for kind, name in ids.items():
                text = text.replace(name, made_up[kind]) if name in json.dumps(request) else text
            assert (status, text) == expected, request
            assert status in (401, 403, 404) or request not in by_path(ids) or "/leases/" in request[1], request
        administers = len(web.get("/v1/projects").json().get("projects", ())) > 1
        for method, path in routes():
            if method == "GET" and "{" not in path and not (administers and path == "/v1/usage"):
                text = web.get(path).text
                assert not [name for name in (SECRET, *ids.values()) if name in text], path


def own_things(client):
    box = client.start().pause()
    return {"tree": box.tree, "node": box.node, "sandbox": box.id}


@pytest.mark.parametrize("victim_is_default", [True, False])
def test_every_route_hides_another_projects_things(lab, victim_is_default):
    victim, intruder = (lab.client, member(lab)) if victim_is_default else (member(lab), lab.client)
    ids, own = furnish(victim), own_things(intruder)
    before = everything(victim, ids)
    try:
        assert_walls(intruder, ids, own)
        intruder.prune_build_cache()
        assert everything(victim, ids) == before
        assert victim.node(ids["node"]).pending == 1
        with http(victim) as web:  # The upload is still there.
            assert web.post("/v1/trees/load", json={"upload": ids["upload"]}).status_code == 400
    finally:
        victim.sandbox(ids["sandbox"]).close()
        victim.get_tree(ids["tree"]).delete()
        victim.delete_template(ids["template"])


def test_a_limited_link_opens_one_tree_or_one_run(lab):
    owner = member(lab)
    ids, own = furnish(owner), own_things(owner)
    first, second = owner.get_tree(own["tree"]).update(metadata={"run": "shown"}), owner.tree(metadata={"run": "shown"})
    before = everything(owner, ids)
    one = signed_in(owner, first.browser_url(limited=True))
    run = signed_in(owner, cli("share", "--run", "shown", client=owner, check=True).stdout.strip())
    assert_walls(one, ids, own)
    assert_walls(run, ids, own)
    assert everything(owner, ids) == before
    assert [tree.id for tree in one.trees()] == [first.id]
    assert {tree.id for tree in run.trees()} == {first.id, second.id}
    assert run.get_tree(second.id).root.id == second.root.id
    assert one.node(own["node"]).update(reward=1).reward == 1
    for refused in (one.tree, one.hosts, one.gc, one.sandboxes, one.node(own["node"]).branch, one.browser_url):
        with pytest.raises(Forbidden):
            refused()
    with pytest.raises(Forbidden, match="read-only"):
        run.node(own["node"]).update(reward=0)
    head, _, signature = one.api_key.rsplit(".", 2)
    for forged in (f"{head}.{run.api_key.split('.')[-2]}.{signature}", f"{head.rpartition('.')[0]}.{signature}"):
        with pytest.raises(Unauthorized):
            treesearch.Client(owner.url, forged).trees()


def test_only_the_servers_key_reaches_what_is_the_servers(lab):
    project = lab.client.create_project("target").name
    key = lab.client.create_key(project)
    wide = [(method, path) for method, path in routes() if path.startswith(SERVER_WIDE)] + [("POST", "/v1/projects")]
    bodies = {"/v1/projects": {"name": "new"}, "/v1/hosts/{id}": {"draining": True}, "/nodes/{id}": {"status": "ready"}}
    session = signed_in(lab.client, lab.client.browser_url())
    for caller in (member(lab, project), member(lab, "default"), session):
        with http(caller) as web:
            for method, path in wide:
                if caller is not session or "projects" in path:
                    reply = web.request(method, path.format(name=project, id=key.id), json=bodies.get(path, {}))
                    assert reply.status_code == 403, (method, path)
        assert len(caller.projects()) == 1
    assert session.hosts() and key.id in [each.id for each in lab.client.project_keys(project)]


@pytest.mark.slow
def test_names_and_keys_of_requests_are_a_projects_own(lab):
    made = []
    for client in (member(lab), member(lab)):
        tree = client.tree("same")
        with http(client) as web:
            web.post("/v1/templates", json={"name": "same-template", "node": tree.root.id}).raise_for_status()
            box = client.sandbox(web.post("/sandboxes", json={}, headers={"Idempotency-Key": "k"}).json()["sandboxID"])
        box.pause().snapshot("same-snapshot")
        made.append((client, tree, box))
    for client, tree, box in made:
        assert (client.tree("same"), client.sandboxes()) == (tree, [box])
        assert [(it.name, it.source) for it in client.templates() if it.name != "base"] == [
            ("same-template", f"node {tree.root.id}")
        ]
        assert [snapshot.sandbox for snapshot in client.snapshots()] == [box.id]


@pytest.mark.slow
def test_a_key_is_stored_hashed_and_ends_with_all_its_tokens(lab):
    cli("project", "create", "vision", "--max-vms", 3, "--max-bytes", "1.5GiB", client=lab.client, check=True)
    key = cli("key", "create", "vision", "--label", "laptop", client=lab.client, check=True).stdout.strip()
    client, viewer = treesearch.Client(lab.client.url, key), member(lab, "vision", read_only=True)
    session = signed_in(client, client.tree("work").browser_url())
    assert [(it.name, it.max_vms, it.max_bytes) for it in session.projects()] == [("vision", 3, 3 << 29)]
    with pytest.raises(Forbidden, match="read-only"):
        viewer.get_tree("work").delete()
    with closing(sqlite3.connect(lab.data_dir / "lineage.db")) as db:
        assert key.removeprefix("e2b_") not in "".join(db.iterdump())
    first, _ = json.loads(cli("key", "list", "vision", client=lab.client).stdout)["keys"]
    assert (first["label"], first["key"]) == ("laptop", None)
    cli("key", "revoke", "vision", first["id"], client=lab.client, check=True)
    for ended in (client, session):
        with pytest.raises(Unauthorized):
            ended.trees()
    assert viewer.trees()
    updated = json.loads(cli("project", "update", "vision", "--max-bytes", "None", client=lab.client).stdout)
    assert (updated["max_vms"], updated["max_bytes"]) == (3, None)
    with pytest.raises(InvalidRequest, match="name"):
        lab.client.create_project("../Vision")
    with pytest.raises(Conflict, match="exists"):
        lab.client.create_project("vision")
    with pytest.raises(NotFound, match="no project"):
        lab.client.create_key("visoin")


@pytest.mark.slow
def test_a_project_counts_its_bytes_and_is_deleted_whole(lab):
    lab.client.gc()
    before, client = lab.stored_bytes(), member(lab)
    tree = client.tree()
    [node] = tree.root.expand(["head -c 3000000 /dev/urandom > /data"])
    with http(client) as web:
        web.post("/v1/templates", json={"name": "kept", "node": node.id}).raise_for_status()
    [project] = client.projects()
    assert project.bytes == tree.refresh().spent.bytes > 3_000_000
    tree.delete()
    assert client.projects()[0].bytes == node.size.stored  # The template keeps them.
    client.start("kept").snapshot("named")
    for name, force, cause in ((project.name, False, "has trees"), ("default", True, "cannot be deleted")):
        with pytest.raises(Conflict, match=cause):
            lab.client.delete_project(name, force=force)
    lab.client.delete_project(project.name, force=True)
    assert lab.stored_bytes() == before
    with pytest.raises(Unauthorized):
        client.trees()
    again = member(lab, lab.client.create_project(project.name).name)
    assert (again.trees(), again.sandboxes(), again.snapshots(), again.projects()[0].bytes) == ([], [], [], 0)


@pytest.mark.slow
def test_a_deleted_project_ends_its_work_and_leaves_nothing_to_the_next_of_its_name(lab):
    client = member(lab)
    [project], root = client.projects(), client.tree().root
    with http(client) as web, ThreadPoolExecutor() as pool:
        step = pool.submit(root.expand, ["sleep 600"], timeout=900)
        upload = web.post("/v1/uploads", content=b"left").json()["id"]
        address = web.get("/templates/app/files/digest").json()["url"]
        build = web.post("/v3/templates", json={"name": "app"}).json()["buildID"]
        steps = [{"type": "RUN", "args": ["sleep 600"]}]
        web.post(f"/v2/templates/app/builds/{build}", json={"steps": steps}).raise_for_status()
        while not web.get(f"/templates/app/builds/{build}/status").json()["logs"]:
            pass
        socket = f"ws{client.url.removeprefix('http')}/v1/browser/nodes/{root.id}/terminal"
        with connect(socket, subprotocols=["terminal", client.api_key], proxy=None) as terminal:
            lab.client.delete_project(project.name, force=True)
            with pytest.raises(ConnectionClosed):
                while True:
                    terminal.recv()
        with pytest.raises(Unauthorized):
            step.result()
    again = member(lab, lab.client.create_project(project.name).name)
    with http(again) as web:
        assert web.get(f"/templates/app/builds/{build}/status").status_code == 404
        assert web.post("/v1/trees/load", json={"upload": upload}).status_code == 404
        assert web.put(address, content=b"late").status_code == 401
    assert [each.name for each in again.templates()] == ["base"] and not again.trees()


@pytest.mark.slow
def test_revoking_a_key_ends_its_streams(lab):
    client = member(lab)
    [project], root = client.projects(), client.tree().root
    items = [{"node": root.id, "action": {"run": "sleep 600", "timeout": 900}}]
    with http(client) as web, web.stream("POST", "/v1/batches", json={"items": items}) as reply:
        lab.client.revoke_key(project.name, lab.client.project_keys(project.name)[0].id)
        with pytest.raises(httpx.RemoteProtocolError):
            reply.read()


@pytest.mark.slow
def test_a_spent_quota_starts_no_sandbox_and_judges_no_task(lab):
    client = member(lab, lab.client.create_project("spent", max_bytes=0).name)
    task = treesearch.Task(Path(__file__).parents[2] / "examples/tasks/log-summary")
    for start in (client.start, client.tree("only").root.branch, lambda: task.check(client)):
        with pytest.raises(BudgetSpent, match="max_bytes quota"):
            start()
    assert [tree.name for tree in client.trees()] == ["only"]


@pytest.mark.slow
def test_an_archives_template_counts_against_the_quota(lab, tmp_path):
    client = member(lab)
    [node] = client.tree().root.expand(["head -c 8000000 /dev/urandom > /data"])
    client.tree(template=node.as_template("large").name).save(archive := tmp_path / "archive")
    lab.client.delete_project(client.projects()[0].name, force=True)
    loaded = (client := member(lab)).load_tree(archive)
    assert client.projects()[0].bytes > 8_000_000 > loaded.spent.bytes
    loaded.delete()
    assert client.projects()[0].bytes == 0


@pytest.mark.slow
def test_viewers_of_the_server_see_no_other_project_in_df(lab):
    member(lab).tree(f"{SECRET}-listed")
    for viewer in (treesearch.Client(lab.client.url, "viewer"), signed_in(lab.client, lab.client.browser_url())):
        usage = viewer.disk_usage()
        assert {each.name for each in usage.projects} | {each.project for each in usage.largest} == {"default"}


@pytest.mark.slow
def test_a_member_who_has_logged_in_lists_and_deletes_runs(lab, tmp_path):
    (client := member(lab)).tree("task", metadata={"run": "nightly"})
    env = {"XDG_CONFIG_HOME": str(tmp_path), "XDG_DATA_HOME": str(tmp_path), "TREESEARCH_URL": None}
    for command in (["login", client.url, "--api-key", client.api_key], ["runs"], ["delete", "--run", "nightly"]):
        output = CliRunner().invoke(app, command, env=env, catch_exceptions=False).stdout
        assert ("nightly" in output) == (command == ["runs"])
    assert not client.trees()


def visit(client, sandbox, port=8000, path="/", token=None):
    headers = {"E2b-Sandbox-Id": sandbox, "E2b-Sandbox-Port": str(port), "E2B-Traffic-Access-Token": token or ""}
    return httpx.get(client.url + path, headers=headers, trust_env=False, timeout=None).status_code


def test_a_read_only_key_learns_nothing_that_opens_a_port(lab):
    client, viewer = lab.client, treesearch.Client(lab.client.url, "viewer")
    [node] = client.tree().root.expand([SERVE])
    with client.start(node.id) as public, node.branch(private=True)[0] as private:
        for box in (public, private):
            box.pause().snapshot()
        seen = [box for box in viewer.sandboxes() if box.tree == node.tree]
        told = viewer.sandboxes(), viewer.snapshots(), [box.refresh() for box in seen]
        assert not {public.id, private.traffic_token} & set(json.dumps(told, default=dict).split('"'))
        assert [visit(client, box.id) for box in seen] == [502, 403]
        assert seen[0].read("/etc/hostname") == viewer.sandbox(public.id).read("/etc/hostname")
        assert [box.refresh().state for box in (public, private)] == ["paused"] * 2
        assert (visit(client, public.id), visit(client, private.id, token=private.traffic_token)) == (200, 200)


@pytest.mark.slow
def test_a_new_projects_sandboxes_are_private_unless_asked(lab):
    client = member(lab)
    with http(client) as web:
        for network, private in (({}, True), ({"allowPublicTraffic": True}, False)):
            with client.sandbox(web.post("/sandboxes", json={"network": network}).json()["sandboxID"]) as box:
                assert box.private == private
                assert visit(client, box.id, 49983, "/health") == (401 if private else 204)
    with client.start() as box, box.fork()[0] as fork, client.start(private=False) as public:
        assert [visit(client, each.id) for each in (box, fork, public)] == [403, 403, 502]  # Nothing listens there.
        assert box.traffic_token != fork.traffic_token
