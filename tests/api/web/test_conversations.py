"""Paths as a model saw them, and two of them side by side."""

import json
import re
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from tests.agent import agent, runs, says
from tests.api.web.page import colour_at, expect_selected, press, visit, where
from tests.scripted import call, completion, scripted_model
from treesearch.algorithms import Score, Search, rollouts
from treesearch.algorithms.chat import ChatPolicy

pytestmark = pytest.mark.slow


def calling(command, reasoning):
    status, body = completion("", "tool_calls", tool_calls=[call("c", {"command": command})], reasoning=reasoning)
    return status, body | {"usage": {"prompt_tokens": 1200, "completion_tokens": 34}}


def scorer(node):
    right = node.grade("grep 3 /count", record=False).reward
    return Score(right, scores={"tidy": 0.5 + right / 4}, metadata={"tests": f"{right:g} passed"})


@pytest.fixture(scope="module")
def episodes(client):
    """The same policy twice: a wrong count, cut off; and a right one, finished."""
    tree = client.tree("count-the-lines")
    with scripted_model() as model:
        model.say(calling("echo 2 | tee /count", "Two, I guess."), completion("It is prob", "length"))
        model.say(calling("seq 3 | wc -l | tee /count; touch /note", "Let me count."), completion("Done."))
        policy = ChatPolicy(model.url, "m", "Count the lines.", system="Be exact.", tools=True, renderer=told)
        lost, won = rollouts(Search(tree, policy, scorer, parallel=1), 2).leaves
    return SimpleNamespace(tree=tree, lost=lost, won=won)


def told(seen):
    return f"The shell said: {seen.stdout}"


def test_a_path_reads_as_the_model_saw_it(page, episodes, tmp_path):
    visit(page, episodes.tree, episodes.won)
    press(page, "Conversation")
    episodes.tree.export("html", file := tmp_path / "tree.html")
    messages = ["systemBe exact.", "userCount the lines.", "assistantLet me count.bashcommandseq 3 | wc -l"]
    for address in (page.url, f"{file.as_uri()}#tab=Conversation&node={episodes.won.id}"):
        page.goto(address)
        expect(page.locator(".message")).to_contain_text([*messages, "tool resultThe shell said: 3", "assistantDone."])
        expect(page.locator(".message")).to_have_count(5)
        expect(page.locator(".conversation h4").first).to_have_text("node 31,200 tokens in, 34 out")
        expect(page.locator(".conversation")).to_contain_text("1 tool offered: bash")
        expect(page.locator(".ending")).to_have_text(
            re.compile(r"it was done\. Reward 1\.tidy0.75The grader's output1 passed")
        )


def test_an_agents_path_is_read_from_its_calls(page, tree):
    [node] = tree.root.expand([agent()])
    for reply in (runs("echo hello"), says("Bye.") | {"usage": {"prompt_tokens": 9, "completion_tokens": 2}}):
        [node] = node.expand([{"reply": reply}])
    visit(page, tree, node.update(terminal=True))
    press(page, "Conversation")
    expected = ["systemUse bash.", "userGo.", "assistantbashcommandecho hello", "tool resulthello", "assistantBye."]
    expect(page.locator(".message")).to_contain_text(expected)
    expect(page.locator(".conversation h4").last).to_have_text("node 39 tokens in, 2 out")
    expect(page.locator(".ending")).to_have_text("The agent exited with 0.")


def test_the_graph_is_coloured_by_the_exports_advantage(page, episodes, tmp_path):
    episodes.tree.export("advantages", file := tmp_path / "rows")
    exported = {row["id"]: row["advantage"] for row in map(json.loads, file.read_text().splitlines())}
    visit(page, episodes.tree, episodes.won.path()[1])
    page.get_by_label("Colour by").select_option("advantage")
    expect(page.get_by_label("Legend")).to_contain_text("Advantage-0.50.5")
    assert colour_at(page, *where(page)) == "1d5fe0"
    press(page, "Table")
    for node, advantage in exported.items():
        expect(page.locator(f"tr[data-id='{node}'] td:nth-child(5)")).to_have_text(f"{advantage:g}")


def test_two_nodes_side_by_side(page, episodes):
    won, lost = episodes.won, episodes.lost
    visit(page, episodes.tree, lost)
    lost_at = where(page)
    page.get_by_role("application").press("End")
    expect_selected(page, first := won.path()[1])
    press(page, "Compare…")
    page.get_by_role("group", name="Compare with").get_by_role("button", name="sibling, node 1").click()
    expect(page.get_by_role("table", name="Scores")).to_contain_text("A node 3B node 1Reward10")
    press(page, "Close")
    page.get_by_role("application").press("ArrowRight")
    press(page, "Compare…")
    page.mouse.click(*lost_at)
    page.reload()
    both = page.get_by_role("region", name="Comparison")
    expect(both).to_contain_text("Their paths part after node 0: start, at depth 0. A is 2 steps below it")
    expect(both.get_by_role("table")).to_contain_text("“tidy”0.750.5Stateterminatedtruncated")
    expect(both.locator(".side")).to_contain_text(
        [re.compile("Let me count.*done", re.S), re.compile("I guess.*cut off", re.S)]
    )
    expect(both.locator(".files li").filter(has_text="/note")).to_contain_text("only in A")
    expect(both.locator(".files li").filter(has_text="/count").locator(".patch")).to_contain_text("-3\n+2")
    expect(both).not_to_contain_text("Be exact.")
    assert first.id not in page.url
