"""Commands and terminals, through the unmodified SDK."""

import asyncio
import json
import re
import struct
import time
from base64 import b64decode
from itertools import islice

import e2b
import httpx
import pytest
from connectrpc.errors import ConnectError
from e2b import AsyncSandbox, CommandExitException, PtySize, Sandbox


@pytest.fixture
def commands(shared_sandbox):
    return shared_sandbox.commands


@pytest.fixture
async def box(shared_sandbox):
    return await AsyncSandbox.connect(shared_sandbox.sandbox_id)


def post(client, sandbox, method, token=None, **request):
    headers = {"E2b-Sandbox-Id": sandbox.sandbox_id, "X-Access-Token": token or sandbox._envd_access_token}
    headers |= {"Content-Type": "application/json"} | request.pop("headers", {})
    return httpx.post(f"{client.url}/process.Process/{method}", headers=headers, timeout=120, **request)


def start(client, sandbox, message):
    headers = {"E2b-Sandbox-Id": sandbox.sandbox_id, "X-Access-Token": sandbox._envd_access_token}
    headers |= {"Content-Type": "application/connect+json", "Keepalive-Ping-Interval": "1"}
    content = struct.pack(">BI", 0, len(body := json.dumps(message).encode())) + body
    return httpx.stream("POST", f"{client.url}/process.Process/Start", headers=headers, content=content, timeout=120)


def test_run_gives_output_status_user_folder_and_variables(commands):
    seen = []
    result = commands.run("whoami; pwd; echo ☃ >&2", on_stdout=seen.append, on_stderr=seen.append)
    assert (result.stdout, result.stderr, result.exit_code, result.error) == ("user\n/home/user\n", "☃\n", 0, None)
    assert sorted("".join(seen)) == sorted(result.stdout + result.stderr)
    result = commands.run("echo $(whoami) $PWD $A $0", user="root", cwd="/etc", envs={"A": "b"}, shell=["sh", "-c"])
    assert result.stdout == "root /etc b sh\n"
    assert commands.run("cat; echo gone", retain_output=False).stdout is None


def test_the_sandboxs_variables_reach_every_command():
    with Sandbox.create(envs={"A": "1", "B": "2"}) as sandbox:
        assert sandbox.commands.run("echo $A$B", envs={"B": "3"}).stdout == "13\n"
        sandbox.commands.run("mv /bin/bash /bin/elsewhere", user="root")
        assert sandbox.commands.run("echo $0").stdout == "/bin/sh\n"


def test_failures_raise_what_the_sdk_documents(commands):
    with pytest.raises(CommandExitException) as failed:
        commands.run("echo no >&2; exit 3")
    assert (failed.value.exit_code, failed.value.stderr, failed.value.error) == (3, "no\n", "exit status 3")
    with pytest.raises(e2b.InvalidArgumentException, match="/nowhere"):
        commands.run("true", cwd="/nowhere")
    with pytest.raises(e2b.InvalidArgumentException):
        commands.run("echo \0")
    with pytest.raises(e2b.AuthenticationException, match="stranger"):
        commands.run("true", user="stranger")
    for call in (commands.connect, commands.close_stdin, lambda pid: commands.send_stdin(pid, "x")):
        with pytest.raises(e2b.NotFoundException):
            call(999999)
    with pytest.raises(e2b.NotFoundException):
        commands.stream_input(999999, ["x"])
    assert commands.kill(999999) is False


def test_a_timeout_ends_the_command_too(commands):
    with pytest.raises(e2b.TimeoutException):
        commands.run("exec sleep 1234", timeout=0.5)
    commands.run("while pgrep -fx 'sleep 1234'; do :; done")


def test_background_commands_are_listed_fed_reattached_and_killed(commands):
    handle = commands.run("cat", background=True, stdin=True, envs={"A": "b"}, cwd="/tmp")
    [listed] = [process for process in commands.list() if process.pid == handle.pid]
    assert (listed.cmd, listed.args, listed.envs, listed.cwd) == ("/bin/bash", ["-l", "-c", "cat"], {"A": "b"}, "/tmp")
    handle.disconnect()
    handle = commands.connect(handle.pid)
    handle.send_stdin("a")
    commands.send_stdin(handle.pid, b"b")
    commands.stream_input(handle.pid, ["c", b"d" * 600_000])
    handle.close_stdin()
    assert handle.wait().stdout == "abc" + "d" * 600_000

    handle = commands.run("sleep 1000", background=True)
    with pytest.raises(e2b.InvalidArgumentException, match="without input"):
        handle.send_stdin("x")
    assert handle.kill() is True
    with pytest.raises(CommandExitException) as killed:
        handle.wait()
    assert killed.value.exit_code == -1
    assert handle.pid not in [process.pid for process in commands.list()]


