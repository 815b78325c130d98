import os
import pickle
from contextlib import closing
from http.server import BaseHTTPRequestHandler

import pytest

from storage.oci import errors, images
from storage.oci.references import Reference, is_loopback
from storage.oci.registry import Blob, Origin, Registry
from storage.origins import Registries
from storage.store import Lease, Store
from tests.treesearch.building import registries
from tests.treesearch.building.registries import PASSWORD, USER, Image, digest, member, tar
from treesearch.service.building.pulling import _origin
from treesearch.templates import Login

SHA = "sha256:" + "a" * 64


def layers(address, name, *login, version="latest"):
    with closing(Registry(Origin(address, name, *login))) as client:
        return [b"".join(layer.fetch()) for layer in images.from_registry(client, version, "amd64").layers]


@pytest.mark.parametrize(
    "text, meant",
    [
        ("debian", "registry-1.docker.io/library/debian:latest"),
        ("docker.io/python:3.12-slim", "registry-1.docker.io/library/python:3.12-slim"),
        ("team/app:v1\n", "registry-1.docker.io/team/app:v1"),
        ("localhost/app", "localhost/app:latest"),
        ("docker://Registry.example:5000/a/b__c", "registry.example:5000/a/b__c:latest"),
        (f"[::1]:5000/app:v1@{SHA}", f"[::1]:5000/app@{SHA}"),
    ],
)
def test_references_read_as_docker_reads_them(text, meant):
    assert str(Reference.parse(text)) == meant


@pytest.mark.parametrize(
    "text", ["", "Debian", "a/../b", "app:", "app@sha256:12", "https://x.example/app", "x:99999/a"]
)
def test_a_malformed_reference_is_refused(text):
    with pytest.raises(errors.ImageError, match="not an image reference"):
        Reference.parse(text)


def test_only_loopback_may_use_plain_http():
    hosts = "localhost:5000", "127.0.0.2", "[::1]:80", "localhost.example", "127.0.0.1.example", "192.0.2.1"
    assert [is_loopback(f"//{host}") for host in hosts] == [True] * 3 + [False] * 3


@pytest.mark.parametrize("guarded", [registries.with_passwords, registries.with_tokens])
def test_logins(registry, guarded):
    layer = tar(member("secret"))
    for name in ("private", "public/one"):
        registry.push(name, Image(layer, compression=""))
    with guarded(registry.folder) as locked:
        assert layers(locked.address, "private", USER, PASSWORD) == [layer]
        assert (
            Blob(Origin(locked.address, "private", USER, PASSWORD), digest(layer), len(layer)).read(0, 6) == b"secret"
        )
        with pytest.raises(errors.Denied, match="refused 'ada'; check the password"):
            layers(locked.address, "private", USER, "wrong")
        with pytest.raises(errors.Denied, match="give a username"):
            layers(locked.address, "private")
        if guarded is registries.with_tokens:
            assert layers(locked.address, "public/one") == [layer]


def test_a_login_that_names_its_registry_goes_nowhere_else():
    login = Login(username=USER, password=PASSWORD, registry="https://Private.example/v2/")
    assert _origin(Reference.parse("private.example/app"), login, takes_login=False).password == PASSWORD
    assert _origin(Reference.parse("alpine"), login, takes_login=True).password is None


def test_an_index_gives_this_architecture_and_a_digest_one_image(registry):
    ours, theirs = Image(b"ours", compression=""), Image(b"theirs", compression="", architecture="arm64")
    registry.push("multi", theirs, ours)
    assert layers(registry.address, "multi") == [b"ours"]
    assert layers(registry.address, "multi", version=digest(ours.manifest)) == [b"ours"]
    with pytest.raises(errors.WrongPlatform, match="is for linux/arm64, and this server needs linux/amd64"):
        layers(registry.address, "multi", version=digest(theirs.manifest))


def test_a_blob_is_read_by_range_from_plain_data(registry):
    registry.push("ranges", Image(data := os.urandom(100_000), compression=""))
    blob = Blob(Origin(registry.address, "ranges"), digest(data), len(data))
    assert pickle.loads(pickle.dumps(blob)).read(70_000, 5) == data[70_000:70_005]
    assert blob.read(99_999, 1) == data[-1:]


def test_a_shared_layer_is_still_read_when_its_latest_place_lacks_it(registry, tmp_path):
    registry.push("first", Image(layer := b"shared", compression=""))
    (store := Store(tmp_path)).claim()
    name, places = digest(layer).removeprefix("sha256:"), Registries(tmp_path / "origins")
    for repository in ("first", "gone", "gone"):
        origin = {"registry": registry.address, "repository": repository}
        Lease(store).refer(name, places.with_place(name, origin, len(layer)))
    assert len(places.copies(name)) == 2
    assert store.read(name) == layer


def test_a_broken_transfer_goes_on_where_it_stopped():
    data, asked = os.urandom(200_000), []

    class Flaky(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.headers["Range"])
            start = int((asked[-1] or "bytes=0-")[6:].partition("-")[0])
            self.send_response(503 if len(asked) == 2 else 206 if start else 200)
            self.send_header("Content-Length", str(len(data) - start))
            self.send_header("Content-Range", f"bytes {start}-{len(data) - 1}/{len(data)}")
            self.end_headers()
            self.wfile.write(data[start:] if len(asked) == 3 else data[:1000])

    with registries.listening(Flaky) as address, closing(Registry(Origin(address, "app"))) as client:
        assert b"".join(client.chunks(digest(data), 0, len(data))) == data
    assert asked == [None, "bytes=1000-199999", "bytes=1000-199999"]
