import os
import tarfile
from http.server import BaseHTTPRequestHandler

import httpx
import pytest

import treesearch
from tests.treesearch.builds import registries
from tests.treesearch.builds.registries import Image, digest, member, tar

NOTE = "containerd.io/snapshot/overlaybd/"


@pytest.mark.slow
def test_a_native_image_loads_by_range_or_from_its_archive(client, server, registry, busybox, tmp_path):
    data = os.urandom(24 << 20)
    client.pull(registry.push("plain", Image(busybox, tar(member("data", data)))), "plain")
    client.tree(template="plain").root.save_image(exported := tmp_path / "image.tar")
    with tarfile.open(exported) as archive:
        layer = archive.extractfile(max(archive, key=lambda each: each.size)).read()

    def annotate(blob):
        return {f"{NOTE}blob-digest": digest(blob), f"{NOTE}blob-size": str(len(blob))}

    registry.push("native", Image(layer, compression="", annotate=annotate, Env=["KIND=native"]))
    sent = []

    class Counting(BaseHTTPRequestHandler):
        def do_GET(self):
            asked = {name: self.headers[name] for name in ("Accept", "Range") if name in self.headers}
            reply = http.get(self.path, headers=asked)
            sent.append(len(reply.content))
            self.send_response(reply.status_code)
            self.send_header("Content-Range", reply.headers.get("Content-Range", ""))
            self.end_headers()
            self.wfile.write(reply.content)

    other = server.start()
    with (
        httpx.Client(base_url=f"http://{registry.address}", trust_env=False, timeout=120) as http,
        registries.listening(Counting) as address,
    ):
        other.pull(f"{address}/native", "native")
        [first] = other.tree(template="native").root.expand(["echo $KIND"])
        assert first.observation.stdout == "native\n" and sum(sent) < len(layer) / 3
        [second] = first.expand(["sha256sum < /data"], timeout=600)
        assert second.observation.stdout.split()[0] == digest(data)[7:] and sum(sent) > len(data)
        # A project must fetch it all, or it could read any layer of another's whose digest it knows.
        sent.clear()
        with treesearch.Client(other.url, other.create_key(other.create_project("lab").name).key) as theirs:
            theirs.pull(f"{address}/native", "native")
            assert sum(sent) >= len(layer) and theirs.projects()[0].bytes >= len(layer)
    client.pull(exported, "local")
    assert (
        client.tree(template="local").root.expand([["wc", "-c", "/data"]])[0].observation.stdout
        == f"{len(data)} /data\n"
    )
