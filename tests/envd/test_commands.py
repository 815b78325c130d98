import asyncio
import os
import select
import time
from contextlib import nullcontext

import pytest

from envd.client import EnvdClient
from envd.connection import Pipes
from envd.protocol import VERSION, Disconnected


async def test_a_command_reports_its_streams_and_status(envd):
    data = bytes(range(256)) * 1000
    result = await envd.call("run", argv=["sh", "-c", "cat; echo oh >&2; exit 3"], stdin=data)
    assert result.pop("duration_ms") > 0
    assert result == {"stdout": data, "stderr": b"oh\n", "exit_code": 3, "timed_out": False, "truncated": False}


@pytest.mark.parametrize(
    ("line", "stdout", "code"),
    [
        (r"printf '\301\365\001\000'", b"\xc1\xf5\x01\x00", 0),
        ("kill -TERM $$", b"", 143),
        pytest.param(  # A pipe in packet mode.
            "exec dd if=/dev/zero bs=16 count=40 oflag=direct status=none",
            bytes(640),
            0,
            marks=pytest.mark.vm_only("Linux's own interfaces"),
        ),
        ("umask; ulimit -n; cat", b"0022\n8192\n", 0),
        ("read pid _ _ _ group session _ < /proc/$$/stat; echo $((pid - group)) $((pid - session))", b"0 0\n", 0),
        ("exec >&- 2>&-; sleep 0.1; exit 5", b"", 5),
        ("(sleep 0.1 &) ; sleep 0.3; echo after an orphan", b"after an orphan\n", 0),
        (f"echo {'x' * 100_000}", b"x" * 100_000 + b"\n", 0),
    ],
    ids=["framing bytes", "signal", "packets", "limits", "own session", "closed streams", "orphan", "long line"],
)
async def test_unusual_commands(envd, line, stdout, code):
    result = await envd.call("run", argv=["sh", "-c", line])
    assert (result["stdout"], result["stderr"], result["exit_code"]) == (stdout, b"", code)


@pytest.mark.parametrize(
    ("argv", "env", "code"),
    [
        (["no-such-program"], {}, 127),
        (["true"], {"PATH": "/nowhere"}, 127),
        (["/missing"], {}, 127),
        (["/etc/passwd"], {}, 126),
        (["passwd"], {"PATH": "/etc"}, 126),
    ],
)
async def test_a_program_that_cannot_start_is_an_observation(envd, argv, env, code):
    result = await envd.call("run", argv=argv, env=env)
    assert result["exit_code"] == code
    assert argv[0].encode() in result["stderr"]


async def test_bad_requests_are_refused_and_leak_nothing(refusal, sh):
    before = await sh("ls /proc/1/fdinfo | wc -l")
    for op in ("run", "start"):
        assert await refusal(op, argv=["true"], cwd="/missing") == "ENOENT"
        assert await refusal(op, argv=["true"], cwd="/root", user="user") == "EACCES"
        for bad in ({"user": "nobody-here"}, {"user": "4294967295"}, {"env": {"A": "\0"}}, {"timeout": -1}, {"x": 1}):
            assert await refusal(op, argv=["true"], **bad) == "EINVAL"
        assert await refusal(op, argv=[]) == "EINVAL"
    assert await refusal("start", argv=["missing"], pty=[80, 24]) == "ENOENT"
    assert await refusal("levitate") == "ENOSYS"
    assert await sh("ls /proc/1/fdinfo | wc -l") == before


async def test_users(sh):
    assert await sh("echo $USER $HOME $PWD $LANG $A", env={"A": "é"}) == "root /root /root C.UTF-8 é\n"
    assert await sh("echo $USER $PWD $(id -Gn) > /dev/stdout", user="user") == "user /home/user user sudo\n"
    assert await sh("grep -E '^(Uid|CapPrm)' /proc/self/status", user=1000) == (
        "Uid:\t1000\t1000\t1000\t1000\nCapPrm:\t0000000000000000\n"
    )
    assert await sh("echo $(id -u) $(id -gn) $PWD", user="77:sudo") == "77 sudo /\n"
    assert await sh("echo $(id -u) $(id -G)", user="12345") == "12345 0\n"
    assert await sh("id -G", user="user:77") == "77\n"
    assert await sh("ulimit -n 1024; su user -c 'id -un'") == "user\n"  # It closes every number up to the limit.


@pytest.mark.vm_only("Set-id programs")
async def test_sudo(sh):
    assert await sh("sudo id -u 2>&1", user="user") == "0\n"


async def test_root_needs_no_account_files(envd, sh):
    await envd.call("move", source="/etc/passwd", destination="/etc/passwd.away")
    try:
        assert await sh("id -u", user="0:0") == "0\n"
    finally:
        await envd.call("move", source="/etc/passwd.away", destination="/etc/passwd")


async def test_configured_defaults(envd, sh):
    await envd.call("configure", env={"COLOUR": "red"}, cwd="/tmp", user="user")
    try:
        assert await sh("echo $COLOUR $PWD $USER") == "red /tmp user\n"
        assert (await envd.call("write", path="configured", data=b""))["path"] == "/tmp/configured"
    finally:
        restored = await envd.call("configure", cwd="", user="root")
    assert restored == {"env": {"COLOUR": "red"}, "cwd": None, "user": "root"}


async def test_a_timeout_kills_the_group(envd, sh):
    result = await envd.call("run", argv=["sh", "-c", "sleep 1000 & echo $!; wait"], timeout=1)
    assert (result["timed_out"], result["exit_code"]) == (True, 137)
    await sh(f"while [ -e /proc/{int(result['stdout'])} ]; do :; done", timeout=10)


