import io
import os
import pickle
from contextlib import closing
from http.server import BaseHTTPRequestHandler

import pytest

from storage.oci import errors, images, tars
from storage.oci.references import Reference, is_loopback
from storage.oci.registry import Registry, RegistryAccess, RegistryBlob
from storage.remote.sources import Registries
from storage.store import BlobPin, Store
from tests.treesearch.builds import registries
from tests.treesearch.builds.registries import IDENTITY_TOKEN, PASSWORD, USER, Image, digest, index, member, tar
from treesearch.builds.image_sources import logins_for
from treesearch.models.templates import Login, Options

SHA = "sha256:" + "a" * 64


def layers(address, name, *login, version="latest"):
    with closing(Registry(RegistryAccess(address, name, *login))) as client:
        image = images.from_registry(client, images.describe(client, version, "amd64"))
        return [b"".join(layer.fetch()) for layer in image.layers]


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
            RegistryBlob(RegistryAccess(locked.address, "private", USER, PASSWORD), digest(layer), len(layer)).read(
                0, 6
            )
            == b"secret"
        )
        with pytest.raises(errors.Denied, match="refused 'ada'; check the password"):
            layers(locked.address, "private", USER, "wrong")
        with pytest.raises(errors.Denied, match="give a username"):
            layers(locked.address, "private")
        if guarded is registries.with_tokens:
            assert layers(locked.address, "public/one") == [layer]


def test_a_login_that_names_its_registry_goes_nowhere_else():
    login = Login(username=USER, password=PASSWORD, registry="https://Private.example/v2/")
    given, saved = Options(name="a", login=login), Options(name="a", saved_logins=[login])
    assert logins_for("private.example", given, [], takes_login=False) == [login]
    assert logins_for("private.example", saved, [], takes_login=False) == [login, None]
    for other in ("registry-1.docker.io", "private.example:5000"):
        assert logins_for(other, given, [login], True) == logins_for(other, saved, [], True) == [None]


def test_an_index_gives_this_architecture_and_a_digest_one_image(registry):
    ours, theirs = Image(b"ours", compression=""), Image(b"theirs", compression="", architecture="arm64")
    registry.push("multi", theirs, ours)
    assert layers(registry.address, "multi") == [b"ours"]
    assert layers(registry.address, "multi", version=digest(ours.manifest)) == [b"ours"]
    with pytest.raises(errors.WrongPlatform, match="is for linux/arm64, and this server needs linux/amd64"):
        layers(registry.address, "multi", version=digest(theirs.manifest))


def test_a_blob_is_read_by_range_from_plain_data(registry):
    registry.push("ranges", Image(data := os.urandom(100_000), compression=""))
    blob = RegistryBlob(RegistryAccess(registry.address, "ranges"), digest(data), len(data))
    assert pickle.loads(pickle.dumps(blob)).read(70_000, 5) == data[70_000:70_005]
    assert blob.read(99_999, 1) == data[-1:]


def test_a_shared_layer_is_still_read_when_its_latest_place_lacks_it(registry, tmp_path):
    registry.push("first", Image(layer := b"shared", compression=""))
    (store := Store(tmp_path)).open_for_writing()
    name, places = digest(layer).removeprefix("sha256:"), Registries(tmp_path / "origins")
    for repository in ("first", "gone", "gone"):
        origin = {"registry": registry.address, "repository": repository}
        BlobPin(store).add_registry_layer(name, places.with_location(name, origin, len(layer)))
    assert len(places.replicas(name)) == 2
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

    with registries.listening(Flaky) as address, closing(Registry(RegistryAccess(address, "app"))) as client:
        assert b"".join(client.chunks(digest(data), 0, len(data))) == data
    assert asked == [None, "bytes=1000-199999", "bytes=1000-199999"]


def test_an_identity_token_is_traded_and_follows_no_redirect(registry, locked, proxy):
    registry.push("by-token", Image(b"layer", compression=""))
    assert layers(locked.address, "by-token", "<token>", IDENTITY_TOKEN) == [b"layer"]
    with pytest.raises(errors.Denied, match="refused the identity token"):
        layers(locked.address, "by-token", "<token>", "revoked")
    with registries.in_front_of(registry) as other:

        def answer(request):
            if request.path == "/token":
                request.rfile.read(int(request.headers["Content-Length"]))
                return 307, {"Location": f"http://{other.address}/token"}, b""
            return 401, {"WWW-Authenticate": f'Bearer realm="http://{proxy.address}/token"'}, b""

        proxy.answer = answer
        with pytest.raises(errors.Denied):
            layers(proxy.address, "by-token", "<token>", IDENTITY_TOKEN)
    assert proxy.asked[-1] == "/token" and other.asked == []


@pytest.mark.parametrize(
    "status, headers, waits",
    [
        (429, {"Retry-After": "7"}, [7]),
        (503, {"Retry-After": "Wed, 21 Oct 2015 07:28:30 GMT", "Date": "Wed, 21 Oct 2015 07:28:00 GMT"}, [30]),
        (429, {"Retry-After": "Wed, 21 Oct 2015 07:28:30 GMT"}, [0.2]),
        (429, {"Retry-After": "soon"}, [0.2]),
    ],
)
def test_a_wait_that_the_registry_asks_for_is_kept(registry, proxy, status, headers, waits):
    registry.push("waited", image := Image(b"layer"))
    proxy.answer, paused = lambda _: None if proxy.asked[1:] else (status, headers, b""), []
    with closing(
        Registry(RegistryAccess(proxy.address, "waited"), lambda seconds, _: paused.append(seconds), 60)
    ) as client:
        assert client.manifest("latest") == image.manifest
    assert paused == waits


