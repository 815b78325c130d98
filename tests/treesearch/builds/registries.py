"""Debian's docker-registry on loopback, and images made here to put in it."""

import base64
import gzip
import hashlib
import io
import json
import re
import subprocess
import tarfile
import tempfile
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import parse_qs, urlsplit

import httpx
import zstandard

from vmm.bootimage.cache import cache_dir, cached
from vmm.process import tethered

USER, PASSWORD = "ada", "correct horse"
IDENTITY_TOKEN = "a refresh token"
LOGIN = {"username": USER, "password": PASSWORD}
_HTPASSWD = "ada:$2b$04$m9PhncP0V8DDfv0YldkwzOzr9Kpn7Ph3JX8qSFnI/hgn3qUIPwPIu\n"
_TYPE = "application/vnd.oci.image."
_COMPRESS = {"": bytes, "+gzip": lambda data: gzip.compress(data, 1, mtime=0), "+zstd": zstandard.compress}


def debian_file(package, path):
    """Unpacked and never installed, since installing the registry would start it as a service."""

    def fetch(root):
        download = ["apt-get", "-qq", "-o", "APT::Sandbox::User=root", "download", package]
        if subprocess.run(download, cwd=root.parent).returncode:  # A fresh machine has no package lists yet.
            subprocess.run(["apt-get", "-qq", "update"])
            subprocess.run(download, cwd=root.parent, check=True)
        subprocess.run(["dpkg", "-x", *root.parent.glob("*.deb"), root], check=True)

    return next(cached(cache_dir(), f"test-{package}", package, fetch, print).glob(f"**/{path}"))


def digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def packed(username, password):
    return base64.b64encode(f"{username}:{password}".encode()).decode()


def member(name, data=b"", **fields):
    """A name that ends with a slash is a folder."""
    info = tarfile.TarInfo(name)
    info.size, info.mode, info.type = len(data), 0o755, tarfile.DIRTYPE if name.endswith("/") else tarfile.REGTYPE
    for field, value in fields.items():
        setattr(info, field, value)
    return info, data


def symlink(name, target):
    return member(name, type=tarfile.SYMTYPE, linkname=target)


def tar(*members):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for info, data in members:
            archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def busybox_layer():
    program = debian_file("busybox-static", "bin/busybox")
    applets = set(subprocess.check_output([program, "--list"], text=True).split()) - {"busybox"}
    return tar(
        member("bin/busybox", program.read_bytes()),
        *(symlink(f"bin/{name}", "busybox") for name in sorted(applets)),
        member("etc/passwd", b"root:x:0:0::/root:/bin/sh\napp:x:1234:99::/home/app:/bin/sh\n"),
    )


class Image:
    """`blobs` has all of it by digest, the manifest last."""

    def __init__(self, *layers, compression="+gzip", architecture="amd64", annotate=lambda blob: {}, **process):
        architecture, _, variant = architecture.partition("/")
        self.blobs, self.layers = {}, layers
        self.platform = {"os": "linux", "architecture": architecture} | ({"variant": variant} if variant else {})
        rootfs = {"type": "layers", "diff_ids": [digest(layer) for layer in layers]}
        self.config = json.dumps(self.platform | {"config": process, "rootfs": rootfs}).encode()
        stored = [_COMPRESS[compression](layer) for layer in layers]
        listed = [self._add(blob, f"layer.v1.tar{compression}") | {"annotations": annotate(blob)} for blob in stored]
        self.manifest = _document("manifest", config=self._add(self.config, "config.v1+json"), layers=listed)
        self.descriptor = self._add(self.manifest, "manifest.v1+json") | {"platform": self.platform}

    def _add(self, data, kind):
        self.blobs[digest(data)] = data
        return {"mediaType": _TYPE + kind, "digest": digest(data), "size": len(data)}


def index(*descriptors):
    return _document("index", manifests=descriptors)


def _document(kind, **fields):
    return json.dumps({"schemaVersion": 2, "mediaType": f"{_TYPE}{kind}.v1+json", **fields}).encode()


class Registry:
    def __init__(self, address, folder):
        self.address, self.folder = address, folder

    def push(self, name, *images):
        """Under `latest`, and as an index if there are several. Returns the reference."""
        with httpx.Client(base_url=f"http://{self.address}/v2/{name}", trust_env=False, timeout=120) as http:

            def put_manifest(version, document):
                headers = {"Content-Type": json.loads(document)["mediaType"]}
                http.put(f"/manifests/{version}", content=document, headers=headers).raise_for_status()

            for image in images:
                for key, blob in list(image.blobs.items())[:-1]:
                    place = httpx.URL(http.post("/blobs/uploads/").headers["location"])
                    http.put(place.copy_add_param("digest", key), content=blob).raise_for_status()
                put_manifest(digest(image.manifest), image.manifest)
            put_manifest("latest", index(*(each.descriptor for each in images)) if images[1:] else images[0].manifest)
        return f"{self.address}/{name}"

    def file(self, key):
        return self.folder / "docker/registry/v2/blobs/sha256" / key[7:9] / key[7:] / "data"


