"""The routes as an outside program sees them."""

import httpx
import pytest


@pytest.fixture(scope="module")
def http(client):
    with httpx.Client(base_url=client.url, headers={"X-API-Key": client.api_key}, timeout=300) as http:
        yield http


def refusal(response):
    body = response.json()
    assert set(body) == {"code", "type", "message"} and body["code"] == response.status_code
    return response.status_code, body["type"]


def test_the_contract(http):
    tree = http.post("/v1/trees").json()
    assert http.post("/v1/trees", json={"name": tree["name"]}).json()["root"] == tree["root"]
    actions = [{"run": "echo a > /f"}, {"run": ["no-such-program"]}, {"run": "echo c > /proc/sysrq-trigger"}]
    made, missing, died = http.post(f"/v1/nodes/{tree['root']}/expand", json={"actions": actions}).json()["results"]
    node = made["node"]
    assert (missing["node"]["observation"]["exit_code"], died["error"]["type"]) == (127, "guest_died")
    assert http.get(f"/v1/nodes/{node['id']}").json() == node
    assert (node["tree"], node["parent"], node["depth"], node["action"]) == (tree["id"], tree["root"], 1, actions[0])
    assert {"reward", "visits", "value", "metadata"} <= set(node) and set(node["size"]) == {"memory", "disk", "stored"}
    assert set(node["timings"]) == {"restore_ms", "run_ms", "capture_ms", "start"}
    assert http.get(f"/v1/nodes/{node['id']}/files", params={"path": "/f"}).content == b"a\n"
    assert refusal(http.get(f"/v1/nodes/{node['id']}/files", params={"path": "/g"})) == (404, "not_found")
    assert refusal(http.get(f"/v1/nodes/{node['id']}/files", params={"path": "/etc"})) == (400, "invalid_request")

    [box] = http.post(f"/v1/nodes/{node['id']}/branch").json()["sandboxes"]
    sandbox = f"/v1/sandboxes/{box['id']}"
    assert http.post(f"{sandbox}/run", content='{"run": "cat /f"}').json()["stdout"] == "a\n"
    assert http.post(f"{sandbox}/checkpoint").json()["parent"] == box["node"] == node["id"]
    assert http.post(f"{sandbox}/rollback", json={"node": tree["root"]}).json()["node"] == tree["root"]
    assert http.delete(sandbox).status_code == 204
    assert refusal(http.delete(sandbox)) == (404, "not_found")
    assert http.post(f"/v1/nodes/{node['id']}/prune").json()["nodes"] == 2
    assert refusal(http.post(f"/v1/nodes/{node['id']}/expand", json={"actions": actions})) == (410, "pruned")


def test_only_health_and_the_description_need_no_key(client):
    assert all(httpx.get(client.url + path, timeout=60).is_success for path in ("/health", "/docs", "/openapi.json"))
    assert "https://" not in httpx.get(f"{client.url}/docs").text
    for headers in ({}, {"X-API-Key": "wrong"}, {"X-API-Key": b"\xff"}):
        assert refusal(httpx.post(f"{client.url}/v1/trees", headers=headers)) == (401, "unauthorized")


@pytest.mark.parametrize(
    "route",
    ["GET nodes/x", "POST nodes/x/branch", "POST nodes/x/prune", "POST sandboxes/x/checkpoint", "GET trees/x", "GET x"],
)
def test_unknown_ids(http, route):
    method, path = route.split()
    assert refusal(http.request(method, f"/v1/{path}")) == (404, "not_found")


@pytest.mark.parametrize(
    ("verb", "body", "cause"),
    [
        ("expand", '{"actions": []}', "1 to 16"),
        ("expand", '{"actions": [' + ",".join(['{"run": "true"}'] * 17) + "]}", "not 17"),
        ("branch", '{"count": 0}', "1 to 16"),
        ("branch", '{"count": 17}', "not 17"),
        ("branch", '{"count": true}', "count"),
        ("expand", '{"actions": [{"run": "true"}, {"run": "true", "timout": 1}]}', "timout: unknown field"),
        ("expand", '{"actions": [{"run": 5}]}', "run"),
        ("expand", '{"actions": [{"run": []}]}', "run"),
        ("expand", '{"actions": [{}]}', "run"),
        ("expand", '{"actions": [{"run": "true", "timeout": 0}]}', "timeout"),
        ("expand", '{"actions": [{"run": "true", "timeout": NaN}]}', "finite"),
        ("expand", '{"actions": [{"run": "true", "env": {"A=B": "c"}}]}', "env"),
        ("expand", r'{"actions": [{"run": "a\u0000b"}]}', "NUL"),
        ("expand", r'{"actions": [{"run": "true", "env": {"\ud800": "x"}}]}', "surrogate"),
        ("expand", '{"actions": ' + "[" * 100_000, "nest"),
        ("expand", '{"actions": [', "not JSON"),
        ("prune", '{"purge": "no"}', "purge"),
    ],
    ids=lambda value: value[:40],
)
def test_a_malformed_request_is_refused_whole(http, tree, verb, body, cause):
    response = http.post(f"/v1/nodes/{tree.root.id}/{verb}", content=body)
    assert refusal(response) == (400, "invalid_request")
    assert cause in response.json()["message"]
    assert [node.state for node in tree.nodes()] == ["ready"]


def test_an_oversized_body_is_refused(http):
    assert refusal(http.post("/v1/trees", content=iter([bytes(1 << 20)] * 65))) == (413, "too_large")
