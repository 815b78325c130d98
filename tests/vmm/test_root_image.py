"""A template's disk becomes a root image that gVisor shows just as Linux would show the disk."""

import os
import random
import stat
import subprocess
from contextlib import closing

import pytest

from envd.client import EnvdClient
from storage.formats import ext4
from tests.envd.gvisor import bare_gvisor, build_root_image
from vmm.bootimage import BuildError, tools

ODD = b"\xff\n \\" + b"n" * 251
MTIME = 1_234_567_890
INODES = f"""
sif /owned uid 70000
sif /owned gid 80000
sif /owned mode 0104750
sif /owned mtime @{MTIME}
sif /owned mtime_extra {500_000_000 << 2 | 1}
ea_set /owned user.note kept-nowhere
"""


def e2fs(program, *arguments, script=None):
    subprocess.run([tools.find(program, "e2fsprogs"), *arguments], input=script, check=True, capture_output=True)


def make_disk(disk, source, *options, script=""):
    e2fs("mke2fs", "-qF", "-t", "ext4", *options, "-d", source, disk, "32M")
    e2fs("debugfs", "-w", "-f", "-", disk, script=script.encode())
    return disk


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Like an image built from scratch, it has no program, and no /proc or /dev."""
    top = tmp_path_factory.mktemp("source")
    for folder in ("etc", "many", "tmp", "a/b/empty"):
        (top / folder).mkdir(parents=True)
    for number in range(700):
        (top / "many" / f"{'!-z'[number % 3] * (number % 40)}{number}").write_text(str(number))
    (top / "large").write_bytes(random.Random(0).randbytes(1_500_001))
    with (top / "sparse").open("wb") as file:
        for offset in range(5000, 100 << 20, 7 << 20):
            os.pwrite(file.fileno(), b"between holes", offset)
        file.truncate(100 << 20)
    for name in (os.fsdecode(ODD), "owned", "tmp/kept"):
        (top / name).write_text("text")
    (top / "etc/ld.so.preload").write_text("/large\n")
    (top / "nothing").touch()
    (top / "a/linked").hardlink_to(top / "owned")
    (top / "short").symlink_to("a/b")
    (top / "long").symlink_to("x/" * 400 + "x")
    os.mkfifo(top / "a/b/pipe", 0o640)
    return top


def content(file):
    data = bytearray(file.size)
    for offset, piece in file.content():
        data[offset : offset + len(piece)] = piece
    return data


def read_tree(data):
    return ext4.read_tree(lambda offset, length: bytes(data[offset : offset + length]), len(data))


@pytest.fixture
async def sandbox(source, tmp_path):
    async with bare_gvisor(tmp_path, make_disk(tmp_path / "disk", source, script=INODES)) as sandbox:
        yield sandbox


async def test_gvisor_shows_the_files_of_the_disk(source, sandbox, tmp_path):
    with closing(EnvdClient(sandbox.connect)) as envd:
        envd.handshake()
        found = {entry[0]: entry[1:] for entry in (await envd.call("scan", paths=[b"/"]))["entries"]}
        expected = {os.fsencode(f"/{path.relative_to(source)}"): path for path in source.rglob("*")}
        added = {b"/", b"/proc", b"/sys", b"/dev", b"/lost+found", b"/etc/resolv.conf"}
        assert found.keys() == expected.keys() | added
        assert found[b"/owned"] == found[b"/a/linked"] and found[b"/owned"][:4] == [0o104750, 4, 70000, 80000]
        assert (await envd.call("stat", path="/owned"))["mtime"] == MTIME + 2**32 + 0.5
        for name, path in expected.items():
            if path.is_symlink():
                assert found[name][-1] == os.fsencode(path.readlink())
            elif name not in (b"/owned", b"/a/linked"):
                assert found[name][0] == path.stat().st_mode
        for name, offset in (("large", 500_000), ("sparse", 7 << 20), ("nothing", 0), (os.fsdecode(ODD), 0)):
            whole = (source / name).read_bytes()
            part = {"data": whole[offset : offset + (1 << 20)], "size": len(whole)}
            assert await envd.call("read", path=f"/{name}", offset=offset) == part
        await envd.call("move", source="/a", destination="/moved")  # Not with a FIFO that is still the image's.
        assert (tmp_path / "root.erofs").stat().st_blocks * 512 < 50 << 20
        assert "preload" not in sandbox.console()


def test_the_same_disk_gives_the_same_bytes(tmp_path, source):
    disk = make_disk(tmp_path / "disk", source / "a")
    first, second = (build_root_image(tmp_path / name, disk).read_bytes() for name in "12")
    assert first == second


@pytest.mark.parametrize(
    "options",
    [
        "-b 4096 -O ^has_journal",
        "-b 1024 -I 128 -O ^extent,^64bit,^flex_bg",
        "-b 1024 -g 256 -N 1024 -O meta_bg,^resize_inode,^has_journal",
        "-b 1024 -g 256 -N 1024 -O meta_bg,^resize_inode,^has_journal,sparse_super2",
    ],
    ids=["plain", "without extents", "grown", "grown, with two backups"],
)
def test_each_layout_is_read(source, tmp_path, options):
    disk = make_disk(tmp_path / "disk", source, *options.split())
    subprocess.run([tools.find("e2fsck", "e2fsprogs"), "-fyD", disk], capture_output=True)  # It indexes the folders.
    root = read_tree(disk.read_bytes())
    paths = {root: source}
    del root.children[b"lost+found"]
    for parent, name, file in root.walk():
        path = paths[file] = paths[parent] / os.fsdecode(name)
        assert file.mode == path.lstat().st_mode
        if stat.S_ISREG(file.mode):
            assert content(file) == path.read_bytes()
    assert sum(1 for _ in root.walk()) == sum(1 for _ in source.rglob("*"))


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("link /b /b/empty/again", "has two names for the folder"),
        ("sif /linked block[5] 0xfffffff0", "refers to a block past its end"),
        ("sif /linked block[0] 0", "has a damaged extent tree"),
        ("sif /linked size 0x7fffffffffffffff", "add up to over 1 TiB"),
        ("mkdir /.treesearch-envd", "a name that is kept for envd"),
        ("feature needs_recovery", "was not unmounted cleanly"),
        ("feature inline_data", "uses ext4's feature inline_data"),
    ],
)
def test_a_disk_that_cannot_be_used_is_refused_by_cause(source, tmp_path, script, cause):
    with pytest.raises(BuildError, match=cause):
        build_root_image(tmp_path, make_disk(tmp_path / "disk", source / "a", script=script))
    assert not (tmp_path / "root.erofs").exists()


def test_damage_anywhere_is_refused_or_harmless(source, tmp_path):
    data, used = bytearray(make_disk(tmp_path / "disk", source / "a").read_bytes()), []

    def read(offset, length):
        used.extend(range(offset, offset + min(length, 128)))
        return bytes(data[offset : offset + length])

    ext4.read_tree(read, len(data))
    refused, rng = 0, random.Random(0)
    for at in rng.choices(used, k=3000):
        before, data[at] = data[at], rng.choice([0, 1, 0x2F, 0x80, 0xFF])
        try:
            for _, name, file in read_tree(data).walk():
                assert name and b"/" not in name
                assert all(offset + len(piece) <= file.size for offset, piece in file.content())
        except ext4.Unreadable:
            refused += 1
        data[at] = before
    assert refused
