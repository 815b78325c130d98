"""`AgentPolicy` on a small agent in real guests, with a scripted endpoint."""

import itertools
import json

import pytest

from tests.agent import agent, last_text, runs, says
from tests.scripted import scripted_model
from treesearch import AsyncClient, InvalidRequest
from treesearch.algorithms import AgentPolicy, AsyncSearch, Search, beam, best_first, mcts, rollouts, tree_rollouts
from treesearch.algorithms.call_filter import sendable

ON_GVISOR = {"runtime": "gvisor"}
"""Python starts ten times sooner there, and tests/treesearch/test_agents.py has the guest's side on both."""


def as_vllm(body, reply):
    """Each message is one token, and a reply is sampled as the token that it will be in the next prompt."""

    def token(message):
        return sum(json.dumps([message.get("content"), message.get("tool_calls")]).encode())

    [choice] = reply["choices"]
    choice |= {"token_ids": [token(choice["message"])], "logprobs": {"content": [{"logprob": -0.5}]}}
    usage = {"total_tokens": 10, "completion_tokens": 1}
    return reply | {"prompt_token_ids": [*map(token, body["messages"])], "usage": usage}


@pytest.fixture
def model():
    """Its first replies write 0, 1, 2... and it then finishes."""
    numbers = itertools.count()

    def answer(body):
        reply = runs(f"echo {next(numbers)} | tee /n") if len(body["messages"]) == 2 else says("Done.")
        return 200, as_vllm(body, reply)

    with scripted_model() as model:
        model.answer = answer
        yield model


def is_odd(node):
    return int(node.read("/n")) % 2


def searching(client, model, action=None, **options):
    tree = client.tree(**ON_GVISOR)
    policy = AgentPolicy(model.url, "m", action or agent(), "Write an odd number.", **options)
    return Search(tree, policy, is_odd, start=policy.start(tree.root), parallel=1)


def test_episodes_become_samples_and_exports(client, model, tmp_path):
    search = searching(client, model, api_key="k", temperature=0.7, exact_tokens="vllm", version=3)
    outcome = tree_rollouts(search, chains=2, forks=1, at="entropy")
    assert sorted((leaf.reward, leaf.terminal) for leaf in outcome.leaves) == [(0, "terminated")] * 2 + [
        (1, "terminated")
    ]
    assert (outcome.steps, outcome.saved_steps, search.tree.refresh().spent.cost) == (5, 1, 50)
    first = model.requests[0]
    assert (first["path"], first["key"], first["model"]) == ("/v1/chat/completions", "Bearer k", "m")
    assert (first["temperature"], first["return_token_ids"], first["top_k"]) == (0.7, True, 0)

    step = search.start.children()[0]
    assert (step.metadata["policy_version"], step.metadata["entropy"]) == (3, 0.5)
    assert "token_ids" not in json.dumps(step.action) and "logprobs" not in json.dumps(step.action)
    rows = client.samples(search.tree, shared_prefix="each")
    assert [(len(row["prompt_ids"]), row["response_mask"]) for row in rows] == [(2, [1, 0, 1])] * 3
    assert all((row["advantages"][0] > 0) == bool(row["reward"]) for row in rows)
    for advantage in ("tree_grpo", "treerl", "bpo", "gigpo"):
        [won] = [row for row in client.samples(search.tree, advantage=advantage) if row["reward"]]
        assert won["advantages"][0] > 0

    def exported(format):
        search.tree.export(format, tmp_path / format)
        return (tmp_path / format).read_text()

    [pair] = map(json.loads, exported("preferences").splitlines())
    assert (pair["prompt"], pair["tools"]) == (first["messages"], first["tools"])
    assert "echo 1" in pair["chosen"][0]["tool_calls"][0]["function"]["arguments"]
    path = json.loads(exported("atif").splitlines()[0])
    assert [(it["source"], it["message"]) for it in path["steps"]] == [
        ("system", "Use bash."),
        ("user", "Write an odd number."),
        ("agent", ""),
        ("agent", "Done."),
    ]
    [call], [result] = path["steps"][2]["tool_calls"], path["steps"][2]["observation"]["results"]
    assert call["arguments"] == {"command": f"echo {result['content']} | tee /n"}
    assert call["tool_call_id"] == result["source_call_id"] and path["final_metrics"]["total_steps"] == 4
    assert "echo 1 | tee /n" in exported("dot") and exported("html").count('"content":"Use bash."') == 1


@pytest.mark.parametrize(
    "algorithm", [lambda it: mcts(it, 4), lambda it: beam(it, 1, branching=2), lambda it: best_first(it, branching=2)]
)
def test_every_search_finds_the_goal(client, model, algorithm):
    search = searching(client, model)
    search.goal = 1
    outcome = algorithm(search)
    assert (outcome.reason, last_text(outcome.best)) == ("goal", "1")


async def test_under_the_async_client_it_starts_once_or_for_each_episode(client, model):
    async with AsyncClient(client.url, client.api_key) as connected:
        tree, policy = await connected.tree(**ON_GVISOR), AgentPolicy(model.url, "m", agent())
        outcome = await rollouts(AsyncSearch(tree, policy, lambda node: 1), 2)
        assert [(leaf.depth, leaf.terminal) for leaf in outcome.leaves] == [(3, "terminated")] * 2
        patient = AgentPolicy(model.url, "m", agent(), timeout=999)
        assert await policy.start(tree.root) == await patient.start(tree.root)


