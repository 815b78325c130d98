"""What the page says of a tree is so, while it changes and after it has."""

import re
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from playwright.sync_api import expect

from tests.api.web.page import (
    colour_at,
    expect_live,
    expect_only_row,
    expect_selected,
    labelled,
    press,
    settle,
    visit,
    where,
)
from treesearch.display import duration

pytestmark = pytest.mark.slow


def test_a_prune_takes_only_what_was_shown(page, tree):
    [leaf] = tree.root.expand([labelled("leaf")])
    visit(page, tree, leaf)
    press(page, "Prune…")
    dialog = page.get_by_role("dialog")
    expect(dialog).to_contain_text("Prune 1 node?")
    x, y = where(page)
    assert colour_at(page, x, y - 9.5) == "cf2f3f"
    *_, best = leaf.expand([labelled(f"late {at}") for at in range(3)])
    best.update(reward=1)
    press(page, "Prune")
    expect(dialog).to_contain_text(re.compile(r"Prune 4 nodes\?.*nothing was pruned.*takes the best node.*late"))
    assert {node.state for node in tree.nodes()} == {"ready"}
    press(page, "Prune")
    expect(page.locator("#notice")).to_contain_text("Pruned 4 nodes")


def test_the_figures_and_the_root_are_the_servers(page, client, tree):
    big, spare = tree.root.expand(["head -c 20M /dev/urandom > /big", labelled("spare")])
    [kept] = big.expand(["echo kept > /kept"])
    visit(page, tree, kept)
    tree.prune(reroot=kept, purge=True)
    stored = f"{tree.spent.bytes / (1 << 20):.3g} MiB stored"
    assert tree.spent.bytes > 20 << 20 > kept.size.stored
    expect(page.locator(".summary")).to_have_text(f"3 nodes · depth 2 · {stored}")
    for key in ("ArrowLeft", "Home"):
        page.get_by_role("application").press(key)
    expect(page.locator(".badges")).to_have_text(re.compile(f"^node 3 · depth 2{kept.id}root$"))
    press(page, "Files")
    page.get_by_label("Compare files with").fill("root")
    press(page, "Show")
    expect(page.locator(".tab")).to_contain_text("No file differs")
    page.goto(f"{client.url}/#find={tree.name}")
    expect(page.locator("tbody td.numeric").first).to_have_text("3")
    assert spare.id not in {node.id for node in tree.nodes()}


def test_steps_that_never_ran_and_progress_bars(page, tree):
    bar = r"printf 'a 10%%\rb\n\033[1A\033[2Kwhole 100%%\n'"
    [node] = tree.root.expand([{"sequence": [bar, {"sequence": ["true", "exit 4", "inner"]}, "rm -r /never"]}])
    visit(page, tree, node)
    expect(page.locator(".not-run")).to_have_text(["$ innernot run", "$ rm -r /nevernot run"])
    expect(page.locator(".step > pre").nth(1)).to_have_text("whole 100%")
    expect(page.locator(".step")).to_contain_text(
        re.compile(r"as it was writtena 10%␍b.*exit 0.*exit 4.*2 of 3 actions ran", re.S)
    )
    expect(page.locator(".head h2")).to_contain_text("(1 not run)")
    [long] = tree.root.expand([{"sequence": ["seq 10000; exit 1", "rm -r /never"]}])
    visit(page, tree, long)
    expect(page.locator(".head h2")).to_have_text("seq 10000; exit 1 (1 not run)")


def test_different_numbers_look_different(page, tree):
    rewards = [1, 0.9996, 0.12341, 0.12344, 0.5555555, 123456789, 123456790]
    for node, reward in zip(tree.root.expand([{"noop": True}] * len(rewards)), rewards, strict=True):
        node.update(reward=reward)
    visit(page, tree)
    press(page, "Table")
    press(page, "Reward")
    shown = ["123456790", "123456789", "1", "0.9996", "0.556", "0.12344", "0.12341", "–"]  # noqa: RUF001
    expect(page.locator("tbody td:nth-child(4)")).to_have_text(shown)


