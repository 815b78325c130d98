"""Whatever a body's shape, the server's memory follows its size."""

import asyncio
import gzip
import json
import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

import httpx
import pytest
from pydantic import TypeAdapter, ValidationError

from api import rest
from api.e2b import builds, hosts, sandboxes, templates
from api.e2b.dataplane.connect_rpc import RpcCall
from api.e2b.dataplane.transfers import _decoded
from api.exchange import Exchange
from api.middleware import json_parser
from api.middleware.body import JsonRoute, bounded
from api.web import tokens
from tests.servers import Server
from treesearch.errors import InvalidRequest
from treesearch.models import sizes
from treesearch.models.requests import Expand

MIB = 1 << 20
EXPAND, BATCH = "POST /v1/nodes/none/expand", "POST /v1/batches"


def repeated(template, item, size):
    """`@` in the template stands for the items, and `#` in an item for its number."""
    count = size // (len(item.replace("#", "000000")) + 1)
    items = (item.replace("#", f"{at:06x}") for at in range(count)) if "#" in item else [item] * count
    return template.replace("@", ",".join(items)).encode()


MARKS = b"", b" ", b",", b":", b'"', b"[", b"]", b"{", b"}", b"\\", b"0", b"\\u0000", b"NaN", b"e999"
STEPS = '{"sequence":[' + ",".join(['"a"'] * 1000) + "]}"
FILES = json.dumps({"write": {str(at): {"text": ""} for at in range(1000)}})
SHAPES = {
    "empty actions": (EXPAND, '{"actions":[@]}', "{}", "JSON values"),
    "empty arrays": (EXPAND, '{"actions":[@]}', "[]", "JSON values"),
    "numbers": (EXPAND, '{"actions":[@]}', "0", "100,000 actions"),
    "valid actions": (EXPAND, '{"actions":[@]}', '{"run":"true"}', "100,000 actions"),
    "valid steps": (BATCH, '{"items":[@]}', f'{{"node":"n","action":{STEPS}}}', "100,000 actions"),
    "nested steps": ("POST /v1/sandboxes/none/run", '{"sequence":[@]}', STEPS, "100,000 actions"),
    "binary files": (BATCH, '{"items":[@]}', f'{{"node":"n","action":{FILES}}}', "100,000 actions"),
    "unknown fields": (EXPAND, '{"actions":[{"run":"a",@}]}', '"#":0', "unknown field"),
    "arguments": (EXPAND, '{"actions":[{"run":[@]}]}', "0", "valid string"),
    "variables": (EXPAND, '{"actions":[{"run":"a","env":{@}}]}', '"#":0', "valid string"),
    "files": ("POST /v1/nodes/none/grade", '{"run":"a","files":{@}}', '"#":{"text":""}', "10,000 files"),
    "base64": (EXPAND, '{"actions":[{"write":{"f":{"base64":"@"}}}]}', "AA ", "malformed"),
    "metadata": ("POST /v1/trees", '{"metadata":{"a":[@]}}', "{}", "JSON values"),
    "regrade": ("POST /v1/trees/none/regrade", '{"nodes":{@}}', '"#":{}', "required"),
    "path": ("POST /v1/nodes/none/backup", '{"value":0,"path":[@]}', "0", "valid string"),
    "E2B's labels": ("POST /sandboxes", '{"metadata":{@}}', '"#":0', "valid string"),
    "E2B's unknown field": ("POST /sandboxes", '{"new":[@]}', "{}", "JSON values"),
    "E2B's arguments": ("POST /v2/templates/t/builds/b", '{"steps":[{"type":"RUN","args":[@]}]}', "0", "valid string"),
}


class Measured(Server):
    def send(self, route, body, **headers):
        method, path = route.split()
        headers = {"X-API-Key": self.client.api_key} | headers
        return httpx.request(method, self.client.url + path, content=body, headers=headers, timeout=600)

    def growth(self, work):
        """What `work` returns, and by how many bytes the server's peak rose above what it held before."""
        process = Path(f"/proc/{self.process.pid}")

        def peak():
            return int(re.search(r"VmHWM:\s*(\d+)", (process / "status").read_text())[1]) << 10

        (process / "clear_refs").write_text("5")
        before = peak()
        return work(), peak() - before


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    with Measured(tmp_path_factory.mktemp("bodies") / "data") as server:
        server.start()
        yield server


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.slow
def test_a_refusal_costs_a_small_multiple_of_the_body(measured, shape):
    route, template, item, cause = SHAPES[shape]
    body = repeated(template, item, 3 * MIB)
    reply, grown = measured.growth(lambda: measured.send(route, body))
    assert reply.status_code == 400 and cause in reply.json()["message"]
    assert grown < 20 * len(body)


