"""`treesearch mcp`, driven by the official client."""

import asyncio
import json
import os
import re
import signal
import subprocess
import sys
from contextlib import asynccontextmanager, contextmanager, nullcontext

import pytest
from mcp import Client, StdioServerParameters

from tests.servers import COMMAND
from treesearch.adapters.mcp import workspace
from treesearch.adapters.mcp.connection import ServerConnection
from treesearch.adapters.mcp.text import MAX_TEXT, page


class Assistant:
    def __init__(self, session):
        self.session = session

    async def __call__(self, tool, on_progress=None, failing=False, **arguments):
        result = await self.session.call_tool(tool, arguments, progress_callback=on_progress)
        [part] = result.content
        assert result.is_error == failing, part.text
        return part.text


def address(client):
    return {"TREESEARCH_URL": client.url, "TREESEARCH_API_KEY": client.api_key}


@asynccontextmanager
async def connected(env, *options):
    async with Client(StdioServerParameters(command=COMMAND, args=["mcp", *options], env=env)) as session:
        yield Assistant(session)


@contextmanager
def by_hand(client, *options):
    """A process that has added a line to /f, and is in a command that never ends. It must print only protocol."""
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([COMMAND, "mcp", *options], env=os.environ | address(client), **pipes) as process:

        def send(**message):
            print(json.dumps({"jsonrpc": "2.0", **message}), file=process.stdin, flush=True)

        send(id=1, method="initialize", params=hello)
        assert json.loads(process.stdout.readline())["id"] == 1
        send(method="notifications/initialized")
        send(id=2, method="tools/call", params={"name": "run", "arguments": {"command": "echo kept >> /f"}})
        assert not json.loads(process.stdout.readline())["result"]["isError"]
        endless = {"name": "run", "arguments": {"command": "tail -f /dev/null"}, "_meta": {"progressToken": 1}}
        send(id=3, method="tools/call", params=endless)
        assert json.loads(process.stdout.readline())["method"] == "notifications/progress"
        yield process
        assert all(json.loads(line)["jsonrpc"] == "2.0" for line in process.stdout)


def checkpoints(text):
    return re.findall(r"checkpoint ([0-9a-f]+)", text)


def sandboxes(client, tree):
    return [box for box in client.sandboxes() if box.tree == tree.id]


@pytest.fixture(scope="module")
async def assistant(client):
    """Its client stays in one task, as anyio requires, while pytest starts and ends a fixture in two."""
    ready, done = asyncio.Future(), asyncio.Event()

    async def hold():
        async with connected(address(client), "--tree", "assisted") as assistant:
            ready.set_result(assistant)
            await done.wait()

    holding = asyncio.create_task(hold())
    await asyncio.wait([ready, holding], return_when=asyncio.FIRST_COMPLETED)
    yield (ready if ready.done() else holding).result()
    done.set()
    await holding


async def test_the_tools_and_their_arguments_are_public_and_described(assistant):
    tools = (await assistant.session.list_tools()).tools
    assert {
        tool.name: (list(tool.input_schema["properties"]), tool.input_schema.get("required")) for tool in tools
    } == {
        "run": (["command", "cwd", "timeout"], ["command"]),
        "read": (["path", "start_line", "max_lines"], ["path"]),
        "write": (["path", "content"], ["path", "content"]),
        "checkpoint": (["name"], None),
        "try_several": (["commands", "cwd", "timeout"], ["commands"]),
        "diff": (["before", "after", "paths"], None),
        "rollback": (["checkpoint"], ["checkpoint"]),
    }
    assert all(tool.description for tool in tools)
    assert all(each["description"] for tool in tools for each in tool.input_schema["properties"].values())