@pytest.mark.parametrize("asked, waits", [("21600", []), ("25", [25, 25]), ("0", [0.2] * 8), ("", [0.2, 1, 3])])
def test_a_rate_limit_that_lasts_is_named_with_its_fix(proxy, asked, waits):
    proxy.answer, paused = lambda _: (429, {"Retry-After": asked}, b""), []
    client = Registry(RegistryAccess(proxy.address, "app"), lambda seconds, _: paused.append(seconds), 60)
    with (
        closing(client),
        pytest.raises(errors.RegistryUnavailable, match=r"rate limit.*docker login.*REGISTRY_MIRRORS"),
    ):
        client.manifest("latest")
    assert paused == waits


@pytest.mark.parametrize("ranges", [True, False])
def test_a_download_goes_on_for_as_long_as_it_gets_further(proxy, ranges):
    data, most = os.urandom(20_000), 20_000

    def breaking(request):
        start = int((request.headers["Range"] or "bytes=0-")[6:].partition("-")[0])
        end, start = min(start + 1000, most), start if ranges else 0
        told = {"Content-Range": f"bytes {start}-19999/20000"} if start else {}
        return 206 if start else 200, told | {"Content-Length": len(data) - start}, data[start:end]

    proxy.answer = breaking
    with closing(Registry(RegistryAccess(proxy.address, "app"), lambda *_: None)) as client:
        assert b"".join(client.chunks(digest(data), 0, len(data))) == data and len(proxy.asked) == 20
        most = 2000
        with pytest.raises(errors.RegistryUnavailable, match="no answer"):
            list(client.chunks(digest(data), 0, len(data)))
    assert len(proxy.asked) == 20 + 2 + 3


@pytest.mark.parametrize("status", [400, 401, 403])
def test_an_expired_address_is_asked_for_again_and_gets_no_login(registry, locked, status):
    registry.push("signed", Image(data := b"layer", compression=""))
    with registries.in_front_of(locked) as front, registries.in_front_of(registry) as storage:
        offered, expired = [], 1

        def redirecting(request):
            if request.headers["Authorization"]:
                return 307, {"Location": f"http://{storage.address}/blob?signature={len(front.asked)}"}, b""

        def signed(request):
            offered.append(request.headers["Authorization"])
            challenge = {"WWW-Authenticate": f'Bearer realm="http://{storage.address}/token"'}
            return (status, challenge, b"") if len(offered) <= expired else (200, {}, data)

        front.answer, storage.answer = redirecting, signed
        with closing(Registry(RegistryAccess(front.address, "signed", USER, PASSWORD), lambda *_: None)) as client:
            assert list(client.chunks(digest(data), 0, 5)) == [data]
            assert storage.asked == ["/blob?signature=2", "/blob?signature=3"]
            expired = 99
            with pytest.raises(errors.RegistryUnavailable, match=f"to 127.0.0.1, which answered {status}") as failure:
                list(client.chunks(digest(data), 0, 5))
    assert set(offered) == {None} and "signature" not in str(failure.value)


@pytest.mark.parametrize("status", [401, 403])
def test_a_token_that_expires_during_a_pull_is_renewed(proxy, status):
    def answer(request):
        if request.path.startswith("/token"):
            return 200, {}, b'{"token": "%d"}' % valid
        if (offered := request.headers["Authorization"]) == f"Bearer {valid}":
            return 200, {}, b"data"
        challenge = {"WWW-Authenticate": f'Bearer realm="http://{proxy.address}/token"'}
        return (403, {}, b"") if offered and status == 403 else (401, challenge, b"")

    proxy.answer = answer
    with closing(Registry(RegistryAccess(proxy.address, "app"))) as client:
        for valid in range(3):
            assert list(client.chunks(SHA, 0, 4)) == [b"data"], valid


def test_the_variant_that_asks_least_is_chosen_and_never_an_attestation(registry, proxy):
    made = {name: Image(name.encode(), compression="", architecture=f"amd64/{name}") for name in ("v4", "v3", "v2", "")}
    registry.push("levels", *made.values())
    assert layers(registry.address, "levels") == [b""]
    attestation = made["v4"].descriptor | {"annotations": {"vnd.docker.reference.type": "attestation-manifest"}}
    unlabelled = made["v4"].descriptor | {"platform": None}
    for listed, chosen in [
        ([made[name].descriptor for name in ("v4", "v2", "v3")], b"v2"),
        ([attestation | {"platform": None}, made["v3"].descriptor | {"platform": None}], b"v3"),
        ([unlabelled, made["v2"].descriptor], b"v2"),
        ([unlabelled | {"platform": made["v4"].platform | {"variant": "v5"}}, made[""].descriptor], b""),
    ]:
        proxy.answer = lambda request, listed=listed: (200, {}, index(*listed)) if "latest" in request.path else None
        assert layers(proxy.address, "levels") == [chosen]


def test_an_archive_may_end_with_its_last_file_but_not_within_it_or_a_header():
    whole = tar(member("a", b"1" * 10), member("b", b"2" * 700))

    def read(size):
        with tars.reading("it"):
            archive = tars.LenientTar(fileobj=io.BytesIO(whole[:size]))
            return [len(archive.extractfile(each).read()) for each in list(tars.members(archive))]

    assert [read(size) for size in (2236, 2300, 2560, 2600, len(whole))] == [[10, 700]] * 5
    for size in (1100, 1536, 2235):
        with pytest.raises(errors.ImageError, match="not a whole tar"):
            read(size)
