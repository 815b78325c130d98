"""The lineage browser in Chromium, against real searches."""

import json
import re
from types import SimpleNamespace

import httpx
import pytest
from playwright.sync_api import expect

from tests.api.web.page import colour_at, expect_only_row, expect_selected, press, settle, visit, where
from tests.servers import cli

pytestmark = pytest.mark.slow

MARKUP = '</script><!--<script><img src=x onerror="window.owned=1"><script>window.owned=1</script>'
NOISY = f"printf '\\033[31mred\\033[0m \\033]0;title\\007 \\342\\200\\256 %s\\n' '{MARKUP}'"
SHOWN = f"red ␛]0;title␇ \\u202e {MARKUP}"


@pytest.fixture(scope="module")
def search(client):
    """root -> good -> (best, twin), root -> failed, root -> noisy. Tests leave it as it is."""
    tree = client.tree(f"search {MARKUP}")
    good, failed, noisy = (tree.root.expand([line])[0] for line in ("echo one > /notes", "echo oops >&2; false", NOISY))
    good.update(reward=0.5, pinned=True).backup(0.5)
    best, twin = (good.expand([line])[0] for line in ("echo two > /notes; echo sol''ved", "true"))
    best.update(reward=1, terminal=True).backup(1)
    noisy.update(reward=0.1, scores={MARKUP: 1}, metadata={"message": MARKUP})
    twin.link_to(noisy)
    failed.prune()
    return SimpleNamespace(tree=tree, good=good, failed=failed, noisy=noisy, best=best, twin=twin)


def test_signing_in_and_the_list_of_trees(page, client, search):
    page.goto(f"{client.url}/#token=link.write.1.{'0' * 32}")
    expect(page.get_by_role("alert").filter(has_text="link has expired")).to_be_visible()
    for key, reply in (("wrong", "not a key of this server"), (client.api_key, search.tree.name)):
        page.get_by_label("API key").fill(key)
        press(page, "Sign in")
        expect(page.locator("main")).to_contain_text(reply)
    expect(page.get_by_role("row").filter(has_text=search.tree.name)).to_contain_text(
        re.compile(r"basevm621[\d.]+ .iB")
    )
    page.get_by_role("link", name=search.tree.name).click()
    expect_selected(page, search.best)
    assert client.api_key not in page.evaluate("JSON.stringify(localStorage)") and not page.context.cookies()
    page.goto(f"{client.url}/#tree=nowhere")
    expect(page.locator("main")).to_contain_text("There is no tree 'nowhere'")
    press(page, "Sign out")
    page.reload()
    expect(page.get_by_label("API key")).to_be_visible()


def test_a_page_from_a_sandbox_cannot_use_the_sign_in(page, client, search):
    visit(page, search.tree)
    assert "token" not in page.url
    with client.start() as box:
        box.run("mkdir /site; echo '<link rel=icon href=data:,>From the guest' > /site/index.html")
        box.run("setsid python3 -m http.server -b 127.0.0.1 -d /site 8000 > /dev/null 2>&1 &")
        box.run(["bash", "-c", "until : < /dev/tcp/127.0.0.1/8000; do sleep 0.2; done"], timeout=300)
        page.goto(client.url.replace("127.0.0.1", f"8000-{box.id}.localhost"))
    expect(page.locator("body")).to_have_text("From the guest")
    assert page.evaluate("localStorage.length") == 0
    with page.expect_request("**/v1/trees") as sent:
        page.evaluate(
            "url => fetch(url, {credentials: 'include', mode: 'no-cors'}).catch(() => {})", f"{client.url}/v1/trees"
        )
    assert not {"cookie", "x-api-key", "authorization"} & sent.value.all_headers().keys()


def test_each_step_of_a_checkpoint_has_its_own_result(page, client):
    tree = client.tree()
    [box] = tree.root.branch()
    with box:
        for action in [*[{"noop": True}] * 1000, "echo oops >&2; exit 3", "echo fine"]:
            box.run(action)
        visit(page, tree, box.checkpoint())
    step = page.locator(".step")
    expect(step).to_contain_text(re.compile(r"^2 earlier actions not kept\.Nothing was run\."))
    expect(step).to_contain_text(re.compile(r"exit 3oops\s+exit 3 · .*\$ echo finefine\s+exit 0 · "))
    expect(step.locator("small.error").last).to_contain_text("1,002 actions · the first failure was exit 3")


