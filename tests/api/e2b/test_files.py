"""Files and watching, through the unmodified SDK."""

import asyncio
import gzip
import hashlib
import io
import os
import random
import re
from datetime import UTC, datetime, timedelta
from pathlib import Path
from types import SimpleNamespace

import e2b
import httpx
import pytest
from e2b import AsyncSandbox, FileType, Sandbox

from api.e2b.dataplane import filesystem
from treesearch.errors import InvalidRequest
from treesearch.guest.client import EnvdOperations

FORMS = [{"use_octet_stream": False}, {"use_octet_stream": True}, {"gzip": True}]
ENVDS_FILES = "unshare --mount-proc ls -l /proc/1/fd"
"""In a /proc of its own, because on gVisor envd covers that folder."""


@pytest.fixture
def files(shared_sandbox):
    return shared_sandbox.files


@pytest.fixture
def sh(shared_sandbox):
    return lambda line: shared_sandbox.commands.run(line, user="root", shell=["sh", "-ec"]).stdout


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_files_come_back_byte_for_byte(files, form):
    contents = {
        "/tmp/empty": b"",
        "/tmp/binary": bytes(range(256)) + b"\r\n--\r\n" + random.randbytes(1 << 20),
        '/tmp/naïve ☃/a "b"; c\\d+%41&.txt': "\ufeffé\r\n".encode(),
    }
    written = files.write_files([{"path": path, "data": data} for path, data in contents.items()], **form)
    assert [(info.path, info.type) for info in written] == [(path, FileType.FILE) for path in contents]
    for path, data in contents.items():
        assert files.read(path, format="bytes") == data


def test_every_kind_of_source_and_format(files):
    for source in ("téxt", "téxt".encode(), io.StringIO("téxt"), io.BytesIO("téxt".encode()), [b"t\xc3", b"\xa9xt"]):
        info = files.write("~/kinds", source)
        assert (info.name, info.path) == ("kinds", "/home/user/kinds")
        assert files.read("kinds") == files.read("kinds", gzip=True) == "téxt"
    with files.read("kinds", format="stream") as stream:
        assert b"".join(stream) == "téxt".encode()
    assert "MemTotal" in files.read("/proc/meminfo")


def test_the_user_owns_what_is_made_anywhere(files, sh):
    files.write("/app/src/main.py", "x")
    assert files.make_dir("/app/data/raw") is True
    files.rename("/app/src/main.py", "/app/moved/main.py")
    assert sh("find /app -printf '%u:%g\\n' | sort -u") == "user:user\n"
    assert files.write("mine", "x", user="root").path == "/root/mine"
    assert files.get_info("/root/mine").owner == "root"


def test_entries_describe_files_folders_and_links(files, sh):
    written = files.write("/tmp/d/sub/f", "12345", metadata={"Origin": "a test"})
    sh("cd /tmp/d; ln -s sub link; ln -s nowhere broken")
    info = files.get_info("/tmp/d/sub/f")
    assert (info.name, info.type, info.size, info.owner, info.group) == ("f", FileType.FILE, 5, "user", "user")
    assert (info.mode, info.permissions) == (0o644, "-rw-r--r--")
    assert info.metadata == written.metadata == {"origin": "a test"}
    assert abs(info.modified_time - datetime.now(UTC)) < timedelta(minutes=5)
    assert [(entry.name, entry.type, entry.symlink_target_type) for entry in files.list("/tmp/d")] == [
        ("broken", FileType.SYMLINK, None),
        ("link", FileType.SYMLINK, FileType.DIR),
        ("sub", FileType.DIR, None),
    ]
    assert files.get_info("/tmp/d/link").symlink_target == "/tmp/d/sub"
    assert files.list("/tmp/d", depth=2)[-1].path == "/tmp/d/sub/f"
    assert files.rename("/tmp/d/sub/f", "/tmp/d/g").metadata == {"origin": "a test"}
    assert files.make_dir("/tmp/d") is False
    assert (files.exists("/tmp/d/g"), files.exists("/tmp/d/sub/f"), files.exists("/tmp/d/g/x")) == (True, False, False)
    files.remove("/tmp/d")
    files.remove("/tmp/d")
    assert not files.exists("/tmp/d")


