"""Who is asked about an image, and how often: mirrors, logins, and what is known already."""

import asyncio
import json
from contextlib import ExitStack, closing

import pytest

from storage.oci import images
from storage.oci.references import Reference, parse_mirrors
from tests.servers import cli
from tests.treesearch.builds import registries
from tests.treesearch.builds.registries import LOGIN, PASSWORD, Image, digest, member, packed, tar
from treesearch.builds import pull
from treesearch.builds.image_sources import ImageSources
from treesearch.builds.session import BuildSession
from treesearch.errors import Forbidden, NotFound, Unreachable
from treesearch.models.templates import Login, Options
from treesearch.service import Service
from treesearch.settings import Settings


@pytest.fixture
def serving(tmp_path):
    """A service with no VMs, each time on the same data directory."""
    return lambda **settings: Service.open(Settings(data_dir=tmp_path / "data", **settings), with_vms=False)


async def meaning(service, image, log=lambda line: None, **options):
    """The digest of the manifest that a build would use."""
    session = BuildSession(
        service.context,
        service.templates["default"]._shared,
        "default",
        service.templates["default"].image_cache,
        Options(name="any", **options),
        log,
        ExitStack(),
    )
    with closing(await ImageSources.of(session, reference := Reference.parse(image), takes_login=True)) as sources:
        return (await pull._describe(session, sources, reference, session.options.pull)).digests[-1]


def manifests(proxy):
    return [path.rpartition("/")[2] for path in proxy.asked if "/manifests/" in path]


async def test_a_hundred_builds_and_a_restart_cost_one_request(serving, registry, proxy):
    registry.push("once", old := Image(b"old"))
    image = f"{proxy.address}/once"
    async with serving() as service:
        found = await asyncio.gather(*(meaning(service, image, vcpus=1 + number % 3) for number in range(100)))
    assert set(found) == {digest(old.manifest)} and manifests(proxy) == ["latest"] and len(proxy.asked) == 2

    registry.push("once", new := Image(b"new"))
    async with serving() as service:
        assert await meaning(service, image) == digest(old.manifest) and len(proxy.asked) == 2
        assert await meaning(service, image, pull=True) == await meaning(service, image) == digest(new.manifest)
        proxy.asked.clear()
        for each in (digest(old.manifest), digest(new.manifest)):
            assert await meaning(service, f"{image}@{each}", pull=True) == each
        assert proxy.asked == []
        await meaning(service, image, pull=True)
        assert proxy.asked == ["/v2/once/manifests/latest"], "an unmoved tag leads to what is known"
        await service.templates["default"].prune()
        await meaning(service, image)
        assert len(proxy.asked) == 3


async def test_a_damaged_record_is_asked_for_again(serving, registry, tmp_path):
    image = registry.push("recorded", made := Image(b"layer"))
    async with serving() as service:
        await meaning(service, image)
        for file in (tmp_path / "data/images").iterdir():
            file.write_bytes(b"\0\xff")
        assert await meaning(service, image) == digest(made.manifest)


async def test_a_known_private_image_goes_only_to_a_login_that_got_it(serving, registry, locked, tmp_path):
    registry.push("ours", made := Image(b"private"))
    with registries.in_front_of(locked) as proxy:
        image, login = f"{proxy.address}/ours", Login(**LOGIN, registry=proxy.address)
        async with serving() as service:
            await meaning(service, image, saved_logins=[login])
        proxy.asked.clear()
        async with serving() as service:
            assert await meaning(service, image, login=login) == digest(made.manifest) and proxy.asked == []
            wrong = login.model_copy(update={"password": "wrong"})
            for name in (image, f"{image}@{digest(made.manifest)}"):
                with pytest.raises(Forbidden, match="is private"):
                    await meaning(service, name)
                with pytest.raises(Forbidden, match="refused 'ada'"):
                    await meaning(service, name, saved_logins=[wrong])
    stored = b"".join(file.read_bytes() for file in (tmp_path / "data").rglob("*") if file.is_file())
    assert PASSWORD.encode() not in stored and packed(**LOGIN).encode() not in stored


