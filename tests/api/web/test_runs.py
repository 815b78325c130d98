"""Runs, alone and in pairs, and the list of trees."""

import json
import re

import pytest
from playwright.sync_api import expect

from api.cli.runs import record_not_started
from tests.api.web.page import press
from tests.servers import cli

pytestmark = pytest.mark.slow

LONG = "a-task-whose-name-is-far-too-long-for-its-column-" * 3


def task(client, run, name, rewards, tokens=0, cause=None, **metadata):
    metadata |= {"run": run, "task": name, "failure": cause and {"cause": cause, "detail": f"why {name}"}}
    tree = client.tree(metadata=metadata)
    for node, reward in zip(tree.root.expand([{"noop": True}] * len(rewards)), rewards, strict=True):
        node.update(reward=reward)
    return tree.update(spend=tokens)


@pytest.fixture(scope="module")
def pair(client):
    trees = [task(client, "trees/é", f"{LONG}{at}", [1], 100 * at) for at in (1, 2, 3)]
    task(client, "trees/é", "hard", [0.5], 900, "nodes_budget")
    record_not_started(client, "trees/é", "broken", "build_failed", "no such image", False)
    for at, reward in ((1, 1), (2, 0), (3, 0.9996)):
        task(client, "chains", f"{LONG}{at}", [reward], 50, "paths_ended")
    task(client, "chains", "hard", [0], 50, "endpoint")
    return trees


def open_list(page, client, address):
    page.goto(f"{client.browser_url()}&{address}")


def test_a_run_lists_its_tasks_as_the_command_does_and_follows_them(page, client, pair):
    open_list(page, client, "runs")
    expect(page.locator("tr[data-id='trees/é']")).to_contain_text("3 of 5 tasks60%1,5001 nodes_budget, 1 build_failed")
    page.get_by_role("link", name="trees/é").click()
    listed = json.loads(cli("runs", "trees/é", client=client).stdout)
    expect(page.locator("tbody td:nth-child(2)")).to_have_text([it["cause"] or "solved" for it in listed])
    end, cell = page.locator("tbody .ends > :last-child").first, page.locator("tbody td").first
    assert end.inner_text().endswith("column-1")
    assert (
        end.bounding_box()["x"] + end.bounding_box()["width"] <= cell.bounding_box()["x"] + cell.bounding_box()["width"]
    )

    press(page, "1 build_failed")
    page.reload()
    expect(page.locator("tbody tr")).to_have_text([re.compile("^broken.*no such image")])
    press(page, "1 build_failed")
    late = task(client, "trees/é", "late", [0])
    expect(page.get_by_role("group", name="Outcomes")).to_contain_text("1 unfinished")
    late.delete()
    expect(page.locator(".totals")).to_contain_text("Solved60%3 of 5 tasks")
    chart = page.locator("figure").first
    chart.locator("svg").hover(position={"x": chart.bounding_box()["width"] - 12, "y": 10})
    expect(chart.locator(".tip")).to_contain_text("60% within 300 tokens")
    page.mouse.down(), page.mouse.up()
    expect(page.locator("#heading h1")).to_have_text(pair[2].name)


def test_two_runs_task_by_task(page, client, pair):
    open_list(page, client, "run=trees/é")
    page.get_by_label("Compare with").select_option("chains")
    told = json.loads(cli("compare", "trees/é", "chains", client=client).stdout)
    expect(page.locator(".totals dd")).to_have_text(
        [
            "75%3 of 4, with 1,500 tokens",
            "25%1 of 4, with 200 tokens",
            f"p = {told['p_value']}only A solves 2, only B 0",
        ]
    )
    press(page, "2 solved only by A")
    expect(page.locator("tbody tr")).to_contain_text(["2solved1200paths_ended050", "3solved1300paths_ended0.999650"])


def test_success_against_the_policys_version(page, client):
    for step, rewards in enumerate(([0, 0, 0, 1], [0, 1, 1, 1])):
        task(client, "training", "chore", rewards, 1000, step=step, mode="train")
    open_list(page, client, "run=training")
    expect(page.locator(".totals")).to_contain_text("2 of 2 trees")
    for chart in page.locator("figure").all()[1:]:
        dot = chart.locator("g.accent circle").nth(1).bounding_box()
        page.mouse.move(dot["x"], dot["y"])
        expect(chart.locator(".tip")).to_have_text("trainversion 1: 75%, 3 of 4 episodes, and 1 of 1 tree")


def test_a_limited_link_tells_the_whole_run_or_none_of_it(page, client, pair):
    page.goto(client.browser_url(read_only=True, run="trees/é"))
    expect(page.locator(".totals")).to_contain_text("3 of 5 tasks")
    press(page, "Sign out")
    page.goto(f"{pair[0].browser_url(read_only=True, limited=True)}")
    expect(page.locator("#heading h1")).to_have_text(pair[0].name)
    page.goto(f"{client.url}/#run=trees/é")
    expect(page.get_by_role("heading", name="No such run")).to_be_visible()


def test_odd_metadata_is_no_success_and_a_purged_tree_has_no_episodes(page, client):
    for at, cause in enumerate((None, False, [])):
        client.tree(metadata={"run": "odd", "task": str(at), "failure": {"cause": cause}, "goal": 10**400, "step": 0})
    task(client, "odd", "purged", [0, 0, 1], step=0).prune(keep_best=1, purge=True)
    open_list(page, client, "run=odd")
    expect(page.get_by_role("group", name="Outcomes")).to_have_text("1 solved3 unfinished")
    expect(page.locator("figure").nth(1)).to_contain_text("No episode")
    page.goto(f"{client.url}/#run=odd&against=typo")
    expect(page.get_by_text("No tree has the run “typo”")).to_be_visible()


def test_the_list_of_trees_sorts_and_filters(page, client, pair):
    open_list(page, client, "")
    page.get_by_label("Filter trees").fill("CHAINS base")
    press(page, "Best reward")
    page.reload()
    expect(page.locator("tbody td:nth-child(7)")).to_have_text(["1", "0.9996", "0", "0"])
