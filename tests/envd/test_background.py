import asyncio
import signal

import pytest

from envd.client import EnvdClient
from envd.protocol import Disconnected


async def start(envd, line, **options):
    return (await envd.call("start", argv=["sh", "-c", line], **options))["pid"]


async def follow(envd, pid, offset=None, until=None):
    """Output by stream, and the last reply."""
    streams = {}
    while True:
        reply = await envd.call("output", pid=pid, offset=offset)
        offset = reply["offset"]
        for stream, data in reply["chunks"]:
            streams[stream] = streams.get(stream, b"") + data
        if reply["exit_code"] is not None or (until and until in b"".join(streams.values())):
            return streams, reply


async def test_input_output_and_exit(envd, refusal):
    pid = await start(envd, "wc -c; echo done >&2; exit 4", stdin=True, tag="counter")
    assert [process["tag"] for process in await envd.call("processes") if process["pid"] == pid] == ["counter"]
    await envd.call("input", pid=pid, data=bytes(200_000))
    await envd.call("input", pid=pid, data=b"x", close=True)
    streams, last = await follow(envd, pid)
    assert (streams, last["exit_code"], last["signal"]) == ({"stdout": b"200001\n", "stderr": b"done\n"}, 4, None)
    assert (await follow(envd, pid, offset=0))[0] == streams
    assert (await follow(envd, pid))[0] == {}
    assert pid not in [process["pid"] for process in await envd.call("processes")]
    assert await refusal("signal", pid=pid, number=9) == await refusal("output", pid=1) == "ESRCH"


async def test_a_signal_ends_a_process_and_its_waiting_input(envd, refusal):
    pid = await start(envd, "sleep 1000", stdin=True)
    blocked = asyncio.create_task(refusal("input", pid=pid, data=bytes(100_000)))
    assert await refusal("resize", pid=pid, cols=1, rows=1) == "ENOTTY"
    await envd.call("signal", pid=pid, number=signal.SIGTERM)
    _, last = await follow(envd, pid)
    assert (last["exit_code"], last["signal"], await blocked) == (143, 15, "EPIPE")


async def test_a_terminal_resizes_and_interrupts(envd):
    pid = await start(envd, "stty size; read x; stty size; exec cat", pty=[80, 24], user="user")
    assert (await follow(envd, pid, until=b"\n"))[0] == {"pty": b"24 80\r\n"}
    await envd.call("resize", pid=pid, cols=100, rows=30)
    await envd.call("input", pid=pid, data=b"\n")
    assert (await follow(envd, pid, until=b"100\r\n"))[0] == {"pty": b"\r\n30 100\r\n"}
    await envd.call("input", pid=pid, data=b"\x03")
    assert (await follow(envd, pid))[1]["signal"] == signal.SIGINT


@pytest.mark.vm_only("Terminals")
async def test_a_terminal_is_also_dev_tty(envd):
    assert (await follow(envd, await start(envd, "stty size > /dev/tty", pty=[80, 24])))[0] == {"pty": b"24 80\r\n"}


async def test_a_shell_controls_jobs_on_a_terminal_that_is_closed_after_it(envd, sh):
    async def enter(keys, until):
        await envd.call("input", pid=pid, data=keys)
        await follow(envd, pid, until=until)

    count = "ls /proc/1/fdinfo | wc -l"
    before = int(await sh(count))
    pid = await start(envd, "PS1=ready: exec dash -i", pty=[80, 24], user="user")
    job = b"""bash -c 'trap "stty size" WINCH; trap "echo again" CONT; echo $((6*7)); while :; do read -t 0.1; done'"""
    await enter(job + b"\n", until=b"42")
    await envd.call("resize", pid=pid, cols=99, rows=33)
    await follow(envd, pid, until=b"33 99")
    await enter(b"\x1a", until=b"ready:")
    await enter(b"fg\n", until=b"again\r\n")
    await enter(b"\x03", until=b"ready:")
    await envd.call("input", pid=pid, data=b"exit $((1 + 2))\n")  # The last key must not have stayed in the line.
    assert (await follow(envd, pid))[1]["exit_code"] == 3
    await sh(f"until [ $({count}) -le {before} ]; do :; done")


@pytest.mark.slow
async def test_a_timeout_does_not_count_the_time_that_a_guest_is_paused(machine, envd, sh):
    pid = await start(envd, "read x", stdin=True, timeout=5)
    envd.suspend()
    await machine.pause()
    await asyncio.sleep(5)  # The time itself is what is tested.
    await machine.resume()
    envd.handshake()
    await envd.call("input", pid=pid, data=b"\n")
    assert (await follow(envd, pid))[1]["exit_code"] == 0


async def test_an_attached_reader_misses_nothing(envd):
    streams, _ = await follow(envd, await start(envd, "seq 400000"))
    assert streams["stdout"] == b"".join(b"%d\n" % n for n in range(1, 400001))


async def test_without_a_reader_the_oldest_output_goes(envd, sh):
    await sh("mkfifo /tmp/unread")
    pid = await start(envd, "head -c 3000000 /dev/zero; echo end; : > /tmp/unread")
    await sh("cat /tmp/unread")
    streams, last = await follow(envd, pid)
    assert last["offset"] == 3000004
    assert streams["stdout"].endswith(b"\0end\n") and len(streams["stdout"]) < 1_500_000


async def test_the_next_client_gets_just_what_the_last_one_did_not(machine, envd):
    pid = await start(envd, "echo one; read x; echo two; exec cat", stdin=True)
    assert (await follow(envd, pid, until=b"\n"))[0] == {"stdout": b"one\n"}
    lost = asyncio.create_task(envd.call("output", pid=pid))
    last = asyncio.create_task(envd.call("input", pid=pid, data=b"\n", close=True))
    asyncio.get_running_loop().call_soon(envd.close)  # After both are sent, and before either is answered.
    for call in (lost, last):
        with pytest.raises(Disconnected):
            await call
    fresh = EnvdClient(machine.connect)
    fresh.handshake()
    assert (await follow(fresh, pid))[0] == {"stdout": b"two\n"}
    fresh.close()


async def test_an_abandoned_poll_takes_no_output(envd):
    pid = await start(envd, "cat", stdin=True)
    with pytest.raises(Disconnected):
        await envd.call("output", 0.05, pid=pid)
    await envd.call("input", pid=pid, data=b"kept", close=True)
    assert (await follow(envd, pid))[0] == {"stdout": b"kept"}