def test_search_is_of_what_is_on_screen_and_enter_waits_for_it(page, tree, tmp_path):
    escaped, add, school, wrote = tree.root.expand(
        [r"""printf %s '{"said": "na\u00efve"}'""", labelled("add one"), "echo ÉCOLE", {"write": {"/n": ""}}]
    )
    visit(page, tree)
    search = page.get_by_role("searchbox")
    search.press_sequentially("école")
    search.press("Enter")
    expect_selected(page, school)
    press(page, "Table")
    tree.export("html", file := tmp_path / "tree.html")
    for address in (page.url, f"{file.as_uri()}#view=Table"):
        page.goto(address)
        for text, node in (("add", add), ("write /n", wrote), (school.id[:8], school), ("école", school)):
            search.fill(text)
            expect_only_row(page, node)
        search.fill("naïve")
        expect_only_row(page, escaped)
        search.fill(wrote.id[:4])
        expect(page.get_by_text("Nothing matches.")).to_be_visible()


def test_the_address_keeps_the_view_and_the_table_turns_to_the_node(page, tree):
    nodes = [node for _, node in sorted(tree.batch((tree.root, labelled(f"step {at}")) for at in range(250)))]
    last = max(nodes, key=lambda node: node.created)
    visit(page, tree, last)
    press(page, "Table")
    page.get_by_label("Filter").select_option("Leaves")
    page.get_by_role("searchbox").fill("step")
    press(page, "Details")
    expect(page.locator(".tally")).to_have_text("250 of 251")
    page.reload()
    expect(page.locator(".tally")).to_have_text("250 of 251")
    expect(page.locator(f"tr[aria-current][data-id='{last.id}']")).to_be_in_viewport()
    expect(page.get_by_label("Filter")).to_have_value("Leaves")
    expect(page.locator(".tab")).to_contain_text("Timings")


def test_a_click_is_not_lost_to_news(page, tree):
    first, second = (tree.root.expand([labelled(name)])[0] for name in ("first", "second"))
    first.update(reward=1)
    visit(page, tree, tree.root)
    press(page, "Table")
    press(page, "Reward")
    page.locator(f"tr[data-id='{first.id}'] button").hover()
    page.mouse.down()
    with page.expect_response(lambda reply: "/outline" in reply.url and second.id in reply.text()):
        second.update(reward=2)  # It takes the first row's place.
    settle(page)
    page.mouse.up()
    expect_selected(page, first)
    expect(page.locator("tbody tr").first).to_have_attribute("data-id", second.id)


def test_a_changed_reward_shows_now_and_not_in_the_past(page, tree):
    early, late = (tree.root.expand([labelled(name)])[0] for name in ("early", "late"))
    visit(page, tree, early)
    press(page, "Details")
    tab = page.locator(".tab")
    early.update(reward=0.25)
    expect(tab).to_contain_text("Reward0.25")
    page.get_by_role("slider").fill("2")
    expect(tab).to_contain_text("Reward–")  # noqa: RUF001
    early.update(reward=0.75, scores={"style": 3}, metadata={"verdict": "good"})
    expect(tab).to_contain_text("It changed after this moment")
    expect(page.locator(".tree")).not_to_contain_text(re.compile("0.75|style|good"))
    page.get_by_role("slider").fill("3")
    expect(tab).to_contain_text(re.compile("Reward0.75“style”3.*good"))
    page.goto(page.url.replace(early.id, late.id))
    page.get_by_role("slider").fill("2")
    expect(tab).to_contain_text("not made yet")


def test_a_conversation_ends_with_the_grade_of_the_moment(page, tree):
    early, _ = (tree.root.expand([labelled(name, metadata={"tests": "no grade"})])[0] for name in ("early", "late"))
    visit(page, tree, early)
    press(page, "Conversation")
    ending = page.locator(".ending")
    expect(ending).to_have_text("The path has not ended here.The grader's outputno grade")
    early.update(metadata={"tests": "all pass"})
    expect(ending).to_contain_text("all pass")
    tree.prune(reroot=early)
    expect(page.locator(".badges")).to_contain_text("root")
    page.get_by_role("slider").fill("2")
    expect(ending).to_have_text("The path has not ended here.")
    expect(page.locator(".badges")).not_to_contain_text("root")