def test_a_terminal_has_a_size_and_job_control(shared_sandbox):
    pty = shared_sandbox.pty
    handle = pty.create(PtySize(rows=24, cols=80), envs={"A": "b"}, cwd="/tmp")

    def expect(text):
        screen = b""
        for _, _, data in handle:
            if text in (screen := screen + data):
                return
        raise AssertionError(screen)

    pty.send_stdin(handle.pid, b"echo $A $PWD $(stty size)\n")
    expect(b"b /tmp 24 80")
    handle = pty.connect(handle.pid)
    pty.resize(handle.pid, PtySize(rows=50, cols=132))
    pty.stream_input(handle.pid, [b"sh -c 'stty size; ", b"exec sleep 1000'\n"])
    expect(b"50 132")
    pty.send_stdin(handle.pid, b"\x03")
    expect(b"$ ")
    pty.send_stdin(handle.pid, b"echo status $?\n")
    expect(b"status 130")
    assert pty.kill(handle.pid) is True
    assert pty.kill(999999) is False


async def test_async_commands(box):
    assert (await box.commands.run("echo hi")).stdout == "hi\n"
    handle = await box.commands.run("cat; exit 4", background=True, stdin=True)
    assert handle.pid in [process.pid for process in await box.commands.list()]
    await handle.disconnect()
    handle = await box.commands.connect(handle.pid)
    await handle.send_stdin("a")
    async with box.commands.stream_input(handle.pid) as stream:
        await stream.send("b")
    await box.commands.close_stdin(handle.pid)
    with pytest.raises(CommandExitException):
        await handle.wait()
    assert (handle.stdout, handle.exit_code) == ("ab", 4)
    assert await (await box.commands.run("sleep 1000", background=True)).kill() is True
    results = await asyncio.gather(*(box.commands.run(f"echo {n}", shell=["sh", "-c"]) for n in range(40)))
    assert [int(result.stdout) for result in results] == list(range(40))


async def test_async_terminals(box):
    screen = bytearray()
    first = await box.pty.create(PtySize(rows=24, cols=80), on_data=lambda _: None)
    await first.disconnect()
    handle = await box.pty.connect(first.pid, on_data=screen.extend)
    await box.pty.resize(handle.pid, PtySize(rows=30, cols=100))
    await box.pty.send_stdin(handle.pid, b"stty size; ")
    async with box.pty.stream_input(handle.pid) as stream:
        await stream.send(b"exit\n")
    await handle.wait()
    assert b"30 100" in screen
    assert await box.pty.kill(handle.pid) is False


def test_a_quiet_stream_is_kept_alive_and_a_tag_selects_a_process(client, shared_sandbox):
    with start(client, shared_sandbox, {"process": {"cmd": "sleep", "args": ["1000"]}, "tag": "mine"}) as reply:
        pieces = reply.iter_raw()
        assert any(b"keepalive" in piece for piece in pieces)
        post(client, shared_sandbox, "SendSignal", json={"process": {"tag": "mine"}, "signal": "SIGNAL_SIGTERM"})
        assert b"signal: terminated" in b"".join(pieces)


def test_malformed_calls_are_refused(client, shared_sandbox):
    for content in (b"{", b"[]", b'{"process": {"pid": -1}}', b'{"process": {"pid": 1}, "input": {"stdin": "*"}}'):
        reply = post(client, shared_sandbox, "SendInput", content=content)
        assert (reply.status_code, reply.json()["code"]) == (400, "invalid_argument")
    for content in (b"", b"\0\0\0\0\x09{", b"\0\xff\xff\xff\xff"):
        headers = {"Content-Type": "application/connect+json"}
        assert b"invalid_argument" in post(client, shared_sandbox, "Start", content=content, headers=headers).content


def test_a_token_opens_only_its_own_sandbox(client, shared_sandbox, sandbox):
    assert post(client, sandbox, "List").json() == {"processes": []}
    for token in (shared_sandbox._envd_access_token, client.api_key, "x"):
        assert post(client, sandbox, "List", token).status_code == 401
    assert httpx.get(f"{client.url}/v1/trees", headers={"X-API-Key": sandbox._envd_access_token}).status_code == 401