@pytest.mark.slow
def test_the_costs_of_many_bodies_do_not_add_up(measured):
    body = repeated('{"actions":[@]}', '"#"', 2 * MIB)
    with ThreadPoolExecutor(16) as threads:
        replies, grown = measured.growth(lambda: list(threads.map(measured.send, [EXPAND] * 16, [body] * 16)))
    assert {reply.status_code for reply in replies} == {400}
    assert grown < 4 * 16 * len(body)


@pytest.mark.parametrize("route", ["/process.Process/Start", "/process.Process/List", "/execute"])
@pytest.mark.slow
def test_e2bs_data_plane_counts_values_too(measured, route):
    made = measured.send("POST /sandboxes", "{}").json()
    body = repeated('{"process":{"cmd":"true","args":[@]}}', "{}", 3 * MIB)
    headers = {"E2b-Sandbox-Id": made["sandboxID"], "X-Access-Token": made["envdAccessToken"]}
    headers["E2b-Sandbox-Port"] = "49999" if route == "/execute" else "49983"
    headers["Content-Type"] = "application/connect+json" if route.endswith("Start") else "application/json"
    frame = b"\0" + len(body).to_bytes(4) if route.endswith("Start") else b""
    reply, grown = measured.growth(lambda: measured.send(f"POST {route}", frame + body, **headers))
    assert b"JSON values" in reply.content and grown < 20 * len(body)
    measured.send(f"DELETE /sandboxes/{made['sandboxID']}", "")


@pytest.mark.parametrize(
    ("read", "body"),
    [(_decoded, gzip.compress(bytes(10 * MIB))), (lambda exchange: RpcCall(exchange).frames(), bytes(5 * 200))],
    ids=["gzip", "frames"],
)
def test_one_piece_of_a_stream_does_not_keep_the_event_loop(read, body):
    async def receive():
        return {"type": "http.request", "body": body}

    async def consume():
        async for _ in read(Exchange({"type": "http", "headers": [(b"content-encoding", b"gzip")]}, receive, None)):
            pass

    async def turns_meanwhile():
        reading, turns = asyncio.create_task(consume()), 0
        while not reading.done():
            turns += await asyncio.sleep(0, 1)
        await reading
        return turns

    assert asyncio.run(turns_meanwhile()) > 100


@pytest.mark.slow
def test_what_trainers_bring_is_within_the_limits(measured):
    scores = {f"{at:016x}": {"reward": 0.5, "estimate": 0.5, "terminal": None} for at in range(100_000)}
    assert measured.send("POST /v1/trees/none/regrade", json.dumps({"nodes": scores})).status_code == 404
    tokens = {"ids": [*range(50_000, 51_000)], "logprobs": [-0.125] * 1000}
    item = json.dumps({"node": "0" * 16, "action": {"run": "true", "metadata": tokens}})
    body = repeated('{"items":[@]}', item, sizes.MAX_BODY - 100)
    assert not sizes.has_more_values(body, sizes.most_values(len(body)))


@pytest.mark.slow
def test_a_regrade_costs_a_small_multiple_of_its_body(measured):
    body = repeated('{"nodes":{@}}', '"0123456789#":{"reward":0.5,"estimate":0.5,"terminal":null}', 6 * MIB)
    reply, grown = measured.growth(lambda: measured.send("POST /v1/trees/none/regrade", body))
    assert reply.status_code == 404 and grown < 8 * len(body)


def test_too_much_metadata_is_refused_before_the_rest_is_parsed():
    with pytest.raises(InvalidRequest, match="metadata is limited"):
        json_parser.parse_json(repeated('{"metadata":{"a":[@, not JSON', "0.5", 5 * MIB))
    assert json_parser.parse_json(repeated('{"metadata":{"a":[@]}}', "0.5", 4 * MIB - 8))
    assert json_parser.parse_json(repeated('{"metadata":{@}}', f'"#":"{"a" * 10_000}"', 5 * MIB))


