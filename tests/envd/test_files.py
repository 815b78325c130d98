import random

import pytest


async def test_a_chunked_write_appears_all_at_once(envd, refusal):
    path, data = "/tmp/chunks/new/naïve ☃", random.Random(0).randbytes(300_000)
    started = await envd.call("write", path=path, data=data[:200_000], last=False)
    assert await refusal("stat", path=path) == "ENOENT"
    entry = await envd.call("write", path=path, data=data[200_000:], **started)
    assert (entry["name"], entry["type"], entry["size"], entry["mode"]) == ("naïve ☃", "file", len(data), 0o644)
    assert await envd.call("read", path=path) == {"data": data, "size": len(data)}
    assert await envd.call("read", path=path, offset=5, size=3) == {"data": data[5:8], "size": len(data)}
    assert await envd.call("read", path=path, offset=10**6) == {"data": b"", "size": len(data)}
    assert await refusal("write", path=path, data=b"", **started) == "ESTALE"


async def test_overwriting_keeps_the_link_the_mode_and_the_owner(envd, sh):
    await envd.call("write", path="~/script", data=b"", mode=0o750, user="user")
    await sh("ln -s /home/user/script /tmp/link")
    link = await envd.call("write", path="/tmp/link", data=b"new")
    assert (link["type"], link["target"]) == ("symlink", "/home/user/script")
    entry = await envd.call("stat", path="script", user="user")
    assert (entry["size"], entry["mode"], entry["owner"], entry["group"]) == (3, 0o750, "user", "user")


@pytest.mark.vm_only("A disk")
async def test_a_full_disk_leaves_the_old_contents(envd, sh, refusal):
    await sh("mkdir /tmp/full; echo old > /tmp/full/f; ! fallocate -l 9G /tmp/filler")
    try:
        assert await refusal("write", path="/tmp/full/f", data=bytes(100_000)) == "ENOSPC"
    finally:
        await envd.call("remove", path="/tmp/filler")
    assert await sh("cd /tmp/full; ls -A; cat f") == "f\nold\n"


async def test_a_user_has_only_their_own_rights(refusal):
    assert await refusal("read", path="/etc/shadow", user="user") == "EACCES"
    assert await refusal("write", path="/etc/hosts", data=b"", user="user") == "EACCES"
    assert await refusal("write", path="/etc/new", data=b"", user="user") == "EACCES"
    assert await refusal("remove", path="/etc/hosts", user="user") == "EACCES"


async def test_special_files_do_not_block(envd, sh, refusal):
    await sh("mkfifo /tmp/pipe")
    for path, code in (("/tmp/pipe", "EINVAL"), ("/dev/zero", "EINVAL"), ("/tmp", "EISDIR")):
        assert await refusal("read", path=path) == await refusal("write", path=path, data=b"x") == code
    assert await refusal("list", path="/tmp/pipe") == "ENOTDIR"
    assert await envd.call("read", path="/proc/sys/kernel/hostname") == {"data": b"sandbox\n", "size": 8}


async def test_folders(envd, sh, refusal):
    async def listing(depth):
        return [entry["path"] for entry in await envd.call("list", path="/tmp/tree/", depth=depth)]

    assert (await envd.call("mkdir", path="/tmp/tree/a/b"))["type"] == "directory"
    assert await refusal("mkdir", path="/tmp/tree/a") == "EEXIST"
    await sh(r"""mkdir /tmp/outside; : > /tmp/outside/f; cd /tmp/tree; ln -s ../outside link; : > $(printf 'z\377')""")
    await envd.call("move", source="/tmp/tree/a/b", destination="/tmp/tree/c/d")
    assert await listing(1) == ["/tmp/tree/a", "/tmp/tree/c", "/tmp/tree/link", "/tmp/tree/z\ufffd"]
    assert set(await listing(5)) - set(await listing(1)) == {"/tmp/tree/c/d"}
    await envd.call("remove", path="/tmp/tree")
    assert await refusal("remove", path="/tmp/tree") == "ENOENT"
    assert await sh("ls /tmp/outside") == "f\n"
    assert await refusal("remove", path="/") == "EINVAL"