def test_a_killed_sandbox_is_not_running(sandbox):
    handle = sandbox.commands.run("sleep 1000", background=True)
    assert sandbox.is_running()
    sandbox.kill()
    assert not sandbox.is_running()
    killed = "sandbox was killed or reached its end of life"
    for call in (handle.wait, sandbox.commands.list, lambda: sandbox.commands.run("true")):
        with pytest.raises(e2b.SandboxNotRunningException, match=killed):
            call()
    with pytest.raises(e2b.SandboxNotRunningException, match=killed):
        sandbox.files.read("/etc/hostname")


def test_a_rollback_ends_a_stream_as_unavailable(client, sandbox):
    ours = client.sandbox(sandbox.sandbox_id)
    node = ours.checkpoint()
    with start(client, sandbox, {"process": {"cmd": "sleep", "args": ["1000"]}}) as reply:
        ours.rollback(node)
        assert re.search(rb'"code": "unavailable", "message": "[^"]*rolled back', reply.read())


COUNT = "n=0; until [ -e /tmp/stop ]; do echo $((n += 1)); sleep 0.01; done"


def assert_counts(text):
    assert text.split() == [str(n) for n in range(1, len(text.split()) + 1)]


def test_checkpoints_and_forks_while_a_command_streams(client, sandbox):
    handle = sandbox.commands.run(f"{COUNT}; echo $((n += 1))", background=True, timeout=0)
    for _ in range(3):
        assert len(list(islice(handle, 3))) == 3
        node = client.sandbox(sandbox.sandbox_id).checkpoint()
    [child] = node.branch()
    with Sandbox.connect(child.id) as fork:
        for each in (sandbox, fork):
            each.commands.run("touch /tmp/stop")
        rest = list(map(int, fork.commands.connect(handle.pid).wait().stdout.split()))
    assert rest == list(range(rest[0], rest[-1] + 1))
    assert_counts(handle.wait().stdout)


async def test_every_line_arrives_once_across_twelve_pauses():
    pieces, arrived = [], asyncio.Event()

    def note(text):
        pieces.append(text)
        arrived.set()

    async with await AsyncSandbox.create(timeout=3600) as box:
        handle = await box.commands.run(COUNT, background=True, timeout=0, on_stdout=note)
        for _ in range(12):
            await arrived.wait()
            await box.pause()
            with pytest.raises(e2b.SandboxNotRunningException, match="the sandbox is paused"):
                await handle.wait()
            arrived.clear()
            await box.connect(timeout=3600)
            handle = await box.commands.connect(handle.pid, timeout=0, on_stdout=note)
        await box.commands.run("touch /tmp/stop")
        await handle.wait()
    assert len(pieces) >= 12
    assert_counts("".join(pieces))


@pytest.mark.slow
def test_a_templates_own_user_and_folder_come_first(client, tmp_path):
    (tmp_path / "Dockerfile").write_text("FROM base\nUSER root\nWORKDIR /srv\n")
    client.build(tmp_path, "as-root")
    with Sandbox.create("as-root") as sandbox:
        assert sandbox.commands.run("whoami; pwd").stdout == "root\n/srv\n"
        assert sandbox.files.write("f", "").path == "/srv/f"
    client.delete_template("as-root")


@pytest.mark.slow
def test_an_open_stream_does_not_hold_up_a_restart(server, use_server):
    use_server(server.start())
    sandbox = Sandbox.create(timeout=3600)
    handle = sandbox.commands.run("cat", background=True, stdin=True, timeout=0)
    began = time.monotonic()
    server.process.terminate()
    with pytest.raises((e2b.SandboxException, ConnectError)):
        handle.wait()
    assert time.monotonic() - began < 25  # The server would otherwise wait 30 s for it.
    server.process.wait()
    server.stop()
    use_server(server.start())
    handle = Sandbox.connect(sandbox.sandbox_id).commands.connect(handle.pid)
    handle.send_stdin("still here")
    handle.close_stdin()
    assert handle.wait().stdout == "still here"


@pytest.mark.slow
@pytest.mark.waits
def test_a_reader_that_stalls_holds_the_command_up_and_loses_nothing(client, shared_sandbox, commands):
    flood = {"cmd": "sh", "args": ["-c", "head -c 20000000 /dev/zero; touch /tmp/flooded"]}
    with start(client, shared_sandbox, {"process": flood}) as reply:
        # The wait outlasts the time for which envd keeps output for a reader that it has not heard from.
        assert "flooded" not in commands.run("sleep 25; ls /tmp", timeout=0).stdout
        pieces = re.findall(rb'"stdout": "([^"]*)"', reply.read())
    assert sum(len(b64decode(piece)) for piece in pieces) == 20_000_000