async def test_it_tries_several_adopts_one_and_goes_back(assistant):
    await assistant("write", path="/app/n", content="1\n")
    reports = []

    async def note(progress, total, message):
        reports.append((progress, message))

    commands = ["echo 2 > n; exit 3", "echo 3 >> n; cat n"]
    tried = await assistant("try_several", note, commands=commands, cwd="/app")
    start, first, second = checkpoints(tried)
    assert tried.endswith(f"1: checkpoint {first}\nExit code 3.\n\nCommand 2: checkpoint {second}\nExit code 0.\n1\n3")
    assert reports == sorted(reports) and reports[-1][1] == "2 of 2 have finished"
    assert await assistant("read", path="/app/n") == "1\n"
    assert (await assistant("diff", after=first, paths=["/app"])).endswith("@@\n-1\n+2")

    await assistant("rollback", checkpoint=second)
    assert "start, adopted" in await assistant("checkpoint", name="adopted")
    await assistant("run", command="rm /app/n")
    assert (await assistant("diff")).startswith("removed /app/n\n")
    _, undone = checkpoints(await assistant("rollback", checkpoint="adopted"))
    assert await assistant("read", path="/app/n") == "1\n3\n"
    assert (await assistant("diff", before=start, after=undone, paths=["/app"])).startswith("removed /app/n\n")


async def test_a_command_that_fails_is_a_result_and_its_output_is_bounded(assistant):
    assert await assistant("run", command="echo a; echo b >&2; [[ 1 = 2 ]]") == "Exit code 1.\na\nb\n"
    assert (await assistant("run", command="tail -f /dev/null", timeout=0.2)).startswith("Timed out after 0.2 s")
    long = await assistant("run", command="seq 30000 | tee /numbers")
    assert len(long) < MAX_TEXT + 200 and "\n1\n2\n" in long and "left out" in long and long.endswith("\n30000\n")
    assert await assistant("read", path="/numbers", start_line=9, max_lines=2) == "9\n10\n[Read on with start_line=11.]"


@pytest.mark.parametrize(
    ("tool", "arguments", "message"),
    [
        ("run", {"command": "true", "workdir": "/"}, "no argument 'workdir'; it takes command, cwd, timeout"),
        ("run", {"command": "true", "timeout": 0}, "greater than 0"),
        ("try_several", {"commands": []}, "at least 1 item"),
        ("read", {"path": "/missing"}, "/missing: No such file"),
        ("read", {"path": "/bin/sh"}, "not text"),
        ("write", {"path": "/etc", "content": ""}, "Is a directory"),
        ("checkpoint", {"name": "start"}, "choose another"),
        ("rollback", {"checkpoint": "../missing"}, "give a whole id, or one of: start"),
    ],
)
async def test_a_mistake_is_an_error_that_names_the_cause(assistant, tool, arguments, message):
    assert message in await assistant(tool, failing=True, **arguments)


async def test_calls_at_once_take_turns(assistant):
    add = "n=$(cat /count); echo $((n + 1)) > /count"
    calls = [assistant("run", command=add) for _ in range(3)]
    *_, count = await asyncio.gather(
        assistant("write", path="/count", content="0"),
        *calls[:2],
        assistant("checkpoint"),
        calls[2],
        assistant("read", path="/count"),
    )
    assert count == "3\n"


async def test_a_paused_sandbox_goes_on_and_a_deleted_one_is_an_error_once(assistant, client):
    await assistant("write", path="/before-pause", content="kept")
    [box] = sandboxes(client, client.get_tree("assisted"))
    box.pause()
    assert await assistant("read", path="/before-pause") == "kept"
    box.close()
    assert "the sandbox was deleted" in await assistant("run", failing=True, command="true")
    assert await assistant("read", path="/before-pause") == "kept"


@pytest.mark.vm_only("Linux's own interfaces")
async def test_a_guest_that_dies_is_an_error_and_a_rollback_repairs_it(assistant):
    await assistant("checkpoint", name="alive")
    said = await assistant("run", failing=True, command="echo c > /proc/sysrq-trigger")
    assert "not a command's result" in said and "roll the sandbox back" in said
    assert "could not be saved" in await assistant("rollback", checkpoint="alive")
    assert await assistant("run", command="true") == "Exit code 0."