def test_a_link_has_the_absolute_path_and_the_mode_of_what_it_leads_to(files, sh):
    sh("mkdir -p /tmp/l/links /tmp/l/real/deep; cd /tmp/l; : > real/é; chmod 640 real/é; chmod 750 real/deep")
    watcher = files.watch_dir("/tmp/l/links", include_entry=True)
    sh("cd /tmp/l/links; ln -s ../real/deep a; ln -s a/../é b; ln -s b c; ln -s gone d; ln -s e e; mkdir -m 700 f")
    expected = {
        "a": ("/tmp/l/real/deep", 0o750),
        "b": ("/tmp/l/real/é", 0o640),
        "c": ("/tmp/l/real/é", 0o640),
        "d": ("/tmp/l/links/gone", 0),
        "e": ("/tmp/l/links/e", 0),
        "f": (None, 0o700),
    }
    for entries in (
        files.list("/tmp/l/links"),
        [files.get_info(f"/tmp/l/links/{name}") for name in expected],
        [event.entry for event in watcher.get_new_events()],
    ):
        assert {entry.name: (entry.symlink_target, entry.mode) for entry in entries} == expected
    watcher.stop()
    assert files.rename("/tmp/l/links/d", "/tmp/l/d").symlink_target == "/tmp/l/gone"


async def test_a_link_that_an_old_guest_cannot_resolve_is_described_as_written():
    async def old_envd(operation, _deadline, /, **_):
        if operation == "resolve":
            raise InvalidRequest("there is no user 'app'")
        link = {"name": "l", "path": "/l", "type": "symlink", "target": "f", "size": 1, "mode": 0o777, "mtime": 0}
        return link | {"owner": "root", "group": "root"}

    reply = await filesystem._describe(SimpleNamespace(guest=EnvdOperations(old_envd)), "/l")
    assert reply["entry"]["symlinkTarget"] == "f"


def test_failures_raise_what_the_sdk_documents(files):
    for call in (files.read, files.list, files.get_info, files.watch_dir, lambda path: files.rename(path, "/tmp/x")):
        with pytest.raises(e2b.FileNotFoundException, match="/missing"):
            call("/missing")
    for call in (files.list, files.make_dir, files.watch_dir, lambda path: files.write(f"{path}/x", "")):
        with pytest.raises(e2b.InvalidArgumentException, match="Not a directory"):
            call("/etc/passwd")
    for call in (files.read, lambda path: files.write(path, "")):
        for path in ("/etc", "/dev/zero", "/tmp/\0"):
            with pytest.raises(e2b.InvalidArgumentException):
                call(path)
    for path in ("", "/"):
        with pytest.raises(e2b.InvalidArgumentException):
            files.remove(path)
    with pytest.raises(e2b.InvalidArgumentException, match="metadata"):
        files.write("/tmp/x", "", metadata={"a": "b" * 5000})
    for call in (files.read, files.list):
        with pytest.raises(e2b.AuthenticationException):
            call("/etc", user="stranger")


@pytest.mark.vm_only("A disk")
def test_a_full_disk_keeps_the_old_contents(sandbox):
    sandbox.files.write("/tmp/precious", "old")
    sandbox.commands.run("fallocate -l 100G /filler; cat /dev/zero > /rest; true", user="root", timeout=0)
    for form in FORMS:
        with pytest.raises(e2b.NotEnoughSpaceException):
            sandbox.files.write("/tmp/precious", bytes(3 << 20), **form)
    assert sandbox.files.read("/tmp/precious") == "old"
    assert [entry.name for entry in sandbox.files.list("/tmp")] == ["precious"]