def test_it_answers_a_call_that_was_held_through_other_actions(client, model):
    search = searching(client, model)
    [hinted] = search.start.expand(["echo 5 > /hint"])
    assert "reply" in search._policy(hinted, 0) and model.requests[0]["messages"][1]["content"].startswith("Write")


def test_an_agent_that_never_calls_is_no_reward(client, model):
    tree, policy = client.tree(**ON_GVISOR), AgentPolicy(model.url, "m", "cat; no-such-agent", "On stdin.")
    with pytest.raises(InvalidRequest, match=r"exited with 127 without calling the model.*On stdin.*not found"):
        policy.start(tree.root)
    assert not tree.root.children()
    [leaf] = rollouts(Search(tree, policy, lambda node: 0), 1).leaves
    assert leaf.terminal == "errored"


def test_what_the_endpoint_refuses_ends_only_that_path(client, model):
    too_long, malformed = ((400, {"error": {"message": text}}) for text in ("context length exceeded", "bad role"))
    replies = [(200, runs("echo 1 > /n")), too_long, (200, runs("echo 1 > /n")), malformed]
    replies += [(200, runs("echo 1 > /n")), (200, runs("sleep 1000")), malformed]
    model.answer = lambda body: replies.pop(0)
    search = searching(client, model)
    search._policy = AgentPolicy(model.url, "m", agent(), timeout=3)
    outcome = rollouts(search, 3)
    ends = [node.terminal for node in search.tree.nodes() if node.terminal]
    assert ends == ["truncated", "truncated"] and "bad role" in str(*outcome.faults) and len(outcome.leaves) == 2
    replies.insert(0, (404, {"error": "no such API"}))  # A search that goes on asks again.
    with pytest.raises(InvalidRequest, match="bad role"):  # The first call would be refused on every path.
        rollouts(search, 4)


@pytest.mark.parametrize(
    ("path", "request_", "reply"),
    [
        (
            "/responses",
            {"instructions": "Be brief.", "input": "Hi."},
            {"output": [{"type": "message", "role": "assistant", "content": [{"text": "Hello."}]}]},
        ),
        (
            "/messages",
            {"system": [{"text": "Be brief."}], "messages": [{"role": "user", "content": [{"text": "Hi."}]}]},
            {"content": [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Hello."}]},
        ),
    ],
)
def test_responses_and_messages_pass_through(client, model, tmp_path, path, request_, reply):
    reply |= {"usage": {"input_tokens": 2, "output_tokens": 3}}
    model.answer = lambda body: (200, reply)
    search = searching(client, model, agent(f"print(json.dumps(post({request_!r}, path={path!r})))"))
    [end] = search.start.expand([search._policy(search.start, 0)])
    assert json.loads(end.observation.stdout) == reply and search.tree.refresh().spent.cost == 5
    assert model.requests == [request_ | {"model": "m", "path": f"/v1{path}", "key": None}]
    search.tree.export("atif", tmp_path / "atif")
    steps = json.loads((tmp_path / "atif").read_text())["steps"]
    assert [step["message"] for step in steps] == ["Be brief.", "Hi.", "Hello."]


def test_the_guest_chooses_no_address_key_or_model():
    link, inline = "http://127.0.0.1:1/a.png", {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA"}}
    links = [{"type": "image_url", "image_url": {"url": link}}, {"video_url": link}, {"file": {"file_id": link}}]
    links.append({"type": "image", "source": {"type": "url", "url": link}})
    own = [inline, {"type": "text", "text": link}, {"type": "tool_use", "input": {"url": link, "tools": [1]}}]
    own.append({"type": "document", "source": {"type": "text", "data": link}})
    function = {"type": "function", "function": {"parameters": {"properties": {"url": {"description": "as: this"}}}}}
    hosted = [
        {"type": "mcp", "server_url": link},
        {"type": "web_fetch_20250910"},
        {"type": "web_search"},
        {"urlContext": {}},
    ]
    request = dict.fromkeys(("model", "api_base", "api_key", "base_url", "chat_template", "mcp_servers", "seed"), link)
    request |= {
        "stream": True,
        "n": 10**6,
        "max_completion_tokens": 10**6,
        "tools": [function | {"googleSearch": {}}, *hosted],
    }
    request["thinking"] = {"budget_tokens": 9000}
    request["messages"] = [{"role": "user", "content": [*own, *links, {"type": "tool_result", "content": links}]}]

    body = sendable("/chat/completions", request, 100)
    [message] = body.pop("messages")
    assert body == {"n": 16, "max_completion_tokens": 100, "tools": [function], "thinking": {"budget_tokens": 99}}
    assert message["content"][:4] == own and link not in json.dumps(message["content"][4:])
    nested = {
        "input": [{"type": "tool_search_output", "tools": hosted}],
        "tools": [{"type": "namespace", "tools": hosted}],
    }
    local = {"messages": [{"content": [{"image_url": {"url": "/home/a.png"}}]}], "tools": hosted, "tool_choice": "auto"}
    body = sendable("/chat/completions", local, None)
    assert list(body) == ["messages"] and "a.png" not in str(body)
    assert "web_" not in json.dumps(sendable("/responses", nested, None))
