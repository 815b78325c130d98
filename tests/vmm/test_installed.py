"""Which release is taken for what. The Firecrackers here only print a version; test_releases.py runs real ones."""

import asyncio
import os
from dataclasses import replace

import pytest

from storage.maps import Volume
from tests.vmm.releases import serving
from vmm.compatibility import Compatibility
from vmm.machine import BootFiles, LaunchConfig, MachineConfig, MachineError, MonitorUnusable
from vmm.manifest import Manifest
from vmm.monitors.firecracker import release
from vmm.monitors.firecracker.binaries import find_firecracker, installed_monitors
from vmm.monitors.firecracker.machine import Firecracker
from vmm.monitors.installed import CannotRestore


def script(version):
    return f"#!/bin/sh\necho Firecracker v{version}\n"


def install(path, version):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(script(version))
    path.chmod(0o755)
    return path


def node(version, balloon=False, boot="boot"):
    compatibility = Compatibility.of_host("firecracker", version, "kvm")
    volumes = {"memory": Volume(1), "disk": Volume(1)}
    return Manifest(
        machine_config=MachineConfig(), compatibility=compatibility, state="", **volumes, boot=boot, balloon=balloon
    )


async def offline():
    return "there is no network"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """PATH is `bin`, and no download leaves this host."""
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setattr(release, "PINNED", replace(release.PINNED, base_url="nowhere"))
    monkeypatch.setattr(release, "EARLIER", [replace(each, base_url="nowhere") for each in release.EARLIER])
    return tmp_path / "cache"


async def server(cache, given=None, refuse=False):
    return installed_monitors(await find_firecracker(cache, given, offline), cache, given, refuse)


async def test_an_upgrade_boots_the_new_pin_and_restores_with_the_old(cache, caplog):
    old = install(cache / "firecracker-v1.12.1-x86_64/firecracker", "1.12.1")
    assert (await find_firecracker(cache, None, offline)).binary == old

    async def download():
        install(release.PINNED.binary(cache), release.PINNED.version)

    new = await find_firecracker(cache, None, download)
    assert new.version == release.PINNED.version and new.gives_balloon
    monitors = installed_monitors(new, cache, None, False)
    assert (await monitors.choose(node("1.12.0"))).binary == old
    assert await monitors.choose(node(new.version)) is new
    assert "1.12.1 runs its nodes without these protections: user, files" in caplog.messages[-1]


async def test_with_no_binary_and_no_network_the_cause_is_named(cache):
    with pytest.raises(MonitorUnusable, match=r"there is no network\. Download it yourself"):
        await find_firecracker(cache, None, offline)


async def test_the_newest_of_a_folder_boots_and_each_series_restores_its_own(cache, tmp_path):
    own = tmp_path / "own"
    for version in ("1.9.0", "1.14.2", "1.14.10", "1.15.1", "1.16.1"):
        for suffix in ("", ".debug"):
            install(own / f"release-v{version}-x86_64/firecracker-v{version}-x86_64{suffix}", version)
    (own / "firecracker_spec.yaml").touch()
    install(own / "firecracker-broken", "unknown")
    install(tmp_path / "bin/firecracker", "1.13.2")
    monitors = await server(cache, own)
    assert monitors.compatibilities[0].version == "1.15.1"
    for made_by, name in {"1.14.2": "firecracker-v1.14.10-x86_64", "1.13.0": "firecracker"}.items():
        assert (await monitors.choose(node(made_by))).binary.name == name
    for missing in ("1.9.0", "1.16.2", "1.40.1"):
        with pytest.raises(CannotRestore, match=rf"this host has 1\.15, .*Put Firecracker {missing} .*TREESEARCH_FIRE"):
            await monitors.choose(node(missing))
    with pytest.raises(MonitorUnusable, match="nor a folder with a Firecracker"):
        await server(cache, tmp_path / "cache")


