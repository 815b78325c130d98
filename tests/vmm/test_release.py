import hashlib
import io
import os
import tarfile
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from vmm.machine import MachineError
from vmm.release import Release, fetch_firecracker


def archive_of(*names):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as tar:
        for name in names:
            member = tarfile.TarInfo(f"release-v1.2.3-x86_64/{name}")
            member.size = len(name)
            tar.addfile(member, io.BytesIO(name.encode()))
    return buffer.getvalue()


ARCHIVE = archive_of("firecracker-v1.2.3-x86_64", "firecracker-v1.2.3-x86_64.debug", "jailer-v1.2.3-x86_64")


class Site(BaseHTTPRequestHandler):
    """Redirects to its assets, as GitHub does."""

    def do_GET(self):
        self.send_response({"/v1.2.3/firecracker-v1.2.3-x86_64.tgz": 302, "/asset": 200}.get(self.path, 404))
        self.send_header("Location", "/asset")
        self.end_headers()
        if self.path == "/asset":
            self.wfile.write(ARCHIVE)


@pytest.fixture
def release(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Site) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield Release("1.2.3", "x86_64", hashlib.sha256(ARCHIVE).hexdigest(), f"http://127.0.0.1:{server.server_port}")
        server.shutdown()


def test_both_programs_are_installed_and_fetched_only_once(release, tmp_path):
    said = []
    binary = fetch_firecracker(tmp_path, said.append, release)
    assert {path.name: path.read_text() for path in binary.parent.iterdir()} == {
        "firecracker": "firecracker-v1.2.3-x86_64",
        "jailer": "jailer-v1.2.3-x86_64",
    }
    assert os.access(binary, os.X_OK)
    assert fetch_firecracker(tmp_path, said.append, release) == binary
    assert said == ["Downloading Firecracker 1.2.3"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"sha256": "0" * 64}, "pinned checksum"),
        ({"version": "9.9.9"}, "404"),
        ({"site": "nowhere"}, "not be download"),
    ],
)
def test_a_bad_download_says_why_and_leaves_nothing(release, tmp_path, change, cause):
    with pytest.raises(MachineError, match=cause):
        fetch_firecracker(tmp_path, print, replace(release, **change))
    assert not list(tmp_path.iterdir())
