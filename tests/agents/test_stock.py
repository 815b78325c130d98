"""Stock agents, unmodified, in guests with no network. `make test-agents` runs these."""

import json
import uuid
from pathlib import Path

import pytest

from api.cli.agent_files import AgentFiles
from tests.agent import runs, says
from tests.agents import stock
from tests.models import serving
from tests.scripted import scripted_model
from tests.servers import cli
from treesearch import Task
from treesearch.algorithms import AgentPolicy
from treesearch.models.agent_calls import messages_since_reply, prompt_in

pytestmark = pytest.mark.timeout(3600)
both_runtimes = pytest.mark.parametrize("runtime", ["gvisor", "vm"])

TASK = Path(__file__).parents[2] / "examples" / "tasks" / "log-summary"
SOLUTION = "grep -c ' 5..$' access.log > failures.txt; echo /cart > busiest.txt"
SUBMIT = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
USAGE = {"input_tokens": 1, "output_tokens": 1}


def as_chat(command):
    return (runs(command) if command else says("Done.")) | {"id": "0", "object": "chat.completion", "model": "model"}


def as_response(command):
    id, arguments = uuid.uuid4().hex, json.dumps({"command": command})
    call = {"type": "function_call", "id": f"fc_{id}", "call_id": id, "name": "bash", "arguments": arguments}
    text = {"type": "message", "id": id, "role": "assistant", "content": [{"type": "output_text", "text": "Done."}]}
    return {"id": id, "status": "completed", "output": [call if command else text], "usage": USAGE}


def as_message(command):
    call = {"type": "tool_use", "id": uuid.uuid4().hex, "name": "bash", "input": {"command": command}}
    block = call if command else {"type": "text", "text": "Done."}
    return {"content": [block], "stop_reason": "tool_use" if command else "end_turn", "usage": USAGE}


AGENTS = {
    "mini-swe-agent": (stock.mini_folder, stock.MINI_COMMAND, as_chat, SUBMIT),
    "pi": (stock.pi_folder, stock.pi_command("openai-completions"), as_chat, None),
    "pi with Responses": (stock.pi_folder, stock.pi_command("openai-responses"), as_response, None),
    "pi with Messages": (stock.pi_folder, stock.pi_command("anthropic-messages"), as_message, None),
}


@both_runtimes
@pytest.mark.parametrize("name", AGENTS)
def test_forks_of_one_call_go_different_ways(client, name, runtime):
    folder, command, reply, finish = AGENTS[name]
    (files := AgentFiles(folder())).build(client)
    task = Task(TASK, runtime=runtime, agent_template=files.template)
    policy = AgentPolicy("http://127.0.0.1:1", "model", command, task.instruction, timeout=1800)
    first = policy.start(task.tree(client).root)
    assert json.dumps(prompt_in(first.observation.request)).count(task.instruction[:30]) == 1

    def step(node, command):
        [child] = node.expand([{"reply": reply(command)}], timeout=600)
        print(name, runtime, child.timings, child.size)
        return child

    forks = {word: step(first, f"echo {word} > /word") for word in ("apricot", "walnut")}
    for word, other in (("apricot", "walnut"), ("walnut", "apricot")):
        asked = step(forks[word], "cat /word")
        history = json.dumps(asked.observation.request)
        assert word in messages_since_reply(asked.observation.request)[0]["content"]
        assert f"echo {word}" in history and other not in history
    end = step(step(asked, SOLUTION), finish)
    assert (end.observation.request, end.observation.exit_code) == (None, 0), end.observation
    assert (task.grade(asked).reward, task.grade(end).reward) == (0, 1)
    print(name, runtime, "start", first.timings, first.size)


def test_one_command_searches_a_task(client):
    with scripted_model() as model:
        model.say((200, as_chat("ls")), (200, as_chat(SOLUTION)))
        options = ["--agent", stock.MINI_COMMAND, "--agent-files", stock.mini_folder(), "--runtime", "gvisor"]
        searched = cli("search", TASK, *model.flags, *options, client=client)
    assert searched.returncode == 0 and f"$ {SOLUTION}" in searched.stdout, searched.stdout + searched.stderr
    assert "access.log" in model.requests[1]["messages"][-1]["content"]


@both_runtimes
def test_a_real_model_drives_it_and_its_tokens_are_exact(client, runtime):
    """The model cannot call tools, so the agent has its configuration for plain text."""
    command, name = f"{stock.MINI_COMMAND} -c mini_textbased.yaml --model-class litellm_textbased", f"real-{runtime}"
    options = ["--agent", command, "--agent-files", stock.mini_folder(), "--runtime", runtime, "--timeout", 1800]
    options += ["--algorithm", "rollouts", "--width", 2, "--depth", 3, "--temperature", 1, "--max-tokens", 48]
    with serving(context=4096) as url:
        model = ["--base-url", url, "--model", "smollm2", "--exact-tokens", "llama.cpp"]
        searched = cli("search", TASK, *model, *options, "--name", name, client=client)
    assert "the depth budget is spent" in searched.stdout or "every path has ended" in searched.stdout, searched
    [start] = (tree := client.get_tree(name)).root.children()
    one, other = start.children()
    assert one.action["reply"]["choices"] != other.action["reply"]["choices"]
    exact = [node for node in tree.nodes() if "tokens" in node.metadata]
    for node in exact:
        tokens, usage = node.metadata["tokens"], node.action["reply"]["usage"]
        assert tokens["kept"] + len(tokens["prompt_ids"]) == usage["prompt_tokens"]
        assert len(tokens["completion_ids"]) == len(tokens["logprobs"]) == usage["completion_tokens"]
    assert {node for row in client.samples(tree) for node in row["nodes"]} == {node.id for node in exact} != set()
