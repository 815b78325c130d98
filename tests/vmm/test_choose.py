"""These hold on any host, whether its KVM works, is missing, or opens and then runs nothing."""

import shutil
from dataclasses import replace

import pytest

from vmm import choose as choosing
from vmm import release
from vmm.choose import choose
from vmm.firecracker import Firecracker
from vmm.guest import boot_files, cache_dir
from vmm.machine import MachineError
from vmm.qemu import Qemu


async def kvm_works(files, cache):
    return (await choose("qemu", files, cache, None)).monitor.signature.accelerator == "kvm"


@pytest.fixture(scope="module")
def files():
    return boot_files(cache_dir(), print)


@pytest.fixture
def devices_open(monkeypatch, tmp_path):
    for name in ("KVM", "FUSE"):
        (tmp_path / name).touch()
        monkeypatch.setattr(choosing, name, tmp_path / name)


@pytest.fixture
def trials(monkeypatch):
    """The monitors that were tried. Each trial is real."""
    tried, try_booting = [], choosing._try_booting

    def record(monitor, *arguments):
        tried.append(monitor)
        return try_booting(monitor, *arguments)

    monkeypatch.setattr(choosing, "_try_booting", record)
    return tried


async def test_a_trial_passes_only_if_envd_answers_in_time(files):
    assert await choosing._try_booting(Qemu("tcg"), files, 120) is None
    assert "within 0.2 s" in await choosing._try_booting(Qemu("tcg"), files, 0.2)


async def test_qemu_uses_kvm_only_where_it_boots(files):
    choice = await choose("qemu", files, cache_dir(), None)
    works = await kvm_works(files, cache_dir())
    assert choice.monitor.signature.accelerator == ("kvm" if works else "tcg")
    assert ("emulated" in choice.reason) == ("/dev/kvm" in choice.reason) == (not works)


async def test_without_kvm_nothing_is_tried_or_downloaded(files, tmp_path, monkeypatch, trials):
    monkeypatch.setattr(choosing, "KVM", tmp_path / "kvm")
    choice = await choose("auto", files, tmp_path, None)
    assert choice.monitor.signature.accelerator == "tcg"
    assert choice.reason.count("kvm does not exist") == 1
    with pytest.raises(MachineError, match=r"kvm does not exist\. Enable virtualisation"):
        await choose("firecracker", files, tmp_path, None)
    assert not trials and not list(tmp_path.iterdir())


async def test_a_failed_trial_is_remembered_for_that_kernel(files, tmp_path, devices_open, trials):
    broken = replace(files, kernel=tmp_path / "kernel")
    broken.kernel.write_text("no kernel")
    assert not await kvm_works(broken, tmp_path)
    assert "a trial boot ended with" in (await choose("qemu", broken, tmp_path, None)).reason
    assert len(trials) == 1
    broken.kernel.write_text("no kernel either")
    assert not await kvm_works(broken, tmp_path)
    assert len(trials) == 2


async def test_a_bad_firecracker_binary_is_named(files, tmp_path, devices_open, trials):
    with pytest.raises(MachineError, match=r"missing is not an executable file.*\. Correct TREESEARCH_FIRECRACKER"):
        await choose("firecracker", files, tmp_path, tmp_path / "missing")
    impostor = tmp_path / "old"
    impostor.write_text("#!/bin/sh\necho Firecracker v1.4.0\n")
    impostor.chmod(0o755)
    for _ in range(2):
        with pytest.raises(MachineError, match=r"1\.4\.0 is too old"):
            await choose("firecracker", files, tmp_path, impostor)
    assert not trials
    impostor.write_text("#!/bin/sh\necho Firecracker v1.12.1\n")
    for _ in range(2):
        with pytest.raises(MachineError, match="a trial boot ended"):
            await choose("firecracker", files, tmp_path, impostor)
    assert len(trials) == 2  # asked for by name, it gets another chance


@pytest.mark.parametrize(
    ("version", "balloon", "hangs"),
    [
        ("1.12.1", False, False),
        ("1.16.0", False, True),
        ("1.16.1", False, True),
        ("1.16.2", True, False),
        ("1.17.0", True, False),
    ],
)
async def test_a_release_gives_a_balloon_only_if_that_is_safe(tmp_path, version, balloon, hangs):
    (impostor := tmp_path / "firecracker").write_text(f"#!/bin/sh\necho Firecracker v{version}\n")
    impostor.chmod(0o755)
    assert Firecracker(impostor).gives_balloon == balloon
    if hangs:
        with pytest.raises(MachineError, match=r"after a pause: use 1\.16\.2"):
            await Firecracker(impostor).prepare(None)


@pytest.mark.skipif(shutil.which("firecracker") is not None, reason="nothing is downloaded when one is installed")
async def test_a_failed_download_falls_back_to_qemu(files, tmp_path, devices_open, monkeypatch):
    async def boots(*_):
        return None

    monkeypatch.setattr(choosing, "_try_booting", boots)
    monkeypatch.setattr(choosing, "PINNED", replace(release.PINNED, site="nowhere"))
    choice = await choose("auto", files, tmp_path, None)
    assert choice.reason.startswith("Using QEMU") and "on KVM" in choice.reason
    assert "could not be downloaded" in choice.reason