def test_moving_about_the_graph(page, search):
    visit(page, search.tree)
    graph, best_at = page.get_by_role("application"), where(page)
    assert colour_at(page, *best_at) == "1fb45a"  # The top of the scale.
    page.get_by_label("Colour by").select_option("visits")
    expect(page.get_by_label("Legend")).to_contain_text("Visits")
    assert colour_at(page, *best_at) != "1fb45a"
    for key, node in (("ArrowDown", search.twin), ("ArrowLeft", search.good), ("ArrowDown", search.failed)):
        graph.press(key)
        expect_selected(page, node)
    assert colour_at(page, *where(page)) == "ffffff"  # Hollow, since it is pruned.
    page.mouse.click(*best_at)
    expect_selected(page, search.best)
    assert page.url.endswith(f"node={search.best.id}")

    page.mouse.down()
    page.mouse.move(best_at[0] + 50, best_at[1] - 30, steps=3)
    page.mouse.up()
    assert where(page) == pytest.approx((best_at[0] + 50, best_at[1] - 30), abs=1)
    press(page, "Fit")
    assert where(page) == pytest.approx(best_at, abs=1)
    graph.press("Home")
    root_at = where(page)
    for key in ("-", "End"):
        graph.press(key)
    assert where(page)[0] - root_at[0] == pytest.approx((best_at[0] - root_at[0]) / 2, abs=1)

    for key in ("ArrowLeft", " "):
        graph.press(key)
    expect(page.get_by_role("button", name="Unfold")).to_be_visible()
    graph.press("ArrowRight")
    expect(page.locator(".ring")).to_be_visible()
    expect_selected(page, search.best)


def test_table_search_and_filters(page, search):
    visit(page, search.tree)
    press(page, "Table")
    press(page, "Reward")
    rows = page.locator("tbody tr")
    assert [row.get_attribute("data-id") for row in rows.all()[:3]] == [search.best.id, search.good.id, search.noisy.id]
    for name, node in (("Pruned", "failed"), ("Failed", "failed"), ("Pinned", "good"), ("Linked", "twin")):
        page.get_by_label("Filter").select_option(name)
        expect_only_row(page, getattr(search, node))
    rows.get_by_role("button").click()
    expect_selected(page, search.twin)
    page.get_by_role("searchbox").fill("SOLVED")
    expect(page.get_by_text("Nothing matches.")).to_be_visible()
    page.get_by_label("Filter").select_option("All nodes")
    expect_only_row(page, search.best)


def test_transcript_details_diff_and_charts(page, search):
    visit(page, search.tree, search.best)
    tab = page.locator(".tab")
    press(page, "Conversation")
    expect(tab.locator("section")).to_contain_text(["$ echo one > /notes", "solved"])
    press(page, "Details")
    expect(tab).to_contain_text(re.compile(r"Memory[\d.]+ .iB.*Capture[\d.]+ m?s"))
    press(page, "Files")
    expect(tab.locator(".patch .removed")).to_have_text("-one")
    expect(tab.locator(".files code")).to_have_text("/notes")
    page.get_by_label("Compare files with").fill(search.noisy.id)
    press(page, "Show")
    expect(tab.locator(".files li").filter(has_text="/notes")).to_contain_text("added")
    headlines = ["1", re.compile("s median"), re.compile(r"\d. smaller"), re.compile(r"^\d+ · \d")]
    expect(page.locator("figcaption b")).to_have_text(headlines)


def expect_only_text(page):
    expect(page.locator("#heading h1")).to_contain_text(MARKUP)
    for tab, shown in (("Output", SHOWN), ("Conversation", SHOWN), ("Details", MARKUP)):
        press(page, tab)
        expect(page.locator(".tab")).to_contain_text(shown)
    press(page, "Table")
    assert page.evaluate("[window.owned, document.images.length]") == [None, 0]


def test_output_is_only_text(page, search):
    visit(page, search.tree, search.noisy)
    expect_only_text(page)


def test_the_exported_page_works_offline(page, client, search, tmp_path):
    cli("export", search.tree.id, "--format", "html", "-o", file := tmp_path / "tree.html", client=client, check=True)
    assert client.api_key not in file.read_text()
    page.context.set_offline(True)
    page.goto(f"{file.as_uri()}#node={search.noisy.id}")
    expect_only_text(page)
    page.get_by_role("searchbox").fill("solved")
    expect_only_row(page, search.best)
    page.get_by_role("slider").fill("4")
    expect(page.locator(".summary")).to_contain_text("4 nodes · depth 1 · best reward 0.5")


def test_a_page_of_one_path_shows_only_that(page, search, tmp_path):
    search.tree.export("html", file := tmp_path / "path.html", node=search.twin)
    page.goto(f"{file.as_uri()}#node={search.twin.id}")
    expect_selected(page, search.twin)
    expect(page.locator(".summary")).to_contain_text("3 nodes · depth 2 · best reward 0.5")


