"""A local site that serves one of Firecracker's releases."""

import hashlib
import io
import tarfile
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

from vmm.monitors.firecracker.release import Release


def _archive(version, files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as tar:
        for name, text in files.items():
            member = tarfile.TarInfo(f"release-v{version}-x86_64/{name}")
            member.size = len(text)
            tar.addfile(member, io.BytesIO(text.encode()))
    return buffer.getvalue()


@contextmanager
def serving(version, files, monkeypatch):
    """Yields the release, and the site, which has a list of what it was `asked` and can be put `down`."""
    archive = _archive(version, files)
    statuses = {f"/v{version}/firecracker-v{version}-x86_64.tgz": 302, "/asset": 200}

    class Assets(BaseHTTPRequestHandler):
        """Redirects to them, as GitHub does."""

        def do_GET(self):
            site.asked.append(self.path)
            self.send_response(503 if site.down else statuses.get(self.path, 404))
            self.send_header("Location", "/asset")
            self.end_headers()
            if self.path == "/asset":
                self.wfile.write(archive)

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Assets) as site:
        site.asked, site.down = [], False
        threading.Thread(target=site.serve_forever, args=[0.01]).start()
        try:
            address = f"http://127.0.0.1:{site.server_port}"
            yield Release(version, "x86_64", hashlib.sha256(archive).hexdigest(), address), site
        finally:
            site.shutdown()