@pytest.mark.slow
def test_metadata_is_never_all_held_parsed_and_comes_back_whole(measured):
    root, metadata = measured.client.tree().root, {"ids": [*range(1000, 9000)] * 10, "label": "é"}
    actions = [{"noop": True, "key": str(at), "metadata": metadata} for at in range(16)]
    body = json.dumps({"actions": actions}, separators=(",", ":"))
    for _ in ("made", "retried"):
        reply, grown = measured.growth(lambda: measured.send(f"POST /v1/nodes/{root.id}/expand", body))
        assert [result["node"]["metadata"] for result in reply.json()["results"]] == [metadata] * 16
        assert grown < 8 * len(body)
    items = [{"node": root.id, "action": action} for action in actions[:2]]
    lines = measured.send(BATCH, json.dumps({"items": items})).text.splitlines()
    assert [json.loads(line)["node"]["metadata"] for line in lines] == [metadata] * 2
    too_large = json.dumps({"actions": [{"noop": True, "metadata": {"a": "a" * 4 * MIB}}]})
    assert "metadata is limited" in measured.send(EXPAND, too_large).json()["message"]


@pytest.mark.parametrize("piece", [2, 7, 40])
def test_parsing_in_pieces_takes_and_refuses_what_parsing_whole_does(monkeypatch, piece):
    def parsed(text, size):
        monkeypatch.setattr(json_parser, "PIECE", size)
        with suppress(InvalidRequest):
            return [json_parser.parse_json(text)]

    good = json.dumps({"a": [1, -2.5e-9, {"b,": ['"]\\', None, [], {}]}, [[True]]], "é": " x ", "c": {"d": 0}}).encode()
    texts = [good[:at] + new + good[at + cut :] for at in range(len(good)) for cut in (0, 1) for new in MARKS]
    texts += [b"[" * depth + b"1,2" + b"]" * depth for depth in (64, 65, 1000)]
    assert parsed(good, piece) == [json.loads(good)]
    assert [text for text in texts if parsed(text, piece) != parsed(text, MIB)] == []


async def test_a_body_does_not_wait_for_a_much_larger_one():
    may_end = threading.Event()
    large = asyncio.create_task(bounded(lambda _: may_end.wait(60), bytes(8 * MIB)))
    await asyncio.sleep(0)
    assert await bounded(len, bytes(MIB)) == MIB and not large.done()
    may_end.set()
    await large


def routes_with_bodies():
    modules = [*vars(rest).values(), builds, hosts, sandboxes, templates, tokens]
    routes = [route for module in modules if hasattr(module, "router") for route in module.router.routes]
    return [route for route in routes if getattr(route, "body_field", None)]


def collections(schema):
    if isinstance(schema, dict) and schema.get("type") in ("list", "dict", "set", "tuple"):
        yield schema
    for part in schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list | tuple) else ():
        yield from collections(part)


def test_every_route_counts_its_body_and_stops_at_the_first_bad_item():
    routes = routes_with_bodies()
    assert len(routes) > 30
    for route in routes:
        info = route.body_field.field_info
        schema = TypeAdapter(Annotated[info.annotation, info]).core_schema
        assert isinstance(route, JsonRoute) and all(each.get("fail_fast") for each in collections(schema)), route.path


def test_errors_do_not_multiply():
    action = {"run": [0] * 1000, "env": dict.fromkeys(map(str, range(1000)))} | dict.fromkeys(map(str, range(1000)))
    with pytest.raises(ValidationError) as refusal:
        Expand.model_validate({"actions": [{"sequence": [action] * 100}] * 100})
    assert refusal.value.error_count() < 100


@pytest.mark.parametrize("text", ["[{,:", "\\", '"', '\\"[', "é"])
def test_what_is_inside_a_string_is_not_counted(text):
    for shift in range(6):  # So that every kind of escape is cut between two pieces.
        body = b" " * shift + json.dumps([text * 100_000, {"a": 1}, 2]).encode()
        assert sizes.has_more_values(body, 10) and not sizes.has_more_values(body, 11)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.slow
def test_a_body_may_be_in_any_of_jsons_encodings(measured, encoding):
    assert measured.send("POST /v1/trees", '{"name": "é"}'.encode(encoding)).json()["name"] == "é"


@pytest.mark.parametrize(
    ("head", "cause"),
    [
        (b"GET /health?" + b"a" * 65_535, b"an address is limited"),
        (b"GET /health HTTP/1.1\r\n" + b"a: b\r\n" * 43_700, b"headers are limited"),
        (b"GET /health HTTP/1.1\r\na: " + b"b" * MIB, b"headers are limited"),
    ],
    ids=["address", "many headers", "a header with no end"],
)
@pytest.mark.slow
def test_a_head_cannot_grow_for_ever(measured, head, cause):
    with socket.create_connection(("127.0.0.1", urlsplit(measured.client.url).port), timeout=120) as connection:
        with suppress(ConnectionError):
            connection.sendall(head)
        reply = connection.recv(1000)
    assert reply.startswith(b"HTTP/1.1 413") and cause in reply
