"""The limits in the manual's table: the largest value passes, and the next is refused by name."""

import base64

import httpx
import pytest

MIB = 1 << 20


def nested(depth):
    return {"in": nested(depth - 1)} if depth else 1


def metadata(size):
    return {"metadata": {"a": (text := 'é😀\n"\\\x01' * 1000) + "x" * (size - len(f'{{"a":"{text}"}}'.encode()))}}


def action(**fields):
    return {"actions": [fields]}


# Actions go to a node that does not exist, so that one within the limits gets a 404 and takes no time.
EXPAND = "POST nodes/none/expand"
LIMITS = {
    "nest": ("PATCH nodes/{root}", 64, lambda n: {"metadata": nested(n - 1)}),
    "items": ("POST batches", 4096, lambda n: {"items": [{"node": "none", "action": {"run": "true"}}] * n}),
    "timeout": (EXPAND, 86400, lambda n: action(run="true", timeout=n)),
    "write": (EXPAND, 10_000, lambda n: action(write=dict.fromkeys(map(str, range(n)), ""))),
    "key": (EXPAND, 256, lambda n: action(run="true", key="k" * n)),
    "metadata": ("PATCH nodes/{root}", 4 * MIB, metadata),
    "4 MiB": ("PATCH trees/{tree}", 4 * MIB, metadata),
    "name": ("POST trees", 200, lambda n: {"name": "n" * n}),
    "reward": ("PATCH nodes/{root}", 100, lambda n: {"reward": float(f"1e{n}")}),
    "data": ("PUT trees/{tree}/state", 16, lambda n: {"version": 0, "data": base64.b64encode(bytes(n * MIB)).decode()}),
}


@pytest.fixture
def send(client, tree):
    def send(route, body):
        method, path = route.format(root=tree.root.id, tree=tree.id).split()
        headers = {"X-API-Key": client.api_key}
        return httpx.request(method, f"{client.url}/v1/{path}", json=body, headers=headers, timeout=120)

    return send


@pytest.mark.parametrize("cause", LIMITS)
def test_a_limit_is_where_the_manual_says(send, cause):
    route, most, body = LIMITS[cause]
    refused = send(route, body(most + 1))
    assert refused.status_code == 400 and cause in refused.json()["message"]
    assert send(route, body(most)).status_code == (404 if route == EXPAND else 200)


@pytest.mark.parametrize("route", ["PATCH nodes/{root}", "PATCH trees/{tree}"])
def test_metadata_cannot_pass_its_limit_in_parts(send, route):
    assert [send(route, {"metadata": {name: "x" * 3 * MIB}}).status_code for name in "aba"] == [200, 400, 200]
