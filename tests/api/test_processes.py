"""Streaming a sandbox's processes and files through /v1, as a client in any language would."""

import hashlib
import json
import os
from base64 import b64decode, b64encode
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest


@pytest.fixture(scope="module")
def box(client):
    with client.start() as box:
        yield box


def connected(client, box):
    address, key = f"{client.url}/v1/sandboxes/{box.id}", {"X-API-Key": client.api_key}
    return httpx.Client(base_url=address, headers=key, timeout=None, trust_env=False)


@pytest.fixture
def http(client, box):
    with connected(client, box) as http:
        yield http


class Process:
    def __init__(self, http, reply):
        self.http, self.lines = http, map(json.loads, reply.raise_for_status().iter_lines())
        self.first = next(self.lines)
        self.output = {"stdout": bytearray(), "stderr": bytearray()}

    def control(self, stdin=None, **fields):
        fields["stdin"] = stdin and b64encode(stdin).decode()
        return self.http.post(f"/processes/{self.first['pid']}", json=fields).status_code

    def read(self, until=None):
        """Up to those bytes of stdout, or else to the last line, which it returns."""
        for line in self.lines:
            for name in line.keys() & self.output.keys():
                self.output[name] += b64decode(line[name])
            if until and until in self.output["stdout"]:
                return None
        assert not until
        return line


@contextmanager
def started(http, run, **fields):
    with http.stream("POST", "/processes", json={"run": run, **fields}) as reply:
        yield Process(http, reply)


def test_a_process_streams_through_a_checkpoint_and_is_recorded(http, box):
    box.checkpoint()
    line = "cat; echo $SECRET $PWD >&2; exit 7"
    with started(http, line, stdin=True, env={"SECRET": "s"}, cwd="/tmp", user="nobody") as process:
        assert process.control(b"\xff one ") == 204
        process.read(until=b"one")
        assert box.checkpoint().observation.unfinished
        assert process.control(b"two", close_stdin=True) == 204
        assert process.read() == {"exit_code": 7}
    assert process.output == {"stdout": b"\xff one two", "stderr": b"s /tmp\n"}
    assert process.control(signal=15) == 404
    node = box.checkpoint()
    assert node.action == {"run": ["/bin/sh", "-c", line], "cwd": "/tmp", "user": "nobody", "env": {"SECRET": None}}
    assert (node.observation.stdout_bytes, node.observation.exit_code) == (b"\xff one two", 7)


def test_a_signal_passes_input_that_is_not_read(http):
    with started(http, ["sleep", "1000"], stdin=True) as process, ThreadPoolExecutor() as threads:
        blocked = threads.submit(process.control, bytes(1 << 20))
        assert process.control(signal=15) == 204
        assert process.read() == {"exit_code": 143}
        assert blocked.result() in (400, 404)


def test_a_named_terminal_outlives_its_client_and_a_pause(http, box):
    options = {"name": "mine", "terminal": {"cols": 91, "rows": 17}}
    with started(http, ["sh"], **options) as first:
        first.control(b"kept=42; stty size\n")
        first.read(until=b"17 91")
    with started(http, ["sh"], **options) as second:
        box.pause()
        assert second.read()["error"]["type"] == "conflict"
    with started(http, ["sh"], **options) as third:
        third.control(b"stty size; exit $kept\n", terminal={"cols": 50, "rows": 9})
        assert third.read() == {"exit_code": 42}
    assert [each.first["attached"] for each in (first, second, third)] == [False, True, True]
    assert b"9 50" in third.output["stdout"] and b"17 91" not in third.output["stdout"]


def test_clients_that_start_one_name_at_once_share_a_process(http):
    def first_line(_):
        with started(http, ["sleep", "1000"], name="shared") as process:
            return process.first

    with ThreadPoolExecutor(4) as threads:
        lines = list(threads.map(first_line, range(4)))
    [pid] = {line["pid"] for line in lines}
    assert sorted(line["attached"] for line in lines) == [False, True, True, True]
    assert http.post(f"/processes/{pid}", json={"signal": 9}).status_code == 204