@contextmanager
def serving(folder, auth=None):
    """Registries on one folder hold the same images."""
    config = {
        "version": "0.1",
        "log": {"level": "info", "accesslog": {"disabled": True}},
        "http": {"addr": "127.0.0.1:0"},
        "storage": {"filesystem": {"rootdirectory": str(folder)}},
    }
    (file := folder / f"{next(iter(auth or ['open']))}.yml").write_text(
        json.dumps(config | ({"auth": auth} if auth else {}))
    )
    command = tethered([str(debian_file("docker-registry", "bin/docker-registry")), "serve", str(file)])
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        found = (re.search(r"listening on ([\d.:]+)", line) for line in process.stderr)
        address = next(filter(None, found))[1]
        draining = threading.Thread(target=process.stderr.read)
        draining.start()
        try:
            yield Registry(address, folder)
        finally:
            process.kill()
            draining.join()


@contextmanager
def with_passwords(folder):
    (folder / "htpasswd").write_text(_HTPASSWD)
    with serving(folder, {"htpasswd": {"realm": "tests", "path": str(folder / "htpasswd")}}) as registry:
        yield registry


@contextmanager
def with_tokens(folder):
    """The registry checks signed tokens, and this issues them: to anyone for `public/`, and to USER for the rest."""
    own = Path(tempfile.mkdtemp(dir=folder))
    key, certificate = own / "key.pem", own / "certificate.pem"
    request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=tests", "-keyout"]
    subprocess.run([*request, key, "-out", certificate], check=True, capture_output=True)

    def encoded(data):
        return base64.urlsafe_b64encode(data if isinstance(data, bytes) else json.dumps(data).encode()).rstrip(b"=")

    def token(access):
        header = {"typ": "JWT", "alg": "RS256", "x5c": ["".join(certificate.read_text().splitlines()[1:-1])]}
        claims = {"iss": "tests", "aud": "registry", "exp": int(time.time()) + 900, "access": access}
        signed = encoded(header) + b"." + encoded(claims)
        signature = subprocess.check_output(["openssl", "dgst", "-sha256", "-sign", key], input=signed)
        return (signed + b"." + encoded(signature)).decode()

    class Issuer(BaseHTTPRequestHandler):
        def do_GET(self):
            offered = self.headers["Authorization"]
            self.issue(parse_qs(urlsplit(self.path).query), offered, offered == f"Basic {packed(USER, PASSWORD)}")

        def do_POST(self):
            form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
            assert (form["grant_type"], form["service"]) == (["refresh_token"], ["registry"]) and form["client_id"]
            self.issue(form, True, form["refresh_token"] == [IDENTITY_TOKEN])

        def issue(self, asked, offered, known):
            kind, name, action = asked["scope"][0].split(":")
            access = [{"type": kind, "name": name, "actions": [action]}] if known or name.startswith("public/") else []
            self.send_response(401 if offered and not known else 200)
            self.end_headers()
            self.wfile.write(json.dumps({"token": token(access)}).encode())

    with listening(Issuer) as address:
        settings = {"realm": f"http://{address}/token", "service": "registry", "issuer": "tests"}
        with serving(folder, {"token": settings | {"rootcertbundle": str(certificate)}}) as registry:
            yield registry


@contextmanager
def listening(handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def in_front_of(registry):
    """`proxy.asked` has each path. `proxy.answer(request)` may give a status, headers and a body of its own."""
    proxy = SimpleNamespace(asked=[], answer=lambda request: None)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            proxy.asked.append(self.path)
            status, headers, body = proxy.answer(self) or self.forward()
            self.send_response_only(status)
            for name, value in ({"Content-Length": len(body)} | headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        do_POST = do_CONNECT = do_GET

        def forward(self):
            headers = {
                name: self.headers[name] for name in ("Accept", "Range", "Authorization") if name in self.headers
            }
            reply = http.get(self.path, headers=headers)
            told = {
                name: reply.headers[name] for name in ("Content-Range", "WWW-Authenticate") if name in reply.headers
            }
            return reply.status_code, told, reply.content

    with (
        httpx.Client(base_url=f"http://{registry.address}", trust_env=False, timeout=120) as http,
        listening(Handler) as proxy.address,
    ):
        yield proxy