async def test_a_release_that_hangs_boots_nothing_but_keeps_its_nodes(cache, tmp_path):
    hanging = install(tmp_path / "bin/firecracker", "1.16.1")
    with pytest.raises(MonitorUnusable, match="never reaches a guest again after a pause"):
        await server(cache, hanging)
    install(release.PINNED.binary(cache), release.PINNED.version)
    monitors = await server(cache)
    assert monitors.compatibilities[0].version == release.PINNED.version
    assert (await monitors.choose(node("1.16.0"))).binary == hanging


async def test_a_pinned_series_is_downloaded_when_a_node_needs_it(cache, tmp_path, monkeypatch):
    programs = {f"{name}-v1.12.1-x86_64": script("1.12.1") for name in ("firecracker", "jailer")}
    with serving("1.12.1", programs, monkeypatch) as (earlier, site):
        monkeypatch.setattr(release, "EARLIER", [earlier])
        monitors = await server(cache, install(tmp_path / "firecracker", "1.17.0"))
        assert [each.series for each in monitors.compatibilities] == ["1.17", "1.12"] and not site.asked
        site.down = True
        with pytest.raises(CannotRestore, match=r"release 1\.12 .*answered 503\. Fetch it yourself.*v1\.12\.1-x86_64"):
            await monitors.choose(node("1.12.1"))
        site.down = False
        [monitor] = set(await asyncio.gather(*(monitors.choose(node("1.12.1")) for _ in range(5))))
        assert monitor.binary == earlier.binary(cache) and os.access(monitor.binary.with_name("jailer"), os.X_OK)
        assert site.asked.count("/asset") == 1


async def test_an_image_can_be_given_every_pinned_release_ahead(cache, monkeypatch):
    def site(version):
        programs = {f"{name}-v{version}-x86_64": script(version) for name in ("firecracker", "jailer")}
        return serving(version, programs, monkeypatch)

    with site("1.17.0") as (pinned, _), site("1.12.1") as (earlier, _):
        monkeypatch.setattr(release, "PINNED", pinned)
        monkeypatch.setattr(release, "EARLIER", [earlier])
        release.fetch_all(cache, print)
    monitors = await server(cache)
    assert [(await monitors.choose(node(each))).version for each in ("1.17.0", "1.12.1")] == ["1.17.0", "1.12.1"]


async def test_an_unsafe_balloon_is_logged_once_for_each_boot_or_refused(cache, tmp_path, caplog):
    for version in ("1.12.1", "1.17.0"):
        install(tmp_path / f"own/firecracker-{version}", version)
    released, safe = node("1.12.1", balloon=None), [node("1.12.1"), node("1.17.0", balloon=True)]
    allowing, refusing = [await server(cache, tmp_path / "own", refuse) for refuse in (False, True)]
    for each in safe:
        assert await allowing.choose(each) and await refusing.choose(each)
    assert "CVE" not in caplog.text
    for each in (released, released, node("1.12.1", balloon=True, boot="another")):
        assert (await allowing.choose(each)).version == "1.12.1"
    warnings = [each for each in caplog.messages if "balloon" in each]
    assert len(warnings) == 2
    assert all(word in warnings[0] for word in ("CVE-2026-122192", "1.12.1", "`treesearch build`", "doctor"))
    with pytest.raises(CannotRestore, match=r"CVE-2026-122192.*refuse_unsafe_balloon is set.*`treesearch build`"):
        await refusing.choose(released)


@pytest.mark.parametrize(
    ("version", "kernel", "memory_mib", "cause"),
    [("1.13.2", "6.17.4", 512, "corrupts .* use Firecracker 1.14"), ("1.17.0", "6.17.4", 256 << 10, "at most 261120")],
)
async def test_a_guest_that_a_release_would_mishandle_is_not_booted(tmp_path, version, kernel, memory_mib, cause):
    (elf := tmp_path / "kernel").write_text(f"\x7fELF Linux version %s\0Linux version {kernel}-cloud (a@b)")
    launch = LaunchConfig(MachineConfig(memory_mib=memory_mib), tmp_path, tmp_path, tmp_path)
    with pytest.raises(MachineError, match=cause):
        await Firecracker(install(tmp_path / "firecracker", version)).boot(launch, BootFiles(elf, elf))
