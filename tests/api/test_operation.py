"""Settings, metrics, logs, TLS, and what a server refuses when it runs short."""

import json
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

import treesearch
from api.config import load_settings
from tests.servers import cli, keeps_hot_vms, wait_for_compression
from tests.witness import after, bump, seen_from, started
from treesearch.lineage import Lineage


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_flags_beat_variables_which_beat_the_file(tmp_path, monkeypatch, encoding):
    lines = ["Port = 1", "max-forks = 2", "MAX_VMS = 3", 'data_dir = "data"', 'read_only_keys = ["a", "b"]']
    (tmp_path / "settings.toml").write_bytes("\r\n".join(lines).encode(encoding))
    monkeypatch.setenv("TREESEARCH_MAX_FORKS", "20")
    settings = load_settings(tmp_path / "settings.toml", port=10, host=None)
    assert (settings.port, settings.max_forks, settings.max_vms, settings.data_dir) == (10, 20, 3, tmp_path / "data")
    assert settings.read_only_keys.get_secret_value() == "a,b"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("max_froks = 2", "did you mean max_forks"),
        ("port = 1\nPORT = 2", "twice"),
        ("\nport 1", "line 2"),
        ("port = 'x'", "port"),
        ("tls_cert = 'a'", "tls_key"),
    ],
)
def test_a_wrong_settings_file_is_explained(tmp_path, text, cause):
    (tmp_path / "settings.toml").write_text(text)
    with pytest.raises(treesearch.InvalidRequest, match=cause):
        load_settings(tmp_path / "settings.toml")


def test_metrics_and_a_structured_log_over_tls(server, tmp_path, monkeypatch, capfd):
    cert, key = tmp_path / "cert", tmp_path / "key"
    request = "req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1".split()  # noqa: SIM905
    subprocess.run(["openssl", *request, "-keyout", key, "-out", cert], check=True, capture_output=True)
    monkeypatch.setenv("SSL_CERT_FILE", str(cert))
    client = server.start(tls_cert=cert, tls_key=key, log_format="json", api_key="the-secret", read_only_keys="viewer")
    client.tree().root.expand(["true", {"run": "true", "user": "nobody at all"}], return_errors=True)
    assert client.url.startswith("https://")
    assert httpx.get(f"{client.url}/metrics").status_code == 401
    scraped = httpx.get(f"{client.url}/metrics", headers={"Authorization": "Bearer viewer", "X-Request-Id": "mine"})
    assert scraped.headers["x-request-id"] == "mine"
    assert 'treesearch_step_seconds_count{phase="capture",start="cold"} 1.0' in scraped.text
    assert 'treesearch_step_errors_total{type="invalid_request"} 1.0' in scraped.text
    assert '"/v1/nodes/{id}/expand",status="200"} 1.0' in scraped.text
    assert "treesearch_hot_vms 1.0" in scraped.text or not keeps_hot_vms(client)
    client.close()  # Or the server would wait for it to answer the end of TLS.
    server.stop()
    log = capfd.readouterr().err
    [line] = [line for line in map(json.loads, log.splitlines()) if line.get("request") == "mine"]
    assert (line["route"], line["status"]) == ("/metrics", 200) and "the-secret" not in log


def test_a_full_queue_says_when_to_retry(server):
    client = server.start(max_vms=1, max_queue=1)
    tree = client.tree()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(list, tree.batch([(tree.root, "sleep 999")] * 2, id="long"))
        while not client.server()["running_vms"]:
            pass
        url, body = f"{client.url}/v1/nodes/{tree.root.id}/expand", {"actions": [{"run": "true"}]}
        refused = httpx.post(url, json=body, headers={"X-API-Key": client.api_key}, timeout=60)
        other = client.tree()
        with pytest.raises(treesearch.Busy, match="max_queue"):
            list(other.batch([(other.root, "true"), (tree.root, "true")]))
        tree.cancel("long")
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    assert tree.root.expand(["echo room"])[0].observation.stdout == "room\n"


def test_low_memory_refuses_new_work(server):
    root = server.start(min_memory_mib=1 << 30).tree().root
    for work in (lambda: root.expand(["true"]), root.warm, root.branch, lambda: root.read("/etc/hostname")):
        with pytest.raises(treesearch.Busy, match="min_memory_mib"):
            work()


@pytest.mark.skipif(os.geteuid() != 0, reason="it mounts a small file system")
def test_a_full_disk_refuses_new_work_and_prune_makes_room(server):
    server.data_dir.mkdir()
    mount = 'mount -t tmpfs -o size=1500m small "$0" && exec "$@"'
    client = server.start(["unshare", "--mount", "sh", "-c", mount, server.data_dir], api_key="k", min_disk_mib=2)
    parent = started(client.tree().root)
    [large] = parent.expand(["head -c 8M /dev/urandom > /dev/shm/large"])
    wait_for_compression(data_dir := f"/proc/{server.process.pid}/root{server.data_dir}")  # Or it would make room.
    filler = f"{data_dir}/filler"
    assert b"No space" in subprocess.run(["dd", "if=/dev/zero", f"of={filler}", "bs=1M"], capture_output=True).stderr
    with pytest.raises(treesearch.NoSpace):
        parent.expand([bump(1)])
    assert large.prune().bytes_freed > 8 << 20
    os.unlink(filler)
    assert seen_from(parent.expand([bump(2)])[0]) == after(2)
    assert client.check().problems == []


def test_a_template_can_restrict_programs(client, tree):
    body = {"name": "restricted", "node": tree.root.id, "programs": ["echo"]}
    httpx.post(f"{client.url}/v1/templates", json=body, headers={"X-API-Key": client.api_key}).raise_for_status()
    root = client.tree(template="restricted").root
    others = [["id"], "echo line", {"session": "python", "input": "1"}, {"sequence": [{"run": ["id"]}]}]
    allowed, *refused = root.expand([["echo", "fine"], *others], return_errors=True)
    assert allowed.observation.stdout == "fine\n"
    assert [type(each) for each in refused] == [treesearch.Forbidden] * 4
    with root.branch()[0] as box, pytest.raises(treesearch.Forbidden, match="only echo"):
        box.run(["id"])


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """A data directory whose store has a layer."""
    folder = tmp_path_factory.mktemp("whole")
    Lineage(folder / "lineage.db").close()
    (folder / "store/blobs").mkdir(parents=True)
    (folder / "store/blobs" / ("0" * 64)).write_text("a layer")
    return folder


@pytest.mark.parametrize("kept", [None, 0, 50, 8192, -100])
def test_a_database_that_is_cut_short_is_named_and_nothing_is_collected(whole, tmp_path, kept):
    file = shutil.copytree(whole, tmp_path / "data") / "lineage.db"
    rest = file.read_bytes()[:kept]
    file.unlink() if kept is None else file.write_bytes(rest)
    with pytest.raises(treesearch.Damaged, match=r"lineage\.db is damaged.*backup"):
        Lineage(file)
    if kept == 0:
        for command in (["gc"], ["serve", "--port", "0"]):
            done = cli(*command, "--data-dir", file.parent)
            assert done.returncode == 1 and "damaged" in done.stderr and "Traceback" not in done.stderr
    assert (file.read_bytes() == rest if file.exists() else kept is None) and any(file.parent.glob("store/blobs/*"))
