import json
import re
import socket
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread
from types import SimpleNamespace

import pytest

from tests.api.hosts import host
from tests.api.test_cli import on_a_terminal
from tests.servers import cli


@contextmanager
def api_server(*replies):
    """Gives each reply once, in order, and keeps the requests."""
    waiting, asked = list(replies), []

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            asked.append((self.command, self.path, json.loads(body or "null")))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(waiting.pop(0)).encode())

        do_GET = do_PATCH = answer

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield SimpleNamespace(url=f"http://127.0.0.1:{server.server_port}", api_key="key", asked=asked)
        finally:
            server.shutdown()


def test_a_single_server_is_listed_and_refuses_a_drain(client):
    [listed] = json.loads(cli("hosts", client=client, check=True).stdout)["hosts"]
    assert (listed["name"], listed["status"]["pid"]) == (socket.gethostname(), client.server()["pid"])
    refused = cli("drain", listed["name"], client=client)
    assert refused.returncode == 1 and "--ray" in refused.stderr


def test_the_table_tells_hosts_apart_and_says_what_is_wrong():
    busy = host("twin", id="first", load=12.34, running_vms=7, hot_vms=2, sandboxes=3, cached_bytes=5 << 20)
    down = host("twin", "down", id="second", problem="[red]gone\x1b[2J")
    with api_server({"hosts": [busy, down, host("other")]}) as door:
        table = on_a_terminal(door, "hosts")
    assert re.search(r"twin +ready +12\.3/64 +7/128 +3 +64\.0 GiB +5\.0 MiB", table)
    assert "first" in table and "second" in table and "id-other" not in table
    assert r"twin is down: [red]gone\x1b[2J" in table


def test_a_drain_shows_its_progress_until_it_is_done():
    two, one = (host("a", "draining", sandboxes=count) for count in (2, 1))
    later = [{"hosts": [host("b", "drained"), each]} for each in (two, one, host("a", "drained"))]
    with api_server(two, *later) as door:
        drained = cli("drain", "a", client=door, check=True)
    assert door.asked[0] == ("PATCH", "/v1/hosts/a", {"draining": True})
    assert re.findall(r"Sandboxes: (\d)", drained.stderr) == ["2", "1"]
    assert json.loads(drained.stdout) == host("a", "drained")


@pytest.mark.parametrize(
    ("then", "complaint"),
    [([host("a", "down", problem="no power")], "no power"), ([host("a")], "back to work"), ([], "left the cluster")],
)
def test_a_drain_that_cannot_finish_fails(then, complaint):
    with api_server(host("a", "draining"), {"hosts": then}) as door:
        failed = cli("drain", "a", client=door)
    assert (failed.returncode, failed.stdout) == (1, "") and complaint in failed.stderr


def test_a_drain_need_not_be_awaited_and_can_be_undone():
    with api_server(host("a", "draining"), host("a")) as door:
        cli("drain", "a", "--no-wait", client=door, check=True)
        cli("undrain", "a", client=door, check=True)
    assert door.asked == [("PATCH", "/v1/hosts/a", {"draining": draining}) for draining in (True, False)]
