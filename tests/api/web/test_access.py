"""Keys, sign-in tokens and the page's own routes, without a browser."""

import json
import time
from types import SimpleNamespace
from urllib.parse import parse_qs, urlsplit

import httpx
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

import treesearch
from api.middleware.keys import LIFETIMES, Keys
from treesearch.errors import Forbidden, InvalidRequest, Unauthorized

NO_PROJECTS = SimpleNamespace(matching_key=lambda _: None)


def http(client, key=None):
    return httpx.Client(
        base_url=client.url, headers={"X-API-Key": key or client.api_key}, trust_env=False, timeout=None
    )


def link_token(tree, **options):
    return parse_qs(urlsplit(tree.browser_url(**options)).fragment)["token"][0]


def session_token(client, credential):
    with http(client, credential) as web:
        return web.post("/v1/tokens", json={"kind": "session"}).json()["token"]


def terminal(client, node, token):
    address = f"ws{client.url.removeprefix('http')}/v1/browser/nodes/{node.id}/terminal?cols=91"
    return connect(address, subprotocols=["terminal", token], proxy=None, open_timeout=None)


def test_tokens_expire_and_end_with_their_key(monkeypatch):
    keys = Keys(NO_PROJECTS, "own", [" viewer ", ""])
    own, viewer = (keys.identify(key).token("link") for key in ("own", "viewer"))
    assert (keys.identify(own).read_only, keys.identify(viewer).read_only) == (False, True)
    for offered in (viewer, viewer.replace("read", "write"), own.replace("link", "session"), "", None, "é"):
        with pytest.raises(Unauthorized):
            Keys(NO_PROJECTS, "own").identify(offered)
    for offered in (own, "viewer"):
        with pytest.raises(Unauthorized):
            keys.require(offered)
    later = time.time() + LIFETIMES["link"] + 1
    monkeypatch.setattr(time, "time", lambda: later)
    with pytest.raises(Unauthorized, match="expired"):
        keys.identify(own)
    with pytest.raises(InvalidRequest, match="read-only"):
        Keys(NO_PROJECTS, "own", ["own"])


def test_a_link_only_signs_in_and_nothing_renews_itself(client, tree):
    link = link_token(tree)
    session = session_token(client, link)
    assert client.api_key not in tree.browser_url() + session
    with http(client, link) as linked, http(client, session) as signed_in:
        assert (linked.get("/v1/trees").status_code, signed_in.get("/v1/trees").status_code) == (401, 200)
        for web, kind in ((linked, "link"), (signed_in, "link"), (signed_in, "session")):
            assert web.post("/v1/tokens", json={"kind": kind}).status_code == 403


def test_a_read_only_key_reads_and_rehearses(server):
    client = server.start(read_only_keys="first, second")
    tree = client.tree("watched")
    box = client.start(timeout=3600, on_timeout="delete")
    box.run("echo kept > /f")
    box.pause()
    with treesearch.Client(client.url, "second") as viewer:
        assert viewer.sandbox(box.id).read("/f") == b"kept\n"
        assert (box.refresh().state, box.expires) == ("paused", None)
        seen = viewer.get_tree("watched")
        assert seen.root.prune(dry_run=True).nodes == 1
        root = seen.root
        for change in (root.prune, root.branch, seen.delete, viewer.tree, lambda: root.update(pinned=True)):
            with pytest.raises(Forbidden, match="read-only"):
                change()
        session = session_token(client, link_token(seen))
    with http(client, session) as web:
        assert web.post(f"/v1/nodes/{root.id}/expand", json={"actions": [], "dry_run": True}).status_code == 403
    for token in (session, "wrong"):
        with pytest.raises(InvalidStatus, match="403"), terminal(client, root, token):
            pass
    assert tree.root.refresh().state == "ready"


def test_the_page_needs_no_key_and_has_a_strict_policy(client):
    with http(client, "none") as web:
        policy = web.get("/").headers["content-security-policy"]
        assert "default-src 'none'" in policy and "unsafe" not in policy and "frame-ancestors 'none'" in policy
        assert "Permission is hereby granted" in web.get("/static/vendor/LICENSES.txt").text
        assert web.get("/static/%2E%2E/files.py").status_code == 404
        assert web.get("/v1/browser/trees/any/outline").status_code == 401


