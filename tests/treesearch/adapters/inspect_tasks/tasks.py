"""Tasks as a user writes them. Their solvers assert, so a task that ends well has passed."""

import os
import signal
from copy import deepcopy

import anyio
import pytest
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import Score, accuracy, score, scorer
from inspect_ai.solver import generate, solver, use_tools
from inspect_ai.tool import bash
from inspect_ai.util import (
    OutputLimitExceededError,
    SandboxTimeoutError,
    SandboxUserUnsupportedError,
    override_sandbox_output_limit,
    sandbox,
    sandbox_with,
)

import treesearch

BASE = ("treesearch", "base")


def obedient(messages, *_):
    """A model that runs what it is told, and then stops."""
    if messages[-1].role == "user":
        output = ModelOutput.for_tool_call("mockllm", "bash", {"command": messages[-1].text})
    else:
        output = ModelOutput.from_content("mockllm", "done")
    output.usage = ModelUsage()  # Or Inspect would download a tokenizer, to count.
    return output


@scorer(metrics=[accuracy()])
def answered():
    async def check(state, target):
        return Score(value=int(await sandbox().read_file("answer") == f"{target.text}\n"))

    return check


def agent_task(samples, solve, sandbox):
    model = get_model("mockllm/model", custom_outputs=obedient)
    return Task(samples, solver=[use_tools(bash()), solve], scorer=answered(), sandbox=sandbox, model=model)


def checking(function, sandbox=BASE):
    @solver(name=function.__name__)
    def check():
        async def solve(state, generate):
            await function(state)
            return state

        return solve

    return Task([Sample("")], solver=check(), sandbox=sandbox)


def provider():
    from treesearch.adapters.inspect import TreesearchSandbox

    return sandbox().as_type(TreesearchSandbox)


async def output(line, **options):
    return (await sandbox().exec(["sh", "-c", line], **options)).stdout


@task
def beside_a_dockerfile():
    files, setup = {"given/it's": "file\n"}, "echo setup > made"
    command = 'echo $(cat greeting "given/it\'s" made) $PWD > answer'
    samples = [
        Sample(command, target="hello file setup /", files=files, setup=setup),
        Sample("touch answer", target=""),
    ]
    return agent_task(samples, generate(), "treesearch")


@task
def best_of_three():
    @solver
    def search():
        async def solve(state, generate):
            box, results = provider(), {}
            await output("echo 1 > answer")
            start = await box.checkpoint()

            async def attempt(branch, number):
                own = deepcopy(state)
                own.user_prompt.text = f"echo $(($(cat answer) + {number})) > answer; touch /only-{number}"
                with branch.as_default():
                    [result] = await score(await generate(own))
                    assert await sandbox_with(f"/only-{number}") is sandbox()
                results[number] = result.value, await branch.checkpoint(keep=result.value == 1)

            async with anyio.create_task_group() as group:
                for number, branch in enumerate(await box.branch(3)):
                    group.start_soon(attempt, branch, number)
            assert [results[number][0] for number in range(3)] == [0, 1, 0]
            assert await output("cat answer; ls /only-*") == "1\n"
            await box.rollback(results[1][1])
            [again] = await box.branch(node=start)
            assert await again.read_file("answer") == "1\n"
            await again.close()
            state.metadata["best"] = results[1][1].id
            return state

        return solve

    return agent_task([Sample("", target="2")], search(), BASE)


@task
def limits_and_errors():
    async def check(state):
        box = sandbox()
        assert await output("head -c 3000000 /dev/zero") == "\0" * 3_000_000
        with override_sandbox_output_limit(4):
            assert await output("echo 123456789") == "789\n"
            with pytest.raises(OutputLimitExceededError):
                await box.read_file("/etc/passwd", user="user")
        assert await output("head -c 2", input=b"ab" * (1 << 20)) == "ab"
        assert await output(r"printf '\377'") == "\ufffd"
        for command, options in ((["missing"], {}), (["true"], {"cwd": "missing"})):
            seen = await box.exec(command, **options)
            assert seen.returncode == 127 and "missing" in seen.stderr
        assert (await box.exec(["true"], cwd="/root", user="user")).returncode == 126
        with pytest.raises(ValueError, match="embedded null byte"):
            await box.exec(["echo", "\0"])

        odd = "/tmp/-a '$(b)'/c\nd"
        await box.write_file(odd, "one\r\n", user="user")
        assert await box.read_file(odd) == await box.read_file(odd, user="user") == "one\r\n"
        for path, error in (("/etc", IsADirectoryError), ("/missing", FileNotFoundError)):
            with pytest.raises(error):
                await box.read_file(path, user="user")
        with pytest.raises(SandboxUserUnsupportedError):
            await box.read_file(odd, user="missing")

        with pytest.raises(SandboxTimeoutError) as timeout:
            await output("echo so far; exec tail -f /dev/null", timeout=2)
        assert (timeout.value.reason, timeout.value.truncated_output) == ("command", "so far\n")

        await output("mkfifo held")
        async with anyio.create_task_group() as group:
            group.start_soon(output, "exec 3> held; echo >&3; exec tail -f /dev/null")
            await output("exec 3< held; read line <&3; (cat <&3; echo > ended) > /dev/null 2>&1 &")
            await output("mkfifo ended")
            group.cancel_scope.cancel()
        assert await output("cat ended", timeout=60) == "\n"  # The cancelled command has let go of the pipe.

    return checking(check)


@task
def composed():
    async def check(state):
        assert await output("echo $(id -un) $PWD $COLOUR $(cat /greeting)") == "user /tmp red hello\n"

    return checking(check, ("treesearch", "one-service.yaml"))


@task
def from_a_node():
    async def check(state):
        assert await output("cat /f") == "prepared\n"
        state.metadata["node"] = (await provider().checkpoint()).id

    return checking(check, ("treesearch", {"node": os.environ["NODE"]}))


@task
def losing_its_sandbox():
    @solver
    def lose():
        async def solve(state, generate):
            async with treesearch.AsyncClient() as client:
                await (await client.sandbox((await sandbox().connection()).command.split()[-1])).close()
            with pytest.raises(treesearch.NotFound):
                await sandbox().read_file("answer")
            return await generate(state)

        return solve

    return agent_task([Sample("true")], lose(), BASE)


def interrupted():
    async def check(state):
        await provider().checkpoint()
        await provider().branch()
        os.kill(os.getpid(), signal.SIGINT)
        await anyio.sleep_forever()

    return checking(check)


def left_behind():
    async def check(state):
        await provider().branch()

    return checking(check)