async def test_a_named_tree_keeps_the_work_through_a_kill_and_an_exit(client):
    with by_hand(client, "--tree", "restarted") as process:
        process.kill()
    [orphan] = sandboxes(client, tree := client.get_tree("restarted"))
    assert orphan.expires and orphan.lifetime["on_timeout"] == "pause"
    orphan.pause()  # As the end of its lease would.
    with by_hand(client, "--tree", "restarted") as process:
        process.stdin.close()
    assert process.returncode == 0 and not sandboxes(client, tree)
    async with connected(address(client), "--tree", "restarted") as assistant:
        assert await assistant("read", path="/f") == "kept\nkept\n"


def test_without_a_name_nothing_is_left_after_a_signal(client):
    before = {tree.id for tree in client.trees()}
    with by_hand(client) as process:
        assert len({tree.id for tree in client.trees()} - before) == 1
        process.terminate()
    assert process.returncode == -signal.SIGTERM
    assert {tree.id for tree in client.trees()} == before


async def test_the_lease_is_renewed_and_only_old_temporary_trees_without_a_sandbox_are_swept(client, monkeypatch):
    abandoned, in_use = (client.tree(metadata={"mcp_temporary": True}) for _ in range(2))
    named, link = client.tree(), ServerConnection(lambda: nullcontext(client))
    monkeypatch.setattr(workspace, "_RENEW_SECONDS", 0)
    for age, expected in ((86400, {abandoned, in_use, named}), (0, {in_use, named})):
        monkeypatch.setattr(workspace, "_DAY", age)
        with in_use.root.branch()[0]:
            async with (own := workspace.Workspace(link, workspace.WorkspaceOptions())).turn(print) as place:
                first, renewing = place.box.expires, asyncio.create_task(own.keep_alive())
                async with asyncio.timeout(60):
                    while (await place.box.refresh()).expires == first:
                        pass
                renewing.cancel()
            await own.close()
        there = {tree.id for tree in client.trees()}
        assert {tree for tree in (abandoned, in_use, named) if tree.id in there} == expected


@pytest.mark.slow
async def test_it_starts_a_server_and_so_does_another_assistant_once_that_has_gone(tmp_path):
    env = {name: value for name, value in os.environ.items() if name != "TREESEARCH_URL"}
    async with connected(env, "--data-dir", str(tmp_path / "data")) as second:
        async with connected(env, "--data-dir", str(tmp_path / "data")) as first:
            await first("run", command="true")
            await second("write", path="/f", content="kept")
        assert await second("read", path="/f") == "kept"


@pytest.mark.parametrize(
    ("data", "start_line", "max_lines", "shown"),
    [
        (b"", 1, 9, "[The file is empty.]"),
        (b"a\nb\n", 3, 9, "[The file ends before line 3.]"),
        (b"a\nb\n", 1, 2, "a\nb\n"),
        (b"aaaa\nbbbb\ncccc", 2, 9, "bbbb\ncccc"),
        (b"a\nb\nc", 1, 2, "a\nb\n[Read on with start_line=3.]"),
        (b"a\n" + b"b" * MAX_TEXT, 1, 9, "a\n[Read on with start_line=2.]"),
        (
            b"b" * 2 * MAX_TEXT,
            1,
            9,
            "b" * MAX_TEXT + "\n[Line 1 is cut after 24000 bytes; `cut -b` shows the rest. Read on with start_line=2.]",
        ),
    ],
    ids=range(7),
)
@pytest.mark.parametrize("size", [3, 1 << 20])
async def test_a_page_is_the_same_however_the_file_arrives(data, start_line, max_lines, shown, size):
    async def chunks():
        for start in range(0, len(data), size):
            yield data[start : start + size]

    assert await page(chunks(), start_line, max_lines) == shown


def test_neither_extra_is_loaded_unasked_and_a_missing_one_is_named():
    code = """
import sys
from api.cli import main
assert not {"mcp", "inspect_ai"} & set(sys.modules)
sys.modules.update(mcp=None, inspect_ai=None)
try:
    import treesearch.adapters.inspect
except ImportError as error:
    print(error)
main()
"""
    ran = subprocess.run([sys.executable, "-c", code, "mcp"], capture_output=True, text=True)
    assert ran.returncode == 1 and "its `inspect` extra" in ran.stdout and "its `mcp` extra" in ran.stderr