async def test_a_stale_saved_login_does_not_stop_a_public_image(serving, registry, locked):
    registry.push("public/open", made := Image(b"public"))
    image, stale = f"{locked.address}/public/open", Login(username="ada", password="stale", registry=locked.address)
    async with serving() as service:
        with pytest.raises(Forbidden):
            await meaning(service, image, login=stale)
        assert await meaning(service, image, saved_logins=[stale]) == digest(made.manifest)


async def test_nor_does_one_that_the_token_service_calls_a_bad_request(serving, registry, proxy):
    def answer(request):
        if request.path.startswith("/token"):
            return (400, {}, b"") if request.headers["Authorization"] else (200, {}, b'{"token": "anyone"}')
        if not request.headers["Authorization"]:
            return 401, {"WWW-Authenticate": f'Bearer realm="http://{proxy.address}/token"'}, b""

    registry.push("open", made := Image(b"public"))
    proxy.answer, stale = answer, Login(username="ada", password="stale", registry=proxy.address)
    async with serving() as service:
        assert await meaning(service, f"{proxy.address}/open", saved_logins=[stale]) == digest(made.manifest)


async def test_a_layer_that_stays_in_its_registry_keeps_only_a_login_that_works_and_is_needed(
    serving, registry, locked, proxy
):
    good = Login(**LOGIN, registry=locked.address)
    options = Options(name="any", saved_logins=[good.model_copy(update={"password": "stale"}), good])

    async def recorded(name):
        registry.push(name, Image(b"blocks"))
        await meaning(service, image := f"{locked.address}/{name}", login=good)
        session = BuildSession(
            service.context,
            service.templates["default"]._shared,
            "default",
            service.templates["default"].image_cache,
            options,
            str,
            ExitStack(),
        )
        with closing(await ImageSources.of(session, reference := Reference.parse(image), takes_login=True)) as sources:
            known = session.image_cache.find(reference, sources.login_hashes)
            [layer] = await sources.first(
                lambda each: pull._remote_layers(session, images.from_registry(each.registry, known), each)
            )
        return layer["origin"]["registry"], layer["origin"]["password"]

    proxy.answer = lambda _: (404, {}, b"")
    async with serving(registry_mirrors=f"{locked.address}={proxy.address}") as service:
        assert await recorded("public/native") == (locked.address, None)
        assert await recorded("native") == (locked.address, PASSWORD)


async def test_a_server_uses_its_own_logins_only_when_told_to(serving, registry, locked, tmp_path, monkeypatch):
    registry.push("operators", made := Image(b"private"))
    (tmp_path / "renewed").write_text(json.dumps({"auths": {locked.address: {"auth": packed(**LOGIN)}}}))
    (link := tmp_path / "config.json").symlink_to("expired")
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    async with serving(docker_config=link) as service:
        link.unlink()
        link.symlink_to("renewed")
        assert await meaning(service, f"{locked.address}/operators") == digest(made.manifest)
    async with serving() as service:
        with pytest.raises(Forbidden):
            await meaning(service, f"{locked.address}/operators")


async def test_mirrors_come_first_and_get_no_login_of_the_registry(serving, registry, locked, proxy):
    registry.push("cache/mirrored", mirrored := Image(b"mirrored"))
    registry.push("unmirrored", other := Image(b"other"))
    offered, log = [], []

    def asking(request):
        offered.append(request.headers["Authorization"])
        return (401, {"WWW-Authenticate": 'Basic realm="mirror"'}, b"") if "/locked/" in request.path else None

    proxy.answer = asking
    setting = f"{locked.address}=http://{proxy.address}/locked, {locked.address}={proxy.address}/cache/"
    async with serving(registry_mirrors=setting) as service:
        for name, made in {"mirrored": mirrored, "unmirrored": other}.items():
            found = await meaning(service, f"{locked.address}/{name}", log.append, login=Login(**LOGIN))
            assert found == digest(made.manifest)
        with pytest.raises(NotFound, match=locked.address):
            await meaning(service, f"{locked.address}/nowhere", login=Login(**LOGIN))
    assert set(offered) == {None} and sum("without a mirror" in line for line in log) == 3