@pytest.mark.slow
@pytest.mark.waits
def test_output_waits_for_a_reader_that_is_behind(http, box):
    size = 24 << 20
    with started(http, f"head -c {size} /dev/zero; touch /all-written") as process:
        # Longer than envd keeps output for a reader that it has not heard from.
        assert box.run("sleep 15; test -e /all-written").exit_code == 1
        assert process.read() == {"exit_code": 0}
    assert process.output["stdout"] == bytes(size)


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        ("", {}, "run"),
        ("", {"run": "true", "terminal": {"cols": 0, "rows": 1}}, "terminal.cols"),
        ("", {"run": "true", "tty": True}, "tty: unknown field"),
        ("", {"run": ["missing"]}, "could not start"),
        ("", {"run": "true", "user": "missing"}, "missing"),
        ("/1", {"stdin": "not base64"}, "base64"),
        ("/1", {"signal": 65}, "signal"),
        ("/-1", {"signal": 9}, "pid"),
    ],
)
def test_bad_input_is_refused_with_its_cause(http, route, body, cause):
    error = http.post(f"/processes{route}", json=body).json()
    assert error["type"] == "invalid_request" and cause in error["message"]


def test_each_route_needs_a_key_that_may_write_and_a_sandbox(http, client):
    read_only = http.post(f"{client.url}/v1/tokens", json={"kind": "session", "read_only": True}).json()["token"]
    calls = [("POST", "/processes", {"run": "true"}), ("POST", "/processes/1", {}), ("PUT", "/files?path=/f", {})]
    for method, route, body in calls:
        for key, status in (("", 401), (read_only, 403)):
            assert http.request(method, route, json=body, headers={"X-API-Key": key}).status_code == status
        assert http.request(method, f"{client.url}/v1/sandboxes/none{route}", json=body).status_code == 404
    assert http.get("/files?path=/etc/passwd&user=root", headers={"X-API-Key": read_only}).status_code == 403


def test_files_stream_in_and_out_for_a_user(http, box):
    box.run("mkdir -p /home/al; echo al:x:1234:1234::/home/al:/bin/sh >> /etc/passwd")
    box.checkpoint()
    data, query = os.urandom(1_200_000), {"path": "~/new/file", "user": "al"}
    assert http.put("/files", params=query, content=iter([data[:5], data[5:]])).status_code == 204
    assert http.put("/files", params={"path": "/small"}, content=b"text").status_code == 204
    assert box.checkpoint().action["sequence"] == [
        {"write": {"/home/al/new/file": {"omitted": len(data)}}, "user": "al"},
        {"write": {"/small": "text"}},
    ]
    seen = box.run("cd /home/al; stat -c %u new new/file; md5sum < new/file").stdout
    assert seen.split()[:3] == ["1234", "1234", hashlib.md5(data).hexdigest()]
    assert http.get("/files", params={"path": "new/file", "user": "al"}).content == data
    assert http.put("/files", params={"path": "/etc"}, content=b"x").status_code == 400
    assert http.put("/files", params={"path": "/f", "user": "missing"}, content=b"x").status_code == 400


def test_a_write_that_is_cut_short_leaves_the_file_as_it_was(http, box):
    def cut_short():
        yield bytes(3 << 20)
        box.run("until ls /cut/.envd-*; do sleep 0.1; done")
        raise ConnectionAbortedError

    box.run({"write": {"/cut/file": "old"}})
    with pytest.raises(ConnectionAbortedError):
        http.put("/files?path=/cut/file", content=cut_short())
    assert box.run("while ls /cut/.envd-* >&2; do sleep 0.1; done; cat /cut/file").stdout == "old"


@pytest.mark.slow
def test_a_stopping_server_ends_the_stream_and_saves_the_process(server):
    options = {"run": "read line; echo $line", "stdin": True, "name": "reader"}
    box = server.start().start()
    with connected(server.client, box) as http, started(http, **options) as process:
        server.stop()
        assert process.read()["error"]["message"] == "the server is stopping"
    with connected(server.start(), box) as http, started(http, **options) as process:
        process.control(b"still here\n")
        assert (process.first["attached"], process.read()) == (True, {"exit_code": 0})
    assert process.output["stdout"] == b"still here\n"
