"""The limits in the manual's table: the largest value passes, and the next is refused by name."""

import base64
import hashlib

import httpx
import pytest

from treesearch.errors import InvalidRequest, NotFound
from treesearch.sdk.transport import fitting
from treesearch.shells import MAX_ARGUMENT, TOO_LONG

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
    "input": ("POST nodes/none/grade", 2 * MIB, lambda n: {"session": "shell", "run": "#" * n}),
    "arguments": (EXPAND, 1 << 18, lambda n: action(run=["true"] * n)),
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
    assert send(route, body(most)).status_code == (404 if "/none/" in route else 200)


@pytest.mark.parametrize("route", ["PATCH nodes/{root}", "PATCH trees/{tree}"])
def test_metadata_cannot_pass_its_limit_in_parts(send, route):
    assert [send(route, {"metadata": {name: "x" * 3 * MIB}}).status_code for name in "aba"] == [200, 400, 200]


@pytest.mark.parametrize("options", [{}, {"bashrc": True, "merge_stderr": True}])
def test_a_shell_line_may_be_longer_than_an_argument(tree, options):
    text = "é😀 $1 ' \" \\ \n" * 20_000
    [child] = tree.root.expand([f"echo $#; md5sum <<'END'\n{text}END\nexit 3"], **options)
    seen = child.observation
    assert (seen.stdout, seen.exit_code) == (f"0\n{hashlib.md5(text.encode()).hexdigest()}  -\n", 3)


def test_a_command_that_is_too_long_is_told_the_limit(tree):
    steps = [["true", "x" * (MAX_ARGUMENT - 1)], ["true", "x" * MAX_ARGUMENT], "#" * 2 * MIB]
    steps.append({"run": "true", "env": {"A": "é" * (MAX_ARGUMENT // 2)}})
    [child] = tree.root.expand([{"sequence": steps, "keep_going": True}])
    assert child.observation.exit_codes == [0, 126, 126, 126]
    assert all(TOO_LONG in step.stderr for step in child.observation.steps[1:])
    with pytest.raises(InvalidRequest, match="stdin to 16 MiB; write"):
        child.expand([{"run": "true", "stdin": "é" * 8 * MIB}])
    with pytest.raises(InvalidRequest, match="128 KiB"):  # And not a reward of 0.
        tree.root.grade(["true", "x" * MAX_ARGUMENT])


def test_a_path_that_is_too_long_is_told_so(tree):
    with pytest.raises(InvalidRequest, match="File name too long"):
        tree.root.read("a/" * 3000)


def test_the_sdk_splits_what_one_request_cannot_hold(tree):
    steps = {"sequence": ["true"] * 1000}
    results = dict(tree.batch([("none", steps)] * 101))
    assert sorted(results) == [*range(101)] and {type(error) for error in results.values()} == {NotFound}
    for item, count in (({"stdin": "é" * 12 * MIB}, 3), ({"metadata": {"a": [[]] * 150_000 + [[[]]] * 50_000}}, 2)):
        assert len([*fitting([item] * count, slice(0, count))]) == 2


def test_an_address_that_is_too_long_is_an_error_of_the_sdk(client):
    with pytest.raises(InvalidRequest, match="65,535"):
        client.trees(metadata={"a": "x" * 70_000})
