"""`ChatPolicy` in real guests, with a scripted endpoint."""

import asyncio

import numpy as np
import pytest

from tests.scripted import block, call, completion, scripted_model
from treesearch import InvalidRequest, Unreachable
from treesearch.algorithms import ContextExceeded, Score, Search, beam, best_first, mcts, rollouts
from treesearch.algorithms.chat import ChatPolicy

TOO_LONG = 400, {"error": {"message": "request (831 tokens) exceeds the available context size (512 tokens)"}}


@pytest.fixture
def model():
    with scripted_model() as model:
        yield model


def episode(tree, policy, length=10):
    """With the scorer that the docs have long shown, which ends a path only where the model has finished."""
    outcome = rollouts(Search(tree, policy, lambda node: Score(0, node.metadata["finished"])), 1, length=length)
    assert not outcome.faults
    return outcome.leaves[0].path()[1:]


def test_a_reply_that_is_cut_off_runs_nothing_and_is_truncated(client, model):
    for reply in (completion("```bash\ntouch /ran\n```\nAnd th", "length"), completion("It is d", "LENGTH")):
        model.say(reply)
        [node] = episode(client.tree(), ChatPolicy(model.url, "m", "Do it."))
        assert (node.terminal, node.metadata["finished"], node.action) == ("truncated", False, {"noop": True})
        assert (node.size.stored, node.timings.run_ms) == (0, 0)


def test_format_errors_are_marked_and_told_and_the_episode_goes_on(tree, model):
    model.say(completion("touch /ran"), block("touch /r\0an"), block("ls /ran"), completion("I give up."))
    bare, nul, command, end = episode(tree, ChatPolicy(model.url, "m", "Do it."))
    assert "not in a bash block" in bare.metadata["format_error"] and "NUL" in nul.metadata["format_error"]
    assert model.requests[1]["messages"][-1] == {"role": "user", "content": bare.metadata["format_error"]}
    assert [node.terminal for node in (bare, nul, command, end)] == [None, None, None, "terminated"]
    assert command.observation.exit_code == 2 and "format_error" not in command.metadata and end.metadata["finished"]

    bare.prune(subtree=False), tree.root.prune(subtree=False), command.prune()
    assert nul.read("/etc/passwd")  # It has no layers of its own, and still keeps its ancestors'.


def test_output_with_a_nul_is_shown_and_kept(tree, model):
    model.say(block(r"printf 'a\0b\377'"), completion("Done."))
    _, end = episode(tree, ChatPolicy(model.url, "m", "Do it."))
    assert model.requests[1]["messages"][-1]["content"] == "Exit code 0.\na\ufffdb\ufffd"
    assert end.metadata["prompt_delta"]["messages"] == model.requests[1]["messages"][2:]


def test_in_strict_mode_only_done_finishes(tree, model):
    model.say(completion("I think that is all."), completion("DONE"))
    prose, end = episode(tree, ChatPolicy(model.url, "m", "Do it.", strict=True))
    assert "DONE" in prose.metadata["format_error"] and "DONE" in model.requests[0]["messages"][0]["content"]
    assert (prose.metadata["finished"], end.metadata["finished"], end.terminal) == (False, True, "terminated")