async def test_a_plain_mirror_is_docker_hubs(serving, registry, proxy, monkeypatch):
    registry.push("library/tiny", made := Image(b"tiny"))
    for name in ("https_proxy", "HTTPS_PROXY"):  # So that what is meant for Docker Hub ends at the proxy.
        monkeypatch.setenv(name, f"http://{proxy.address}")
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.setenv(name, "127.0.0.1")
    monkeypatch.setattr("storage.oci.registry._PAUSES", [0])
    proxy.answer = lambda _: (502, {}, b"")
    async with serving(registry_mirrors=f"http://{registry.address}/") as service:
        assert await meaning(service, "tiny") == digest(made.manifest) and proxy.asked == []
        with pytest.raises(Unreachable):
            await meaning(service, "unmirrored")
    assert set(proxy.asked) == {"registry-1.docker.io:443"}


def test_mirrors_are_read_as_people_write_them():
    text = " HTTPS://Mirror.example/v2/ ,, index.docker.io = mirror.example:5000/hub,ghcr.example=http://[::1]:80"
    assert [(each.of, each.address, each.prefix) for each in parse_mirrors(text)] == [
        ("registry-1.docker.io", "https://mirror.example", ""),
        ("registry-1.docker.io", "mirror.example:5000", "hub/"),
        ("ghcr.example", "http://[::1]:80", ""),
    ]
    for wrong in ("ftp://mirror.example", "https://ada:secret@mirror.example", "a.example b.example", "docker.io="):
        with pytest.raises(ValueError, match="must be written as URL or REGISTRY=URL"):
            Settings(registry_mirrors=wrong)


async def test_a_wait_is_shown_and_can_be_cancelled_and_a_limit_is_met_once(serving, proxy):
    proxy.answer, said = lambda _: (429, {"Retry-After": "170"}, b""), asyncio.Queue()
    async with serving() as service:
        waiting = asyncio.create_task(meaning(service, f"{proxy.address}/limited", said.put_nowait))
        assert (await said.get()).endswith("rate limit, and asks for a wait of 170 s; trying again in 170 s")
        others = [asyncio.create_task(meaning(service, f"{proxy.address}/limited")) for _ in range(5)]
        proxy.answer = lambda _: (429, {"Retry-After": "21600"}, b"")
        [queue] = service.templates["default"]._shared._locks.values()
        while len(queue.lock._waiters or ()) < 5:
            await asyncio.sleep(0.01)
        waiting.cancel()
        failures = await asyncio.gather(waiting, *others, return_exceptions=True)
    assert [type(each) for each in failures] == [asyncio.CancelledError] + [Unreachable] * 5
    assert said.empty() and len(proxy.asked) == 2


@pytest.mark.slow
def test_a_server_builds_through_a_mirror_and_then_with_no_registry(server, registry, proxy, busybox, tmp_path):
    registry.push("served", first := Image(busybox, tar(member("version", b"1"))))
    (context := tmp_path / "context").mkdir()

    def version(*flags):
        done = cli("build", context, "--name", "served", *flags, client=client)
        assert done.returncode == 0, done.stderr
        return client.tree(template="served").root.read("/version")

    with registries.in_front_of(registry) as origin:
        (context / "Dockerfile").write_text(f"FROM {origin.address}/served")
        last = f"/v2/served/blobs/{list(first.blobs)[1]}"
        proxy.answer = lambda request: (404, {}, b"") if request.path == last else None
        client = server.start(registry_mirrors=f"{origin.address}={proxy.address}")
        assert version() == b"1" and origin.asked == [last]
        server.stop()

        registry.push("served", Image(busybox, tar(member("version", b"2"))))
        client, origin.asked[:] = server.start(), []
        assert version() == b"1" and origin.asked == []
        assert version("--pull") == b"2" and len(origin.asked) == 3