def test_an_outline_counts_the_nodes_that_it_has_while_more_are_made(client, tree):
    """The page numbers the next ones from that count."""
    with ThreadPoolExecutor() as threads, httpx.Client(headers={"X-API-Key": client.api_key}) as http:
        making = [threads.submit(lambda: [tree.root.expand([{"noop": True}]) for _ in range(100)]) for _ in range(3)]
        while not all(maker.done() for maker in making):
            outline = http.get(f"{client.url}/v1/browser/trees/{tree.id}/outline").json()
            assert outline["tree"]["spent"]["nodes"] + 1 == len(outline["columns"]["id"])
    assert tree.refresh().spent.nodes == 300


def test_charts_have_ticks_and_values_and_agree_with_the_replay(page, tree):
    nodes = [tree.root.expand([f"echo {at}"])[0].update(reward=reward) for at, reward in enumerate((0.2, 0.9, 0.9))]
    visit(page, tree, tree.root)
    best, seconds = page.locator("figure").first, nodes[1].created - tree.root.created
    when = duration(seconds) if seconds >= 1 else f"{seconds * 1000:.3g} ms"
    expect(best.locator(".remark")).to_have_text(f"first at node 2, after {when}")
    assert best.locator(".ticks.x text").count() > 1 and best.locator(".ticks.y text").count() > 1
    dot = best.locator("g.best circle").nth(1).bounding_box()
    page.mouse.click(dot["x"], dot["y"])
    expect(best.locator(".tip")).to_have_text(f"0.9 at node 2, after {when}")
    expect_selected(page, nodes[1])
    page.get_by_role("slider").fill("3")
    expect(page.locator(".replay output")).to_have_text(f"node 2 of 3, after {when}")


def test_an_untouched_view_follows_and_failures_stand_out_in_a_crowd(page, tree):
    visit(page, tree)
    node = tree.root
    for _ in range(12):
        [node] = node.expand([{"noop": True}])
    *_, (_, errored) = tree.batch((node, {"noop": True}) for _ in range(1000))
    errored.update(terminal="errored")
    expect(page.locator(".summary")).to_contain_text("1,013 nodes")
    page.get_by_label("Filter").select_option("Failed")
    expect(page.locator(".tally")).to_have_text("1 of 1,013")
    fitted = where(page)
    page.get_by_role("searchbox").press("Enter")
    expect_selected(page, errored)
    x, y = where(page)
    assert colour_at(page, x - 4, y + 4) == "5a6475"
    page.get_by_role("application").press("Home")
    assert where(page) == pytest.approx(fitted, abs=1)  # It did not have to move to show the deepest.


def test_a_diff_explains_each_file_by_name(page, tree):
    [before] = tree.root.expand(["cd /srv; ln -s old link; touch owned; seq 200000 > large; echo a > 'été ok'"])
    change = "cd /srv; ln -sfn new link; chown user owned; echo 1 >> large; echo b > 'été ok'; printf '\\0' > binary"
    visit(page, tree, before.expand([change])[0])
    press(page, "Files")
    expected = [
        "/srv/binaryIt is not text",
        "/srv/largeIts text is left out, since it is too large to show",
        "/srv/linkThe link leads to old in node 1, and new in node 2.",
        "/srv/ownedIts owner and group are 0:0 in node 1, and 1000:0 in node 2.",
        "/srv/été ok@@ -1 +1 @@\n-a\n+b",
    ]
    expect(page.locator(".files li").filter(has_text="/srv/")).to_contain_text(expected)


def test_a_frozen_or_restarted_server_is_told_and_panels_recover(page, server):
    client = server.start()
    tree = client.tree()
    visit(page, tree, tree.root.expand([labelled("one")])[0])
    server.process.send_signal(signal.SIGSTOP)
    try:
        expect_live(page, "no answer…")
    finally:
        server.process.send_signal(signal.SIGCONT)
    expect_live(page)
    server.stop()
    expect_live(page, "reconnecting…")
    press(page, "Details")
    expect(page.locator(".tab")).to_contain_text("The server does not answer")
    server.start(port=httpx.URL(client.url).port)
    expect(page.locator(".tab")).to_contain_text("Timings")
    expect_live(page)