def test_a_damaged_upload_changes_nothing(shared_sandbox, files):
    files.write("/tmp/kept/f", "old")
    url, large = shared_sandbox.upload_url("/tmp/kept/f"), bytes(3 << 19)
    part = b'--b\r\nContent-Disposition: form-data; name="file"; filename="f"\r\n\r\n' + large
    for headers, content in [
        ({"Content-Encoding": "gzip"}, gzip.compress(large)[:-4]),
        ({"Content-Encoding": "gzip"}, b"plain"),
        ({"Content-Encoding": "br"}, b"plain"),
        ({"Content-Type": "multipart/form-data; boundary=b"}, part),
        ({"Content-Type": "multipart/form-data"}, b"plain"),
    ]:
        assert httpx.post(url, headers=headers, content=content, timeout=120).status_code == 400
    assert [(entry.name, entry.size) for entry in files.list("/tmp/kept")] == [("f", 3)]


def test_only_the_parts_named_file_are_written_and_a_path_takes_one(shared_sandbox, files):
    def post(url, *parts):
        return httpx.post(url, data={"note": "not a file"}, files=list(parts), timeout=120)

    a, b, other = ("file", ("/tmp/form/a", "1")), ("file", ("/tmp/form/b", "")), ("other", ("/tmp/form/c", "3"))
    assert post(shared_sandbox.upload_url(""), other).status_code == 400
    assert [info["name"] for info in post(shared_sandbox.upload_url(""), a, other, b).json()] == ["a", "b"]
    assert "send one file" in post(shared_sandbox.upload_url("/tmp/form/b"), a, b).text
    assert [(entry.name, entry.size) for entry in files.list("/tmp/form")] == [("a", 1), ("b", 1)]


def test_a_signed_address_allows_one_thing(shared_sandbox, sandbox):
    for box in (shared_sandbox, sandbox):
        reply = httpx.post(box.upload_url("a é.html"), files={"file": ("/elsewhere", box.sandbox_id)}, timeout=120)
        assert reply.json()[0]["path"] == "/home/user/a é.html"
    for box in (shared_sandbox, sandbox):
        reply = httpx.get(box.download_url("a é.html", "user", use_signature_expiration=600), timeout=120)
        assert reply.text == box.sandbox_id
    assert reply.headers["content-disposition"].startswith("attachment")
    assert (reply.headers["content-type"], reply.headers["content-security-policy"]) == (
        "application/octet-stream",
        "sandbox",
    )
    url = sandbox.download_url("a é.html")
    for wanted, part in (("2-4", slice(2, 5)), ("10-", slice(10, None)), ("-3", slice(-3, None))):
        assert httpx.get(url, headers={"Range": f"bytes={wanted}"}, timeout=120).text == sandbox.sandbox_id[part]
    expired = sandbox.download_url("a é.html", use_signature_expiration=-5)
    forged = [url.replace("html", "txt"), f"{url}&username=root", url.split("&")[0], expired, expired + "0"]
    invalid, missing = "invalid signature", "missing signature query parameter"
    assert [(reply.status_code, reply.json()) for reply in map(httpx.get, forged)] == [
        (401, {"code": 401, "message": message})
        for message in (invalid, invalid, missing, "signature is already expired", invalid)
    ]
    assert httpx.post(url, content=b"x").status_code == 401
    assert httpx.get(url, headers={"E2b-Sandbox-Id": shared_sandbox.sandbox_id}).status_code == 401


def changes(events):
    return [(event.type.value, event.name) for event in events]


