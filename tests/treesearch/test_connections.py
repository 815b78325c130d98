"""How a client's calls share its connections. The server is a stand-in that notes where each request came from."""

import asyncio
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import treesearch
from treesearch.sdk import connections

CALLERS = 4


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.server.seen.append((self.client_address[1], self.path))
        if self.path.endswith("together"):
            self.server.together.wait(60)
        if self.path.endswith("drop"):
            self.close_connection = True
        else:
            self.wfile.write(b'HTTP/1.1 200 OK\r\nContent-Length: 10\r\n\r\n{"ids":[]}')

    def finish(self):
        super().finish()
        self.server.closed.release()


@pytest.fixture
def http():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.together, server.closed = [], threading.Barrier(CALLERS), threading.Semaphore(0)
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture(params=[treesearch.Client, treesearch.AsyncClient])
def kind(request):
    return request.param


async def call(client, method, *arguments):
    if isinstance(client, treesearch.AsyncClient):
        return await getattr(client, method)(*arguments)
    return await asyncio.to_thread(getattr(client, method), *arguments)


async def test_calls_at_once_get_a_connection_each_which_is_kept_within_a_limit(http, kind, monkeypatch):
    client = kind(http.url, "key")
    for _ in range(3):
        await asyncio.gather(*(call(client, "node_ids", "together") for _ in range(CALLERS)))
    assert len({port for port, _ in http.seen}) == CALLERS

    with pytest.raises(treesearch.Unreachable):
        await call(client, "node_ids", "drop")
    assert http.closed.acquire(timeout=60)
    monkeypatch.setattr(connections, "_MAX_IDLE", CALLERS - 1)
    assert await call(client, "node_ids", "alone") == []
    assert http.closed.acquire(timeout=60)
    await call(client, "close")
    assert all(http.closed.acquire(timeout=60) for _ in range(CALLERS - 1))


async def test_the_proxy_is_the_one_that_the_environment_named_when_the_client_was_made(http, kind, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("http_proxy", http.url)
        patch.setenv("no_proxy", "")
        client = kind("http://127.0.0.2:1", "key")
    await asyncio.gather(*(call(client, "node_ids", "together") for _ in range(CALLERS)))
    await call(client, "close")
    assert [path for _, path in http.seen] == ["http://127.0.0.2:1/v1/nodes?prefix=together"] * CALLERS