def test_tool_calls_run_and_each_gets_its_own_result(tree, model):
    calls = [call("a", {"command": "cd /tmp; false"}), call("b", {"command": "pwd"})]
    broken = [call("", '{"command": "ls')]
    model.say(*(completion(None, "tool_calls", tool_calls=each) for each in (calls, broken)), completion("Done."))
    policy = ChatPolicy(model.url, "m", "Do it.", tools=True)
    ran, refused, _ = episode(tree, policy)
    assert model.requests[0]["tools"][0]["function"]["name"] == "bash"
    assert model.requests[2]["messages"][2:] == [
        {"role": "assistant", "content": "", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": "Exit code 1.\n"},
        {"role": "tool", "tool_call_id": "b", "content": "Exit code 0.\n/tmp\n"},
        {"role": "assistant", "content": "", "tool_calls": [call("call_1_0", {})]},
        {"role": "tool", "tool_call_id": "call_1_0", "content": refused.metadata["format_error"]},
    ]
    assert not ran.metadata["finished"] and policy.messages(refused) == model.requests[2]["messages"]
    [trajectory] = tree.export_rows("atif")
    step = trajectory["steps"][2]
    assert [each["arguments"]["command"] for each in step["tool_calls"]] == ["cd /tmp; false", "pwd"]
    assert [(each["source_call_id"], each["content"]) for each in step["observation"]["results"]] == [
        ("a", "Exit code 1.\n"),
        ("b", "Exit code 0.\n/tmp\n"),
    ]
    assert trajectory["agent"]["tool_definitions"] == model.requests[0]["tools"]


def test_a_call_that_the_endpoint_dropped_is_no_finish_and_reasoning_is_kept(tree, model):
    model.say(completion("Let me look.", "tool_calls", tool_calls=[], reasoning="Hm."))
    said = ChatPolicy(model.url, "m", "Do it.", tools=True)(tree.root, 0)["metadata"]
    assert (said["finished"], said["reasoning"]) == (False, "Hm.") and "could not be read" in said["format_error"]


def test_the_exports_hold_the_prompt_that_was_sampled(tree, model):
    model.say(block("echo 1; echo 2 >&2; echo 3"), completion("Yes."), completion("No."), completion("Y", "length"))
    policy = ChatPolicy(model.url, "m", "Count.", system="Be brief.", renderer=lambda seen: f"<{seen.stdout}>")
    [first] = tree.root.expand([policy(tree.root, 0)])
    for child, reward in zip(first.expand([policy(first, index) for index in range(3)]), (1, 0, 0), strict=True):
        child.update(reward=reward)
    seen = model.requests[-1]["messages"]
    assert [message["content"] for message in seen] == ["Be brief.", "Count.", first.metadata["message"], "<1\n2\n3\n>"]
    [pair] = tree.export_rows("preferences")
    assert pair["prompt"] == policy.messages(first) == seen and pair["rejected"][0]["content"] == "No."
    system, user, command, end = next(tree.export_rows("atif"))["steps"]
    assert [(step["source"], step["message"]) for step in (system, user)] == [
        ("system", "Be brief."),
        ("user", "Count."),
    ]
    [result] = command["observation"]["results"]
    assert (result["content"], result["extra"]["stdout"]) == ("<1\n2\n3\n>", "1\n2\n3\n")
    assert (end["step_id"], end["message"]) == (4, "Yes.") and not end.keys() & {"tool_calls", "observation"}


@pytest.mark.parametrize("algorithm", [mcts, beam, best_first, rollouts])
def test_a_path_that_outgrows_the_context_is_truncated_and_the_search_goes_on(client, model, algorithm):
    model.answer = lambda body: TOO_LONG if len(body["messages"]) > 2 else completion("ls")
    tree, policy = client.tree(budget={"nodes": 3}), ChatPolicy(model.url, "m", "Do it.")
    search = Search(tree, lambda node, index: policy(node, index) if index < 2 else None, lambda node: 0)
    for _ in range(2):
        model.requests.clear()
        outcome = algorithm(search)
        assert [leaf.refresh().terminal for leaf in outcome.leaves] == ["truncated"] * 2 and not outcome.faults
    assert not model.requests


def test_an_instruction_that_is_too_long_is_a_fault_and_marks_nothing(tree, model):
    model.answer = lambda body: (400, {"error": {"code": "context_length_exceeded"}})
    search = Search(tree, ChatPolicy(model.url, "m", "Do it."), lambda node: 0, parallel=1)
    assert [*map(type, mcts(search).faults)] == [ContextExceeded] and tree.root.terminal is None
    assert len(rollouts(search, 12).faults) == 12


def test_the_options_reach_the_endpoint(tree, model):
    model.say(completion("```bash\nls"), completion("RUN pwd"), completion("?"))
    options = {"max_tokens": np.int64(48), "temperature": np.float32(0.5), "stop": "\n```\n", "extra_body": {"seed": 1}}
    action = ChatPolicy(model.url, "m", "Do it.", system="", **options)(tree.root, 0)
    assert (action["input"], action["metadata"]["message"]) == ("ls", "```bash\nls\n```")
    sent = {"max_tokens": 48, "temperature": 0.5, "stop": ["\n```\n"], "seed": 1}
    assert model.requests[0].items() >= (sent | {"messages": [{"role": "user", "content": "Do it."}]}).items()

    def parser(reply):
        if not reply["content"].startswith("RUN "):
            raise ValueError("begin with RUN")
        return reply["content"][4:]

    policy = ChatPolicy(model.url, "m", "Do it.", parser=parser)
    assert policy(tree.root, 0)["input"] == "pwd"
    assert policy(tree.root, 1)["metadata"]["format_error"] == "Format error: begin with RUN. Nothing was run."
    with pytest.raises(InvalidRequest, match="stream"):
        ChatPolicy(model.url, "m", "Do it.", extra_body={"stream": True})


def test_an_endpoint_that_is_busy_is_asked_again_and_other_faults_are_told(tree, model):
    model.say((429, {}), completion("Done."), completion("I", "abort"), completion("Done."))
    model.say((401, {"error": "bad key"}), (200, {"choices": []}))
    policy = ChatPolicy(model.url, "m", "Do it.")
    for _ in range(2):
        assert policy(tree.root, 0)["metadata"].items() >= {"message": "Done.", "finished": True}.items()
    with pytest.raises(InvalidRequest, match=r"401.*bad key"):
        policy(tree.root, 0)
    with pytest.raises(Unreachable, match="chat completion"):
        policy(tree.root, 0)


def test_an_endpoint_that_stays_busy_is_given_up(tree, model, monkeypatch):
    pauses, sleep = [], asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: sleep(0, seconds and pauses.append(seconds)))
    model.answer = lambda body: (503, {"error": "overloaded"})
    with pytest.raises(Unreachable, match=r"after 5 tries.*503.*overloaded"):
        ChatPolicy(model.url, "m", "Do it.")(tree.root, 0)
    assert (len(model.requests), pauses) == (5, [1, 2, 5, 15])