def test_a_watcher_reports_each_kind_of_change(files, sh):
    files.make_dir("/tmp/w/old")
    flat, deep = files.watch_dir("/tmp/w"), files.watch_dir("/tmp/w", recursive=True, include_entry=True)
    files.write("/tmp/w/a", "x")
    [created, *_] = events = deep.get_new_events()
    assert (changes(events), created.entry.size) == ([("create", "a"), ("chmod", "a"), ("write", "a")], 1)
    files.write("/tmp/w/a", "again")
    assert changes(deep.get_new_events()) == [("chmod", "a"), ("write", "a")]
    sh("cd /tmp/w; chmod 600 a; mv a b; rm b; mkdir -p new/er; : > new/er/c; mv old moved")
    assert {("create", "new/er"), ("create", "new/er/c")} < set(changes(deep.get_new_events()))
    sh(": > /tmp/w/moved/d")
    assert changes(deep.get_new_events()) == [("create", "moved/d")]
    assert changes(flat.get_new_events())[5:] == [
        *[("chmod", "a"), ("rename", "a"), ("create", "b"), ("remove", "b")],
        *[("create", "new"), ("rename", "old"), ("create", "moved")],
    ]
    for watcher in (flat, deep):
        watcher.stop()
    assert "inotify" not in sh(ENVDS_FILES)


async def test_async_files_and_a_watch_that_outlasts_a_checkpoint(client, shared_sandbox):
    box, events = await AsyncSandbox.connect(shared_sandbox.sandbox_id), asyncio.Queue()
    files = box.files
    assert await files.make_dir("/tmp/aw")
    watcher = await files.watch_dir("/tmp/aw", events.put_nowait, recursive=True, include_entry=True, timeout=0)
    node = client.sandbox(box.sandbox_id).checkpoint()

    async def pieces():
        yield b"a"
        yield b"b"

    await files.write("/tmp/aw/f", pieces())
    event = await events.get()
    assert (event.name, event.entry.path) == ("f", "/tmp/aw/f")
    assert "inotify" in (await box.commands.run(ENVDS_FILES, user="root")).stdout
    assert "inotify" not in node.expand([ENVDS_FILES])[0].observation.stdout
    await watcher.stop()
    await box.commands.run(f"while {ENVDS_FILES} | grep inotify; do :; done", user="root")

    await files.write_files([{"path": "/tmp/aw/g", "data": "c"}, {"path": "/tmp/aw/h", "data": b"d"}])
    assert (await files.rename("/tmp/aw/f", "/tmp/aw/e")).size == (await files.get_info("/tmp/aw/e")).size == 2
    assert [await files.read(entry.path) for entry in await files.list("/tmp/aw")] == ["ab", "c", "d"]
    assert [piece async for piece in await files.read("/tmp/aw/g", format="stream")] == [b"c"]
    ended = asyncio.Queue()
    watcher = await files.watch_dir("/tmp/aw", lambda _: None, on_exit=ended.put_nowait, timeout=2)
    assert isinstance(await ended.get(), e2b.TimeoutException)
    await files.remove("/tmp/aw")
    assert not await files.exists("/tmp/aw")
    with pytest.raises(e2b.FileNotFoundException):
        await files.watch_dir("/tmp/aw", print)


@pytest.mark.slow
def test_a_watcher_that_falls_behind_says_so(files, sh):
    files.make_dir("/dev/shm/busy")
    watcher = files.watch_dir("/dev/shm/busy")
    sh("cd /dev/shm/busy; seq 17000 | xargs mkdir")
    assert len(watcher.get_new_events()) == 16384
    with pytest.raises(e2b.SandboxException, match="lost"):
        watcher.get_new_events()
    watcher.stop()


@pytest.mark.slow
def test_100_mb_pass_in_both_forms_and_in_bounded_memory(server, use_server):
    use_server(server.start(max_images=1))  # Or a second image would be built meanwhile.
    data = os.urandom(100_000_000)

    def peak():
        return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1]) << 10

    with Sandbox.create(timeout=3600) as sandbox:
        Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")
        before = peak()
        for name, form in zip("ab", FORMS, strict=False):
            sandbox.files.write(name, io.BytesIO(data), **form)
        sandbox.commands.run("cmp a b", timeout=0)
        assert hashlib.md5(sandbox.files.read("a", "bytes", request_timeout=0)).digest() == hashlib.md5(data).digest()
        assert peak() - before < len(data) / 2
