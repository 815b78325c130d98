"""Plain commands, which shortcut.c serves, and every way in which it hands one over to Python."""

import asyncio
import time

import pytest

from envd.client import EnvdClient
from treesearch.guest.execute import execute
from treesearch.models.actions import Run

# The system call that envd waits in tells which of the two is serving.
WHO = "until grep -oE '^(7|232) ' /proc/1/syscall; do :; done"
IN_C, IN_PYTHON = "7 \n", "232 \n"


async def enter_shortcut(envd):
    """Python keeps a request that comes while it is still awake, so this may take a few tries."""
    for _ in range(10):
        envd.handshake()
        if (await execute(envd, Run(run=WHO))).stdout == IN_C:
            return
    pytest.fail("Python served every command")


@pytest.fixture
async def plain(envd):
    await enter_shortcut(envd)

    async def run(line, **options):
        return await execute(envd, Run(run=line, **options))

    return run


async def test_it_serves_plain_commands_again_after_python_has(envd, plain):
    assert (await plain(WHO, env={})).stdout == IN_PYTHON
    await asyncio.gather(*(envd.call("configure") for _ in range(260)))  # Past the ids that take one byte.
    await enter_shortcut(envd)


@pytest.mark.parametrize(
    "line",
    [
        "echo out; echo err >&2; exit 3",
        r"printf '\301\365\001\000'; echo é",
        "kill -TERM $$",
        "exec dd if=/etc/passwd bs=16 count=40 oflag=direct status=none",
        "pwd; env; umask; ulimit -n; cat; exec ls /proc/self/fd",
        "exec grep SigBlk /proc/self/status",
        "read pid _ _ _ group session _ < /proc/$$/stat; echo $((pid - group)) $((pid - session))",
        "exec >&- 2>&-; sleep 0.1; exit 5",
        "seq 2000; seq 100000 >&2",
        "head -c 16000 /dev/zero | tr '\\0' '\\301' | tee /dev/stderr",
        "(sleep 0.1 &) ; sleep 0.3; echo after an orphan",
        f"echo {'long ' * 100}",
        f"echo {'longer ' * 5000}",
        ["/bin/echo", *"abcdefghijklmnopq"],
        ["/missing"],
        ["/etc/passwd"],
        ["echo", "on the path"],
    ],
    ids=lambda line: str(line)[:30],
)
async def test_it_gives_what_python_gives(plain, line):
    ours, pythons = [await plain(line, **options) for options in ({}, {"env": {}})]
    assert ours.duration_ms > 0
    assert ours.model_dump(exclude={"duration_ms"}) == pythons.model_dump(exclude={"duration_ms"})


async def test_a_timeout_keeps_the_output(plain):
    seen = await plain("echo so far; sleep 1000", timeout=2)
    assert (seen.stdout, seen.timed_out, seen.exit_code) == ("so far\n", True, 137)


async def test_a_lingering_child_writes_on_and_nothing_leaks(plain):
    count = "ls /proc/1/fd | wc -l"
    before = (await plain(count)).stdout
    lingering = "cd /tmp; mkfifo on off; (cat on; head -c 500000 /dev/zero; echo $? > off) & echo hi"
    assert (await plain(lingering)).stdout == "hi\n"
    assert (await plain("cd /tmp; : > on; cat off")).stdout == "0\n"
    await plain(["/missing"])
    assert not (await plain(f"until [ $({count}) -le {int(before)} ]; do :; done")).timed_out


async def test_it_follows_the_defaults(envd, plain):
    try:
        await envd.call("configure", env={"SHAPE": "round"}, cwd="/tmp")
        await enter_shortcut(envd)
        assert (await plain("echo $SHAPE $PWD")).stdout == "round /tmp\n"
        await envd.call("configure", user="user")
        envd.handshake()
        assert (await plain("id -un")).stdout == "user\n"
    finally:
        await envd.call("configure", cwd="", user="root")


async def test_its_handshake_sets_the_clock(envd, plain):
    await plain("date -s 2001-01-01")
    envd.handshake()
    before = time.time()
    assert before - 2 < float((await plain("date +%s.%N")).stdout) < time.time() + 1


async def test_background_work_goes_on_meanwhile(envd, plain):
    flood = "head -c 500000 /dev/zero; touch /tmp/flooded; sleep 1000"
    started = await envd.call("start", argv=["sh", "-c", flood], timeout=3)
    envd.handshake()
    seen = await plain(f"until [ -e /tmp/flooded ] && [ ! -e /proc/{started['pid']} ]; do sleep 0.1; done")
    assert not seen.timed_out


async def test_a_command_whose_reply_was_lost_does_not_run_again(machine, envd, plain):
    call = asyncio.create_task(execute(envd, Run(run="echo ran >> /tmp/one; cat /tmp/one")))
    await asyncio.sleep(0)  # It is sent.
    envd.suspend()
    with await machine.connect() as stream:
        lost = b""
        while b"duration_ms" not in lost:
            lost += await asyncio.get_running_loop().sock_recv(stream, 4096)
    envd.handshake()
    assert (await call).stdout == "ran\n"


async def test_a_restored_copy_gets_no_old_reply(machine, envd, plain):
    envd.close()
    for word in ("old", "new"):  # Both calls have the first id.
        client = EnvdClient(machine.connect)
        client.handshake()
        assert (await execute(client, Run(run=f"echo {word}"))).stdout == f"{word}\n"
        client.close()
