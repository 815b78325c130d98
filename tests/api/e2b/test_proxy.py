"""Traffic to a sandbox's own ports. The sandboxes have no network."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
from e2b import Sandbox
from websockets import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect


@pytest.fixture(scope="module")
def box(shared_sandbox):
    shared_sandbox.files.write("server.py", Path(__file__).with_name("guest_server.py").read_text())
    handle = shared_sandbox.commands.run("python3 server.py", background=True, timeout=0)
    assert next(iter(handle))[0].startswith("listening")
    handle.disconnect()
    return shared_sandbox


@pytest.fixture
def web(client, box):
    with httpx.Client(base_url=client.url, headers={"Host": box.get_host(8000)}, timeout=120) as web:
        yield web


def routing(sandbox, port=8000):
    return {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": str(port)}


def open_socket(client, sandbox, path="/socket", **options):
    address = httpx.URL(client.url)
    stream = socket.create_connection((address.host, address.port))
    url = f"ws://{sandbox.get_host(8000)}{path}"
    return connect(
        url, sock=stream, subprotocols=["other", "chat", client.api_key], open_timeout=120, proxy=None, **options
    )


def test_any_path_reaches_the_guest_by_name_or_by_header(client, box, web):
    for path in ("/", "/health", "/v1/trees?a=%2F&b", "/files", "/a%2Fb%20c"):
        assert web.get(path).json()["path"] == path
        assert httpx.get(client.url + path, headers=routing(box), timeout=120).json()["path"] == path
    assert web.get("/").json()["host"] == box.get_host(8000)
    assert web.get("/", headers={"Host": box.get_host(8006)}).status_code == 200
    with ThreadPoolExecutor(16) as threads:
        assert list(threads.map(lambda n: web.get(f"/{n}").json()["path"], range(16))) == [f"/{n}" for n in range(16)]


def test_bodies_pass_both_ways(web):
    data = os.urandom(3_000_000)
    for content in (data, iter([data[:5], data[5:]])):
        reply = web.post("/", content=content)
        assert reply.status_code == 201 and reply.content == data


def test_the_servers_credentials_stay_out(client, box, web):
    secret = {"X-API-Key": client.api_key, "Authorization": f"Bearer {client.api_key}", "X-Access-Token": "t"}
    seen = web.get("/", headers=secret | {"X-Mine": "1"}).json()
    assert "x-mine" in seen and not {name.lower() for name in secret} & set(seen)
    seen = web.get("/", headers={"Authorization": "Bearer the-apps-own", "Cookie": "a=b"}).json()
    assert (seen["authorization"], seen["cookie"]) == ("Bearer the-apps-own", "a=b")


def test_a_guest_gets_no_hold_on_the_servers_origin(client, box, web):
    reply = httpx.get(client.url, headers=routing(box) | {"Cookie": "viewer=1"}, timeout=120)
    assert "cookie" not in reply.json() and "set-cookie" not in reply.headers
    assert (reply.headers["content-security-policy"], reply.headers["cache-control"]) == ("sandbox", "no-store")
    reply = web.get("/")
    assert reply.headers["set-cookie"] == "a=b; Path=/" and "content-security-policy" not in reply.headers


def test_events_arrive_as_they_happen_and_outlast_a_checkpoint(client, box, web):
    established = "grep -c ':1F40 .* 01 ' /proc/net/tcp"
    with web.stream("GET", "/events") as reply:
        lines = filter(None, reply.iter_lines())
        assert next(lines) == "data: 1"
        node = client.sandbox(box.sandbox_id).checkpoint()
        assert int(box.commands.run(established).stdout) >= 1
        assert web.get("/release").status_code == 204
        assert list(lines) == ["data: 2"]
    assert node.expand([established])[0].observation.stdout == "0\n"
    [child] = node.branch()
    with Sandbox.connect(child.id) as fork:
        assert web.get("/", headers={"Host": fork.get_host(8000)}).status_code == 200


def test_websockets_carry_messages_and_their_close(client, box):
    with open_socket(client, box) as chat:
        assert chat.subprotocol == "chat"  # The guest takes the last that it is offered, and never sees the key.
        for message in ("☃", b"\xff", "", os.urandom(600_000)):
            chat.send(message)
            assert chat.recv() == message
        chat.send("bye")
        with pytest.raises(ConnectionClosed) as closed:
            chat.recv()
    assert (closed.value.rcvd.code, closed.value.rcvd.reason) == (4001, "done")
    with pytest.raises(InvalidStatus) as refused, open_socket(client, box, "/plain"):
        pass
    assert refused.value.response.status_code == 502


def test_connections_end_when_the_client_leaves(client, box, web):
    with open_socket(client, box), web.stream("GET", "/events"):
        pass
    box.commands.run("while grep ':1F40 .* 01 ' /proc/net/tcp; do :; done")
    web.get("/release")


def test_failures_say_what_is_wrong(client, box, web):
    for host, status, words in [
        (box.get_host(9), 502, "port is not open"),
        (box.get_host(70000), 400, "65535"),
        ("8000-0123456789abcdef.localhost", 502, "was not found"),
    ]:
        reply = web.get("/", headers={"Host": host})
        assert reply.status_code == status and words in reply.json()["message"]
    assert web.request("CONNECT", "/").status_code == 400
    assert web.get("/unchanged").status_code == 304
    assert web.get("/garbage").status_code == 502
    with pytest.raises(httpx.RemoteProtocolError):
        web.get("/short")


def test_a_private_sandbox_needs_its_traffic_token(client):
    with Sandbox.create(network={"allow_public_traffic": False}) as private:

        def status(port, token):
            headers = routing(private, port) | {"E2B-Traffic-Access-Token": token}
            return httpx.get(f"{client.url}/contexts", headers=headers, timeout=120).status_code

        for port, allowed in ((8000, 502), (49999, 200)):
            assert [status(port, token) for token in ("", private._envd_access_token)] == [403, 403]
            assert status(port, private.traffic_access_token) == allowed
        with pytest.raises(InvalidStatus, match="403"), open_socket(client, private):
            pass


def test_an_id_alone_does_not_open_the_code_contexts(client, box):
    def status(method, path, token):
        headers = routing(box, 49999) | {"E2B-Traffic-Access-Token": token}
        return httpx.request(method, client.url + path, headers=headers, timeout=120).status_code

    assert [status("DELETE", "/contexts/python", token) for token in ("", box.traffic_access_token)] == [401, 200]
    assert status("POST", "/execute", box.traffic_access_token) == 401


def test_traffic_resumes_only_a_sandbox_that_allows_it(client):
    for auto_resume, words in ((True, "port is not open"), (False, "was not found")):
        with Sandbox.create(lifecycle={"on_timeout": "pause", "auto_resume": auto_resume}) as sandbox:
            sandbox.pause()
            assert not sandbox.is_running()
            assert words in httpx.get(client.url, headers=routing(sandbox), timeout=120).text
            assert sandbox.is_running() == auto_resume