def test_the_outline_gives_what_changed(client, tree):
    a, b = tree.root.expand([{"write": {"/Notes": "x"}}, ["echo", "two words"]])
    [deep] = a.expand(["exit 1"])
    with http(client) as web:

        def outline(**query):
            return web.get(f"/v1/browser/trees/{tree.id}/outline", params=query).json()

        first = outline()
        assert set(first["columns"]["label"]) == {"", "write /Notes", "echo 'two words'", "exit 1"}
        assert 10 << 20 < first["full_snapshot"] < 512 << 20
        deep.backup(0.5)
        changed = outline(after=first["cursor"])
        assert (changed["whole"], changed["columns"]["id"]) == (False, [tree.root.id, a.id, deep.id])
        assert (changed["columns"]["value"], changed["columns"]["failed"]) == ([0.5] * 3, [None, 0, 1])
        for text, found in (("notes", [a.id]), ("TWO W", [b.id]), ("run", []), ("%", [])):
            assert web.get(f"/v1/browser/trees/{tree.id}/matches", params={"text": text}).json() == found
        a.prune(purge=True)
        purged = outline(after=changed["cursor"])
        assert (purged["whole"], purged["columns"]["id"]) == (True, [tree.root.id, b.id])
        assert purged["numbers"] == [0, first["columns"]["id"].index(b.id)]


def test_a_terminal_is_a_shell_in_a_fork(client, tree):
    with terminal(client, tree.root, session_token(client, client.api_key)) as socket:
        socket.send(json.dumps({"cols": 77, "rows": 33}))
        socket.send(b"stty size; exit 7\n")
        status, *output, ending = socket
    assert json.loads(status) == {"status": "forking"}
    assert b"33 77" in b"".join(output) and json.loads(ending) == {"exit_code": 7}
    assert tree.refresh().spent.nodes == 0


@pytest.mark.parametrize("pasted", [b"touch /pasted\n" * 8000, b"touch /pasted; "], ids=["large", "half a line"])
def test_ctrl_c_reaches_a_program_behind_a_paste_and_drops_it(client, tree, pasted):
    with terminal(client, tree.root, session_token(client, client.api_key)) as socket:

        def read_until(text, seen=b""):
            while text not in seen:
                seen += frame if isinstance(frame := socket.recv(), bytes) else b""

        socket.send(b"sh -c 'echo be$0gan; exec sleep 1000' ''\n")
        read_until(b"began")
        socket.send(pasted)
        read_until(b"touch /pasted")
        socket.send(b"\x03")
        read_until(b"# ")
        socket.send(b"test -e /pasted; exit $((40 + $?))\n")
        assert json.loads(list(socket)[-1]) == {"exit_code": 41}


def test_ctrl_c_is_kept_for_a_raw_program_that_reads_it_later(client, tree):
    with terminal(client, tree.root, session_token(client, client.api_key)) as socket:
        socket.send(b"stty raw; echo be${nothing}gan; sleep 2; exit $(head -c 1 | od -An -tu1)\n")
        seen = b""
        while b"began" not in seen:
            seen += frame if isinstance(frame := socket.recv(), bytes) else b""
        socket.send(b"\x03")
        assert json.loads(list(socket)[-1]) == {"exit_code": 3}


def test_search_finds_what_the_page_shows(client, tree):
    call = {"id": "call_hidden", "function": {"name": "bash", "arguments": '{"command": "make all"}'}}
    said = {"message": "I will look.", "reasoning": "Straße", "tool_calls": [call], "seed": "unshown"}
    spoke, bar, accent = tree.root.expand(
        [{"noop": True, "metadata": said}, r"printf '1%%\r\061\060%%\033[K \033[1mB\033[0mold'", "echo E\u0301COLE"]
    )
    expected = {"will  LOOK": [spoke], "strasse": [spoke], "make all": [spoke], "école": [accent], "10% bold": [bar]}
    expected |= {"hidden": [], "unshown": [], spoke.id[:6]: []}
    with http(client) as web:
        for text, nodes in expected.items():
            found = web.get(f"/v1/browser/trees/{tree.id}/matches", params={"text": text}).json()
            assert found == [node.id for node in nodes], text


def test_the_overview_counts_what_is_left_and_gives_what_changed(client):
    tree = client.tree(metadata={"run": "overviewed", "task": "a"})
    other = client.tree(metadata={"run": "overviewed", "task": "b"})
    kept, gone = tree.root.expand([{"noop": True, "metadata": {"policy_version": 7}}] * 2)
    gone.expand([{"noop": True, "metadata": {"policy_version": 7}}]), kept.update(reward=1)
    with http(client) as web, http(client, session_token(client, link_token(other, limited=True))) as limited:

        def overview(web=web, **query):
            return web.get("/v1/browser/trees", params={"run": "overviewed", **query}).json()

        [row] = [row for row in overview()["rows"] if row["id"] == tree.id]
        assert (row["nodes"], row["episodes"], row["successes"]) == (4, 1, 1)
        gone.prune(purge=True)
        first = overview()
        [row] = [row for row in first["rows"] if row["id"] == tree.id]
        assert "episodes" not in row
        wanted = {"nodes": 2, "depth": 1, "cause": None, "version": 7}
        assert first["count"] == 2 and wanted.items() <= row.items() and "overviewed" in first["runs"]
        other.update(metadata={"failure": {"cause": "endpoint"}})
        assert [(row["task"], row["cause"]) for row in overview(after=first["time"])["rows"]] == [("b", "endpoint")]
        assert [row["task"] for row in overview(limited)["rows"]] == ["b"]