async def test_a_lingering_child_neither_holds_the_reply_nor_suffers(sh):
    count = "ls /proc/1/fdinfo | wc -l"
    before = int(await sh(count))
    assert await sh("cd /tmp; mkfifo go end; (cat go; head -c 500000 /dev/zero; echo $? > end) & echo hi") == "hi\n"
    assert await sh("cd /tmp; : > go; cat end") == "0\n"
    await sh(f"until [ $({count}) -le {before} ]; do :; done")


async def test_background_work_goes_on_during_a_command(envd, sh):
    flood = "head -c 500000 /dev/zero; touch /tmp/flooded; sleep 1000"
    started = await envd.call("start", argv=["sh", "-c", flood], timeout=3)
    await sh(f"until [ -e /tmp/flooded ] && [ ! -e /proc/{started['pid']} ]; do sleep 0.1; done")


async def test_long_output_keeps_its_head_and_tail(envd):
    result = await envd.call("run", argv=["seq", "50000"], limit=12)
    assert (result["stdout"], result["truncated"]) == (b"1\n2\n3\n50000\n", True)
    assert not (await envd.call("run", argv=["seq", "6"], limit=12))["truncated"]


async def test_commands_start_clean_and_cannot_kill_envd(sh):
    assert await sh("exec ls /proc/self/fd") == "0\n1\n2\n3\n"
    assert await sh("yes | head -n 1 2>&1; for n in $(seq 64); do kill -$n 1; done; kill -STOP 1") == "y\n"
    await sh("sleep 1000 & kill -KILL -1; pkill -KILL -f '[-]ISBXutf8'; wait; :")
    signals = "import signal as s; print(s.pthread_sigmask(0, []), s.getsignal(s.SIGHUP))"
    assert await sh(f"exec python3 -Sc '{signals}'") == "set() 0\n"


async def test_no_command_reaches_the_stream_to_the_host(envd):
    """A reader would take the next request for itself."""
    line = "for f in /proc/1/fd/* /proc/1/task/1/fd/*; do [ -p $f ] && readlink $f; done; echo log > /proc/1/fd/1"
    result = await envd.call("run", argv=["sh", "-c", line])
    assert result["exit_code"] == 0 and b"host:" not in result["stdout"]


@pytest.mark.vm_only("Linux's own interfaces")
async def test_no_signal_is_blocked_or_ignored(sh):
    blocked, ignored = (await sh("exec grep -E '^Sig(Blk|Ign)' /proc/self/status")).split()[1::2]
    assert int(blocked, 16) == int(ignored, 16) & 0x7FFFFFFF == 0  # The C library keeps the next two for itself.


async def test_the_base_template(envd, sh):
    loopback = 'import socket as s; it = s.create_server(("127.0.0.1", 0)); s.create_connection(it.getsockname())'
    assert await sh(f"hostname; python3 -Sc '{loopback}'; which python git pytest ps | wc -l") == "sandbox\n4\n"
    assert await sh("stat -c '%a %m' /tmp; ls -A / | grep -c envd || :") == "1777 /\n0\n"
    assert "ext4lazyinit" not in await sh("ps -e")
    health = await envd.call("health")
    assert health["version"] == VERSION
    assert 0 < health["memory_used"] < health["memory_total"] <= 512 << 20
    assert 0 < health["disk_used"] < health["disk_total"] < 8 << 30
    assert health["cpu_seconds"] > 0


@pytest.mark.vm_only("Time")
async def test_a_handshake_sets_the_clock(envd, sh):
    await sh("date -s 2001-01-01")
    envd.handshake()
    before = time.time()
    assert before - 2 < float(await sh("date +%s.%N")) < time.time() + 1


async def test_calls_run_once_across_captures(machine, envd, sh):
    data = bytes(range(256)) * 4096
    call = asyncio.create_task(envd.call("run", argv=["sh", "-c", "echo ran >> /tmp/once; cat"], stdin=data))
    patience = 0.005
    while not (await asyncio.wait([call], timeout=patience))[0]:
        envd.suspend()
        await machine.capture()
        await machine.resume()
        envd.handshake()
        patience *= 1.5
    assert call.result()["stdout"] == data
    assert await sh("cat /tmp/once") == "ran\n"


async def test_a_command_whose_reply_was_lost_does_not_run_again(machine, envd, sh):
    await sh("true")  # It is connected.
    call = asyncio.create_task(sh("echo ran >> /tmp/one; cat /tmp/one"))
    await asyncio.sleep(0)  # It is sent.
    envd.suspend()
    stream, lost = await machine.connect(), b""
    with nullcontext() if isinstance(stream, Pipes) else stream:
        descriptor = stream.reading if isinstance(stream, Pipes) else stream.fileno()
        while b"duration_ms" not in lost:
            await asyncio.to_thread(select.select, [descriptor], [], [])
            lost += os.read(descriptor, 4096)
    envd.handshake()
    assert await call == "ran\n"


async def test_a_restored_copy_gets_no_old_reply(machine, envd):
    envd.close()
    for word in ("old", "new"):  # Both calls have the first id.
        client = EnvdClient(machine.connect)
        client.handshake()
        assert (await client.call("run", argv=["echo", "-n", word]))["stdout"] == word.encode()
        client.close()


async def test_a_new_epoch_drops_the_calls_but_keeps_the_processes(machine, envd):
    old = asyncio.create_task(envd.call("run", argv=["sh", "-c", "mkfifo /tmp/epoch; echo alive > /tmp/epoch"]))
    await asyncio.create_task(envd.call("run", argv=["sh", "-c", "until [ -p /tmp/epoch ]; do :; done"]))
    envd.close()
    with pytest.raises(Disconnected):
        await old
    fresh = EnvdClient(machine.connect)
    fresh.handshake()
    assert (await fresh.call("run", argv=["cat", "/tmp/epoch"]))["stdout"] == b"alive\n"
    fresh.close()
