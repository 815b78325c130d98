import gzip
import lzma
import platform
import struct
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import zstandard

from vmm import bootimage
from vmm.bootimage import tools
from vmm.bootimage.cache import cached
from vmm.bootimage.kernel import bootable_kernel, modules_in_load_order

ELF = b"\x7fELF" + bytes(range(256))


def bzimage(payload):
    header = bytearray(1024)
    header[0x1F1], header[0x202:0x206] = 1, b"HdrS"
    struct.pack_into("<II", header, 0x248, 0, len(payload) + 4)
    return bytes(header) + payload + struct.pack("<I", len(ELF))


def test_the_cache_folder_follows_the_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", "/xdg")
    monkeypatch.setenv("TREESEARCH_CACHE_DIR", "/chosen")
    assert str(bootimage.cache_dir()) == "/chosen"
    monkeypatch.delenv("TREESEARCH_CACHE_DIR")
    assert str(bootimage.cache_dir()) == "/xdg/treesearch"
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert bootimage.cache_dir() == tmp_path / ".cache/treesearch"


def test_the_initramfs_is_whole_pages_so_that_qemu_loads_it_below_the_acpi_tables():
    assert bootimage.boot_files(bootimage.cache_dir(), print).initramfs.stat().st_size % 4096 == 0


def test_concurrent_callers_share_one_build(tmp_path):
    builds, other_is_waiting = [], threading.Event()

    def build(path):
        builds.append(path)
        assert other_is_waiting.wait(30)
        path.write_text("built")

    with ThreadPoolExecutor() as pool:
        first, second = pool.map(lambda _: cached(tmp_path, "thing", 1, build, lambda _: other_is_waiting.set()), "ab")
    assert (first, first.read_text(), len(builds)) == (second, "built", 1)


def test_interrupted_builds_leave_nothing_and_rebuilds_get_new_names(tmp_path):
    def interrupted(path):
        path.write_text("half")
        raise KeyboardInterrupt

    (tmp_path / "guest/thing.partial-of-a-killed-builder").mkdir(parents=True)
    with pytest.raises(KeyboardInterrupt):
        cached(tmp_path, "thing", 1, interrupted, print)
    assert [path.name for path in (tmp_path / "guest").iterdir()] == ["thing.lock"]
    first = cached(tmp_path, "thing", 1, lambda path: path.write_text("one"), print)
    first.unlink()
    assert cached(tmp_path, "thing", 1, lambda path: path.write_text("two"), print).name != first.name


def test_failures_name_their_fix(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(bootimage.BuildError, match="TREESEARCH_CACHE_DIR"):
        bootimage.base_disk(tmp_path / "file", print)
    with pytest.raises(bootimage.BuildError, match="apt-get install its-package"):
        tools.find("no-such-tool", "its-package")
    with pytest.raises(bootimage.BuildError, match="status 3:\nthe cause\nthe fix"):
        tools.run(["sh", "-c", "echo the cause >&2; exit 3"], "the fix")


def test_a_host_of_another_architecture_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    for build in (bootimage.boot_files, bootimage.base_disk):
        with pytest.raises(bootimage.BuildError, match="a host that is x86_64"):
            build(tmp_path, print)


@pytest.mark.parametrize("compress", [None, zstandard.compress, lzma.compress, gzip.compress])
def test_a_users_kernel_becomes_elf(tmp_path, compress):
    (tmp_path / "own").write_bytes(bzimage(compress(ELF)) if compress else ELF)
    assert bootable_kernel(tmp_path, print, tmp_path / "own").read_bytes() == ELF


@pytest.mark.parametrize(
    "content", [None, b"text", bzimage(b"unknown"), bzimage(lzma.compress(ELF)[:60])], ids=range(4)
)
def test_an_unusable_kernel_is_explained(tmp_path, content):
    if content:
        (tmp_path / "own").write_bytes(content)
    with pytest.raises(bootimage.BuildError, match=r"Cannot boot .*own"):
        bootimage.boot_files(tmp_path, print, tmp_path / "own")


def test_real_files_are_built_once():
    cache, messages = bootimage.cache_dir(), []
    files, disk = bootimage.boot_files(cache, print), bootimage.base_disk(cache, print)
    assert (bootimage.boot_files(cache, messages.append), bootimage.base_disk(cache, messages.append)) == (files, disk)
    assert not messages
    assert disk.stat().st_blocks * 512 < disk.stat().st_size / 16


def test_modules_come_after_their_dependencies():
    order = list(modules_in_load_order(bootimage.kernel_modules(bootimage.cache_dir(), print), ["kvm-amd"]))
    assert order.index("kvm") < order.index("kvm_amd")