def test_replay(page, search):
    visit(page, search.tree, search.failed)
    expect(page.locator(".badges")).to_contain_text("pruned")
    page.get_by_role("slider").fill("3")
    expect(page.locator(".summary")).to_contain_text(re.compile(r"3 nodes · depth 1 · [\d.]+ .iB"))
    expect(page.locator(".badges")).not_to_contain_text("pruned")
    page.get_by_role("slider").fill("4")
    page.get_by_role("application").press("Home")
    expect(page.locator(".scores")).to_contain_text("Value0.5Visits1")
    press(page, "Replay")
    expect(page.locator(".scores")).to_contain_text("Value0.75Visits2")


def test_live_changes_do_not_move_a_view_that_was_moved(page, tree):
    [first] = tree.root.expand(["true"])
    visit(page, tree, first)
    press(page, "Zoom out")
    before = where(page)
    *_, last = tree.root.expand(["true", "true"])
    last.update(reward=0.25)
    expect(page.locator(".summary")).to_contain_text("4 nodes · depth 1 · best reward 0.25")
    assert where(page) == pytest.approx(before, abs=1)
    first.prune(purge=True)
    expect(page.locator(".summary")).to_contain_text("3 nodes")
    expect(page.get_by_text("Select a node")).to_be_visible()
    tree.delete()
    expect(page.locator(".live")).to_have_text("deleted")
    expect(page.get_by_role("alert").filter(has_text="has been deleted")).to_be_visible()


def test_expand_pin_prune_and_export(page, tree):
    visit(page, tree)
    page.get_by_label("Command").fill("echo $((6 * 7))")
    page.keyboard.press("Enter")
    expect(page.locator(".step pre").last).to_have_text("42")
    [child] = tree.root.children()
    press(page, "Pin")
    expect(page.locator(".badges")).to_contain_text("pinned")
    press(page, "Prune…")
    expect(page.locator("#notice")).to_contain_text("Nothing here can be pruned")
    press(page, "Unpin")
    expect(page.locator(".badges")).not_to_contain_text("pinned")
    press(page, "Prune…")
    promised = page.get_by_role("dialog").locator(".freed").inner_text()
    assert child.refresh().state == "ready" and promised.endswith("iB")
    press(page, "Prune")
    expect(page.locator("#notice")).to_have_text(f"Pruned 1 node, which freed {promised}.")
    press(page, "Export…")
    with page.expect_download() as download:
        page.get_by_role("button", name="Tree JSONL").click()
    assert [json.loads(line)["state"] for line in download.value.path().read_text().splitlines()] == ["ready", "pruned"]


def test_terminal(page, client, search):
    def running():
        headers = {"X-API-Key": client.api_key}
        return httpx.get(f"{client.url}/v1/server", headers=headers, trust_env=False, timeout=None).json()[
            "running_vms"
        ]

    visit(page, search.tree, search.good)
    press(page, "Terminal")
    screen = page.frame_locator("iframe").locator(".xterm-rows")
    expect(screen).to_contain_text("#")
    page.keyboard.type("echo $(cat /notes)-'<b>'; rm /notes\n")
    expect(screen).to_contain_text("one-<b>")
    with_terminal = running()
    page.keyboard.press("Shift+Escape")
    expect(page.locator("iframe")).to_have_count(0)
    while running() >= with_terminal:
        settle(page)
    assert search.good.read("/notes") == b"one\n"


def test_a_viewer_on_a_phone(page, search):
    page.set_viewport_size({"width": 380, "height": 760})
    page.emulate_media(color_scheme="dark")
    visit(page, search.tree, read_only=True)
    expect(page.get_by_text("read-only")).to_be_visible()
    expect(page.get_by_role("button", name=re.compile("Expand|Pin|Prune|Terminal"))).to_have_count(0)
    assert page.evaluate("document.documentElement.scrollWidth") <= 380
    dark = colour_at(page, *where(page))
    press(page, "Switch between light and dark")
    assert (dark, colour_at(page, *where(page))) == ("9bf05c", "1fb45a")


def test_an_empty_server_and_a_restart(page, server):
    client = server.start()
    printed = server.process.stdout.readline() + server.process.stdout.readline()
    assert client.api_key not in printed
    page.goto(re.search(r"http\S+#token=\S+", printed)[0])
    expect(page.get_by_text("No trees yet")).to_be_visible()
    client.tree("first")
    page.get_by_role("link", name="first").click()
    expect(page.locator(".live")).to_have_text("live")
    server.stop()
    expect(page.locator(".live")).to_have_text("reconnecting…")
    server.start(port=httpx.URL(client.url).port).get_tree("first").root.update(reward=3)
    expect(page.locator(".summary")).to_contain_text("best reward 3")
